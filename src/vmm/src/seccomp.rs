//! System call filters: the built-in ones, which `build/policy.rs` lists, or a user's.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::ThreadKind;
use seccompiler::sock_filter;

include!(concat!(env!("OUT_DIR"), "/filters.rs"));

/// The built-in filters, as seccompiler's input.
pub const SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/filters.json"));
pub const API: &str = "api";
/// A file must have these. The first also serves every thread that it has no filter for.
const REQUIRED: [&str; 3] = ["vmm", API, "vcpu"];
/// These make calls that no other thread may, and keep their built-in filters unless a file has them.
const KEPT: [&str; 3] = ["timer", "nbd", "watcher"];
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
        ThreadKind::Vcpu => "vcpu",
        ThreadKind::Console => "console",
        ThreadKind::Block => "block",
        ThreadKind::Net => "net",
        ThreadKind::Vsock => "vsock",
        ThreadKind::Entropy => "entropy",
        ThreadKind::Balloon => "balloon",
        ThreadKind::Nbd => "nbd",
        ThreadKind::Timer => "timer",
        ThreadKind::Watcher => "watcher",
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
        let thread = self.find(thread).map_or(REQUIRED[0], |_| thread);
        let program = self.find(thread);
        let pid = std::process::id();
        let unpack = |word: &u64| {
            let [low, high, jt, jf, constant @ ..] = word.to_le_bytes();
            let (code, k) = (
                u16::from_le_bytes([low, high]),
                u32::from_le_bytes(constant),
            );
            let k = if k == OWN_PID { pid } else { k };
            sock_filter { code, jt, jf, k }
        };
        let program: Vec<_> = program.unwrap_or_default().iter().map(unpack).collect();
        seccompiler::apply_filter(&program)
            .map_err(Error::new)
            .context(|| format!("cannot install the seccomp filter for \"{thread}\""))
            .help(
                "the host needs CONFIG_SECCOMP_FILTER, and a filter of your own must be valid BPF",
            )
    }
}
