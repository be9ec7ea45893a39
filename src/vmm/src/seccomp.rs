//! System call filters: the built-in ones, which `build/policy.rs` lists, or a user's.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::ThreadKind;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO};
use seccompiler::sock_filter;

include!(concat!(env!("OUT_DIR"), "/filters.rs"));

/// The built-in filters, as seccompiler's input.
pub const SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/filters.json"));
pub const API: &str = "api";
/// A file must have these. The first also serves every thread that it has no filter for.
const REQUIRED: [&str; 3] = ["vmm", API, "vcpu"];
/// These are not among Firecracker's threads, and keep their built-in filters unless a file has them.
const KEPT: [&str; 5] = ["timer", "nbd", "watcher", "sweeper", SPAWNER];
const SPAWNER: &str = "spawner";
/// Has clone3 fail with ENOSYS, and leaves every other call to the next filter.
const NO_CLONE3: [u64; 4] = [
    instruction(BPF_LD | BPF_ABS, 0, 0),
    instruction(BPF_JMP | BPF_JEQ, 1, 435),
    instruction(BPF_RET, 0, SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()),
    instruction(BPF_RET, 0, SECCOMP_RET_ALLOW),
];
const MAX_FILE_KIB: u64 = 1024;
/// Linux's limit.
const MAX_INSTRUCTIONS: usize = 4096;
const COMPILE_IT: &str =
    "make it with Firecracker's seccompiler-bin, from what --show-seccomp prints";

type Programs = BTreeMap<String, Vec<u64>>;

/// A BPF program for each kind of thread.
pub struct Filters(Vec<(Cow<'static, str>, Cow<'static, [u64]>)>);

pub fn name_of(kind: ThreadKind) -> &'static str {
    match kind {
        ThreadKind::Owner { can_hot_plug: true } => "vmm-hotplug",
        ThreadKind::Vcpu {
            has_pci,
            frees_shared_memory,
        } => match (has_pci, frees_shared_memory) {
            (false, false) => "vcpu",
            (true, false) => "vcpu-pci",
            (false, true) => "vcpu-shared",
            (true, true) => "vcpu-pci-shared",
        },
        ThreadKind::Spawner => SPAWNER,
        ThreadKind::Uring => "uring",
        ThreadKind::Vhost => "vhost",
        ThreadKind::Pmem => "pmem",
        ThreadKind::Memory {
            shares_memory: false,
        } => "memory",
        ThreadKind::Memory {
            shares_memory: true,
        } => "memory-shared",
        ThreadKind::Console => "console",
        ThreadKind::Block => "block",
        ThreadKind::Net => "net",
        ThreadKind::Vsock => "vsock",
        ThreadKind::Entropy => "entropy",
        ThreadKind::Balloon {
            shares_memory: false,
        } => "balloon",
        ThreadKind::Balloon {
            shares_memory: true,
        } => "balloon-shared",
        ThreadKind::Nbd => "nbd",
        ThreadKind::Timer => "timer",
        ThreadKind::Watcher => "watcher",
        ThreadKind::Sweeper => "sweeper",
        _ => REQUIRED[0],
    }
}

impl Filters {
    pub fn built_in() -> Self {
        let borrow =
            |&(name, program): &(&'static str, &'static [u64])| (name.into(), program.into());
        Self(BUILT_IN.iter().map(borrow).collect())
    }

    /// Reads what `seccompiler-bin` writes.
    pub fn read(path: &Path) -> Result<Self> {
        let file = InputFile::open(path).context(|| "--seccomp-filter")?;
        let read = || {
            if file.size() > MAX_FILE_KIB << 10 {
                return Err(Error::new(format!(
                    "it is larger than the limit of {MAX_FILE_KIB} KiB"
                )));
            }
            let mut bytes = vec![0; file.size().try_into().map_err(Error::new)?];
            file.read_at(&mut bytes, 0)?;
            Self::parse(&bytes)
        };
        read()
            .context(|| format!("cannot use the seccomp filter \"{}\"", path.display()))
            .help(COMPILE_IT)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let programs = bitcode::deserialize::<Programs>(bytes)
            .map_err(|_| Error::new("it is not a compiled filter of Firecracker 1.15 or later"))?;
        let own =
            |(name, program): (String, Vec<u64>)| (name.to_lowercase().into(), program.into());
        let kept = Self::built_in()
            .0
            .into_iter()
            .filter(|it| KEPT.contains(&&*it.0));
        let filters = Self(programs.into_iter().map(own).chain(kept).collect());
        for (name, program) in &filters.0 {
            if !BUILT_IN.iter().any(|(known, _)| known == name) {
                return Err(Error::new(format!("there is no kind of thread \"{name}\"")));
            }
            // An empty one would leave its threads unconfined without a word.
            if !(1..=MAX_INSTRUCTIONS).contains(&program.len()) {
                return Err(Error::new(format!(
                    "its filter for \"{name}\" has {} instructions, and one has from 1 to {MAX_INSTRUCTIONS}",
                    program.len()
                )));
            }
        }
        match REQUIRED.iter().find(|name| filters.find(name).is_none()) {
            Some(name) => Err(Error::new(format!("it has no filter for \"{name}\""))),
            None => Ok(filters),
        }
    }

    fn find(&self, thread: &str) -> Option<&[u64]> {
        let found = self.0.iter().find(|(name, _)| name == thread);
        found.map(|(_, program)| &**program)
    }

    /// Puts the calling thread under the filter for its kind, for good.
    pub fn install(&self, thread: &str) -> Result<()> {
        // A file that lacks "vcpu-pci" has "vcpu" stand for it.
        let names = [thread, thread.split('-').next().unwrap_or(thread)];
        let thread = (names.into_iter().find(|it| self.find(it).is_some())).unwrap_or(REQUIRED[0]);
        let first = (thread == SPAWNER).then_some(&NO_CLONE3[..]);
        let pid = std::process::id();
        let with_pid = |&word: &u64| {
            let it = unpack(word);
            let k = if it.k == OWN_PID { pid } else { it.k };
            sock_filter { k, ..it }
        };
        let apply = |program: &[u64]| {
            seccompiler::apply_filter(&program.iter().map(with_pid).collect::<Vec<_>>())
        };
        (first
            .into_iter()
            .chain(self.find(thread))
            .try_for_each(apply))
        .map_err(Error::new)
        .context(|| format!("cannot install the seccomp filter for \"{thread}\""))
        .help("the host needs CONFIG_SECCOMP_FILTER, and a filter of your own must be valid BPF")
    }
}

/// `skipped` is how far a comparison jumps if it is false.
const fn instruction(code: u32, skipped: u8, constant: u32) -> u64 {
    code as u64 | (skipped as u64) << 24 | (constant as u64) << 32
}

fn unpack(word: u64) -> sock_filter {
    let [low, high, jt, jf, constant @ ..] = word.to_le_bytes();
    let (code, k) = (
        u16::from_le_bytes([low, high]),
        u32::from_le_bytes(constant),
    );
    sock_filter { code, jt, jf, k }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `program` on the words of a `seccomp_data`.
    fn verdict(program: &[sock_filter], data: &[u32; 16]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let skip = |is_true| usize::from(if is_true { jt } else { jf });
            at += 1;
            match code {
                0x20 => value = data[k as usize / 4],
                0x54 => value &= k,
                0x05 => at += k as usize,
                0x15 => at += skip(value == k),
                0x35 => at += skip(value >= k),
                0x06 => return k,
                _ => panic!("instruction {code:#x}"),
            }
        }
    }

    #[test]
    fn each_built_in_filter_decides_as_seccompilers_program_for_the_same_rules() {
        let theirs =
            seccompiler::compile_from_json(SOURCE.as_bytes(), seccompiler::TargetArch::x86_64);
        let (theirs, rules) = (
            theirs.unwrap(),
            SOURCE.parse::<serde_json::Value>().unwrap(),
        );
        assert_eq!(theirs.len(), BUILT_IN.len());
        for (thread, ours) in BUILT_IN {
            let ours: Vec<_> = ours.iter().copied().map(unpack).collect();
            // The arguments that each rule wants, and those with one bit wrong.
            let mut cases = Vec::new();
            for rule in rules[thread]["filter"].as_array().unwrap() {
                let mut data = [0xdead_beef; 16];
                for check in rule["args"].as_array().into_iter().flatten() {
                    let [index, value] = ["index", "val"].map(|name| check[name].as_u64().unwrap());
                    data[4 + 2 * usize::try_from(index).unwrap()] = value.try_into().unwrap();
                }
                cases.push(data);
                for (word, bit) in (4..12).flat_map(|word| [0, 7, 31].map(|bit| (word, bit))) {
                    cases.push_mut(data)[word] ^= 1 << bit;
                }
            }
            cases.sort_unstable();
            cases.dedup();
            let mut allowed = 0;
            for mut data in cases {
                let native = (0..512)
                    .chain([0x4000_0001, u32::MAX])
                    .map(|it| [it, 0xc000_003e]);
                for call in native.chain([[1, 0x4000_0003]]) {
                    data[..2].copy_from_slice(&call);
                    let expected = verdict(&theirs[*thread], &data);
                    assert_eq!(verdict(&ours, &data), expected, "{thread}: {data:x?}");
                    allowed += usize::from(expected == libc::SECCOMP_RET_ALLOW);
                }
            }
            assert!(allowed > 0, "{thread}");
        }
    }
}
