//! Starting the stock virtiofsd for one folder.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use jumpjack_error::{Context, Result};
use rustix::process::{getegid, geteuid};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

use super::FolderOption;
use crate::helper::Helper;
use crate::{child, places};
use jumpjack_base::with_short_path;

/// What it would keep as root, and has no use for when it only ever acts as one user. Without `fsetid`,
/// writing to a file clears its set-ID bits.
const DROPPED_CAPABILITIES: &str = "--modcaps=-chown:-fsetid:-mknod:-setfcap:-setgid:-setuid";

/// Every file appears to belong to `owner`, and every new one belongs to this process's user.
pub fn start(
    program: &Path,
    folder: &FolderOption,
    owner: [u32; 2],
    socket: &Path,
) -> Result<Helper> {
    let (mut command, _listener) = command(program, &folder.path, socket)?;
    (command.arg(DROPPED_CAPABILITIES)).args(folder.is_read_only.then_some("--readonly"));
    let ours = [geteuid().as_raw(), getegid().as_raw()];
    for ((kind, ours), theirs) in ["uid", "gid"].into_iter().zip(ours).zip(owner) {
        command.arg(format!(
            "--translate-{kind}=squash-guest:0:{ours}:{}",
            u32::MAX
        ));
        command.arg(format!(
            "--translate-{kind}=squash-host:0:{theirs}:{}",
            u32::MAX
        ));
    }
    child::filter(&mut command, without_set_id().expect("the rules are sound"));
    Helper::start(format!("virtiofsd for {:?}", folder.path), command)
}

/// For the roots and volumes of containers, whose files keep their owners, modes and capabilities.
/// `prepare` may change how it is started. The socket is open to all who can reach its folder.
pub fn serve_containers(
    folder: &Path,
    socket: &Path,
    prepare: impl FnOnce(&mut Command) -> Result<()>,
) -> Result<Helper> {
    let (mut command, _listener) = command(&places::virtiofsd()?, folder, socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    command.args(["--modcaps=-mknod", "--xattr", "--killpriv-v2"]);
    // Else one volume that stalls would hold up all of the pod's files.
    command.arg("--thread-pool-size=4");
    prepare(&mut command)?;
    Helper::start("virtiofsd".into(), command)
}

/// The listener must stay open until it has started.
fn command(program: &Path, folder: &Path, socket: &Path) -> Result<(Command, UnixListener)> {
    let listener = with_short_path(socket, UnixListener::bind)
        .context(|| format!("cannot make the socket {socket:?}"))?;
    let mut command = Command::new(program);
    let descriptor = child::inherit(&mut command, listener.as_fd());
    command
        .arg(format!("--fd={descriptor}"))
        .arg("--shared-dir")
        .arg(folder)
        .args([
            "--sandbox=namespace",
            "--seccomp=kill",
            "--log-level=error",
            "--cache=auto",
        ])
        // A file handle opens any file of the host's, wherever it lies.
        .arg("--inode-file-handles=never");
    Ok((command, listener))
}

/// Keeps the guest from leaving a program with which anyone on the host becomes the calling user.
/// Folders that a group shares need the set-group-ID bit, so only root is denied that.
fn without_set_id() -> Result<BpfProgram, BackendError> {
    let bits = [
        Some(libc::S_ISUID),
        geteuid().is_root().then_some(libc::S_ISGID),
    ];
    let rules_for = |(call, argument): (i64, u8)| {
        let rule = |bit: u64| {
            let has_bit = SeccompCmpOp::MaskedEq(bit);
            SeccompRule::new(vec![SeccompCondition::new(
                argument,
                SeccompCmpArgLen::Dword,
                has_bit,
                bit,
            )?])
        };
        let rules = bits.into_iter().flatten().map(u64::from).map(rule);
        Ok((call, rules.collect::<Result<_, _>>()?))
    };
    let calls = [
        (libc::SYS_chmod, 1),
        (libc::SYS_fchmod, 1),
        (libc::SYS_fchmodat, 2),
        (libc::SYS_fchmodat2, 2),
    ];
    let rules = calls.into_iter().map(rules_for).collect::<Result<_, _>>()?;
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, SeccompAction::Allow, refusal, TargetArch::x86_64)?.try_into()
}
