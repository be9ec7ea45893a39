//! `--drive`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_tests::output_of;
use tempfile::TempDir;

use crate::launch::{CommandExt, binary_data, run};

/// e2fsprogs is not on an ordinary user's path.
fn e2fs(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    command
}

fn ext4_image(folder: &TempDir, name: &str) -> PathBuf {
    let image = folder.path().join(name);
    output_of(e2fs("mkfs.ext4").arg("-q").arg(&image).arg("16M"));
    image
}

fn read_from(image: &Path, name: &str) -> String {
    output_of(
        e2fs("debugfs")
            .args(["-R", &format!("cat {name}")])
            .arg(image),
    )
}

fn run_in(folder: &TempDir, drives: &[&str]) -> Command {
    let mut command = run();
    command.current_dir(folder.path());
    command.args(drives.iter().flat_map(|drive| ["--drive", drive]));
    command
}

#[test]
fn drives_come_in_order_and_only_writable_ones_change() {
    let (folder, data) = (TempDir::new().unwrap(), binary_data(3 << 20));
    // In a folder that the emulated host replaces with its own.
    let copy = tempfile::NamedTempFile::with_prefix_in("copy:", "/dev/shm").unwrap();
    copy.as_file().set_len(3 << 20).unwrap();
    fs::write(folder.path().join("a,b.img"), &data).unwrap();
    run_in(&folder, &["a,,b.img,ro", copy.path().to_str().unwrap()])
        .script("cat /dev/vdb >/dev/vdc && ! echo x >/dev/vdb")
        .outcome()
        .expect_code(0);
    assert!(fs::read(&copy).unwrap() == data);
    assert!(fs::read(folder.path().join("a,b.img")).unwrap() == data);
}

#[test]
fn file_systems_are_left_whole_and_clean_whoever_mounted_them() {
    let folder = TempDir::new().unwrap();
    let images = ["inner", "outer", "own"].map(|name| ext4_image(&folder, name));
    let script = "mount /dev/vdd /mnt && echo inner >'/a b/c/note' && echo outer >'/a b/note' && \
                  exec 3>/mnt/note && echo own >&3 && { sleep 1000 & } && exit 7";
    run_in(&folder, &["inner,mount=/a b/c", "outer,mount=/a b", "own"])
        .script(script)
        .outcome()
        .expect_code(7);
    for (image, note) in images.iter().zip(["inner\n", "outer\n", "own\n"]) {
        assert_eq!(read_from(image, "note"), note);
        let summary = output_of(e2fs("dumpe2fs").arg("-h").arg(image));
        assert!(!summary.contains("needs_recovery"), "{note}{summary}");
        output_of(e2fs("e2fsck").arg("-fn").arg(image));
    }
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_most_drives_allowed_all_appear() {
    let folder = TempDir::new().unwrap();
    ext4_image(&folder, "shared");
    let mut drives = vec!["shared,ro"; 13];
    drives.push("shared,ro,mount=/last");
    let outcome = run_in(&folder, &drives)
        .script("grep -o '^/dev/vd. /last ext4 ro' /proc/mounts")
        .outcome();
    assert_eq!(outcome.expect_code(0).stdout, "/dev/vdo /last ext4 ro\n");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_drive_without_a_file_system_is_not_mounted() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("blank"), vec![0; 1 << 20]).unwrap();
    run_in(&folder, &["blank,mount=/data"])
        .arg("true")
        .outcome()
        .expect_code(125)
        .expect_stderr(&["cannot mount /dev/vdb on \"/data\"", "mkfs.ext4"]);
}

#[test]
fn a_bad_drive_is_refused_before_the_boot() {
    let folder = TempDir::new().unwrap();
    for (name, size) in [("good", 512), ("odd", 513), ("empty", 0), ("taken", 512)] {
        fs::write(folder.path().join(name), vec![0; size]).unwrap();
    }
    let taken = File::open(folder.path().join("taken")).unwrap();
    taken.lock().unwrap();
    let root = ext4_image(&folder, "root");
    for (drives, cause) in [
        (&["missing"][..], "No such file"),
        (&["."], "neither a file nor a block device"),
        (&["good,readonly"], "write a comma in a path as two"),
        (&["good,mount=data"], "absolute path"),
        (&["odd"], "truncate -s %512"),
        (&["empty"], "it is empty"),
        (&["taken,ro"], "it is in use"),
        (&["good", "./good,ro"], "it is in use"),
        (&["root"], "it is also the root"),
        (&["good,ro,mount=/a", "good,ro,mount=/a/"], "two drives"),
        (&["good,ro"; 15], "at most 14"),
    ] {
        let outcome = run_in(&folder, drives).arg("--rootfs").arg(&root).outcome();
        let outcome = outcome.expect_code(125).expect_stderr(&[cause]);
        assert_eq!(outcome.fallback_notices, 0);
    }
}
