//! A guest of a few instructions, which obeys keys on its console. On Ctrl-Alt-Del it counts and reboots.

use std::io::Write;

use jumpjack_rando::sample::Sample;

use crate::Monitor;

/// Resets the machine.
pub const REBOOT: u8 = b'r';
/// Faults with no handler.
pub const TRIPLE_FAULT: u8 = b'f';
/// Prints two counters, `a1`, `b2` and so on: one from a register, and one from memory.
const COUNT: u8 = b'c';
/// Writes to the boot timer, and counts.
pub const REPORT_BOOT: u8 = b't';
/// Sets up each of the first eight MMIO devices, with up to three empty queues, and counts.
pub const START_DRIVER: u8 = b'd';

const CODE_BYTES: usize = 512;

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl TINY_GUEST",
    "TINY_GUEST:",
    // Map the 2 MiB at 3 GiB, where the devices are, through a page directory at 2 MiB.
    "   mov dword ptr [0x200000], 0xc0000083",
    "   mov rax, cr3",
    "   mov rax, [rax]",
    "   and rax, -4096",
    "   mov dword ptr [rax + 3 * 8], 0x200003",
    "   mov esi, 0xc0000000",
    // Input is held back until the serial port's receive interrupt is on.
    "   mov dx, 0x3f9",
    "   mov al, 1",
    "   out dx, al",
    "   xor ebx, ebx",
    "   xor edi, edi",
    ".Lwait:",
    "   test edi, edi",
    "   jnz .Lreboot",
    "   mov dx, 0x3f8",
    "   in al, 0x64",
    "   and eax, 1", // The keyboard has something
    "   mov edi, eax",
    "   jnz .Lcount",
    "   mov dx, 0x3fd",
    "   in al, dx",
    "   test al, 1",
    "   jz .Lwait",
    "   mov dx, 0x3f8",
    "   in al, dx",
    "   cmp al, {reboot}",
    "   je .Lreboot",
    "   cmp al, {triple_fault}",
    "   je .Lfault",
    "   cmp al, {start_driver}",
    "   je .Ldriver",
    "   cmp al, {report_boot}",
    "   jne .Lcount",
    "   mov byte ptr [rsi], 123",
    ".Lcount:",
    "   lea eax, [rbx + 'a']",
    "   out dx, al",
    "   inc ebx",
    "   inc byte ptr [0x300000]",
    "   mov al, [0x300000]",
    "   add al, '0'",
    "   out dx, al",
    "   jmp .Lwait",
    ".Lreboot:",
    "   mov al, 0xfe",
    "   out 0x64, al",
    "   hlt",
    ".Lfault:",
    "   ud2",
    ".Ldriver:",
    "   mov eax, 0x400000",
    ".Ldevice:",
    "   mov dword ptr [rsi + 0x1070], 1",  // Status: acknowledged
    "   mov dword ptr [rsi + 0x1070], 3",  // Status: driver
    "   cmp esi, 0xc0000000",
    "   jne .Lversion",
    "   mov dword ptr [rsi + 0x1020], 2",  // The first one's features: a balloon's statistics
    ".Lversion:",
    "   mov dword ptr [rsi + 0x1024], 1",
    "   mov dword ptr [rsi + 0x1020], 1",  // Features: version 1
    "   mov dword ptr [rsi + 0x1070], 11", // Status: features agreed
    "   xor ecx, ecx",
    ".Lqueue:",
    "   mov [rsi + 0x1030], ecx",
    "   mov dword ptr [rsi + 0x1038], 2", // Its size
    ".irp ring, 0x1080, 0x1090, 0x10a0",
    "   mov [rsi + \\ring], eax",
    "   add eax, 0x100",
    ".endr",
    "   mov dword ptr [rsi + 0x1044], 1", // It is ready
    "   inc ecx",
    "   cmp ecx, 3",
    "   jne .Lqueue",
    "   mov dword ptr [rsi + 0x1070], 15", // Status: running
    "   add esi, 0x1000",
    "   cmp esi, 0xc0008000",
    "   jne .Ldevice",
    "   mov esi, 0xc0000000",
    "   jmp .Lcount",
    ".org TINY_GUEST + {bytes}",
    ".popsection",
    reboot = const REBOOT,
    triple_fault = const TRIPLE_FAULT,
    report_boot = const REPORT_BOOT,
    start_driver = const START_DRIVER,
    bytes = const CODE_BYTES,
);

// SAFETY: it is defined above, with this size, and never written.
unsafe extern "C" {
    safe static TINY_GUEST: [u8; CODE_BYTES];
}

/// It, as a prepared kernel.
pub fn kernel() -> Vec<u8> {
    Sample::with_code(&TINY_GUEST).prepared()
}

/// Sends a key to its console.
pub fn press(monitor: &mut Monitor, key: u8) {
    let keyboard = monitor.running.child.stdin.as_mut().expect("it is a pipe");
    keyboard.write_all(&[key]).expect("the monitor reads it");
}

/// Presses a key that counts, and returns what the guest prints for it.
pub fn order(monitor: &mut Monitor, key: u8) -> String {
    let before = monitor.outcome().console.len();
    press(monitor, key);
    let outcome = monitor
        .running
        .until(|outcome| outcome.console.len() >= before + 2);
    outcome.console[before..].to_owned()
}

/// Has it count once.
pub fn count(monitor: &mut Monitor) -> String {
    order(monitor, COUNT)
}
