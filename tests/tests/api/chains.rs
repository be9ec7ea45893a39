//! Diffs in files of their own: `jumpjack snapshot`, and merges by other programs.

use std::fs;
use std::process::Command;

use jumpjack_tests::{Running, Stage, overlay, programs};
use serde_json::json;

use crate::snapshots::{advance, create, loading, next_count, parent, restore};
use crate::state_files::assert_load_fails;
use crate::tiny_guest::count;
use crate::{on_stage, tiny, with};

/// Takes `NAME0`, which counts `b2` next, and the diffs `NAME1` to `NAME3`.
fn chain(stage: &Stage, name: &str) {
    let mut guest = parent(tiny(stage).machine("track_dirty_pages", true));
    create(&guest.api, &format!("{name}0"), json!({})).done();
    for number in 1..=3 {
        advance(&mut guest);
        let diff = json!({"snapshot_type": "Diff"});
        create(&guest.api, &format!("{name}{number}"), diff).done();
    }
}

fn start_from(stage: &Stage, name: &str) {
    fs::copy(stage.path(&format!("{name}.memory")), stage.path("base")).unwrap();
}

fn on_base(name: &str) -> serde_json::Value {
    json!({"snapshot_path": format!("{name}.state"), "mem_file_path": "base", "resume_vm": true})
}

/// What it prints, or else its error.
pub fn snapshot_command(stage: &Stage, words: &str) -> Result<String, String> {
    let mut command = Command::new(&programs().launcher);
    let outcome = Running::spawn(stage, "", command.arg("snapshot").args(words.split(' '))).wait();
    match outcome.status {
        Some(0) => Ok(outcome.console),
        _ => Err(outcome.log),
    }
}

#[test]
fn merge_takes_diffs_in_order_and_changes_nothing_for_any_other_list() {
    on_stage(|stage| {
        ["a", "b"].into_iter().for_each(|name| chain(stage, name));
        start_from(stage, "a0");
        fs::write(
            stage.path("filled"),
            fs::read(stage.path("a1.memory")).unwrap(),
        )
        .unwrap();
        for (diffs, cause) in [
            ("a2.memory", "does not follow"),
            ("a1.memory a3.memory", "does not follow"),
            ("a2.memory a1.memory", "does not follow"),
            ("b1.memory", "does not follow"),
            ("a1.memory b0.memory", "not a diff"),
            ("a1.state", "it has"),
            ("filled", "holes"),
        ] {
            let error = snapshot_command(stage, &format!("merge base {diffs}")).unwrap_err();
            assert!(
                error.contains(cause) && error.contains("help: "),
                "{diffs}: {error}"
            );
        }
        let mut clone = restore(stage, on_base("a0"));
        let error = snapshot_command(stage, "merge base a1.memory").unwrap_err();
        assert!(error.contains("reading it"), "{error}");
        assert_eq!(count(&mut clone), "b2");
        drop(clone);

        snapshot_command(stage, "merge base a1.memory").unwrap();
        assert_eq!(count(&mut restore(stage, on_base("a1"))), "c3");
        // One that is in it already is passed over.
        snapshot_command(stage, "merge base a1.memory a2.memory a3.memory").unwrap();
        assert_eq!(count(&mut restore(stage, on_base("a3"))), "e5");
    });
}

#[test]
fn a_wrong_merge_by_another_program_is_refused_at_the_load() {
    on_stage(|stage| {
        ["a", "b"].into_iter().for_each(|name| chain(stage, name));
        let merge = |base, diffs: &[&str], last_reaches: u64| {
            start_from(stage, base);
            for (diff, rest) in diffs.iter().zip((0..diffs.len()).rev()) {
                let end = if rest == 0 { last_reaches } else { u64::MAX };
                overlay(
                    &stage.path(&format!("{diff}.memory")),
                    &stage.path("base"),
                    end,
                );
            }
        };
        merge("a0", &["a1", "a2", "a3"], u64::MAX);
        assert_eq!(count(&mut restore(stage, on_base("a3"))), "e5");
        for (base, diffs, end, cause) in [
            ("a0", &["a1", "a3"][..], u64::MAX, "stale pages"),
            ("a0", &["a3"], u64::MAX, "stale pages"),
            ("a0", &["a1", "a2", "a3"], 1 << 20, "stale pages"),
            ("a0", &["a1", "a3", "a2"], u64::MAX, "does not belong"),
            ("b0", &["a1", "a2", "a3"], u64::MAX, "another guest's base"),
        ] {
            merge(base, diffs, end);
            assert_load_fails(stage, on_base("a3"), cause);
            let error = snapshot_command(stage, "inspect a3.state base").unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    });
}

#[test]
fn a_later_diff_or_a_siblings_in_the_file_is_refused() {
    on_stage(|stage| {
        chain(stage, "a");
        let diff = || json!({"snapshot_type": "Diff"});
        // One sibling's marks could cover another's by chance, but not those of several.
        for name in ["s1", "s2", "s3", "s4"] {
            let clone = restore(
                stage,
                with(loading("a0"), json!({"track_dirty_pages": true})),
            );
            clone.api.pause();
            create(&clone.api, name, diff()).done();
            let guest = tiny(stage).machine("track_dirty_pages", true).launch();
            guest.api.pause();
            create(&guest.api, &name.replace('s', "first"), diff()).done();
        }
        for files in [
            &["a0", "a2", "a1"][..],
            &["a0", "s1", "s2", "s3", "s4"],
            &["first1", "first2", "first3", "first4"],
        ] {
            start_from(stage, files[0]);
            for name in &files[1..] {
                overlay(
                    &stage.path(&format!("{name}.memory")),
                    &stage.path("base"),
                    u64::MAX,
                );
            }
            assert_load_fails(stage, on_base(files[files.len() - 1]), "another snapshot");
        }
    });
}

#[test]
fn a_diff_that_needs_no_base_stays_so_and_is_merged_in_order_too() {
    on_stage(|stage| {
        let (mut guest, diff) = (parent(tiny(stage)), || json!({"snapshot_type": "Diff"}));
        for name in ["one", "two"] {
            advance(&mut guest);
            create(&guest.api, name, diff()).done();
        }
        start_from(stage, "first");
        assert!(snapshot_command(stage, "merge base two.memory one.memory").is_err());
        snapshot_command(stage, "merge base two.memory").unwrap();
        assert!(snapshot_command(stage, "merge base one.memory").is_err());
        assert_eq!(count(&mut restore(stage, on_base("two"))), "d4");

        let mut clone = restore(stage, loading("one"));
        advance(&mut clone);
        create(&clone.api, "one", diff()).done();
        assert_eq!(next_count(stage, "one"), "d4");
    });
}

#[test]
fn inspect_says_what_each_file_is() {
    on_stage(|stage| {
        chain(stage, "a");
        let inspect = |files| snapshot_command(stage, &format!("inspect {files}")).unwrap();
        let fact = |text: &str, subject: &str| {
            let line = text.lines().find_map(|line| line.strip_prefix(subject));
            line.unwrap_or_else(|| panic!("{text}")).trim().to_owned()
        };
        let (whole, diff) = (inspect("a0.state a0.memory"), inspect("a1.memory"));
        assert_eq!(fact(&whole, "memory file"), "fits this state file");
        assert_eq!(fact(&whole, "randomization"), "kaslr");
        assert_eq!(fact(&whole, "snapshot"), fact(&diff, "follows") + ", whole");
        assert!(fact(&diff, "snapshot").ends_with("needs a base"));
        assert!(fact(&inspect("a2.state"), "snapshot").contains("diff 2 since"));
        assert!(snapshot_command(stage, "inspect kernel").is_err());
    });
}
