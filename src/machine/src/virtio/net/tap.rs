//! Opening a TAP, and setting its offloads.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use jumpjack_error::{Context, Error, Result};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref, ioctl_with_val};

use super::HEADER_SIZE;
use crate::check_call;

/// An open TAP device, whose frames have a virtio header.
#[derive(Debug)]
pub(super) struct Tap(File);

/// `struct ifreq`, as `TUNSETIFF` reads it.
#[repr(C)]
struct InterfaceRequest {
    name: [u8; libc::IFNAMSIZ],
    flags: i32,
    unused: [u8; 20],
}

impl Tap {
    /// Attaches to the TAP `name`. If there is none, and the process may, it lasts while it is open.
    pub fn open(name: &str) -> Result<Self> {
        Self::attach(name).context(|| format!("cannot open the TAP \"{name}\""))
    }

    fn attach(name: &str) -> Result<Self> {
        // Linux would make up a name for an empty one, and fill in a %d.
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(['\0', '%']) {
            return Err(Error::new("that is not the name of an interface")
                .help("use from 1 to 15 bytes, without a %"));
        }
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun");
        let file = file
            .context(|| "/dev/net/tun")
            .help("load the tun module, and give this user access to it")?;
        let mut request = InterfaceRequest {
            name: [0; libc::IFNAMSIZ],
            flags: libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR,
            unused: [0; 20],
        };
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        // SAFETY: the request reads and writes one `ifreq`, whose size and layout this has.
        check_call(unsafe { ioctl_with_mut_ref(&file, libc::TUNSETIFF, &mut request) }).map_err(
            |error| {
                let help = match error.raw_os_error() {
                    Some(libc::EBUSY) => {
                        "another interface or process has it open; use a TAP for each".into()
                    }
                    Some(libc::EINVAL) => "it must be a TAP with a single queue".into(),
                    _ => format!(
                        "as root, make it for this user: ip tuntap add {name} mode tap user USER"
                    ),
                };
                Error::from(error).help(help)
            },
        )?;
        let header_size = i32::try_from(HEADER_SIZE).expect("it is small");
        // SAFETY: the request reads one int.
        check_call(unsafe { ioctl_with_ref(&file, libc::TUNSETVNETHDRSZ, &header_size) })?;
        let tap = Self(file);
        tap.set_offloads(0)?;
        Ok(tap)
    }

    /// Says which unfinished frames the guest takes, as `TUN_F_` flags.
    pub(super) fn set_offloads(&self, flags: u32) -> io::Result<()> {
        // SAFETY: the request takes no pointer.
        check_call(unsafe { ioctl_with_val(&self.0, libc::TUNSETOFFLOAD, flags.into()) }).map(drop)
    }

    /// A datagram socket keeps frames apart as a TAP does, and needs no privileges.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn pair() -> (Self, std::os::unix::net::UnixDatagram) {
        let (ours, theirs) = std::os::unix::net::UnixDatagram::pair().unwrap();
        for end in [&ours, &theirs] {
            end.set_nonblocking(true).unwrap();
        }
        (Self(std::os::fd::OwnedFd::from(ours).into()), theirs)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
