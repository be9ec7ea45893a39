//! A guest that does as it is told. The test reads and writes its RAM through the monitor's memory,
//! and leaves it lists of registers to touch.

use std::os::unix::fs::FileExt;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::small::{fully_equipped, halting, on_network};
use jumpjack_tests::{Guest, Monitor, Stage, Transport, eventually};

use crate::memory::ProcessMemory;

/// How many orders there are, until all are done.
const PENDING: u64 = 0x30_0000;
const ORDERS: u64 = PENDING + 16;
const CODE_BYTES: usize = 384;

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl PUPPET",
    "PUPPET:",
    // Map the 2 MiB at 3 GiB, where the devices are, through a page directory at 2 MiB.
    "   mov dword ptr [0x200000], 0xc0000083",
    "   mov rax, cr3",
    "   mov rax, [rax]",
    "   and rax, -4096",
    "   mov dword ptr [rax + 3 * 8], 0x200003",
    "2: mov ebx, [{pending}]",
    "   test ebx, ebx",
    "   jz 2b",
    "   mov esi, {orders}",
    "3: mov ecx, [rsi + 4]",
    "   mov edx, [rsi + 8]",
    "   mov eax, [rsi + 12]",
    "4: cmp dword ptr [rsi], {write}",
    "   jne 5f",
    "   mov [rdx], eax",
    "5: cmp dword ptr [rsi], {write_byte}",
    "   jne 5f",
    "   mov [rdx], al",
    "5: cmp dword ptr [rsi], {read}",
    "   jne 5f",
    "   mov eax, [rdx]",
    "5: cmp dword ptr [rsi], {output}",
    "   jne 5f",
    "   out dx, al",
    "5: cmp dword ptr [rsi], {input}",
    "   jne 5f",
    "   in al, dx",
    "5: cmp dword ptr [rsi], {write_word}",
    "   jne 5f",
    "   mov [rdx], ax",
    "5: cmp dword ptr [rsi], {read_byte}",
    "   jne 5f",
    "   movzx eax, byte ptr [rdx]",
    "5: cmp dword ptr [rsi], {output_dword}",
    "   jne 5f",
    "   out dx, eax",
    "5: cmp dword ptr [rsi], {input_dword}",
    "   jne 5f",
    "   in eax, dx",
    "5: dec ecx",
    "   jnz 4b",
    "   add esi, 16",
    "   dec ebx",
    "   jnz 3b",
    "   mov [{pending} + 4], eax",
    "   mov [{pending}], ebx",
    "   jmp 2b",
    ".org PUPPET + {bytes}",
    ".popsection",
    pending = const PENDING,
    orders = const ORDERS,
    write = const Access::Write as u32,
    write_byte = const Access::WriteByte as u32,
    read = const Access::Read as u32,
    output = const Access::Output as u32,
    input = const Access::Input as u32,
    write_word = const Access::WriteWord as u32,
    read_byte = const Access::ReadByte as u32,
    output_dword = const Access::OutputDword as u32,
    input_dword = const Access::InputDword as u32,
    bytes = const CODE_BYTES,
);

// SAFETY: it is defined above, with this size, and never written.
unsafe extern "C" {
    safe static PUPPET: [u8; CODE_BYTES];
}

#[derive(Clone, Copy)]
pub enum Access {
    Write,
    WriteByte,
    Read,
    /// Of a byte to a port.
    Output,
    Input,
    WriteWord,
    ReadByte,
    OutputDword,
    InputDword,
}

#[derive(Clone, Copy)]
pub struct Order([u32; 4]);

impl Access {
    pub fn at(self, address: u32, value: u32) -> Order {
        self.repeated(1, address, value)
    }

    pub fn repeated(self, times: u32, address: u32, value: u32) -> Order {
        Order([self as u32, times, address, value])
    }
}

pub struct Puppet<'a> {
    pub monitor: Monitor<'a>,
    pub transport: Transport,
    memory: ProcessMemory,
    ram: u64,
}

/// Calls `body` with a puppet that has one of each device.
pub fn with_puppet(body: impl FnOnce(&Stage, &mut Puppet)) {
    with_puppet_on(Transport::Mmio, body);
}

pub fn with_puppet_on(transport: Transport, body: impl FnOnce(&Stage, &mut Puppet)) {
    on_network(|stage| {
        body(
            stage,
            &mut Puppet::start(stage, |guest| fully_equipped(guest).on(transport)),
        )
    });
}

impl<'a> Puppet<'a> {
    pub fn start(stage: &'a Stage, describe: impl FnOnce(Guest<'a>) -> Guest<'a>) -> Self {
        stage.write("puppet", Sample::with_code(&PUPPET).prepared());
        let guest = describe(halting(stage).boot("kernel_image_path", "puppet"));
        let monitor = guest.configure();
        monitor.keep_metrics();
        monitor.api.action("InstanceStart").done();
        let memory = ProcessMemory::of(monitor.pid());
        Self {
            ram: memory.guest_ram(),
            transport: guest.transport,
            monitor,
            memory,
        }
    }

    pub fn store(&self, address: u64, bytes: &[u8]) {
        let file = &self.memory.file;
        file.write_all_at(bytes, self.ram + address).unwrap();
    }

    pub fn load(&self, address: u64, length: usize) -> Vec<u8> {
        self.memory.read(self.ram + address, length)
    }

    pub fn word(&self, address: u64) -> u32 {
        u32::from_le_bytes(self.load(address, 4).try_into().unwrap())
    }

    pub fn begin(&self, orders: &[Order]) {
        let words = orders.iter().flat_map(|order| order.0);
        self.store(
            ORDERS,
            &words.flat_map(u32::to_le_bytes).collect::<Vec<_>>(),
        );
        // The kernel may copy a count a byte at a time, so the guest must not be watching.
        let count = u32::try_from(orders.len()).unwrap();
        if let Ok(count) = u8::try_from(count) {
            return self.store(PENDING, &[count]);
        }
        self.monitor.api.pause();
        self.store(PENDING, &count.to_le_bytes());
        self.monitor.api.resume();
    }

    pub fn is_done(&self) -> bool {
        self.word(PENDING) == 0
    }

    /// Gives what the last order read.
    #[track_caller]
    pub fn run(&self, orders: &[Order]) -> u32 {
        self.begin(orders);
        soon("the guest has obeyed", || self.is_done());
        self.word(PENDING + 4)
    }

    /// Asserts that the guest and the API both still answer, and gives the log.
    #[track_caller]
    pub fn assert_well(&mut self) -> String {
        assert_eq!(self.run(&[Access::Write.at(0x50_0000, 7)]), 7);
        assert_eq!(self.monitor.api.get("/").ok()["state"], "Running");
        self.monitor.outcome().log
    }
}

/// [`eventually`], for a condition.
#[track_caller]
pub fn soon(what: &str, mut has_happened: impl FnMut() -> bool) {
    eventually(what, || has_happened().then_some(()));
}
