//! `cpu-config`.

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{BitChange, CpuTemplate, LeafChange};
use serde::Deserialize;

use super::Body;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a cpu-config object")]
pub(crate) struct CpuConfigBody {
    cpuid_modifiers: Vec<LeafBody>,
    msr_modifiers: Vec<MsrBody>,
    kvm_capabilities: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a CPUID modifier object")]
struct LeafBody {
    leaf: String,
    subleaf: String,
    flags: u32,
    modifiers: Vec<RegisterBody>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a register modifier object")]
struct RegisterBody {
    register: Register,
    bitmap: String,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an MSR modifier object")]
struct MsrBody {
    addr: String,
    bitmap: String,
}

impl Body for CpuConfigBody {}

impl CpuConfigBody {
    pub fn check(&self) -> Result<CpuTemplate> {
        let mut template = CpuTemplate::default();
        let leaves = self.cpuid_modifiers.iter().map(LeafBody::check);
        template.leaves = leaves
            .collect::<Result<_>>()
            .context(|| "cpuid_modifiers")?;
        let msrs = self
            .msr_modifiers
            .iter()
            .map(|msr| Ok((number(&msr.addr)?, bits(&msr.bitmap, 64)?)));
        template.msrs = msrs.collect::<Result<_>>().context(|| "msr_modifiers")?;
        for entry in &self.kvm_capabilities {
            // The monitor has no checks of its own to drop: it uses a capability, or fails to.
            let capability =
                number(entry.strip_prefix('!').unwrap_or(entry)).context(|| "kvm_capabilities")?;
            template
                .capabilities
                .retain(|&earlier| earlier != capability);
            template
                .capabilities
                .extend((!entry.starts_with('!')).then_some(capability));
        }
        Ok(template)
    }
}

impl LeafBody {
    fn check(&self) -> Result<LeafChange> {
        let mut registers = [BitChange::default(); 4];
        for modifier in &self.modifiers {
            let (change, so_far) = (
                bits(&modifier.bitmap, 32)?,
                &mut registers[modifier.register as usize],
            );
            *so_far = BitChange {
                mask: so_far.mask | change.mask,
                value: change.apply(so_far.value),
            };
        }
        Ok(LeafChange {
            leaf: number(&self.leaf)?,
            subleaf: number(&self.subleaf)?,
            flags: self.flags,
            registers,
        })
    }
}

fn number(text: &str) -> Result<u32> {
    let parsed = match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u32::from_str_radix(digits, 16),
        Some(("0b" | "0B", digits)) => u32::from_str_radix(digits, 2),
        _ => text.parse(),
    };
    parsed.map_err(|_| {
        Error::new(format!("\"{text}\" is not a number of 32 bits"))
            .help("write it like \"0x80000001\", \"0b101\" or \"7\"")
    })
}

fn bits(text: &str, width: usize) -> Result<BitChange> {
    let digits: Vec<char> = text
        .strip_prefix("0b")
        .unwrap_or(text)
        .chars()
        .filter(|&digit| digit != '_')
        .collect();
    if digits.len() > width || !digits.iter().all(|digit| "01x".contains(*digit)) {
        return Err(
            Error::new(format!("\"{text}\" is not a bitmap")).help(format!(
                "write 0b and then 0, 1 or x (to keep it) for each bit, {width} at most"
            )),
        );
    }
    let add = |change: BitChange, &digit: &char| BitChange {
        mask: change.mask << 1 | u64::from(digit != 'x'),
        value: change.value << 1 | u64::from(digit == '1'),
    };
    Ok(digits.iter().fold(BitChange::default(), add))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_bitmap_changes_the_low_bits_and_keeps_the_others() {
        assert_eq!(bits("0b1_x0", 32).unwrap().apply(0xf3), 0xf6);
        assert!(bits(&"1".repeat(33), 32).is_err() && bits("0b12", 32).is_err());
    }
}
