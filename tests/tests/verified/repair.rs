//! Repairing a local copy in place.

use std::fs;

use jumpjack_tests::output_of;
use jumpjack_tests::verified::{Attached, empty_cache, jumpjack, publish};

use crate::mock::{Fault, Mock};
use crate::{BLOCK, assert_refused, damage, disk_of, in_folder, noise, shell, with_app};

#[test]
fn any_damage_is_counted_and_repaired_and_then_no_store_or_cache_is_needed() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        let words = format!("{} --local copy", mock.image("app"));
        let verify = || jumpjack(stage, &format!("image verify {words} --trust key.pub"));
        for percent in [1, 10, 50, 100] {
            stage.write("copy", disk);
            let damaged = damage(&stage.path("copy"), percent);
            let report = assert_refused(&mut verify(), "it is damaged");
            assert!(
                report.contains(&format!(
                    ": {damaged} of {} blocks damaged",
                    disk.len() / BLOCK
                )),
                "{report}"
            );
            mock.answers();
            let mut attached = Attached::start(stage, &words);
            assert!(attached.client().read_all().unwrap() == disk);
            attached.await_message("the local copy is whole");
            assert!(fs::read(stage.path("copy")).unwrap() == disk);
            assert!(mock.bytes_sent(".blocks") <= damaged * BLOCK);
            await_unlock(stage, attached);
        }
        mock.fail(Fault::Down, "");
        empty_cache(stage);
        output_of(&mut verify());
        empty_cache(stage);
        assert!(Attached::start(stage, &words).client().read_all().unwrap() == disk);
    });
}

/// Ends it as a user would.
fn await_unlock(stage: &jumpjack_tests::Stage, mut attached: Attached) {
    shell(stage, &format!("kill {}", attached.running.child.id()));
    assert_eq!(attached.running.until(|_| false).status, Some(0));
    assert!(!attached.socket.exists());
}

#[test]
fn a_new_version_is_only_damage_and_two_never_repair_one_file() {
    with_app(|stage, first| {
        let mock = Mock::start(stage);
        let words = format!("{} --local copy", mock.image("app"));
        stage.write("copy", [first, &[1; 5000]].concat());
        let mut old = Attached::start(stage, &words);
        old.await_message("blocks replaced: 0");
        stage.write("root/lib/3.so", noise(33, 10 * BLOCK));
        publish(stage, "root --name app --no-start-up-set");
        let pull = || jumpjack(stage, &format!("image pull {words} --trust key.pub"));
        assert_refused(&mut pull(), "it is in use");
        assert!(
            old.client().read_all().unwrap() == first
                && fs::read(stage.path("copy")).unwrap() == first
        );
        await_unlock(stage, old);
        mock.answers();
        output_of(&mut pull());
        assert!(mock.bytes_sent(".blocks") < 12 * BLOCK);
        assert!(fs::read(stage.path("copy")).unwrap() == disk_of(stage, "app"));
    });
}

#[test]
fn a_repair_goes_on_once_the_store_is_back() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        mock.fail(Fault::Down, ".blocks");
        let mut attached = Attached::start(stage, &format!("{} --local copy", mock.image("app")));
        attached.await_message("the repair has paused");
        mock.mend();
        attached.await_message("the local copy is whole");
        assert!(fs::read(stage.path("copy")).unwrap() == disk);
    });
}

#[test]
fn a_reader_that_starts_again_leaves_alone_what_has_taken_the_name_of_its_copy() {
    with_app(|stage, disk| {
        let words = format!("{} --local copy", in_folder(stage, "app"));
        let mut attached = Attached::start(stage, &words);
        attached.await_message("the local copy is whole");
        let reader = attached.reader();
        shell(
            stage,
            &format!("mv copy moved; echo mine >copy; truncate -s 0 moved; kill -9 {reader}"),
        );
        attached
            .running
            .until(|it| it.log.matches("is whole").count() == 2);
        assert!(fs::read(stage.path("moved")).unwrap() == disk);
        assert_eq!(fs::read(stage.path("copy")).unwrap(), b"mine\n");
    });
}

#[test]
fn a_copy_is_repaired_although_the_cache_is_full() {
    with_app(|stage, disk| {
        fs::create_dir_all(stage.path("cache/jumpjack/verified")).unwrap();
        stage.write("cache/jumpjack/verified/held", noise(1, 2 << 20));
        let held = fs::File::open(stage.path("cache/jumpjack/verified/held")).unwrap();
        held.lock_shared().unwrap();
        let words = format!(
            "image pull {} --trust key.pub --local copy",
            in_folder(stage, "app")
        );
        output_of(jumpjack(stage, &words).env("JUMPJACK_CACHE_SIZE", "1M"));
        assert!(fs::read(stage.path("copy")).unwrap() == disk);
    });
}
