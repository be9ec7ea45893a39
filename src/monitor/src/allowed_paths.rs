//! `--allow-path`: Landlock keeps the monitor from every file but those under the paths given.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, LandlockStatus, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, Scope, make_bitflags,
};

/// The newest rights that we know of. An older host enforces those that it has.
const KNOWN: ABI = ABI::V9;
const DEVICES: [&str; 3] = ["/dev/kvm", "/dev/net/tun", "/dev/userfaultfd"];
const FOR_DEVICES: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev});
/// Enough for drives, sockets and snapshots; no programs, links or devices can be made or run.
const FOR_FILES: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    ReadFile | WriteFile | Truncate | ReadDir | MakeReg | MakeSock | RemoveFile | ResolveUnix
});

/// Threads that exist already are not affected, so there must be none.
pub fn restrict_to(paths: &[PathBuf]) -> Result<()> {
    let mut rules = (Ruleset::default().handle_access(AccessFs::from_all(KNOWN)))
        .and_then(|rules| rules.handle_access(AccessNet::from_all(KNOWN)))
        .and_then(|rules| rules.scope(Scope::from_all(KNOWN)))
        .and_then(Ruleset::create)
        .map_err(failed)?;
    for path in paths {
        rules = (rules.add_rule(PathBeneath::new(open(path)?, FOR_FILES))).map_err(failed)?;
    }
    // One that is absent is reported when it is needed.
    for device in DEVICES.iter().filter_map(|path| PathFd::new(path).ok()) {
        rules = (rules.add_rule(PathBeneath::new(device, FOR_DEVICES))).map_err(failed)?;
    }
    match rules.restrict_self().map_err(failed)?.landlock {
        LandlockStatus::Available { effective_abi, .. } => {
            if effective_abi < ABI::V3 {
                log::warn!(
                    "before Linux 6.2, --allow-path cannot keep other files from being truncated"
                );
            }
            Ok(())
        }
        _ => Err(Error::new(
            "--allow-path needs Landlock, which this host lacks or has turned off",
        )
        .help("use Linux 5.13 or later with landlock in its lsm= list, or jumpjack-jailer")),
    }
}

fn open(path: &Path) -> Result<PathFd> {
    (path.metadata().map_err(Error::from))
        .and_then(|_| PathFd::new(path).map_err(Error::new))
        .context(|| format!("cannot allow \"{}\"", path.display()))
        .help("give --allow-path a folder or a file that exists")
}

fn failed(error: landlock::RulesetError) -> Error {
    Error::new(error)
        .context("cannot set up Landlock")
        .help("check that nothing above the monitor forbids it, or use jumpjack-jailer")
}

/// Landlock's refusal looks like any other lack of permission.
pub fn explain(error: Error) -> Error {
    let denied = std::io::Error::from_raw_os_error(libc::EACCES).to_string();
    if !error.to_string().ends_with(&denied) {
        return error;
    }
    Error::new(error)
        .help("check that it lies under an --allow-path, and that this user may use it")
}
