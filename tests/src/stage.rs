//! Running the body of a test where KVM can boot Linux.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use tempfile::TempDir;

use crate::emulated_host::EmulatedHost;
use crate::fixtures::PROGRAMS_VARIABLE;
use crate::{busybox_folder, output_of, programs};

/// Set for a test that has been started again on the emulated host.
pub(crate) const STAGE_VARIABLE: &str = "JUMPJACK_TEST_STAGE";

/// Whoever names a kernel for the emulated host wants the guests on it, even if they could boot natively.
const HOST_KERNEL_VARIABLE: &str = "JUMPJACK_EMULATED_HOST_KERNEL";

/// A test's own folder. The monitor runs in it, so config files name files by their names here.
pub struct Stage {
    folder: PathBuf,
    local: OnceLock<TempDir>,
}

impl Stage {
    /// The path of a file in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A path in a second folder, for sockets and large files. The stage itself may be shared from
    /// another host, and is then slow and holds no sockets.
    pub fn local(&self, name: &str) -> PathBuf {
        let make = || tempfile::tempdir().expect("a temporary folder");
        self.local.get_or_init(make).path().join(name)
    }

    /// The folder itself.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Makes `file` appear under `name`.
    pub fn link(&self, name: &str, file: impl AsRef<Path>) {
        symlink(file, self.path(name)).expect("the stage is writable");
    }

    /// Writes a file.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).expect("the stage is writable");
    }

    /// Makes a sparse file.
    pub fn blank_disk(&self, name: &str, mib: u64) {
        std::fs::File::create(self.path(name))
            .and_then(|file| file.set_len(mib << 20))
            .expect("the stage is writable");
    }

    /// Runs `jumpjack` in it, and returns the output.
    pub fn jumpjack(&self, arguments: &[&str]) -> String {
        output_of(
            Command::new(&programs().launcher)
                .args(arguments)
                .current_dir(&self.folder),
        )
    }

    /// A stage that another process has set up.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            local: OnceLock::new(),
        }
    }

    /// Calls `work` with a new stage on this host.
    pub fn here<T>(work: impl FnOnce(&Self) -> T) -> T {
        let folder = tempfile::tempdir().expect("a temporary folder");
        work(&Self::at(folder.path()))
    }
}

/// Calls `set_up` on this host, and then `body` on one whose KVM can boot Linux. Where that has to be
/// the emulated host, the test is started again there, and `body` may use only what is on the stage.
/// Other tests use either host too.
pub fn with_kvm(set_up: impl FnOnce(&Stage), body: impl FnOnce(&Stage)) {
    with_processors(1, set_up, body);
}

/// As [`with_kvm`], for a test in which threads must really run at the same time.
pub fn with_two_processors(set_up: impl FnOnce(&Stage), body: impl FnOnce(&Stage)) {
    with_processors(2, set_up, body);
}

fn with_processors(cpus: u8, set_up: impl FnOnce(&Stage), body: impl FnOnce(&Stage)) {
    if let Some(stage) = inherited_stage() {
        body(&stage);
    } else if is_native() && std::env::var_os(HOST_KERNEL_VARIABLE).is_none() {
        Stage::here(|stage| {
            prepare(stage, set_up);
            body(stage);
        });
    } else {
        repeat_on(EmulatedHost::any(cpus), set_up).keep();
    }
}

/// As [`with_kvm`], but always on an emulated host of its own, which has the same processor everywhere,
/// and whose kernel settings `body` may change.
pub fn with_emulated_host(set_up: impl FnOnce(&Stage), body: impl FnOnce(&Stage)) {
    match inherited_stage() {
        Some(stage) => body(&stage),
        None => drop(repeat_on(EmulatedHost::fresh(1), set_up)),
    }
}

/// Calls `here` on this host while `there` runs on an emulated one, with the same stage. `ports` of this
/// host's loopback lead to that one's. `there` is given a way to tell that `here` has ended.
pub fn beside_emulated_host(
    ports: &[u16],
    set_up: impl FnOnce(&Stage),
    here: impl FnOnce(&Stage) + Send,
    there: impl FnOnce(&Stage, &dyn Fn() -> bool),
) {
    if let Some(stage) = inherited_stage() {
        return there(&stage, &|| stage.path("done").exists());
    }
    let mut host = EmulatedHost::forwarding(1, ports);
    let stage = Stage::at(host.folder().join("stage"));
    std::fs::create_dir(stage.folder()).expect("the folder is writable");
    prepare(&stage, set_up);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let result = catch_unwind(AssertUnwindSafe(|| here(&stage)));
            stage.write("done", "");
            result.unwrap_or_else(|it| resume_unwind(it));
        });
        assert_ran(&host.run(&test_name(), stage.folder()));
    });
}

fn inherited_stage() -> Option<Stage> {
    std::env::var_os(STAGE_VARIABLE).map(Stage::at)
}

fn prepare(stage: &Stage, set_up: impl FnOnce(&Stage)) {
    stage.link("busybox", busybox_folder().join("bin/busybox"));
    set_up(stage);
}

/// Whether this host's own KVM can boot Linux. If not, says so once.
pub fn is_native() -> bool {
    static IS_NATIVE: OnceLock<bool> = OnceLock::new();
    *IS_NATIVE.get_or_init(|| {
        let is_native = jumpjack_sandbox::kvm::check().is_ok();
        if !is_native {
            // Not eprintln, which the test runner would swallow.
            let _ = writeln!(
                std::io::stderr(),
                "this host's KVM cannot boot Linux, so the guests boot on the emulated host"
            );
        }
        is_native
    })
}

/// Runs the current test on `host`, and gives that back.
fn repeat_on(mut host: EmulatedHost, set_up: impl FnOnce(&Stage)) -> EmulatedHost {
    let folder = tempfile::tempdir_in(host.folder()).expect("a temporary folder");
    prepare(&Stage::at(folder.path()), set_up);
    assert_ran(&host.run(&test_name(), folder.path()));
    host
}

/// Has `command`, which starts this test program, run the current test alone.
pub(crate) fn repeat_test(command: &mut Command) {
    let command =
        with_test_environment(command).args(["--include-ignored", "--exact", &test_name()]);
    assert_ran(&output_of(command));
}

pub(crate) fn with_test_environment(command: &mut Command) -> &mut Command {
    command
        .env(PROGRAMS_VARIABLE, &programs().folder)
        .env("RUST_BACKTRACE", "0")
}

fn test_name() -> String {
    let thread = std::thread::current();
    let name = thread
        .name()
        .expect("the runner names a thread after its test");
    name.to_owned()
}

fn assert_ran(report: &str) {
    assert!(
        report.contains("1 passed"),
        "the test did not run again:\n{report}"
    );
}
