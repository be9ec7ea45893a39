//! The CPU templates that have names. Each makes a few kinds of server look like one older kind.
//!
//! Fleets rely on the exact bits, so a template keeps even its gaps: C3 shows Ice Lake's GFNI.

use jumpjack_error::{Error, ErrorKind, Result};
use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use super::amx::XSAVE_COMPONENTS;
use super::features::*;
use super::leaves::{FEATURES, STRUCTURED_FEATURES};
use super::{BitChange, CpuTemplate, LeafChange};

/// A template that is built in, and that only some hosts can use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StaticTemplate {
    /// Ivy Bridge, as in EC2's C3 instances.
    C3,
    /// Haswell, as in EC2's T2 instances.
    T2,
    /// T2, with Skylake's side channels, so that a snapshot can move there from Cascade Lake.
    T2S,
    /// T2, with what Cascade Lake can say of its side channels.
    T2CL,
    /// The instructions of T2CL, on AMD.
    T2A,
}

/// A kind of server processor.
struct Model {
    name: &'static str,
    /// EBX of leaf 0.
    vendor: [u8; 4],
    /// The stepping counts, since it alone tells Skylake from Cascade Lake.
    signature: u32,
}

const fn model(name: &'static str, vendor: [u8; 4], signature: u32) -> Model {
    Model {
        name,
        vendor,
        signature,
    }
}

const SKYLAKE: Model = model("Intel Skylake", *b"Genu", 0x5_0654);
const CASCADE_LAKE: Model = model("Intel Cascade Lake", *b"Genu", 0x5_0657);
const ICE_LAKE: Model = model("Intel Ice Lake", *b"Genu", 0x6_06a6);
const MILAN: Model = model("AMD Milan", *b"Auth", 0xa0_0f11);

/// The family, model, stepping and type, in EAX of leaf 1.
const SIGNATURE: u32 = 0x0fff_3fff;
const IVY_BRIDGE_SIGNATURE: u32 = 0x3_06e4;
const HASWELL_SIGNATURE: u32 = 0x3_06f2;

type Features = &'static [Feature];

/// Power, heat, tracing and the sharing of caches are the host's to manage.
const HOST_CONTROLS: Features = &[
    DTES64, MONITOR, DS_CPL, VMX, TM2, CNXT_ID, SDBG, XTPR, PDCM, PSN, DS, ACPI, SELF_SNOOP, TM,
    PBE, RDT_M, RDT_A, INTEL_PT,
];
/// The instances that the templates imitate show none of these.
const WITHHELD: Features = &[HLE, RTM, PAGE_1GB];
/// What came with Broadwell, Skylake and later.
const AFTER_HASWELL: Features = &[
    RDSEED, ADX, PREFETCHW, CLFLUSHOPT, CLWB, SHA, SGX, SGX_LC, UMIP, LA57, RDPID, XSAVEC, XGETBV1,
    XSAVES,
];
/// Each goes with its XSAVE components, or a snapshot would hold state that an older host lacks.
const WITH_NEWER_STATE: Features = &[
    MPX, BNDREGS, BNDCSR, PKU, OSPKE, PKRU, AVX512F, OPMASK, ZMM_HI256, HI16_ZMM,
];
const AVX512_EXTENSIONS: Features = &[
    AVX512DQ,
    AVX512_IFMA,
    AVX512PF,
    AVX512ER,
    AVX512CD,
    AVX512BW,
    AVX512VL,
    AVX512_VBMI,
    AVX512_VNNI,
    AVX512_VPOPCNTDQ,
    AVX512_4VNNIW,
    AVX512_4FMAPS,
];
const HIDDEN_BY_ALL: [Features; 5] = [
    HOST_CONTROLS,
    WITHHELD,
    AFTER_HASWELL,
    WITH_NEWER_STATE,
    AVX512_EXTENSIONS,
];
/// KVM emulates both on any host.
const SHOWN_BY_ALL: Features = &[MCE, MTRR];

const SINCE_HASWELL: Features = &[FMA, MOVBE, BMI1, BMI2, AVX2, INVPCID, LZCNT];
/// More that is the host's to manage, and the bits of processors that no template runs on.
const NEVER_IN_T2: Features = &[SMX, EIST, DCA, MONITORX, IA64, PCOMMIT];
const SINCE_ICE_LAKE: Features = &[
    AVX512_VBMI2,
    AVX512_BITALG,
    AVX512_VP2INTERSECT,
    GFNI,
    VAES,
    VPCLMULQDQ,
    FSRM,
    WBNOINVD,
];
/// T2CL and T2A show the same instructions, so neither has those that Intel lacks.
const AMD_INSTRUCTIONS: Features = &[SSE4A, MISALIGN_SSE, MMX_EXT, FFXSR];
/// AMD repeats these two bits of leaf 1, and Intel does not.
const AMD_REPEATS: Features = &[AMD_MMX, AMD_FXSR];
/// Milan is like this whether or not KVM says so, and a guest cannot tell from Haswell's signature.
const TRUE_OF_MILAN: Features = &[
    RSTR_FP_ERR_PTRS,
    IBRS_PREFERRED,
    IBRS_SAME_MODE,
    NO_EFER_LMSLE,
];

/// What holds for both Skylake and Cascade Lake, given current microcode. A guest that boots on
/// either then turns on the defences that it needs on both.
const SKYLAKE_CAPABILITIES: BitChange = {
    use arch_capabilities::*;
    let weaknesses = RSBA | RRSBA;
    let immunities = SKIP_L1DFL_VMENTRY | IF_PSCHANGE_MC_NO | GDS_NO | RFDS_NO;
    BitChange {
        mask: u64::MAX,
        value: weaknesses | immunities | FB_CLEAR | MISC_PACKAGE_CTLS | ENERGY_FILTERING_CTL,
    }
};

/// The host's own answers pass, so that a guest has just the defences that it needs there.
const CASCADE_LAKE_CAPABILITIES: BitChange = {
    use arch_capabilities::*;
    let branches = IBRS_ALL | RSBA | RRSBA | PBRSB_NO;
    let buffers = MDS_NO | TAA_NO | TSX_CTRL | SBDR_SSDP_NO | FBSDP_NO | PSDP_NO | FB_CLEAR;
    let registers = GDS_NO | RFDS_NO | RFDS_CLEAR;
    let memory = RDCL_NO | SKIP_L1DFL_VMENTRY | SSB_NO | IF_PSCHANGE_MC_NO;
    BitChange {
        mask: !(branches | buffers | registers | memory),
        value: 0,
    }
};

impl StaticTemplate {
    /// Elsewhere it would show features that it has no name for, or promise what the host lacks.
    fn models(self) -> &'static [Model] {
        match self {
            Self::C3 | Self::T2 => &[SKYLAKE, CASCADE_LAKE, ICE_LAKE],
            Self::T2S => &[SKYLAKE, CASCADE_LAKE],
            Self::T2CL => &[CASCADE_LAKE, ICE_LAKE],
            Self::T2A => &[MILAN],
        }
    }

    /// Fails unless it is made for the host that offers `leaves`.
    pub(super) fn check_host(self, leaves: &[kvm_cpuid_entry2]) -> Result<()> {
        let leaf = |function| leaves.iter().find(|leaf| leaf.function == function);
        let vendor = leaf(0).map_or(0, |leaf| leaf.ebx).to_le_bytes();
        let signature = leaf(FEATURES).map_or(0, |leaf| leaf.eax & SIGNATURE);
        let models = self.models();
        if (models.iter()).any(|model| (model.vendor, model.signature) == (vendor, signature)) {
            return Ok(());
        }
        let host = match models.iter().any(|model| model.vendor == vendor) {
            true => format!("another model, with the signature {signature:#x}"),
            false => "another maker's".into(),
        };
        let names: Vec<_> = models.iter().map(|model| model.name).collect();
        let names = names.join(" or ");
        Err(Error::new(format!(
            "the cpu_template {self:?} is for {names}, and this host's processor is {host}"
        ))
        .with_kind(ErrorKind::Unsupported)
        .help("set cpu_template to \"None\", or give cpu-config a template for this host"))
    }
}

impl From<StaticTemplate> for CpuTemplate {
    fn from(name: StaticTemplate) -> Self {
        let mut template = Self {
            name: Some(name),
            ..Self::default()
        };
        template.hide(&HIDDEN_BY_ALL);
        template.show(SHOWN_BY_ALL);
        if name == StaticTemplate::C3 {
            template.sign(IVY_BRIDGE_SIGNATURE);
            template.hide(&[SINCE_HASWELL]);
        } else {
            template.sign(HASWELL_SIGNATURE);
            template.hide(&[NEVER_IN_T2, SINCE_ICE_LAKE]);
            // It only says that `rep movsb` is quick, so a host without it can claim it too.
            template.show(&[ERMS]);
        }
        match name {
            StaticTemplate::C3 | StaticTemplate::T2 => {}
            StaticTemplate::T2S => {
                template.msrs = vec![(arch_capabilities::INDEX, SKYLAKE_CAPABILITIES)];
            }
            StaticTemplate::T2CL => {
                template.hide(&[AMD_INSTRUCTIONS, AMD_REPEATS]);
                template.msrs = vec![(arch_capabilities::INDEX, CASCADE_LAKE_CAPABILITIES)];
            }
            StaticTemplate::T2A => {
                template.hide(&[AMD_INSTRUCTIONS, &[CLZERO, SVM]]);
                template.show(TRUE_OF_MILAN);
            }
        }
        template
    }
}

impl CpuTemplate {
    fn sign(&mut self, signature: u32) {
        self.leaf(FEATURES, 0).registers[EAX] = BitChange {
            mask: SIGNATURE.into(),
            value: signature.into(),
        };
    }

    fn hide(&mut self, groups: &[Features]) {
        for feature in groups.iter().copied().flatten() {
            self.set(feature, false);
        }
    }

    fn show(&mut self, features: Features) {
        for feature in features {
            self.set(feature, true);
        }
    }

    fn set(&mut self, feature: &Feature, is_shown: bool) {
        let change = &mut self.leaf(feature.leaf, feature.subleaf).registers[feature.register];
        change.mask |= 1 << feature.bit;
        change.value |= u64::from(is_shown) << feature.bit;
    }

    fn leaf(&mut self, leaf: u32, subleaf: u32) -> &mut LeafChange {
        let is_it = |change: &LeafChange| (change.leaf, change.subleaf) == (leaf, subleaf);
        let place = self.leaves.iter().position(is_it).unwrap_or_else(|| {
            self.leaves.push(LeafChange {
                leaf,
                subleaf,
                flags: match leaf {
                    STRUCTURED_FEATURES | XSAVE_COMPONENTS => KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                    _ => 0,
                },
                registers: Default::default(),
            });
            self.leaves.len() - 1
        });
        &mut self.leaves[place]
    }
}

#[cfg(test)]
mod tests {
    use super::StaticTemplate::{C3, T2, T2A, T2CL, T2S};
    use super::*;
    use crate::MachineConfig;
    use crate::arch::cpu::CpuModel;
    use crate::arch::cpu::hosts::{self, Host, Linux, Processor};

    const ALL: [StaticTemplate; 5] = [C3, T2, T2S, T2CL, T2A];

    fn guest_on(host: &Host, template: CpuTemplate) -> Result<Vec<kvm_cpuid_entry2>> {
        let config = MachineConfig {
            cpu_template: template,
            ..MachineConfig::default()
        };
        let model = CpuModel::new(host.offer(), &config)?;
        Ok(model.cpuid(0)?.as_slice().to_vec())
    }

    fn registers(leaves: &[kvm_cpuid_entry2], function: u32, index: u32) -> [u32; 4] {
        let leaf = (leaves.iter()).find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map(|it| [it.eax, it.ebx, it.ecx, it.edx]).unwrap()
    }

    /// Every register that lists instructions, or state that XSAVE saves.
    fn instructions(processor: Processor, name: StaticTemplate) -> [u32; 7] {
        let guest = guest_on(&processor.under(Linux::V6_1), name.into()).unwrap();
        let get = |function, index| registers(&guest, function, index);
        let ([_, ebx, ecx, edx], extended) = (get(7, 0), get(0x8000_0001, 0)[2]);
        let (state, xsave) = (get(0xd, 0)[0], get(0xd, 1)[0]);
        // Intel's quirks of the x87 unit and its ARCH_CAPABILITIES are not instructions.
        let (ebx, edx) = (ebx & !(1 << 6 | 1 << 13), edx & !(1 << 29));
        [get(1, 0)[2], ebx, ecx, edx, state, xsave, extended]
    }

    #[test]
    fn each_is_accepted_on_its_own_processors_under_every_kernel() {
        let cases: [(_, &[_]); 6] = [
            (hosts::SKYLAKE, &[C3, T2, T2S]),
            (hosts::CASCADE_LAKE, &[C3, T2, T2S, T2CL]),
            (hosts::ICE_LAKE, &[C3, T2, T2CL]),
            (hosts::SAPPHIRE_RAPIDS, &[]),
            (hosts::MILAN, &[T2A]),
            (hosts::GENOA, &[]),
        ];
        for (processor, expected) in cases {
            for linux in [Linux::V5_10, Linux::V6_1, Linux::V6_18] {
                let host = processor.under(linux);
                let is_accepted = |&name: &StaticTemplate| guest_on(&host, name.into()).is_ok();
                let accepted: Vec<_> = ALL.into_iter().filter(is_accepted).collect();
                assert_eq!(accepted, expected, "{host:?}");
            }
        }
    }

    #[test]
    fn a_refusal_says_whether_the_maker_or_the_model_is_wrong() {
        let genoa = hosts::GENOA.under(Linux::V6_1);
        for (name, wanted, found) in [
            (T2S, "Skylake or Intel Cascade Lake", "another maker's"),
            (T2A, "T2A is for AMD Milan", "0xa10f11"),
        ] {
            let text = guest_on(&genoa, name.into()).unwrap_err().to_string();
            assert!(text.contains(wanted) && text.contains(found), "{text}");
        }
    }

    #[test]
    fn c3_is_an_ivy_bridge_and_the_others_are_haswells() {
        const AVX2_AND_BMI: u32 = 1 << 3 | 1 << 5 | 1 << 8;
        for (host, name) in hosts::all().flat_map(|host| ALL.map(|name| (host, name))) {
            let Ok(guest) = guest_on(&host, name.into()) else {
                continue;
            };
            let expected = match name {
                C3 => [0x3_06e4, 0],
                _ => [0x3_06f2, AVX2_AND_BMI],
            };
            let get = |function| registers(&guest, function, 0);
            assert_eq!([get(1)[0], get(7)[1] & AVX2_AND_BMI], expected);
            // Only x87, SSE and AVX have state, and the kernel's randomization keeps RDRAND.
            assert_eq!(get(0xd)[0], 7, "{name:?} on {host:?}");
            assert_ne!(get(1)[2] & 1 << 30, 0, "{name:?} on {host:?}");
        }
    }

    #[test]
    fn a_fleet_shows_one_set_of_instructions() {
        let haswell = instructions(hosts::SKYLAKE, T2);
        for (processor, name) in [
            (hosts::CASCADE_LAKE, T2),
            (hosts::ICE_LAKE, T2),
            (hosts::SKYLAKE, T2S),
            (hosts::CASCADE_LAKE, T2S),
            (hosts::CASCADE_LAKE, T2CL),
            (hosts::ICE_LAKE, T2CL),
            (hosts::MILAN, T2A),
        ] {
            let found = instructions(processor, name);
            assert_eq!(found, haswell, "{name:?} on {processor:?}");
        }
    }

    #[test]
    fn a_leaf_with_subleaves_keeps_them_apart() {
        for change in ALL.iter().flat_map(|&it| CpuTemplate::from(it).leaves) {
            assert_eq!(change.flags == 1, [7, 0xd].contains(&change.leaf));
        }
    }

    #[test]
    fn t2s_admits_to_skylakes_side_channels_and_t2cl_to_the_hosts() {
        let (skylake, cascade_lake, its_no) = (0xc00_004c, 0xc0a_a0eb, 1 << 62);
        let seen = |name: StaticTemplate, host| match CpuTemplate::from(name).msrs[..] {
            [(0x10a, change)] => change.apply(host),
            ref others => panic!("{others:?}"),
        };
        assert_eq!(seen(T2S, skylake), 0xc0a_0c4c);
        assert_eq!(seen(T2S, cascade_lake), 0xc0a_0c4c);
        assert_eq!(seen(T2CL, cascade_lake | its_no), cascade_lake);
        for name in [C3, T2, T2A] {
            assert_eq!(CpuTemplate::from(name).msrs, []);
        }
    }
}
