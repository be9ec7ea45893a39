//! What a kernel is known to do without, so that a monitor need not give it that.

use crate::image::Image;
use crate::index::Index;
use crate::section::Section;
use crate::{CommandLine, InputFile};

/// A word that holds one of these may change how Linux finds its devices and its timers.
const PLATFORM_WORDS: [&str; 13] = [
    "acpi",
    "apic",
    "bootconfig",
    "clock",
    "cpuid",
    "cpus",
    "irq",
    "nopv",
    "nosmp",
    "pnp",
    "timer",
    "tsc",
    "virtio_mmio",
];

/// What `prepare` has read from a kernel's symbols. Whatever is in doubt is false.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traits {
    /// It finds virtio-mmio devices in the ACPI tables, and needs no `virtio_mmio.device=` words.
    pub finds_devices_by_acpi: bool,
    /// It needs no PIT if CPUID shows kvm-clock, a TSC deadline timer and ARAT.
    pub can_do_without_pit: bool,
    /// Where it has both of those, it also finds every interrupt under hardware-reduced ACPI.
    pub takes_reduced_acpi: bool,
    /// It has no driver for VMClock, and cannot load one.
    pub lacks_vmclock: bool,
}

impl Traits {
    /// Those of the kernel in `file`, when it boots with the words of `line`. Only a prepared kernel
    /// has any. Loading the file tells what is wrong with it, so this does not.
    pub fn read(file: &InputFile, line: &CommandLine) -> Self {
        let stored = || {
            let image = Image::read(file).ok()?;
            let section = Section::find(file, &image)
                .ok()?
                .filter(Section::is_indexed)?;
            Some(Index::read(file, &section, &image).ok()?.0.traits)
        };
        stored().unwrap_or_default().under(line)
    }

    pub(crate) fn from_word(bits: u32) -> Self {
        Self {
            finds_devices_by_acpi: bits & 1 != 0,
            can_do_without_pit: bits & 2 != 0,
            takes_reduced_acpi: bits & 4 != 0,
            lacks_vmclock: bits & 8 != 0,
        }
    }

    #[cfg(feature = "prepare")]
    pub(crate) fn to_word(self) -> u32 {
        u32::from(self.finds_devices_by_acpi)
            | u32::from(self.can_do_without_pit) << 1
            | u32::from(self.takes_reduced_acpi) << 2
            | u32::from(self.lacks_vmclock) << 3
    }

    /// Those that still hold with the words of `line`.
    pub(crate) fn under(self, line: &CommandLine) -> Self {
        let texts = (line.parameters()).flat_map(|(name, value)| [name, value.unwrap_or_default()]);
        let mut texts = texts.map(str::to_ascii_lowercase);
        match texts.any(|text| PLATFORM_WORDS.iter().any(|word| text.contains(word))) {
            true => Self::default(),
            false => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_that_may_need_the_old_platform_brings_it_back() {
        let all = Traits::from_word(7);
        let under = |line| all.under(&CommandLine::new(line));
        assert_eq!(under("console=ttyS0 pci=off noreplace-smp -- noapic"), all);
        for word in [
            "noapic",
            "nolapic_timer",
            "lapic=notscdeadline",
            "acpi=off",
            "pci=noacpi",
            "no-kvmclock",
            "clearcpuid=arat",
            "maxcpus=0",
            "i8042.nopnp",
            "initcall_blacklist=acpi_init",
        ] {
            assert_eq!(under(word), Traits::default(), "{word}");
        }
    }
}
