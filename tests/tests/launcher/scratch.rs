//! The disk that takes the root's changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_tests::{eventually, programs};
use rustix::process::Signal;

use crate::launch::{CommandExt, jumpjack_at};
use crate::unprivileged::{Way, both_ways};

both_ways!(long: the_root_takes_more_than_the_memory_up_to_its_size_and_nothing_outlives_a_kill);
fn the_root_takes_more_than_the_memory_up_to_its_size_and_nothing_outlives_a_kill(
    way: Way,
    folder: &Path,
) {
    let script = "echo first >/note; rm -r /sbin; dd if=/dev/zero of=/tmp/big bs=1M 2>&1 | grep -o 'No space.*'
        echo $(($(stat -c %s /tmp/big) >> 20)) $(cat /note) full; sleep 1000";
    let mut launch = way
        .run_in(folder)
        .args(["--memory", "80M", "--scratch", "100M"])
        .script(script)
        .launch();
    launch.await_output("full");
    assert_eq!(
        launch.stdout.text(),
        "No space left on device\n91 first full\n"
    );

    let descriptors = fs::read_dir(format!("/proc/{}/fd", launch.child.id()))
        .unwrap()
        .flatten();
    let mut files = descriptors.flat_map(|it| fs::metadata(it.path()));
    assert_eq!(files.find(|it| it.len() == 100 << 20).unwrap().nlink(), 0);
    launch.signal(Signal::KILL);
    // The janitor needs a moment for the other files.
    eventually("the launcher's end", || launch.child.try_wait().unwrap());
    assert_eq!(launch.finish().code, None);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_host_that_runs_out_of_room_fails_the_run() {
    Way::Kvm.test(|folder| {
        let script = r#"mount -t tmpfs -o size=16M none /var/tmp; mount -t tmpfs none "$PWD"
            TMPDIR=/var/tmp XDG_CACHE_HOME=$PWD exec "$@""#;
        let kernel = jumpjack_sandbox::places::GUEST_KERNEL.find().unwrap();
        let mut command = jumpjack_at("unshare".as_ref(), "--map-root-user");
        command
            .args(["--mount", "sh", "-ec", script, "sh"])
            .current_dir(folder);
        command
            .arg(&programs().launcher)
            .args(["run", "--scratch", "1G", "--kernel"])
            .arg(kernel);
        command
            .arg("--rootfs")
            .arg(jumpjack_sandbox::places::GUEST_ROOT.find().unwrap());
        let outcome = command
            .script("dd if=/dev/zero of=/big bs=1M count=32 conv=fsync; sync; true")
            .outcome();
        outcome
            .expect_code(125)
            .expect_stderr(&["writes to the scratch disk were lost"]);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_limit_on_file_sizes_shrinks_the_default_and_refuses_more() {
    Way::Kvm.test(|_| {
        let limited = |options: &[&str]| {
            let mut command = jumpjack_at("prlimit".as_ref(), "--fsize=67108864");
            command.arg(&programs().launcher).arg("run").args(options);
            command.script("blockdev --getsize64 /dev/vdb").outcome()
        };
        assert_eq!(limited(&[]).expect_code(0).stdout, "67108864\n");
        limited(&["--scratch=1G"])
            .expect_code(125)
            .expect_stderr(&["64 MiB", "ulimit -f"]);
    });
}
