//! What a reader may do: use the cache, read its store, and serve the socket that it was given.

use std::env;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use jumpjack_verified::Address;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

/// The newest rights that we know of. An older host enforces those that it has.
const KNOWN: ABI = ABI::V9;
const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const FOR_CACHE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir
});
const FOR_NAMES: [&str; 5] = [
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
];
/// Where distributions keep their certificate authorities, and none keeps a private key.
const FOR_TLS: [&str; 9] = [
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
    "/var/lib/ca-certificates",
];
#[rustfmt::skip]
const CALLS: &[i64] = {
    use libc::*;
    &[
        SYS_accept4, SYS_brk, SYS_clock_gettime, SYS_clock_nanosleep, SYS_close, SYS_exit, SYS_exit_group,
        SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fsync, SYS_ftruncate, SYS_futex,
        SYS_getcwd, SYS_getdents64, SYS_geteuid, SYS_getpid, SYS_getrandom, SYS_gettid, SYS_gettimeofday,
        SYS_lseek, SYS_lstat, SYS_madvise, SYS_mkdir, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap,
        SYS_nanosleep, SYS_newfstatat, SYS_open, SYS_openat, SYS_pread64, SYS_pwrite64, SYS_read,
        SYS_readlink, SYS_recvfrom, SYS_rename, SYS_restart_syscall, SYS_rmdir, SYS_rseq, SYS_rt_sigaction,
        SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity, SYS_sched_yield, SYS_sendto,
        SYS_set_robust_list, SYS_shutdown, SYS_sigaltstack, SYS_stat, SYS_statx, SYS_unlink, SYS_unlinkat,
        SYS_write, SYS_writev,
    ]
};
#[rustfmt::skip]
const NETWORK_CALLS: &[i64] = {
    use libc::*;
    &[
        SYS_connect, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_wait, SYS_eventfd2,
        SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_poll, SYS_recvmsg, SYS_sendmmsg,
        SYS_setsockopt, SYS_uname,
    ]
};

/// None that names a process to signal.
#[rustfmt::skip]
const FILE_CONTROLS: [i32; 8] = {
    use libc::*;
    [F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_GETLK, F_SETFD, F_SETFL, F_SETLK, F_SETLKW]
};

/// The paths that were allowed. A right belongs to the file that had the name then.
pub struct Rights {
    identities: Vec<(PathBuf, Option<(u64, u64)>)>,
    /// On 9p, a file that nobody has open is another one to Landlock at each lookup.
    _open: Vec<(PathFd, BitFlags<AccessFs>)>,
}

impl Rights {
    /// One that now names another file.
    pub fn outdated(&self) -> Option<&Path> {
        let has_changed =
            |(path, then): &&(PathBuf, _)| identity(path).is_some_and(|now| Some(now) != *then);
        self.identities.iter().find(has_changed).map(|it| &*it.0)
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|it| (it.dev(), it.ino()))
}

/// Threads that exist already are not affected. Keep the result while files are opened.
pub fn confine(address: &Address, warn: impl Fn(Error)) -> Result<Rights> {
    let folder = address.folder();
    let has_network = folder.is_none();
    let readable = folder.map_or_else(files_for_network, |it| vec![it]);
    let mut allowed: Vec<_> = readable.into_iter().map(|it| (it, READ)).collect();
    allowed.push((jumpjack_verified::cache_folder()?, FOR_CACHE));
    let identities = allowed.iter().map(|it| (it.0.clone(), identity(&it.0)));
    let identities = identities.collect();
    let open = |(path, rights)| Some((PathFd::new(path).ok()?, rights));
    let allowed: Vec<_> = allowed.into_iter().filter_map(open).collect();
    if restrict_files(&allowed)
        .map_err(Error::new)
        .context(|| "cannot set up Landlock")?
        == RulesetStatus::NotEnforced
    {
        warn(
            Error::new("this host has no Landlock to keep the reader from other files")
                .help("use Linux 5.13 or later with landlock in its lsm= list"),
        );
    }
    // It may change no mode, since Landlock does not look at that. The cache's folder decides who gets in.
    rustix::process::umask(rustix::fs::Mode::RWXO);
    drop_capabilities().context(|| "cannot drop its capabilities")?;
    let filter = filter(has_network).map_err(Error::new)?;
    (seccompiler::apply_filter(&filter).map_err(Error::new)).context(|| "cannot set up seccomp")?;
    Ok(Rights {
        identities,
        _open: allowed,
    })
}

fn files_for_network() -> Vec<PathBuf> {
    let named = ["SSL_CERT_FILE", "SSL_CERT_DIR"]
        .into_iter()
        .flat_map(env::var_os);
    let named = named.flat_map(|it| env::split_paths(&it).collect::<Vec<_>>());
    (FOR_NAMES.iter().chain(&FOR_TLS).map(PathBuf::from))
        .chain(named)
        .collect()
}

fn restrict_files(allowed: &[(PathFd, BitFlags<AccessFs>)]) -> Result<RulesetStatus, RulesetError> {
    let mut rules = (Ruleset::default().handle_access(AccessFs::from_all(KNOWN))?)
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(KNOWN))?
        .create()?;
    for (place, rights) in allowed {
        rules = rules.add_rule(PathBeneath::new(place, *rights))?;
    }
    Ok(rules.restrict_self()?.ruleset)
}

/// Root keeps only its way to a store or a cache in another user's folder.
fn drop_capabilities() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective &= CapabilitySet::DAC_OVERRIDE;
    (sets.permitted, sets.inheritable) = (sets.effective, CapabilitySet::empty());
    Ok(set_capabilities(None, sets)?)
}

/// Any other call fails as if the kernel lacked it, which the C library takes in its stride.
fn filter(has_network: bool) -> Result<BpfProgram, seccompiler::BackendError> {
    let thread = libc::CLONE_THREAD as u64;
    let mut limited = vec![
        (libc::SYS_clone, 0, MaskedEq(thread), vec![thread]),
        (
            libc::SYS_fcntl,
            1,
            Eq,
            FILE_CONTROLS.map(|it| it.cast_unsigned().into()).into(),
        ),
        (
            libc::SYS_ioctl,
            1,
            Eq,
            vec![
                libc::FIONBIO,
                libc::FIONREAD,
                libc::TCGETS,
                libc::TIOCGWINSZ,
            ],
        ),
        (libc::SYS_prctl, 0, Eq, vec![libc::PR_SET_NAME as u64]),
        // On an open file only, since Landlock does not look at it.
        (libc::SYS_utimensat, 1, Eq, vec![0]),
    ];
    let mut free = CALLS.to_vec();
    if has_network {
        free.extend(NETWORK_CALLS);
        limited.push((
            libc::SYS_socket,
            0,
            Eq,
            vec![libc::AF_INET as u64, libc::AF_INET6 as u64],
        ));
        // For tokio's signals. Unlike a pair for datagrams, it cannot send to any other socket.
        limited.push((
            libc::SYS_socketpair,
            1,
            MaskedEq(0xf),
            vec![libc::SOCK_STREAM as u64],
        ));
    }
    let mut rules: std::collections::BTreeMap<_, _> =
        free.into_iter().map(|it| (it, Vec::new())).collect();
    for (call, argument, comparison, values) in limited {
        let rule = |value| {
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Qword, comparison.clone(), value);
            SeccompRule::new(vec![condition?])
        };
        rules.insert(
            call,
            values.into_iter().map(rule).collect::<Result<_, _>>()?,
        );
    }
    let refusal = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
