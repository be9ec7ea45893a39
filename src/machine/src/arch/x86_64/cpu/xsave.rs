//! The registers that lie outside KVM's fixed structures: the XSAVE area and the shadow-stack pointer.

use jumpjack_error::{Error, Result};
use kvm_bindings::{KVM_REG_SIZE_U64, KVM_REG_X86, KVMIO, Xsave, kvm_one_reg, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;
use zerocopy::IntoBytes;

use crate::kvm::failed;

const FIXED_SIZE: usize = size_of::<kvm_xsave>();

/// The size of the XSAVE area that KVM reads and writes for this process. AMX makes it larger.
#[derive(Clone, Copy)]
pub(super) struct XsaveSize(usize);

impl XsaveSize {
    /// Call it after making a vCPU, since the size is settled then.
    pub fn of(vm: &VmFd) -> Self {
        let size = usize::try_from(vm.check_extension_int(Cap::Xsave2));
        Self(size.unwrap_or(0).max(FIXED_SIZE))
    }

    /// The area of `vcpu`, without the zeros at its end.
    pub fn read(self, vcpu: &VcpuFd) -> Result<Vec<u8>> {
        let failed = failed("read a vCPU's vector registers");
        let area = if self.0 == FIXED_SIZE {
            Xsave::from_header(vcpu.get_xsave().map_err(failed)?.into()).map_err(Error::new)?
        } else {
            let mut area = self.holding(&[])?;
            // SAFETY: the area has the size that KVM asked for.
            unsafe { vcpu.get_xsave2(&mut area) }.map_err(failed)?;
            area
        };
        Ok(trimmed(&area))
    }

    pub fn write(self, vcpu: &VcpuFd, saved: &[u8]) -> Result<()> {
        // SAFETY: the area has the size that KVM asked for.
        unsafe { vcpu.set_xsave2(&self.holding(saved)?) }
            .map_err(failed("set a vCPU's vector registers"))
    }

    fn holding(self, bytes: &[u8]) -> Result<Xsave> {
        if bytes.len() > self.0 {
            return Err(Error::new(format!(
                "the guest has {} bytes of vector and AMX registers, and this host has room for {}",
                bytes.len(),
                self.0
            )));
        }
        let (fixed, extra) = bytes.split_at(bytes.len().min(FIXED_SIZE));
        let mut area = Xsave::new((self.0 - FIXED_SIZE).div_ceil(4)).map_err(Error::new)?;
        // SAFETY: the length in the header is left as it is.
        let header = unsafe { area.as_mut_fam_struct() };
        header.xsave.region.as_mut_bytes()[..fixed.len()].copy_from_slice(fixed);
        area.as_mut_slice().as_mut_bytes()[..extra.len()].copy_from_slice(extra);
        Ok(area)
    }
}

fn trimmed(area: &Xsave) -> Vec<u8> {
    let fixed = area.as_fam_struct_ref().xsave.region.as_bytes();
    let mut bytes = [fixed, area.as_slice().as_bytes()].concat();
    bytes.truncate(bytes.iter().rposition(|&it| it != 0).map_or(0, |at| at + 1));
    bytes
}

ioctl_iow_nr!(KVM_GET_ONE_REG, KVMIO, 0xab, kvm_one_reg);
ioctl_iow_nr!(KVM_SET_ONE_REG, KVMIO, 0xac, kvm_one_reg);
/// The first of the registers that KVM numbers by itself, which are of type 3.
const KVM_REG_GUEST_SSP: u64 = KVM_REG_X86 | KVM_REG_SIZE_U64 | 3 << 32;

/// Nothing, on a host that does not give guests shadow stacks.
pub(super) fn shadow_stack_pointer(vcpu: &VcpuFd) -> Result<Option<u64>> {
    match transfer_ssp(vcpu, KVM_GET_ONE_REG(), 0) {
        Err(errno) if errno.errno() == libc::EINVAL => Ok(None),
        read => (read.map(Some)).map_err(failed("read a vCPU's shadow-stack pointer")),
    }
}

pub(super) fn set_shadow_stack_pointer(vcpu: &VcpuFd, value: u64) -> Result<()> {
    (transfer_ssp(vcpu, KVM_SET_ONE_REG(), value).map(drop))
        .map_err(failed("set a vCPU's shadow-stack pointer"))
}

fn transfer_ssp(
    vcpu: &VcpuFd,
    request: libc::c_ulong,
    mut value: u64,
) -> std::result::Result<u64, kvm_ioctls::Error> {
    let register = kvm_one_reg {
        id: KVM_REG_GUEST_SSP,
        addr: (&raw mut value).expose_provenance() as u64,
    };
    // SAFETY: KVM reads or writes the 8 bytes of `value`, as the register's id says.
    match unsafe { ioctl_with_ref(vcpu, request, &register) } {
        0 => Ok(value),
        _ => Err(kvm_ioctls::Error::last()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WITH_AMX: XsaveSize = XsaveSize(0x2b00);

    #[test]
    fn tile_data_survives_in_an_area_that_has_room_for_it() {
        let saved: Vec<u8> = (1..=255).cycle().take(0x2b00).collect();
        let area = WITH_AMX.holding(&saved).unwrap();
        assert_eq!(FIXED_SIZE + area.as_slice().as_bytes().len(), 0x2b00);
        assert_eq!(trimmed(&area), saved);

        let refusal = XsaveSize(FIXED_SIZE).holding(&saved).err().unwrap();
        assert!(refusal.to_string().contains("11008 bytes"), "{refusal}");
    }

    #[test]
    fn an_area_without_tile_data_fits_either_size() {
        let saved = [vec![7; 0xa88], vec![0; FIXED_SIZE - 0xa88]].concat();
        for size in [XsaveSize(FIXED_SIZE), WITH_AMX] {
            assert_eq!(trimmed(&size.holding(&saved).unwrap()), saved[..0xa88]);
        }
    }
}
