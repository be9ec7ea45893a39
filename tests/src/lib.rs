//! What the whole-program tests share: the programs, kernels and roots, and a host to boot them on.
//!
//! Whatever is missing is built, and whatever cannot be built fails the test.

mod api;
pub mod containerd;
mod emulated_host;
mod fixtures;
mod guest;
mod monitor;
mod nbd;
mod nbd_client;
mod network;
mod nginx;
pub mod payload;
mod running;
mod server;
mod shell;
pub mod small;
mod stage;
pub mod tiny_guest;
pub mod verified;
mod vhost;
mod vm;
pub mod volume;
mod waiting;

pub use api::{Answer, Api};
pub use emulated_host::falling_back;
pub use fixtures::{
    Programs, build_go, busybox, busybox_folder, checkout, debian_host_kernel, debian_kernel,
    from_script, kernel, kernel_of, ledger_function, marked_bzimage, programs, python_example,
    runtime_root, unpacked,
};
pub use guest::{Guest, Transport};
pub use monitor::Monitor;
pub use nbd::NbdServer;
pub use nbd_client::NbdClient;
pub use network::{
    GUEST_ADDRESS, HOST_ADDRESS, MMDS_ADDRESS, make_tap, reserve_port, with_network,
};
pub use nginx::Nginx;
pub use running::{Outcome, Running};
pub use server::{Client, Server};
pub use shell::{SHELL_PORT, Shell};
pub use stage::{
    Stage, beside_emulated_host, is_native, with_emulated_host, with_kvm, with_two_processors,
};
pub use vhost::VhostBackEnd;
pub use vm::{Snapshot, Vm};
pub use waiting::{PATIENCE, eventually, wait_for};

/// Makes a test of each function for each series of Linux, which the function is given. Building a
/// kernel takes minutes, so only the newest series is in every run, and after `long:` none is.
#[macro_export]
macro_rules! for_each_linux {
    ($($test:ident),* $(,)? $(; long: $($long:ident),+)?) => {
        $crate::for_each_linux!(@ linux_6_12 "6.12"; ; $($test)* $($($long)+)?);
        $crate::for_each_linux!(@ linux_6_18 "6.18"; ; $($test)* $($($long)+)?);
        $crate::for_each_linux!(@ linux_7_3 "7.3"; $($test)*; $($($long)+)?);
    };
    (@ $module:ident $series:expr; $($test:ident)*; $($long:ident)*) => {
        mod $module {
            $(
                #[test]
                fn $test() {
                    super::$test($series);
                }
            )*
            $(
                #[test]
                #[ignore = "scripts/test --long runs it"]
                fn $long() {
                    super::$long($series);
                }
            )*
        }
    };
}

/// Makes a test of each function for each [`Transport`], which the function is given. Those after
/// `pci:` run on MMIO only under `--long`, and those after `long:` on both.
#[macro_export]
macro_rules! for_each_transport {
    ($($test:ident),* $(; pci: $($pci:ident),+)? $(; long: $($long:ident),+)?) => {
        $crate::for_each_linux!(@ mmio $crate::Transport::Mmio; $($test)*; $($($pci)+)? $($($long)+)?);
        $crate::for_each_linux!(@ pci $crate::Transport::Pci; $($test)* $($($pci)+)?; $($($long)+)?);
    };
}

/// Runs a command that must succeed, and returns its standard output.
pub fn output_of(command: &mut std::process::Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(
        output.status.success(),
        "{command:?} ended with {}:\n{stdout}{stderr}",
        output.status
    );
    stdout
}

/// Runs a script that must succeed on the stage, and returns its standard output.
pub fn shell(stage: &Stage, script: &str) -> String {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    output_of(
        std::process::Command::new("sh")
            .args(["-ec", &script])
            .current_dir(stage.folder()),
    )
}

/// Asserts that it fails with `words` and a way out, and gives its standard output.
#[track_caller]
pub fn assert_refused(command: &mut std::process::Command, words: &str) -> String {
    let output = command.output().expect("it starts");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{command:?} has passed: {stderr}");
    assert!(
        stderr.contains(words) && stderr.contains("\nhelp: "),
        "no {words:?} in {stderr}"
    );
    String::from_utf8_lossy(&output.stdout).into()
}

/// Copies what `diff` holds below `end` over `base`, as other programs merge a snapshot's diff.
pub fn overlay(diff: &std::path::Path, base: &std::path::Path, end: u64) {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{SeekFrom, seek};
    let diff = std::fs::File::open(diff).expect("it is there");
    let base = std::fs::File::options().write(true).open(base);
    let (base, mut next) = (base.expect("it is there"), 0);
    while let Some(start) = seek(&diff, SeekFrom::Data(next))
        .ok()
        .filter(|&it| it < end)
    {
        next = seek(&diff, SeekFrom::Hole(start)).expect("it has an end");
        let mut bytes = vec![0; (next.min(end) - start).try_into().expect("64 bits")];
        (diff.read_exact_at(&mut bytes, start))
            .and_then(|()| base.write_all_at(&bytes, start))
            .expect("both are whole");
    }
}

/// The seed that is `byte` over and over, as a config file gives it.
pub fn seed(byte: u8) -> String {
    format!("{byte:02x}").repeat(32)
}

/// The names in a folder, sorted.
pub fn names_in(folder: impl AsRef<std::path::Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).expect("it is a folder").flatten();
    let mut names: Vec<_> = entries
        .map(|it| it.file_name().display().to_string())
        .collect();
    names.sort();
    names
}

/// A field in `/proc/ID/status` of a process or a thread.
pub fn status_field(id: u32, field: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).expect("it runs");
    let value = (status.lines()).find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.unwrap_or_else(|| panic!("no {field} in {status}"));
    value.trim().to_owned()
}
