//! Made-up hosts for tests. Each offers what KVM does on one kind of server, in the leaves and
//! registers that the monitor looks at.

use kvm_bindings::kvm_cpuid_entry2;

use super::Offer;
use super::leaves::set_registers;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Linux {
    /// Knows no AMX.
    V5_10,
    /// Without permission, offers the tiles' configuration but not their data.
    V6_1,
    /// Has shadow stacks, and AMD's first-level caches.
    V6_18,
}

#[derive(Debug, Clone, Copy)]
pub struct Processor {
    vendor: &'static [u8; 4],
    signature: u32,
    xcr0: u32,
    /// EBX, ECX and EDX of leaf 7, without the bits that depend on the kernel or are mitigations.
    instructions: [u32; 3],
    has_shadow_stacks: bool,
}

const TILES: u32 = 3 << 17;
pub const SKYLAKE: Processor = Processor {
    vendor: b"Genu",
    signature: 0x5_0654,
    xcr0: 0x2ff,
    instructions: [0xd19f_4fbb, 0xc, 0],
    has_shadow_stacks: false,
};
pub const CASCADE_LAKE: Processor = Processor {
    signature: 0x5_0657,
    instructions: [0xd19f_47ab, 0x80c, 0],
    ..SKYLAKE
};
pub const ICE_LAKE: Processor = Processor {
    signature: 0x6_06a6,
    xcr0: 0x2e7,
    instructions: [0xf1bf_07ab, 0x41_5f4e, 0x10],
    ..SKYLAKE
};
/// Granite Rapids differs in nothing that matters here.
pub const SAPPHIRE_RAPIDS: Processor = Processor {
    signature: 0x8_06f8,
    xcr0: 0x2e7 | TILES,
    has_shadow_stacks: true,
    ..ICE_LAKE
};
pub const MILAN: Processor = Processor {
    vendor: b"Auth",
    signature: 0xa0_0f11,
    xcr0: 0x207,
    instructions: [0x219c_05ab, 0x40_060c, 0x10],
    has_shadow_stacks: true,
};
pub const GENOA: Processor = Processor {
    signature: 0xa1_0f11,
    xcr0: 0x2e7,
    instructions: ICE_LAKE.instructions,
    ..MILAN
};
pub const AMD_L1_CACHES: [u32; 4] = [0xff40_ff40, 0xff40_ff40, 0x2008_0140, 0x2008_0140];

impl Processor {
    pub fn under(self, linux: Linux) -> Host {
        Host {
            processor: self,
            linux,
            permits_amx: true,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Host {
    processor: Processor,
    linux: Linux,
    pub permits_amx: bool,
}

/// Every processor under every kernel, with and without permission for AMX.
pub fn all() -> impl Iterator<Item = Host> {
    let processors = [
        SKYLAKE,
        CASCADE_LAKE,
        ICE_LAKE,
        SAPPHIRE_RAPIDS,
        MILAN,
        GENOA,
    ];
    let kernels = [Linux::V5_10, Linux::V6_1, Linux::V6_18];
    let hosts = (processors.into_iter()).flat_map(move |it| kernels.map(|linux| it.under(linux)));
    hosts.flat_map(|host| {
        [true, false].map(|permits_amx| Host {
            permits_amx,
            ..host
        })
    })
}

impl Host {
    pub fn is_amd(&self) -> bool {
        self.processor.vendor == b"Auth"
    }

    /// Whether KVM knows of it. A guest needs permission too.
    pub fn has_amx(&self) -> bool {
        self.processor.xcr0 & TILES != 0 && self.linux >= Linux::V6_1
    }

    pub fn has_shadow_stacks(&self) -> bool {
        self.processor.has_shadow_stacks && self.linux >= Linux::V6_18
    }

    pub fn offer(&self) -> Offer {
        let (amd, amx) = (self.is_amd(), self.has_amx());
        let bits = |condition: bool, bits: u32| if condition { bits } else { 0 };
        let tiles = match (amx, self.permits_amx, self.linux) {
            (true, true, _) => TILES,
            (true, false, Linux::V6_1) => 1 << 17,
            _ => 0,
        };
        let xcr0 = self.processor.xcr0 & !TILES | tiles;
        let l1_caches = AMD_L1_CACHES.map(|it| bits(amd, it));
        let offered_caches = l1_caches.map(|it| bits(self.linux >= Linux::V6_18, it));
        // WAITPKG came with AMX, and shadow stacks are bit 7.
        let leaf_7_ecx =
            bits(self.processor.xcr0 & TILES != 0, 1 << 5) | bits(self.has_shadow_stacks(), 1 << 7);
        let [ebx, ecx, edx] = self.processor.instructions;
        let leaf_7_edx = edx | 1 << 26 | 1 << 29 | bits(amx, 0x0340_0000);
        let signature = self.processor.signature;
        let vendor = u32::from_le_bytes(*self.processor.vendor);

        let mut leaves = vec![
            (0, 0, [0x1f, vendor, 0, 0]),
            (
                1,
                0,
                [signature, 0x800, 0x7600_0001 | bits(!amd, 0x8020), 0],
            ),
            (7, 0, [1, ebx, ecx | leaf_7_ecx, leaf_7_edx]),
            (7, 1, [1 << 5 | bits(amx, 1 << 21), 0, 0, bits(amx, 1 << 8)]),
            (0xa, 0, [bits(!amd, 0x0830_0802), 0, 0, 0]),
            (0xb, 0, [0; 4]),
            (0xd, 0, [xcr0, 0, 0, 0]),
            (0xd, 1, [0xf, 0, 0, 0]),
            (0x8000_0001, 0, [0, 0, 0x121 | bits(amd, 0x80_00c4), 0]),
            (0x8000_0005, 0, offered_caches),
            (0x8000_0008, 0, [0x302e, 0, 0, 0]),
        ];
        let components = (2..32).filter(|bit| xcr0 >> bit & 1 == 1);
        leaves.extend(components.map(|bit| (0xd, bit, [0x40, bit * 0x100, 0, 0])));
        if amx {
            leaves.extend([
                (0x1d, 0, [1, 0, 0, 0]),
                (0x1d, 1, [0x0400_2000, 0x8_0040, 0x10, 0]),
                (0x1e, 0, [0, 0x4010, 0, 0]),
            ]);
        }
        let entry = |(function, index, registers)| {
            let mut leaf = kvm_cpuid_entry2 {
                function,
                index,
                ..Default::default()
            };
            set_registers(&mut leaf, registers);
            leaf
        };
        Offer {
            leaves: leaves.into_iter().map(entry).collect(),
            has_deadline_timer: true,
            l1_caches,
        }
    }

    /// What `KVM_GET_MSR_INDEX_LIST` answers.
    pub fn listed_msrs(&self) -> Vec<u32> {
        let mut listed = vec![0xc000_0082, 0x10, 0x48, 0x4b56_4d01, 0x6e0, 0x10a];
        listed.extend([0x4000_0000, 0x480]);
        if self.has_amx() {
            listed.extend([0x1c4, 0x1c5]);
        }
        if self.has_shadow_stacks() {
            listed.extend([0xda0, 0x6a0, 0x6a2].into_iter().chain(0x6a4..=0x6a8));
        }
        listed
    }
}
