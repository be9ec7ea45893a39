//! The modules of the emulated host's kernel: those that it boots with, and those that it loads when
//! a command first needs them.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use jumpjack_error::Result;
use jumpjack_init::protocol::MODULE_INDEX;

use crate::kernel::Needs;
use crate::kernel::modules::{Module, ModuleFolder};

/// What every boot needs, where it is not built in. The cloud flavour has no 9p.
const AT_BOOT: [&str; 7] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "kvm_amd",
    "tun",
];
const DISK: &str = "virtio_blk";
const NETWORK: &str = "virtio_net";
const FOLDERS: &str = "virtiofs";
/// Bridges, veth, nftables and tc, as places in the kernel's tree.
const ON_DEMAND: [&str; 8] = [
    "drivers/net/dummy.ko",
    "drivers/net/ifb.ko",
    "drivers/net/veth.ko",
    "net/bridge/",
    "net/ipv4/netfilter/",
    "net/ipv6/netfilter/",
    "net/netfilter/",
    "net/sched/",
];

/// Those for the initramfs, in the order in which they load.
pub fn at_boot(folder: &ModuleFolder, has_disks: bool, needs: Needs) -> Result<Vec<Module>> {
    let names: Vec<_> = AT_BOOT
        .into_iter()
        .chain(has_disks.then_some(DISK))
        .chain(needs.network.then_some(NETWORK))
        .chain(needs.folders.then_some(FOLDERS))
        .filter(|name| folder.has(name))
        .collect();
    folder.read(&names)
}

/// Copies what any boot may need from the modules under `source`, decompressed, and writes the
/// index by which init finds them.
pub fn keep(source: &Path, kept: &Path) -> Result<()> {
    let folder = ModuleFolder::scan(source);
    let all = Needs {
        network: true,
        folders: true,
        pci: true,
    };
    let mut modules = at_boot(&folder, true, all)?;
    modules.extend(folder.read(&folder.names_under(&ON_DEMAND))?);
    for module in &modules {
        fs::write(kept.join(format!("{}.ko", module.name)), &module.image)?;
    }
    let folder = ModuleFolder::scan(kept);
    let mut index = String::new();
    for module in &modules {
        let needed = folder.read(&[&module.name])?;
        let order: Vec<_> = needed.iter().map(|it| it.name.as_str()).collect();
        for name in module.aliases()?.iter().chain([&module.name]) {
            writeln!(index, "{name} {}", order.join(" ")).expect("a string takes it");
        }
    }
    Ok(fs::write(kept.join(MODULE_INDEX), index)?)
}
