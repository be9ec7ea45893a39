//! The project's own scripts, asked for what they build.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use crate::output_of;

/// Names a folder of programs to test, in place of a fresh release build.
pub(crate) const PROGRAMS_VARIABLE: &str = "JUMPJACK_PROGRAMS";

/// The programs under test.
pub struct Programs {
    /// The folder that holds them.
    pub folder: PathBuf,
    /// `jumpjack`.
    pub launcher: PathBuf,
    /// `jumpjack-vmm`.
    pub monitor: PathBuf,
    /// `jumpjack-jailer`.
    pub jailer: PathBuf,
}

/// The top of the source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("tests/ is in the checkout")
}

/// The release programs, as `scripts/install` installs them.
pub fn programs() -> &'static Programs {
    static PROGRAMS: OnceLock<Programs> = OnceLock::new();
    PROGRAMS.get_or_init(|| {
        let folder = std::env::var_os(PROGRAMS_VARIABLE).map_or_else(install, PathBuf::from);
        Programs {
            launcher: folder.join("jumpjack"),
            monitor: folder.join("jumpjack-vmm"),
            jailer: folder.join("jumpjack-jailer"),
            folder,
        }
    })
}

fn install() -> PathBuf {
    let prefix = checkout().join("target/tested");
    output_of(Command::new(checkout().join("scripts/install")).arg(&prefix));
    prefix.join("bin")
}

/// Asks only once, since a script takes seconds to find that it has nothing to do.
fn made_by(script: &str, arguments: &[&str]) -> PathBuf {
    static MADE: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let made = || MADE.lock().expect("no holder panics");
    let key = format!("{script} {arguments:?}");
    let known = made().get(&key).cloned();
    let path = known.unwrap_or_else(|| last_line_of(script, arguments));
    made().insert(key, path.clone());
    path
}

fn last_line_of(script: &str, arguments: &[&str]) -> PathBuf {
    let output = output_of(
        Command::new(checkout().join(script))
            .args(arguments)
            .env("JUMPJACK", &programs().launcher),
    );
    output
        .lines()
        .last()
        .expect("the last line is a path")
        .into()
}

/// One of our kernels, prepared. It lies in its build folder.
pub fn kernel(name: &str) -> PathBuf {
    kernel_of(name, "6.12")
}

/// As [`kernel`], from that series of Linux.
pub fn kernel_of(name: &str, series: &str) -> PathBuf {
    made_by("kernels/build", &[name, "--linux", series])
}

/// The `minimal` kernel with boot markers, packed for `loader`.
pub fn marked_bzimage(loader: &str) -> PathBuf {
    made_by("kernels/build", &["minimal", "--loader", loader])
}

/// The folder of one of Debian's cloud kernels, with `vmlinuz`, `config` and `modules` in it.
pub fn debian_kernel(series: &str) -> PathBuf {
    made_by("kernels/debian", &[series])
}

/// As [`debian_kernel`], for the generic kernel that can be the emulated host's.
pub fn debian_host_kernel(series: &str) -> PathBuf {
    made_by("kernels/debian", &[series, "--generic"])
}

/// The BusyBox root, as an ext4 image.
pub fn busybox() -> PathBuf {
    made_by("rootfs/build", &[])
}

/// The BusyBox root, unpacked.
pub fn busybox_folder() -> PathBuf {
    made_by("rootfs/build", &["--folder"])
}

/// The tar of the root that a Lambda runtime's zips run on.
pub fn runtime_root(name: &str) -> PathBuf {
    made_by("runtimes/build", &[name])
}

/// A `program` of a Debian `package`, which is only unpacked, since installing it would start a server on this host.
pub fn unpacked(package: &str, program: &str) -> PathBuf {
    from_script(&format!("unpacked_package {package}")).join(program)
}

/// The path that `line` prints, which may call the functions of `scripts/lib`.
pub fn from_script(line: &str) -> PathBuf {
    let script = format!(". scripts/lib/common.sh; {line}");
    let mut bash = Command::new("bash");
    output_of(bash.args(["-ec", &script]).current_dir(checkout()))
        .trim()
        .into()
}

/// Makes the folder `python` on the stage: an image with the example function, which needs no `handler`.
pub fn python_example(stage: &crate::Stage) {
    let script = r#"mkdir "$1"; tar -xf "$2" -C "$1"; cp examples/python/app.py "$1/var/task"
        sed -i '1a export _HANDLER=app.handler' "$1/var/runtime/bootstrap""#;
    output_of(
        Command::new("sh")
            .args(["-ec", script, "sh"])
            .args([stage.path("python"), runtime_root("python3.13")])
            .current_dir(checkout()),
    );
}

/// Puts the `kernel` on the stage, and the folder `ledger`: an image with a counter to replicate.
pub fn ledger_function(stage: &crate::Stage) {
    stage.link("kernel", kernel("microvm"));
    build_go(
        "tests/functions/go/ledger",
        &stage.path("ledger/var/task/bootstrap"),
    );
}

/// Builds the Go program in `folder` of the checkout, statically.
pub fn build_go(folder: &str, output: &Path) {
    output_of(
        Command::new("go")
            .args([
                "build",
                "-mod=readonly",
                "-buildvcs=false",
                "-ldflags=-s",
                "-o",
            ])
            .arg(output)
            .current_dir(checkout().join(folder))
            .env("CGO_ENABLED", "0"),
    );
}
