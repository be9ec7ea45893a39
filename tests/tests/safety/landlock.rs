//! Landlock. These run on the emulated host, whose kernel is known to have Landlock.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;

use jumpjack_tests::small::{equipped, furnish, tiny};
use jumpjack_tests::{Monitor, Stage, tiny_guest, with_emulated_host, with_network};
use serde_json::json;

use crate::snapshot;
use crate::tracee::Tracee;

/// Its main thread is made to open a file, which seccomp allows.
fn assert_opens_nothing_without_an_api(stage: &Stage) {
    let mut running = equipped(tiny(stage)).start();
    let keys = running.child.stdin.take().unwrap();
    (&keys).write_all(b"c").unwrap();
    running.wait_for("a1");
    let pid = running.child.id();
    // The last argument is the config file's name, and the process has it as text.
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let end: u64 = status.split(' ').nth(48).unwrap().parse().unwrap();
    let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    let name = words.split('\0').nth_back(1).unwrap();
    assert!(stage.path(name).exists(), "{words}");
    let address = end - name.len() as u64 - 1;
    let result = Tracee::seize(pid).result_of(libc::SYS_open, [address, 0, 0, 0]);
    assert_eq!(result, -i64::from(libc::EACCES));
    (&keys).write_all(&[tiny_guest::REBOOT]).unwrap();
    assert_eq!(running.wait().status, Some(0));
    assert!(!stage.path("vsock").exists());
}

#[test]
fn all_works_under_the_allowed_paths_and_nothing_outside_them() {
    let body = |stage: &Stage| {
        furnish(stage);
        let [other, outside] = ["other", "outside"].map(|name| {
            fs::create_dir(stage.local(name)).unwrap();
            fs::write(stage.local(name).join("disk"), [1; 512]).unwrap();
            stage.local(name).display().to_string()
        });
        let flags = format!("--allow-path . --allow-path {other}");
        let mut monitor = equipped(tiny(stage)).flags(&flags).launch();
        assert_eq!(tiny_guest::count(&mut monitor), "a1");

        let swap = |path: &str| {
            let drive = json!({"drive_id": "root", "path_on_host": path});
            monitor.api.patch("/drives/root", drive)
        };
        swap(&format!("{other}/disk")).done();
        symlink(format!("{outside}/disk"), stage.path("link")).unwrap();
        for path in [
            &format!("{outside}/disk"),
            &format!("{other}/../outside/disk"),
            "link",
        ] {
            assert!(swap(path).fault().contains("--allow-path"), "{path}");
        }
        monitor.api.pause();
        assert!(
            snapshot(&monitor.api, "Full", &outside)
                .fault()
                .contains("--allow-path")
        );
        assert_eq!(jumpjack_tests::names_in(&outside), ["disk"]);
        for kind in ["Full", "Full", "Diff"] {
            snapshot(&monitor.api, kind, &other).done();
        }
        drop(monitor);
        fs::remove_file(stage.path("vsock")).unwrap();

        let mut clone = Monitor::start(stage, &flags.split(' ').collect::<Vec<_>>());
        let request = json!({"snapshot_path": format!("{other}/state"), "mem_file_path": format!("{other}/memory"), "resume_vm": true});
        clone.api.put("/snapshot/load", request).done();
        assert_eq!(tiny_guest::count(&mut clone), "b2");

        let outcome = tiny(stage).flags("--allow-path").flags(&other).run();
        let is_explained = outcome.log.contains("\"tiny\"") && outcome.log.contains("--allow-path");
        assert!(outcome.status == Some(1) && is_explained, "{outcome}");

        drop(clone);
        fs::remove_file(stage.path("vsock")).unwrap();
        assert_opens_nothing_without_an_api(stage);
    };
    with_emulated_host(|_| {}, |_| with_network(|| Stage::here(body)));
}
