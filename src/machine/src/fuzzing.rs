//! Entry points for the fuzz targets. None needs KVM. Any input may fail, and none may panic.

use jumpjack_base::InputFile;
use jumpjack_rando::fuzzing::MemoryFile;
use zerocopy::IntoBytes;

use crate::arch::boot::{self, Platform};
use crate::arch::legacy::serial::{FIRST_PORT, LAST_PORT, SerialPort};
use crate::irq::Line;
use crate::memory::FreshMemory;
use crate::snapshot::schema::State;
pub use crate::virtio::block::{nbd_server, nbd_server_seeds};
pub use crate::virtio::fuzzing::{Kind, device, pci};
use crate::virtio::fuzzing::{restore, saved, saved_on_pci};
pub use crate::virtio::vhost::scripted::{vhost_back_end, vhost_back_end_seeds};
use crate::{BootSource, Console, MachineConfig, MemoryMap, SNAPSHOT_VERSION, Snapshot};

/// A vmlinux or a bzImage, put in memory beside an initrd with all the boot's structures.
pub fn boot(kernel: &[u8]) -> bool {
    let config = MachineConfig {
        memory: MemoryMap::new(32).expect("it is in range"),
        ..Default::default()
    };
    let open = |bytes| InputFile::open(MemoryFile::new(bytes).path()).expect("it is a file");
    let mut source = BootSource::new(open(kernel));
    source.initrd = Some(open(b"initrd"));
    // With a seed, a bzImage is refused before it is loaded.
    source.seed = kernel.starts_with(b"\x7fELF").then(|| [7; 32].into());
    let platform = Platform {
        traits: source.traits(),
        topology: config.topology,
        devices: Vec::new(),
        has_pci: kernel.len().is_multiple_of(2),
        root: None,
    };
    let mut memory = FreshMemory::new(&config).expect("it is small");
    let loaded = boot::load(&source, config.memory, &mut memory, 1, &config.trace);
    loaded.is_ok_and(|loaded| boot::describe(&platform, &loaded, &mut memory).is_ok())
}

/// A snapshot's state file. Its checksum and length are put right after a first try, since they
/// would stop nearly every input. Says whether every device took its state.
pub fn state_file(bytes: &[u8]) -> bool {
    let read = |bytes: &[u8]| Snapshot::read(&MemoryFile::new(bytes).path());
    let version = bytes.get(16).copied().unwrap_or_default().into();
    let body = bytes.get(header_size(version)..).unwrap_or_default();
    let Ok(snapshot) = read(bytes).or_else(|_| read(&sealed(version, body))) else {
        return false;
    };
    let mut console = Console::standard_streams().expect("they are open");
    console.output = std::fs::File::create("/dev/null")
        .expect("it is there")
        .into();
    if let Ok(serial) = SerialPort::new(
        Line::Counted(Default::default()),
        &console,
        Some(&snapshot.state.devices.serial),
    ) {
        (FIRST_PORT..=LAST_PORT).for_each(|port| serial.write(port, serial.read(port)));
    }
    let states = snapshot.state.virtio.iter().take(Kind::ALL.len());
    states.fold(true, |so_far, state| so_far & restore(state))
}

/// Sound inputs for [`state_file`], made from a real one in format 1: that in each earlier format, and
/// for each device one in today's that has only that device.
pub fn state_file_seeds(real: &[u8]) -> Vec<Vec<u8>> {
    let mut state = Snapshot::read(&MemoryFile::new(real).path())
        .expect("it is sound")
        .state;
    state.vcpus.clear();
    let with_device = |kind| {
        state.virtio = vec![saved(kind)];
        sealed(
            SNAPSHOT_VERSION,
            &serde_json::to_vec(&state).expect("it is plain data"),
        )
    };
    let on_pci = |mut state: State| {
        state.virtio = vec![saved_on_pci()];
        sealed(
            SNAPSHOT_VERSION,
            &serde_json::to_vec(&state).expect("it is plain data"),
        )
    };
    let earlier = [real.to_vec(), sealed(2, &real[header_size(1)..])];
    let devices = Kind::ALL.map(with_device);
    devices
        .into_iter()
        .chain([on_pci(state)])
        .chain(earlier)
        .collect()
}

fn header_size(version: u32) -> usize {
    if version == 1 { 32 } else { 64 }
}

fn sealed(version: u32, body: &[u8]) -> Vec<u8> {
    let (checksum, size) = (crc32fast::hash(body), header_size(version));
    let mut bytes = [
        &b"jumpjack state\r\n"[..],
        [version, checksum].as_bytes(),
        [body.len(), size].as_bytes(),
    ]
    .concat();
    bytes.resize(size, 0);
    [&bytes, body].concat()
}
