//! The CPUID bits that static templates change, under their names in Intel's and AMD's manuals.

use super::amx::XSAVE_COMPONENTS;
use super::leaves::{ADDRESS_SIZES, EXTENDED_FEATURES, FEATURES, STRUCTURED_FEATURES};

pub(super) const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// One bit of CPUID.
#[derive(Clone, Copy)]
pub(super) struct Feature {
    pub leaf: u32,
    pub subleaf: u32,
    pub register: usize,
    pub bit: u8,
}

macro_rules! features {
    ($($leaf:ident[$subleaf:literal].$register:ident { $($name:ident = $bit:literal,)+ })+) => {
        $($(pub(super) const $name: Feature = Feature {
            leaf: $leaf,
            subleaf: $subleaf,
            register: $register,
            bit: $bit,
        };)+)+
    };
}

features! {
    FEATURES[0].ECX {
        DTES64 = 2, MONITOR = 3, DS_CPL = 4, VMX = 5, SMX = 6, EIST = 7, TM2 = 8, CNXT_ID = 10,
        SDBG = 11, FMA = 12, XTPR = 14, PDCM = 15, DCA = 18, MOVBE = 22,
    }
    FEATURES[0].EDX {
        MCE = 7, MTRR = 12, PSN = 18, DS = 21, ACPI = 22, SELF_SNOOP = 27, TM = 29, IA64 = 30,
        PBE = 31,
    }
    STRUCTURED_FEATURES[0].EBX {
        SGX = 2, BMI1 = 3, HLE = 4, AVX2 = 5, BMI2 = 8, ERMS = 9, INVPCID = 10, RTM = 11,
        RDT_M = 12, MPX = 14, RDT_A = 15, AVX512F = 16, AVX512DQ = 17, RDSEED = 18, ADX = 19,
        AVX512_IFMA = 21, PCOMMIT = 22, CLFLUSHOPT = 23, CLWB = 24, INTEL_PT = 25, AVX512PF = 26,
        AVX512ER = 27, AVX512CD = 28, SHA = 29, AVX512BW = 30, AVX512VL = 31,
    }
    STRUCTURED_FEATURES[0].ECX {
        AVX512_VBMI = 1, UMIP = 2, PKU = 3, OSPKE = 4, AVX512_VBMI2 = 6, GFNI = 8, VAES = 9,
        VPCLMULQDQ = 10, AVX512_VNNI = 11, AVX512_BITALG = 12, AVX512_VPOPCNTDQ = 14, LA57 = 16,
        RDPID = 22, SGX_LC = 30,
    }
    STRUCTURED_FEATURES[0].EDX {
        AVX512_4VNNIW = 2, AVX512_4FMAPS = 3, FSRM = 4, AVX512_VP2INTERSECT = 8,
    }
    XSAVE_COMPONENTS[0].EAX {
        BNDREGS = 3, BNDCSR = 4, OPMASK = 5, ZMM_HI256 = 6, HI16_ZMM = 7, PKRU = 9,
    }
    XSAVE_COMPONENTS[1].EAX {
        XSAVEC = 1, XGETBV1 = 2, XSAVES = 3,
    }
    EXTENDED_FEATURES[0].ECX {
        SVM = 2, LZCNT = 5, SSE4A = 6, MISALIGN_SSE = 7, PREFETCHW = 8, MONITORX = 29,
    }
    EXTENDED_FEATURES[0].EDX {
        MMX_EXT = 22, AMD_MMX = 23, AMD_FXSR = 24, FFXSR = 25, PAGE_1GB = 26,
    }
    ADDRESS_SIZES[0].EBX {
        CLZERO = 0, RSTR_FP_ERR_PTRS = 2, WBNOINVD = 9, IBRS_PREFERRED = 18, IBRS_SAME_MODE = 19,
        NO_EFER_LMSLE = 20,
    }
}

/// The register in which a processor says which side channels it lacks, and which defences it has.
pub(super) mod arch_capabilities {
    pub const INDEX: u32 = 0x10a;

    pub const RDCL_NO: u64 = 1;
    pub const IBRS_ALL: u64 = 1 << 1;
    pub const RSBA: u64 = 1 << 2;
    pub const SKIP_L1DFL_VMENTRY: u64 = 1 << 3;
    pub const SSB_NO: u64 = 1 << 4;
    pub const MDS_NO: u64 = 1 << 5;
    pub const IF_PSCHANGE_MC_NO: u64 = 1 << 6;
    pub const TSX_CTRL: u64 = 1 << 7;
    pub const TAA_NO: u64 = 1 << 8;
    pub const MISC_PACKAGE_CTLS: u64 = 1 << 10;
    pub const ENERGY_FILTERING_CTL: u64 = 1 << 11;
    pub const SBDR_SSDP_NO: u64 = 1 << 13;
    pub const FBSDP_NO: u64 = 1 << 14;
    pub const PSDP_NO: u64 = 1 << 15;
    pub const FB_CLEAR: u64 = 1 << 17;
    pub const RRSBA: u64 = 1 << 19;
    pub const PBRSB_NO: u64 = 1 << 24;
    pub const GDS_NO: u64 = 1 << 26;
    pub const RFDS_NO: u64 = 1 << 27;
    pub const RFDS_CLEAR: u64 = 1 << 28;
}
