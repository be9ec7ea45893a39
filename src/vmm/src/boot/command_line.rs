//! The kernel command line: the user's words, and those that describe the machine.

use jumpjack_error::{Error, Result};
use jumpjack_rando::CommandLine;

use super::Platform;
use crate::BootSource;
use crate::memory::FreshMemory;
use crate::memory_map::COMMAND_LINE;

/// The default of Firecracker's interface.
const DEFAULT: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// What x86 Linux copies, less the closing NUL.
pub(super) const MAX_LENGTH: u32 = 2047;

impl BootSource {
    /// Fails if `arguments` cannot be a kernel command line, whatever the machine.
    pub fn check_arguments(&self) -> Result<()> {
        let line = CommandLine::new(self.arguments.as_deref().unwrap_or(DEFAULT));
        if line.as_str().contains('\0') {
            return Err(Error::new("boot_args holds a NUL character").help("take it out"));
        }
        if line.has_open_quote() {
            return Err(
                Error::new("boot_args has a double quote that is not closed")
                    .help("close it, or it would swallow the words that describe the devices"),
            );
        }
        check_length(&line, "")
    }
}

pub(super) fn compose(source: &BootSource, platform: &Platform) -> Result<CommandLine> {
    source.check_arguments()?;
    let mut line = CommandLine::new(source.arguments.as_deref().unwrap_or(DEFAULT));
    line.add("pci=off");
    if let Some((root, read_only)) = &platform.root {
        line.add(&format!("root={}", root.0));
        line.add(if *read_only { "ro" } else { "rw" });
    }
    for slot in &platform.devices {
        line.add(&format!(
            "virtio_mmio.device=4K@{:#x}:{}",
            slot.address.0, slot.irq
        ));
    }
    Ok(line)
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
