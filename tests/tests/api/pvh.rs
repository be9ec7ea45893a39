//! Kernels that have only a PVH entry.

use jumpjack_rando::sample::pvh_kernel;
use jumpjack_tests::{Guest, Stage};

use crate::{halting, on_stage};

const ADDRESS: u64 = 0x10_0000;
const CODE_BYTES: usize = 64;

// It prints the start information's magic, the first module and the command line, and reboots.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl PVH_GUEST",
    "PVH_GUEST:",
    ".code32",
    "   mov dx, 0x3f8",
    "   mov esi, ebx",
    "   mov ecx, 4",
    "   rep outsb",
    "   mov eax, [ebx + 16]",
    "   mov esi, [eax]",
    "   mov ecx, [eax + 8]",
    "   rep outsb",
    "   mov esi, [ebx + 24]",
    "   mov cl, 5",
    "   rep outsb",
    "   mov al, 0xfe",
    "   out 0x64, al",
    "   hlt",
    ".code64",
    ".org PVH_GUEST + {bytes}",
    ".popsection",
    bytes = const CODE_BYTES,
);

// SAFETY: it is defined above, with this size, and never written.
unsafe extern "C" {
    safe static PVH_GUEST: [u8; CODE_BYTES];
}

fn guest(stage: &Stage, kernel: Vec<u8>) -> Guest<'_> {
    stage.write("kernel", kernel);
    stage.write("initrd", " module ");
    halting(stage)
        .boot("initrd_path", "initrd")
        .boot("boot_args", "words")
}

#[test]
fn it_is_entered_in_32_bit_mode_and_finds_its_module_and_command_line() {
    on_stage(|stage| {
        for elf_entry in [0xffff_ffff_8010_0000, ADDRESS] {
            let outcome = guest(stage, pvh_kernel(&PVH_GUEST, elf_entry, ADDRESS, 0x10_0000)).run();
            assert_eq!(outcome.console, "x\u{fffd}n3 module words", "{outcome}");
            assert!(outcome.status == Some(0) && outcome.log.contains("not randomized"));
        }
    });
}

#[test]
fn one_that_cannot_run_as_asked_is_refused_with_the_cause() {
    on_stage(|stage| {
        for (address, entry, mode, cause) in [
            (ADDRESS, 0x10_0000, "kaslr", "only by PVH"),
            (ADDRESS, 0x20_0000, "auto", "its PVH entry"),
            (0x7000, 0x7000, "auto", "does not fit"),
            (0x800_0000, 0x800_0000, "auto", "does not fit"),
        ] {
            let outcome = guest(stage, pvh_kernel(&PVH_GUEST, 0, address, entry))
                .boot("randomization", mode)
                .run();
            assert!(
                outcome.status == Some(1) && outcome.log.contains(cause),
                "{outcome}"
            );
        }
    });
}
