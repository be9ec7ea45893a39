//! A kernel's own bzImage loader randomizes it under QEMU, which stops at the kernel's entry. What is
//! then in memory must be what we load for the same slide.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use goblin::elf::{Elf, program_header::PT_LOAD};
use jumpjack_rando::{Kernel, Layout, MIB, PhysAddr, SLOT_SIZE, Slide};
use jumpjack_tests::{Stage, debian_kernel, kernel};

use crate::{assert_same, load, size};

const RAM_MIB: u64 = 256;
const LINK_ADDRESS: u64 = 16 * MIB;

/// QEMU, spoken to in gdb's remote protocol. Its RAM is the file `ram` on the stage.
struct Qemu {
    process: Child,
    link: BufReader<UnixStream>,
}

impl Qemu {
    fn start(stage: &Stage, bzimage: &Path) -> Self {
        let name = stage.folder().file_name().unwrap().to_str().unwrap();
        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        let process = Command::new("qemu-system-x86_64")
            .args([
                "-accel",
                "tcg",
                "-nodefaults",
                "-display",
                "none",
                "-no-reboot",
                "-S",
                "-machine",
                "pc,memory-backend=ram",
            ])
            .args([
                "-object",
                &format!("memory-backend-file,id=ram,size={RAM_MIB}M,mem-path=ram,share=on"),
            ])
            .args([
                "-chardev",
                &format!("socket,id=gdb,abstract=on,path={name}"),
                "-gdb",
                "chardev:gdb",
                "-kernel",
            ])
            .arg(bzimage)
            .current_dir(stage.folder())
            .stdin(Stdio::null())
            .spawn()
            .expect("qemu-system-x86_64 starts; scripts/setup installs it");
        let listener = socket2::Socket::from(listener);
        listener
            .set_read_timeout(Some(Duration::from_secs(600)))
            .unwrap();
        let link = UnixStream::from(listener.accept().unwrap().0);
        link.set_read_timeout(Some(Duration::from_secs(600)))
            .unwrap();
        Self {
            process,
            link: BufReader::new(link),
        }
    }

    fn ask(&mut self, request: &str) -> String {
        let checksum = request.bytes().fold(0, u8::wrapping_add);
        write!(self.link.get_mut(), "+${request}#{checksum:02x}").unwrap();
        let mut answer = Vec::new();
        self.link.skip_until(b'$').unwrap();
        self.link.read_until(b'#', &mut answer).unwrap();
        self.link.read_exact(&mut [0; 2]).unwrap();
        String::from_utf8(answer)
            .unwrap()
            .trim_end_matches('#')
            .to_owned()
    }

    /// Runs to a breakpoint, removes it, and returns its address.
    fn run(&mut self) -> u64 {
        assert!(
            self.ask("c").starts_with("T05"),
            "the loader never reached the kernel"
        );
        // The instruction pointer follows the 16 general registers.
        let address = u64::from_str_radix(&self.ask("g")[16 * 16..17 * 16], 16)
            .unwrap()
            .swap_bytes();
        assert_eq!(self.ask(&format!("z1,{address:x},1")), "OK");
        address
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns the physical base that the loader chose, and the memory from there on.
fn run_loader(stage: &Stage, bzimage: &Path, entry: u64, first_code: &[u8]) -> (u64, Vec<u8>) {
    let mut qemu = Qemu::start(stage, bzimage);
    for base in (0..RAM_MIB * MIB).step_by(size(SLOT_SIZE)).skip(1) {
        assert_eq!(qemu.ask(&format!("Z1,{:x},1", base + entry)), "OK");
    }
    loop {
        // The loader's own code may pass one of these addresses first.
        let base = qemu.run() - entry;
        let memory = std::fs::read(stage.path("ram"))
            .unwrap()
            .split_off(size(base));
        if memory[size(entry)..].starts_with(first_code) {
            return (base, memory);
        }
    }
}

fn assert_we_load_what_it_does(stage: &Stage, bzimage: &Path, prepared: &Path) {
    let (kernel, file) = (
        Kernel::open(prepared).unwrap(),
        std::fs::read(prepared).unwrap(),
    );
    let ours = |slide, base| {
        load(
            &kernel,
            &Layout::unshuffled(&kernel, Slide(slide), PhysAddr(base)).unwrap(),
        )
    };
    let (elf, linked) = (Elf::parse(&file).unwrap(), ours(0, LINK_ADDRESS));
    let entry = elf.entry - LINK_ADDRESS;
    let word = |bytes: &[u8], at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap());
    // The first `mov $address, %rdi` in the text shows the slide.
    let witness = linked
        .windows(7)
        .position(|code| matches!(code, [0x48, 0xc7, 0xc7, _, _, _, 0x81..=0x83]))
        .unwrap()
        + 3;

    let mut runs = (0..4).map(|_| run_loader(stage, bzimage, entry, &linked[size(entry)..][..8]));
    let (base, theirs) = runs
        .find(|(_, theirs)| word(theirs, witness) != word(&linked, witness))
        .expect("a slide other than 0");
    let ours = ours(word(&theirs, witness) - word(&linked, witness), base);
    for segment in elf
        .program_headers
        .iter()
        .filter(|header| header.p_type == PT_LOAD)
    {
        let bytes = size(segment.p_paddr - LINK_ADDRESS)
            ..size(segment.p_paddr - LINK_ADDRESS + segment.p_filesz);
        assert_same(
            &ours[bytes.clone()],
            &theirs[bytes],
            &format!("the segment at {:#x}", segment.p_paddr),
        );
    }
}

#[test]
fn microvm_is_loaded_as_its_own_loader_would() {
    let prepared = kernel("microvm");
    Stage::here(|stage| {
        assert_we_load_what_it_does(
            stage,
            &prepared.with_file_name("arch/x86/boot/bzImage"),
            &prepared,
        )
    });
}

#[test]
fn debians_kernels_are_loaded_as_their_own_loaders_would() {
    for series in ["6.1", "6.12", "6.18", "7.3"] {
        Stage::here(|stage| {
            stage.link("vmlinuz", debian_kernel(series).join("vmlinuz"));
            stage.jumpjack(&["kernel", "prepare", "vmlinuz"]);
            assert_we_load_what_it_does(
                stage,
                &stage.path("vmlinuz"),
                &stage.path("vmlinuz.prepared"),
            );
        });
    }
}
