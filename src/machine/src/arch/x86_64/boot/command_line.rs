//! The kernel command line: the user's words, and those that describe the machine.

use jumpjack_error::{Error, Result};
use jumpjack_rando::{CommandLine, Traits};

use super::Platform;
use super::own_words::OwnWords;
use crate::BootSource;
use crate::arch::memory_map::COMMAND_LINE;
use crate::memory::FreshMemory;

/// The default of Firecracker's interface, and a word that spares a guest of one vCPU the patching
/// of every lock instruction.
const DEFAULT: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce noreplace-smp";
/// What x86 Linux copies, less the closing NUL.
pub(super) const MAX_LENGTH: u32 = 2047;

impl BootSource {
    pub(super) fn command_line(&self) -> CommandLine {
        CommandLine::new(plain_spaces(self.arguments.as_deref().unwrap_or(DEFAULT)))
    }

    /// What the kernel does without, given these arguments.
    pub(crate) fn traits(&self) -> Traits {
        Traits::read(&self.kernel, &self.command_line())
    }

    /// Fails if `arguments` cannot be a kernel command line, whatever the machine.
    pub fn check_arguments(&self) -> Result<()> {
        let line = self.command_line();
        if line.as_str().contains('\0') {
            return Err(Error::new("boot_args holds a NUL character").help("take it out"));
        }
        if line.has_open_quote() {
            return Err(
                Error::new("boot_args has a double quote that is not closed")
                    .help("close it, or it would swallow the words that describe the devices"),
            );
        }
        OwnWords::of(&line)?;
        check_length(&line, "")
    }
}

/// Linux splits words in the middle of a pasted no-break space, and leaves half of it on the word before.
fn plain_spaces(text: &str) -> String {
    let parts = text.split('"').enumerate();
    let parts = parts.map(|(index, part)| match index % 2 {
        0 => part.replace('\u{a0}', " "),
        _ => part.into(),
    });
    parts.collect::<Vec<_>>().join("\"")
}

pub(super) fn describe(platform: &Platform, line: &mut CommandLine) {
    if !platform.has_pci {
        line.add("pci=off");
    } else if line.value("pci") == Some("off") {
        log::error!(
            "boot_args has pci=off, so the guest will find none of its devices; take it out"
        );
    }
    if let Some((root, read_only)) = &platform.root {
        line.add(&format!("root={}", root.0));
        line.add(if *read_only { "ro" } else { "rw" });
    }
    // A kernel that is told twice tries each device twice, and logs -EBUSY for it.
    if platform.traits.finds_devices_by_acpi {
        return;
    }
    for slot in &platform.devices {
        line.add(&format!(
            "virtio_mmio.device=4K@{:#x}:{}",
            slot.address().0,
            slot.irq()
        ));
    }
}

fn check_length(line: &CommandLine, counting: &str) -> Result<()> {
    let length = line.as_str().len();
    if length > MAX_LENGTH as usize {
        return Err(Error::new(format!("the kernel command line has {length} bytes{counting}, and the limit is {MAX_LENGTH} bytes"))
            .help("shorten boot_args"));
    }
    Ok(())
}

pub(super) fn write(line: &CommandLine, memory: &mut FreshMemory) -> Result<()> {
    check_length(line, " with the monitor's own words")?;
    // The memory after it is zero.
    memory.write(COMMAND_LINE, line.as_str().as_bytes());
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_no_break_space_separates_words_unless_it_is_quoted() {
        let line = super::plain_spaces("quiet\u{a0}name=\"a\u{a0}b\"\u{a0}ro");
        assert_eq!(line, "quiet name=\"a\u{a0}b\" ro");
    }
}
