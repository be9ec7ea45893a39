//! Folders and images as roots.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::launch::{CommandExt, jumpjack, run};

pub fn busybox_program() -> PathBuf {
    jumpjack_tests::busybox_folder().join("bin/busybox")
}

/// A root with a shell and nothing else, not even a mount point.
pub fn bare_root() -> TempDir {
    let root = TempDir::with_prefix("a, root").unwrap();
    fs::create_dir_all(root.path().join("usr/bin")).unwrap();
    symlink("/usr/bin", root.path().join("bin")).unwrap();
    fs::copy(busybox_program(), root.path().join("usr/bin/sh")).unwrap();
    fs::write(root.path().join("note"), "first\n").unwrap();
    root
}

/// A cache of its own, so that a test can see what is put there.
pub struct Cache(TempDir);

impl Cache {
    pub fn new() -> Self {
        let shared = std::env::var_os("XDG_CACHE_HOME")
            .map_or_else(
                || std::env::home_dir().unwrap().join(".cache"),
                PathBuf::from,
            )
            .join("jumpjack");
        let cache = Self(TempDir::new().unwrap());
        fs::create_dir(cache.folder()).unwrap();
        fs::create_dir_all(shared.join("emulated-host")).unwrap();
        for name in ["microvm", "busybox.ext4", "host", "emulated-host"] {
            symlink(shared.join(name), cache.folder().join(name)).unwrap();
        }
        cache
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("jumpjack")
    }

    pub fn run(&self) -> Command {
        let mut command = run();
        command.env("XDG_CACHE_HOME", self.0.path());
        command
    }

    /// `jumpjack cache`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = jumpjack("cache");
        command.args(words).env("XDG_CACHE_HOME", self.0.path());
        command
    }

    /// Its files with their inodes, which change when a file is made again.
    pub fn files(&self) -> Vec<String> {
        files_in(&self.folder())
    }
}

fn files_in(folder: &Path) -> Vec<String> {
    let listing = Command::new("find")
        .arg(folder)
        .args(["-type", "f", "-printf", "%P %i %s\n"])
        .output();
    let mut files: Vec<_> = String::from_utf8(listing.unwrap().stdout)
        .unwrap()
        .lines()
        .map(String::from)
        .collect();
    files.sort();
    files
}

#[test]
fn a_folder_is_writable_inside_unchanged_outside_and_cached_until_it_changes() {
    let (root, cache) = (bare_root(), Cache::new());
    let script = "read -r a </note; echo changed >/note; read -r b </note; echo $a $b >/tmp/new; \
                  test -c /dev/null -a -d /proc/1 -a -d /sys/class && read -r c </tmp/new && echo $c";
    let launch = || {
        cache
            .run()
            .arg("--rootfs")
            .arg(root.path())
            .script(script)
            .launch()
    };
    let before = files_in(root.path());
    for launch in [launch(), launch()] {
        assert_eq!(launch.finish().expect_code(0).stdout, "first changed\n");
    }
    assert_eq!(files_in(root.path()), before);
    let images = cache.files();
    let count = images
        .iter()
        .filter(|file| file.starts_with("images/") && file.contains(".ext4 "))
        .count();
    assert_eq!(count, 1, "{images:?}");

    // The image is settled before the boot, so there is no need to wait for that.
    launch().await_hypervisor();
    assert_eq!(cache.files(), images);

    fs::write(root.path().join("note"), "other\n").unwrap();
    assert_eq!(launch().finish().expect_code(0).stdout, "other changed\n");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn an_image_that_does_not_mount_is_named_as_the_cause() {
    let image = tempfile::NamedTempFile::new().unwrap();
    let whole = fs::read(jumpjack_tests::busybox()).unwrap();
    fs::write(&image, &whole[..1 << 20]).unwrap();
    let outcome = run()
        .arg("--rootfs")
        .arg(image.path())
        .arg("true")
        .outcome();
    outcome
        .expect_code(125)
        .expect_stderr(&["the root image is damaged"]);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_busybox_image_boots_to_a_shell_without_the_launcher() {
    let folder = TempDir::new().unwrap();
    let config = serde_json::json!({
        "boot-source": {
            "kernel_image_path": jumpjack_tests::kernel("microvm"),
            "boot_args": "console=ttyS0 quiet reboot=k panic=-1",
        },
        "drives": [{
            "drive_id": "root",
            "path_on_host": jumpjack_tests::busybox(),
            "is_root_device": true,
            "is_read_only": true,
        }],
    });
    fs::write(folder.path().join("vm.json"), config.to_string()).unwrap();
    let mut launch = jumpjack("emulate")
        .current_dir(folder.path())
        .arg(&jumpjack_tests::programs().monitor)
        .args(["--no-api", "--config-file", "vm.json"])
        .launch();
    launch.await_output("# ");
    launch.feed(
        "touch /tmp/a && echo $(stat -c %u:%g /bin/sh /etc/passwd) $(ls -d /proc/1); reboot\n"
            .into(),
    );
    let outcome = launch.finish().expect_code(0);
    assert!(
        outcome.stdout.contains("0:0 0:0 /proc/1"),
        "{}",
        outcome.stdout
    );
}
