//! `jumpjack run` for a user who is not root, by either of its two ways to a guest.

use std::path::Path;
use std::process::Command;

use jumpjack_tests::{Stage, programs, with_kvm};

use crate::launch::{jumpjack_at, run};

/// A user namespace takes every capability away, and leaves the test's own files within reach. An empty
/// `/proc/cpuinfo` would keep virtiofsd from mounting `/proc`, so it is `/dev/kvm` that gets hidden.
const SCRIPT: &str = r#"
    [ ! -e resolv.conf ] || mount --bind resolv.conf /etc/resolv.conf
    [ ! -e /dev/kvm ] || [ "$0" = kvm ] || { mount --bind /dev/null /dev/kvm && mount -o remount,bind,nodev /dev/kvm; }
    exec unshare --map-user=4321 --map-group=4321 "$@""#;

#[derive(Clone, Copy)]
pub enum Way {
    /// The launcher starts the monitor. On a host without KVM, the whole test is on the emulated one.
    Kvm,
    /// The launcher falls back to the emulated host.
    Fallback,
}

impl Way {
    /// Calls `body` with an empty folder, on a host where the launcher can take this way.
    pub fn test(self, body: impl FnOnce(&Path)) {
        let in_folder = |stage: &Stage| body(stage.local("").as_path());
        match self {
            Self::Kvm => with_kvm(|_| drop(run()), in_folder),
            Self::Fallback => {
                drop(run());
                Stage::here(in_folder);
            }
        }
    }

    /// It starts in `folder`. A file `resolv.conf` there stands for the host's.
    pub fn run_in(self, folder: &Path) -> Command {
        let mut command = jumpjack_at("unshare".as_ref(), "--map-root-user");
        let way = if matches!(self, Self::Kvm) {
            "kvm"
        } else {
            "fallback"
        };
        command
            .args(["--mount", "sh", "-ec", SCRIPT, way])
            .current_dir(folder);
        command.arg(&programs().launcher).arg("run");
        command
    }
}

/// Makes two tests of a function that takes a [`Way`]. With `long:`, the fallback is not in every run.
macro_rules! both_ways {
    (long: $test:ident) => {
        $crate::unprivileged::both_ways!($test, #[ignore = "scripts/test --long runs it"]);
    };
    ($test:ident $(, #[$attribute:meta])?) => {
        mod $test {
            use $crate::unprivileged::Way;

            #[test]
            fn on_kvm() {
                Way::Kvm.test(|folder| super::$test(Way::Kvm, folder));
            }

            #[test]
            $(#[$attribute])?
            fn falling_back() {
                Way::Fallback.test(|folder| super::$test(Way::Fallback, folder));
            }
        }
    };
}
pub(crate) use both_ways;
