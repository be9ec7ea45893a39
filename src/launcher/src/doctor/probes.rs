//! The doctor's checks of the host. None of them changes it.

use std::fs;
use std::process::Command;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::child::output_of;
use jumpjack_sandbox::emulated::{Emulator, host_kernel};
use jumpjack_sandbox::network::user::find_passt;
use jumpjack_sandbox::{kvm, places};

use super::report::Fact;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
const APPARMOR_RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
/// The first release with `--translate-uid`.
const OLDEST_VIRTIOFSD: (u32, u32) = (1, 13);

pub fn processor() -> Result<Fact> {
    kvm::check_processor().map(|()| Fact::words("has VT-x or AMD-V"))
}

pub fn kvm() -> Result<Fact> {
    kvm::check_device()?;
    kvm::check_processor().map_err(|_| {
        Error::new("/dev/kvm opens, but cannot boot Linux without VT-x or AMD-V")
            .help("turn one of them on, as above")
    })?;
    Ok(Fact::words("you may use /dev/kvm"))
}

pub fn huge_pages() -> Result<Fact> {
    let setting = fs::read_to_string(HUGE_PAGES).unwrap_or_default();
    let cost = "so loading a kernel takes longer";
    match setting.split(['[', ']']).nth(1) {
        Some(mode @ ("always" | "madvise")) => {
            Ok(Fact::words(format!("transparent huge pages: {mode}")))
        }
        Some(_) => Err(
            Error::new(format!("transparent huge pages are off, {cost}"))
                .help(format!("echo madvise | sudo tee {HUGE_PAGES}")),
        ),
        None => Err(
            Error::new(format!("there are no transparent huge pages, {cost}"))
                .help("use a host kernel with CONFIG_TRANSPARENT_HUGEPAGE"),
        ),
    }
}

pub fn qemu() -> Result<Fact> {
    Emulator::present().map(|it| Fact::words(it.describe()))
}

pub fn host_kernel() -> Result<Fact> {
    if let Some(image) = host_kernel::present() {
        return Ok(Fact::file(image));
    }
    let package = host_kernel::debian_package()?;
    Ok(Fact::words(format!(
        "{package} will be fetched when needed"
    )))
}

pub fn virtiofsd() -> Result<Fact> {
    let path = places::virtiofsd()?;
    // The first one that is found is used, so a bad one hides the others.
    let way_out = format!("replace or remove it, and {}", places::GET_VIRTIOFSD);
    let banner = output_of(Command::new(&path).arg("--version")).help(&way_out)?;
    let (major, minor) = OLDEST_VIRTIOFSD;
    let cause = match version_in(&banner) {
        Some((version, release)) if release >= OLDEST_VIRTIOFSD => {
            return Ok(Fact::file(path).with_version(version));
        }
        Some((version, _)) => format!("{path:?} is {version}, which is older than {major}.{minor}"),
        None => format!("{path:?} is not the virtiofsd that is written in Rust"),
    };
    Err(Error::new(cause).help(way_out))
}

/// From `virtiofsd 1.14.0`. QEMU's old program of that name says `virtiofsd version 7.2.0`.
fn version_in(banner: &str) -> Option<(&str, (u32, u32))> {
    let rest = banner.strip_prefix("virtiofsd ")?;
    let version = rest
        .trim_start_matches("backend ")
        .split_whitespace()
        .next()?;
    let mut numbers = version.split('.').map(|it| it.parse().ok());
    Some((version, (numbers.next()??, numbers.next()??)))
}

pub fn passt() -> Result<Fact> {
    find_passt().map(|(path, version)| Fact::file(path).with_version(&version))
}

/// It mounts in the new namespace too, since AppArmor allows one but takes its capabilities away.
pub fn user_namespaces() -> Result<Fact> {
    let trial = ["--user", "--map-root-user", "--mount", "/bin/true"];
    let Err(error) = output_of(Command::new("unshare").args(trial)) else {
        return Ok(Fact::words("you may make user namespaces"));
    };
    if error.kind() == ErrorKind::NotFound {
        let error = error.context("cannot try a user namespace");
        return Err(error.help("install util-linux, which has unshare"));
    }
    let is_restricted = fs::read_to_string(APPARMOR_RESTRICTION).is_ok_and(|it| it.trim() == "1");
    let way_out = match is_restricted {
        true => {
            "AppArmor restricts them: give virtiofsd and passt each a profile with the rule `userns,`, unless they have one"
        }
        false => {
            "set the sysctl user.max_user_namespaces above 0, and any kernel.unprivileged_userns_clone to 1; \
                  give a container a seccomp profile that allows unshare"
        }
    };
    Err(error.context("cannot make a user namespace").help(way_out))
}
