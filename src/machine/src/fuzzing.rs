//! Entry points for the fuzz targets. None needs KVM. Any input may fail, and none may panic.

use jumpjack_base::InputFile;
use jumpjack_rando::fuzzing::MemoryFile;
use serde_json::Value;

use crate::boot::{self, Platform};
use crate::devices::interrupt::Line;
use crate::devices::serial::{FIRST_PORT, LAST_PORT, SerialPort};
pub use crate::devices::virtio::fuzzing::{Kind, device};
use crate::devices::virtio::fuzzing::{restore, saved};
use crate::memory::FreshMemory;
use crate::{BootSource, Console, MachineConfig, MemoryMap, Snapshot};

const HEADER: usize = 32;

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
        memory: config.memory,
        topology: config.topology,
        devices: Vec::new(),
        root: None,
    };
    let mut memory = FreshMemory::new(&config).expect("it is small");
    boot::load(&source, &platform, &mut memory, &config.trace).is_ok()
}

/// A snapshot's state file. Its checksum and length are put right after a first try, since they
/// would stop nearly every input. Says whether every device took its state.
pub fn state_file(bytes: &[u8]) -> bool {
    let read = |bytes: &[u8]| Snapshot::read(&MemoryFile::new(bytes).path());
    let Ok(snapshot) =
        read(bytes).or_else(|_| read(&sealed(bytes.get(HEADER..).unwrap_or_default())))
    else {
        return false;
    };
    let mut console = Console::standard_streams().expect("they are open");
    console.output = std::fs::File::create("/dev/null")
        .expect("it is there")
        .into();
    if let Ok(serial) = SerialPort::new(Line::new(|_| {}), &console, Some(&snapshot.devices.serial))
    {
        (FIRST_PORT..=LAST_PORT).for_each(|port| serial.write(port, serial.read(port)));
    }
    let states = snapshot.devices.virtio.iter().take(Kind::ALL.len());
    states.fold(true, |so_far, state| so_far & restore(state))
}

/// Sound inputs for [`state_file`], made from a real one: for each device, one that has only that.
pub fn state_file_seeds(real: &[u8]) -> Vec<Vec<u8>> {
    let mut body: Value = serde_json::from_slice(&real[HEADER..]).expect("it is sound");
    body["vcpus"] = Value::Array(Vec::new());
    let with_device = |kind| {
        body["devices"]["virtio"] = serde_json::json!([saved(kind)]);
        sealed(body.to_string().as_bytes())
    };
    Kind::ALL
        .map(with_device)
        .into_iter()
        .chain([real.to_vec(), in_format_2(real)])
        .collect()
}

fn in_format_2(format_1: &[u8]) -> Vec<u8> {
    let (header, body) = format_1.split_at(HEADER);
    let mut bytes = [header, &64_u64.to_le_bytes(), &[0; 24], body].concat();
    bytes[16] = 2;
    bytes
}

fn sealed(body: &[u8]) -> Vec<u8> {
    let (checksum, length) = (crc32fast::hash(body), body.len() as u64);
    [
        &b"jumpjack state\r\n\x01\0\0\0"[..],
        &checksum.to_le_bytes(),
        &length.to_le_bytes(),
        body,
    ]
    .concat()
}
