//! A guest is what a container of the same image would be.

use std::fs;
use std::path::Path;
use std::process::Command;

use jumpjack_tests::output_of;
use tempfile::TempDir;

use crate::launch::{CommandExt, run};
use crate::roots::{Cache, busybox_program};

/// The layer has what only root could put in a folder. Its user is `ada`, and its folder is not there.
const IMAGE: &str = r#"
python3 - "$0" <<'END'
import io, struct, sys, tarfile
def add(name, data=b"", mode=0o644, **fields):
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(data), mode
    for key, value in fields.items():
        setattr(info, key, value)
    layer.addfile(info, io.BytesIO(data))
with tarfile.open("layer.tar", "w") as layer:
    program = open(sys.argv[1], "rb").read()
    add(".", mode=0o700, type=tarfile.DIRTYPE)
    add("bin/sh", program, 0o755)
    add("opt/ping", program, 0o755, pax_headers={"SCHILY.xattr.security.capability": struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()})
    add("etc/passwd", b"ada:x:1000:100::/home/ada:/bin/sh\n")
    add("etc/group", b"users:x:100:\nvideo:x:44:ada\n")
    add("etc/hosts", b"192.0.2.7 own")
    add("etc/hostname", type=tarfile.SYMTYPE, linkname="/proc/kallsyms")
    add("granted", b"by the list\n", 0o660, pax_headers={"SCHILY.acl.access": "user::rw-,user:ada:rw-,group::---,mask::rw-,other::---"})
    add("denied", b"secret\n", 0o644, pax_headers={"SCHILY.acl.access": "user::rw-,user:1000:---,group::r--,mask::r--,other::r--"})
END
umoci init --layout image; umoci new --image image:v1; umoci raw add-layer --image image:v1 layer.tar
umoci config --image image:v1 --config.user ada --config.workingdir /srv/here"#;

fn image() -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut script = Command::new("sh");
    output_of(
        script
            .args(["-ec", IMAGE])
            .arg(busybox_program())
            .current_dir(&folder),
    );
    folder
}

fn run_in(image: &Path) -> Command {
    let mut command = run();
    command.arg("--rootfs").arg(image.join("image"));
    command
}

#[test]
fn the_images_user_folder_capabilities_and_access_lists_are_in_force() {
    let script = r#"set -e
        echo "$(id -u) $(id -G) $HOME $PWD" >/dev/stdout
        cat /dev/stdin /etc/hostname
        /opt/ping -c1 localhost >/dev/null; /opt/ping -c1 "$(hostname)" >/dev/null
        ! ping -c1 localhost >/dev/null 2>&1 || echo no capability is needed
        grep own /etc/hosts
        echo and copied up >>/granted; cat /granted
        cat /denied 2>/dev/stderr || true"#;
    let image = image();
    let mut launch = run_in(image.path()).script(script).launch();
    launch.feed(b"input\n".into());
    let outcome = launch
        .finish()
        .expect_code(0)
        .expect_stderr(&["Permission denied"]);
    let expected = "1000 100 44 /home/ada /srv/here\ninput\njumpjack\n192.0.2.7 own\nby the list\nand copied up\n";
    assert_eq!(outcome.stdout, expected);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn another_user_and_folder_can_be_named_and_an_unknown_user_runs_nothing() {
    let image = image();
    let as_root = run_in(image.path())
        .args(["-u", "0:video", "-w", "/opt"])
        .script("echo $(id -u) $(id -G) $HOME $PWD")
        .outcome();
    assert_eq!(as_root.expect_code(0).stdout, "0 44 /root /opt\n");
    let unknown = run_in(image.path())
        .args(["--user", "bob"])
        .script("echo ran")
        .outcome();
    assert_eq!(
        unknown
            .expect_code(125)
            .expect_stderr(&["no user \"bob\""])
            .stdout,
        ""
    );
}

#[test]
fn running_out_of_memory_is_said_and_a_root_that_changes_fails_the_run() {
    let root = tempfile::NamedTempFile::new().unwrap();
    fs::copy(jumpjack_tests::busybox(), &root).unwrap();
    // The pipeline hides the kill from the status.
    let script = "tail /dev/zero | cat; echo survived; read -r _";
    let mut command = run();
    let mut launch = command
        .args(["--memory", "80M", "--rootfs"])
        .arg(root.path())
        .script(script)
        .launch();
    launch.await_output("survived");
    std::io::Write::write_all(&mut root.as_file(), &[0]).unwrap();
    let causes = [
        "the guest ran out of memory",
        "--memory",
        "root was written to",
    ];
    launch.finish().expect_code(125).expect_stderr(&causes);
}

#[test]
fn the_cache_lists_what_it_holds_and_keeps_only_what_is_in_use_or_within_its_bound() {
    let (cache, images) = (Cache::new(), [image(), crate::roots::bare_root()]);
    let start = |root: &Path| {
        let mut command = cache.run();
        command
            .env("JUMPJACK_CACHE_SIZE", "1M")
            .arg("--rootfs")
            .arg(root);
        let mut launch = command.script("sleep 9999").launch();
        launch.await_hypervisor();
        launch
    };
    let listed = || {
        let text = cache.command(&["list"]).outcome().expect_code(0).stdout;
        let images = text.lines().filter(|line| line.contains("  images/"));
        images
            .map(|line| line.contains("in use"))
            .collect::<Vec<_>>()
    };
    let prune = || cache.command(&["prune"]).outcome().expect_code(0).stdout;
    drop(start(&images[0].path().join("image")));
    assert_eq!(listed(), [false]);
    let running = start(images[1].path());
    assert!(!prune().contains("images/") && listed() == [true]);
    drop(running);
    assert!(prune().contains("removed images/") && listed().is_empty());
}
