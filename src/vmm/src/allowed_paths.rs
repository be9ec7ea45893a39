//! Landlock, which keeps the monitor from every file but those that it is allowed.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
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
/// To call the sockets beside that of vsock, and to remove it at the end.
const FOR_VSOCK: BitFlags<AccessFs> = make_bitflags!(AccessFs::{RemoveFile | ResolveUnix});
const GET_LANDLOCK: &str =
    "use Linux 5.13 or later with landlock in its lsm= list, or jumpjack-jailer";

/// For `--allow-path`.
pub fn restrict_to(paths: &[PathBuf]) -> Result<()> {
    let allowed = paths.iter().map(|path| Ok((open(path)?, FOR_FILES)));
    match restrict(allowed.collect::<Result<_>>()?)? {
        Some(abi) if abi < ABI::V3 => {
            log::warn!(
                "before Linux 6.2, --allow-path cannot keep other files from being truncated"
            );
            Ok(())
        }
        Some(_) => Ok(()),
        None => Err(Error::new(
            "--allow-path needs Landlock, which this host lacks or has turned off",
        )
        .with_kind(ErrorKind::Unsupported)
        .help(GET_LANDLOCK)),
    }
}

/// For a monitor without an API, to which nobody can name another file.
pub fn restrict_to_open_files(vsock: Option<&Path>, nbd: &[&Path]) -> Result<()> {
    // A server that restarts makes a new socket, so the right goes to the folder.
    let sockets = nbd.iter().map(|&path| (path, AccessFs::ResolveUnix.into()));
    let sockets = sockets.chain(vsock.map(|path| (path, FOR_VSOCK)));
    let folders = sockets.map(|(path, rights)| Ok((open(&path.with_file_name("."))?, rights)));
    if restrict(folders.collect::<Result<_>>()?)?.is_none() {
        log::warn!(
            "this host has no Landlock to keep the monitor from other files; {GET_LANDLOCK}"
        );
    }
    Ok(())
}

/// Gives the host's version of Landlock, if it has one. Threads that exist already are not affected,
/// so there must be none.
fn restrict(allowed: Vec<(PathFd, BitFlags<AccessFs>)>) -> Result<Option<ABI>> {
    jumpjack_base::watch_cores();
    let mut rules = (Ruleset::default().handle_access(AccessFs::from_all(KNOWN)))
        .and_then(|rules| rules.handle_access(AccessNet::from_all(KNOWN)))
        .and_then(|rules| rules.scope(Scope::from_all(KNOWN)))
        .and_then(Ruleset::create)
        .map_err(failed)?;
    // One that is absent is reported when it is needed.
    let devices = DEVICES.iter().filter_map(|path| PathFd::new(path).ok());
    for (place, rights) in allowed
        .into_iter()
        .chain(devices.map(|it| (it, FOR_DEVICES)))
    {
        rules = (rules.add_rule(PathBeneath::new(place, rights))).map_err(failed)?;
    }
    Ok(match rules.restrict_self().map_err(failed)?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Some(effective_abi),
        _ => None,
    })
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
    if error.kind() != ErrorKind::PermissionDenied {
        return error;
    }
    Error::new(error)
        .with_kind(ErrorKind::PermissionDenied)
        .help("check that it lies under an --allow-path, and that this user may use it")
}
