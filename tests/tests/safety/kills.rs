//! A kill before each system call in turn, while a snapshot or a prepared kernel is written.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_tests::small::{on_stage, tiny};
use jumpjack_tests::{Stage, names_in, output_of, programs, tiny_guest};
use serde_json::json;

use crate::tracee::Tracee;
use crate::{next_count, snapshot};

/// What the files hold after each kill, with the old snapshot at `b2` and the new at `c3`.
fn after_each_kill(stage: &Stage, kind: &str, has_older: bool) -> Vec<Result<String, String>> {
    let mut results = Vec::new();
    loop {
        let _ = fs::remove_dir_all(stage.path("to"));
        fs::create_dir(stage.path("to")).unwrap();
        let guest = tiny(stage)
            .machine("mem_size_mib", 32)
            .machine("track_dirty_pages", true);
        let mut monitor = guest.launch();
        tiny_guest::count(&mut monitor);
        if has_older {
            monitor.api.pause();
            snapshot(&monitor.api, "Full", "to").done();
            monitor.api.resume();
        }
        tiny_guest::count(&mut monitor);
        monitor.api.pause();

        let mut main = Tracee::seize(monitor.pid());
        let body = json!({"snapshot_type": kind, "snapshot_path": "to/state", "mem_file_path": "to/memory"}).to_string();
        let mut client = monitor.api.connect().into_inner();
        write!(
            client,
            "PUT /snapshot/create HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        main.run_to_call(libc::SYS_fcntl);
        // A call that only looks leaves the files as the next call finds them.
        let looks = [
            libc::SYS_ioctl,
            libc::SYS_statx,
            libc::SYS_readlink,
            libc::SYS_brk,
            libc::SYS_fcntl,
            libc::SYS_pread64,
            libc::SYS_close,
        ];
        let mut calls =
            std::iter::repeat_with(|| main.next_call()).filter(|call| !looks.contains(call));
        let is_over = calls
            .by_ref()
            .take(results.len() + 1)
            .any(|call| call == libc::SYS_ppoll);
        monitor.running.child.kill().unwrap();
        drop((main, monitor));
        results.push(next_count(stage, "to"));
        if is_over {
            return results;
        }
    }
}

/// The results in order, without repeats, and with any refusal as `refused`.
fn stages(results: &[Result<String, String>]) -> Vec<&str> {
    let mut stages: Vec<_> = results
        .iter()
        .map(|it| it.as_deref().unwrap_or("refused"))
        .collect();
    stages.dedup();
    stages
}

#[test]
fn a_first_snapshot_is_refused_until_it_is_whole() {
    on_stage(|stage| {
        let results = after_each_kill(stage, "Full", false);
        assert_eq!(stages(&results), ["refused", "c3"], "{results:?}");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn an_older_snapshot_loads_until_the_one_that_replaces_it_does() {
    on_stage(|stage| {
        let results = after_each_kill(stage, "Full", true);
        assert_eq!(stages(&results), ["b2", "c3"], "{results:?}");
        assert_eq!(names_in(stage.path("to")), ["memory", "state"]);
    });
}

#[test]
fn an_older_snapshot_loads_until_the_diff_that_is_merged_into_it_does() {
    on_stage(|stage| {
        let results = after_each_kill(stage, "Diff", true);
        assert_eq!(stages(&results), ["b2", "c3"], "{results:?}");
    });
}

#[test]
fn a_merge_that_is_killed_passes_for_no_other_state_and_can_be_run_again() {
    on_stage(|stage| {
        let mut monitor = tiny(stage).machine("track_dirty_pages", true).launch();
        for (kind, folder) in [("Full", "base"), ("Diff", "diff")] {
            fs::create_dir(stage.path(folder)).unwrap();
            tiny_guest::count(&mut monitor);
            monitor.api.pause();
            snapshot(&monitor.api, kind, folder).done();
            monitor.api.resume();
        }
        drop(monitor);
        let (words, mut results) = (
            ["snapshot", "merge", "base/memory", "diff/memory"],
            Vec::new(),
        );
        let script =
            "rm -rf old new; mkdir old new; cp --sparse=always saved base/memory; cp base/state old
                      cp diff/state new; ln -s ../base/memory old; ln -s ../base/memory new";
        fs::rename(stage.path("base/memory"), stage.path("saved")).unwrap();
        loop {
            output_of(
                Command::new("sh")
                    .args(["-ec", script])
                    .current_dir(stage.folder()),
            );
            let mut command = Command::new(&programs().launcher);
            let (mut child, mut tracee) =
                Tracee::spawn(command.args(words).current_dir(stage.folder()));
            let changes = [libc::SYS_pwrite64, libc::SYS_exit_group];
            let calls =
                std::iter::repeat_with(|| tracee.next_call()).filter(|it| changes.contains(it));
            let is_over = calls
                .take(results.len() + 1)
                .any(|it| it == libc::SYS_exit_group);
            child.kill().unwrap();
            child.wait().unwrap();
            results.push(next_count(stage, "old").or_else(|_| next_count(stage, "new")));
            stage.jumpjack(&words);
            assert_eq!(next_count(stage, "new").unwrap(), "c3");
            if is_over {
                break assert_eq!(stages(&results), ["b2", "refused", "c3"], "{results:?}");
            }
        }
    });
}

#[test]
fn a_prepared_kernel_is_the_old_one_or_the_whole_new_one() {
    Stage::here(|stage| {
        let (old, new) = (
            Sample::with_code(b"old").prepared(),
            Sample::new().prepared(),
        );
        stage.write("bzimage", bzimage(&Sample::new().payload()));
        fs::create_dir(stage.path("to")).unwrap();
        let mut seen = BTreeSet::new();
        for calls in 1.. {
            stage.write("to/kernel", &old);
            let mut command = Command::new(&programs().launcher);
            command.args(["kernel", "prepare", "bzimage", "-o", "to/kernel"]);
            let (mut child, mut tracee) = Tracee::spawn(
                command
                    .current_dir(stage.folder())
                    .stdout(Stdio::null())
                    .stderr(Stdio::null()),
            );
            let is_over = (0..calls).any(|_| tracee.next_call() == libc::SYS_exit_group);
            child.kill().unwrap();
            child.wait().unwrap();
            for name in names_in(stage.path("to")) {
                let bytes = fs::read(stage.path("to").join(&name)).unwrap();
                assert!(bytes == old || bytes == new, "{name} after {calls} calls");
            }
            seen.insert(fs::read(stage.path("to/kernel")).unwrap());
            if is_over {
                break;
            }
        }
        assert_eq!(seen.len(), 2);
    });
}
