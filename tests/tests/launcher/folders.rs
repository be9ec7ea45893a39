//! `--volume`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use jumpjack_tests::{debian_kernel, names_in};
use rustix::process::{Signal, geteuid, kill_process};

use crate::kernels::with_debian;
use crate::launch::{CommandExt, run};
use crate::network::expect_refusal;
use crate::unprivileged::{Way, both_ways};

both_ways!(the_guests_root_gets_no_further_than_the_folders_and_modes_given);
fn the_guests_root_gets_no_further_than_the_folders_and_modes_given(way: Way, folder: &Path) {
    let at = |name| folder.join(name);
    for it in ["a, b:c/inner", "kept"] {
        fs::create_dir_all(at(it)).unwrap();
    }
    for it in ["secret", "kept/note"] {
        fs::write(at(it), "as it was\n").unwrap();
    }
    symlink(at("secret"), at("a, b:c/absolute")).unwrap();
    symlink("../secret", at("a, b:c/relative")).unwrap();
    let script = r#"
        never() { ! sh -c "$1" 2>/dev/null || echo "done: $1"; }
        cat inner/note
        mount -o remount,rw inner && mount -o remount,suid,dev . || echo no remount
        for change in 'echo >>inner/note' 'touch inner/new' 'rm inner/note' 'chmod 777 inner/note' 'mv inner/note inner/b'; do never "$change"; done
        for name in absolute relative ../secret inner/../../secret; do never "cat $name"; done
        echo made >new; chown 77:77 new; mkdir folder; ln -s /etc/passwd link; cp /bin/sh program
        never 'chmod u+s program'; never 'mknod device c 1 3'
        stat -c '%u:%g' new
        echo waiting; until [ -e later ]; do sleep 0.2; done; cat later"#;
    let options = [
        "-v",
        "kept:/src/inner:ro",
        "--volume",
        "a, b:c:/src",
        "-w",
        "/src",
    ];
    let mut launch = way.run_in(folder).args(options).script(script).launch();
    launch.await_output("waiting");
    fs::write(at("next"), "from the host\n").unwrap();
    fs::rename(at("next"), at("a, b:c/later")).unwrap();
    assert_eq!(
        launch.finish().expect_code(0).stdout,
        "as it was\n0:0\nwaiting\nfrom the host\n"
    );

    assert_eq!(names_in(at("kept")), ["note"]);
    let contents = ["kept/note", "a, b:c/new"].map(|it| fs::read_to_string(at(it)).unwrap());
    assert_eq!(contents, ["as it was\n", "made\n"]);
    for name in ["new", "folder", "link", "program"] {
        let status = at("a, b:c").join(name).symlink_metadata().unwrap();
        assert_eq!(
            (status.uid(), status.mode() & 0o6000),
            (geteuid().as_raw(), 0),
            "{name}"
        );
    }
}

#[test]
fn a_run_ends_with_its_virtiofsd_and_not_in_a_hang() {
    Way::Kvm.test(|folder| {
        let mut command = Way::Kvm.run_in(folder);
        let mut launch = command
            .args(["-v", ".:/a"])
            .script("echo up; while ls /a; do sleep 1; done")
            .launch();
        launch.await_output("up");
        kill_process(launch.await_process("\0--shared-dir\0"), Signal::KILL).unwrap();
        launch
            .finish()
            .expect_code(125)
            .expect_stderr(&["virtiofsd for", "failed"]);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn the_most_folders_and_drives_and_a_network_fit_together() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), run());
    for number in 0..14 {
        let image = folder.path().join(format!("{number}.img"));
        fs::write(&image, format!("{number:<512}")).unwrap();
        command.arg("--drive").arg(image);
    }
    command.args((0..10).map(|number| format!("--volume=.:/f{number}")));
    let script = "echo $(cat /dev/vd[b-o]) $(ls -d /f*/0.img | wc -l) $(ls /sys/class/net) >/note; cat /note";
    jumpjack_tests::with_network(|| {
        let outcome = command
            .current_dir(&folder)
            .arg("--network=user")
            .script(script)
            .outcome();
        assert_eq!(
            outcome.expect_code(0).stdout,
            "0 1 2 3 4 5 6 7 8 9 10 11 12 13 10 eth0 lo\n"
        );
    });
}

#[test]
fn a_folder_that_cannot_be_shared_is_refused_before_the_boot() {
    let many: Vec<_> = (0..11).map(|number| format!("-v /tmp:/{number}")).collect();
    for (arguments, parts) in [
        (
            "-v /no/such/folder:/a",
            &["/no/such/folder", "none is made"][..],
        ),
        ("-v /etc/passwd:/a", &["not a folder"]),
        ("-v /tmp", &["HOST:GUEST"]),
        ("-v /tmp:/a:readonly", &["neither ro nor rw"]),
        ("-v /tmp:/a -v /usr:/a/", &["two things", "/a"]),
        ("-v /tmp:/a -u nobody-here", &["no user \"nobody-here\""]),
        (&many.join(" "), &["at most 10"]),
    ] {
        expect_refusal(arguments, parts);
    }
    assert!(!Path::new("/no").exists());
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn debians_kernel_gets_its_driver_for_folders() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), with_debian(run(), "6.12"));
    command
        .arg("--modules")
        .arg(debian_kernel("6.12").join("modules"));
    command.current_dir(&folder).args(["-v", ".:/out"]);
    command
        .script("uname -r >/out/release")
        .outcome()
        .expect_code(0);
    let release = fs::read_to_string(folder.path().join("release")).unwrap();
    assert!(release.contains("cloud"), "{release}");
}
