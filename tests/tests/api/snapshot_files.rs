//! What a snapshot does to the files that it is given, and to the guests that run from them.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::process::Command;

use jumpjack_tests::small::furnish;
use jumpjack_tests::{Stage, names_in, output_of, with_emulated_host};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;

use crate::snapshots::{advance, create, loading, next_count, parent, restore};
use crate::tiny_guest::count;
use crate::{assert_fault, on_stage, tiny, with};

#[test]
fn no_snapshot_changes_the_memory_of_a_running_sibling() {
    on_stage(|stage| {
        for (kind, is_tracked) in [("Diff", true), ("Diff", false), ("Full", false)] {
            parent(tiny(stage));
            let body = with(loading("first"), json!({"track_dirty_pages": is_tracked}));
            let [mut writer, mut sibling] = [(); 2].map(|()| restore(stage, body.clone()));
            advance(&mut writer);
            create(&writer.api, "first", json!({"snapshot_type": kind})).done();
            assert_eq!(count(&mut sibling), "b2", "{kind}");
            assert_eq!(next_count(stage, "first"), "c3", "{kind}");
        }
    });
}

#[test]
fn a_file_that_a_page_server_reads_is_left_as_it_was() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage).machine("track_dirty_pages", true));
        let (served, mut counter) = (File::open(stage.path("first.memory")).unwrap(), [0]);
        advance(&mut parent);
        create(&parent.api, "first", json!({"snapshot_type": "Diff"})).done();
        served.read_exact_at(&mut counter, 0x30_0000).unwrap();
        assert_eq!((counter, &*next_count(stage, "first")), ([1], "c3"));
    });
}

#[test]
fn a_mapped_file_that_cannot_be_replaced_is_refused() {
    on_stage(|stage| {
        let parent = parent(tiny(stage));
        fs::hard_link(stage.path("first.memory"), stage.path("link")).unwrap();
        let mut clone = restore(stage, loading("first"));
        assert_fault(&create(&parent.api, "first", json!({})), "other links");
        let as_state = json!({"snapshot_path": "first.memory"});
        assert_fault(&create(&parent.api, "other", as_state), "reading it");
        assert_eq!([count(&mut clone), next_count(stage, "first")], ["b2"; 2]);
    });
}

#[test]
fn new_files_are_private_and_old_ones_keep_their_mode_and_links() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage));
        let status = |name: &str| fs::metadata(stage.path(name)).unwrap();
        for (name, link) in [
            ("first.state", "hard.state"),
            ("first.memory", "hard.memory"),
        ] {
            assert_eq!(status(name).mode() & 0o777, 0o600);
            fs::set_permissions(stage.path(name), Permissions::from_mode(0o640)).unwrap();
            fs::hard_link(stage.path(name), stage.path(link)).unwrap();
            symlink(name, stage.path(&name.replace("first", "soft"))).unwrap();
        }
        for (kind, expected) in [("Full", "c3"), ("Diff", "d4")] {
            advance(&mut parent);
            create(&parent.api, "soft", json!({"snapshot_type": kind})).done();
            assert_eq!(next_count(stage, "hard"), expected);
            assert_eq!(status("first.memory").mode() & 0o777, 0o640);
        }
    });
}

#[test]
fn the_callers_descriptors_get_the_bytes() {
    on_stage(|stage| {
        let mut parent = parent(tiny(stage).machine("track_dirty_pages", true));
        let memfd = File::from(memfd_create("memory", MemfdFlags::CLOEXEC).unwrap());
        let nameless = tempfile::tempfile().unwrap();
        let [state, memory] = [&nameless, &memfd]
            .map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
        let files = json!({"snapshot_path": state, "mem_file_path": memory});
        for (kind, expected) in [("Full", "c3"), ("Diff", "d4")] {
            advance(&mut parent);
            let body = with(files.clone(), json!({"snapshot_type": kind}));
            parent.api.put("/snapshot/create", body).done();
            let body = with(files.clone(), json!({"resume_vm": true}));
            assert_eq!(count(&mut restore(stage, body)), expected);
        }
    });
}

#[test]
fn a_bind_mount_and_a_folder_with_no_room_for_a_second_file_get_the_bytes() {
    let body = |stage: &Stage| {
        furnish(stage);
        let script =
            "mkdir lone; mount -t tmpfs -o nr_inodes=2 tmpfs lone; touch lone/memory real bound
                      mount --bind real bound; ! touch lone/second";
        output_of(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(stage.folder()),
        );
        chown(stage.path("real"), Some(1234), Some(1234)).unwrap();
        for (written, read) in [("lone/memory", "lone/memory"), ("bound", "real")] {
            let mut parent = parent(tiny(stage).machine("track_dirty_pages", true));
            for (kind, expected) in [("Full", "c3"), ("Diff", "d4"), ("Full", "e5")] {
                advance(&mut parent);
                let fields = json!({"snapshot_type": kind, "mem_file_path": written});
                create(&parent.api, "first", fields).done();
                let body = json!({"snapshot_path": "first.state", "mem_file_path": read, "resume_vm": true});
                assert_eq!(count(&mut restore(stage, body)), expected);
            }
        }
        assert_eq!(fs::metadata(stage.path("real")).unwrap().uid(), 1234);
    };
    with_emulated_host(|_| {}, |_| Stage::here(body));
}

#[test]
fn a_drive_of_this_guest_or_another_is_never_a_snapshots_file() {
    on_stage(|stage| {
        stage.write("theirs", [7; 512]);
        stage.write("ours", [7; 512]);
        fs::hard_link(stage.path("ours"), stage.path("link")).unwrap();
        let _other = tiny(stage).drive("theirs", json!({})).launch();
        let parent = parent(tiny(stage).drive("ours", json!({"is_read_only": true})));
        let before = names_in(stage.folder());
        for field in ["snapshot_path", "mem_file_path"] {
            for (path, cause) in [("link", "guest's drives"), ("theirs", "as a drive")] {
                assert_fault(&create(&parent.api, "new", json!({field: path})), cause);
                assert_eq!(fs::read(stage.path(path)).unwrap(), [7; 512]);
            }
        }
        assert_eq!(names_in(stage.folder()), before);
    });
}

#[test]
fn a_clones_snapshot_leaves_its_parents_file_sparse_even_in_memory() {
    on_stage(|stage| {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let name = format!("{}/parent", folder.path().display());
        create(&parent(tiny(stage)).api, &name, json!({})).done();
        let blocks = |name: &str| {
            stage
                .path(&format!("{name}.memory"))
                .metadata()
                .unwrap()
                .blocks()
        };
        let before = blocks(&name);
        let mut clone = restore(stage, loading(&name));
        advance(&mut clone);
        create(&clone.api, "child", json!({})).done();
        assert_eq!(blocks(&name), before);
        assert!(blocks("child") * 512 < 4 << 20);
        assert_eq!(next_count(stage, "child"), "c3");

        // Without tracking, a hole that anyone has read passes for a change.
        fs::read(stage.path("child.memory")).unwrap();
        let mut clone = restore(stage, loading("child"));
        advance(&mut clone);
        create(&clone.api, "child", json!({"snapshot_type": "Diff"})).done();
        assert!(blocks("child") * 512 < 4 << 20);
        assert_eq!(next_count(stage, "child"), "d4");
    });
}
