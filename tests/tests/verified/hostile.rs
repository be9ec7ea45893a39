//! A store that lies: no wrong byte and no old version gets through.

use std::fs;

use jumpjack_tests::output_of;
use jumpjack_tests::verified::{Attached, empty_cache, jumpjack, publish};

use crate::mock::{Fault, Mock};
use crate::{assert_refused, shell, with_app};

/// In the noise, so that the answers for it are long.
const PLACE: (u64, u64) = (4 << 20, 64 << 10);

fn part(disk: &[u8]) -> Vec<u8> {
    disk[4 << 20..][..64 << 10].into()
}

#[test]
fn a_wrong_answer_is_an_io_error_and_leaves_no_trace() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        for (fault, files, words) in [
            (Fault::Altered, ".blocks", "disk.blocks has a wrong block"),
            (Fault::Altered, ".tree", "disk.tree has a wrong block"),
            (Fault::Swapped, ".blocks", "disk.blocks has a wrong block"),
            (Fault::Swapped, ".tree", "disk.tree has a wrong block"),
            (Fault::Swapped, ".index", "the store's"),
            (Fault::Cut, ".blocks", "broke off"),
            (Fault::Cut, ".index", "broke off"),
            (Fault::Endless, ".blocks", "disk.blocks has a wrong block"),
            (Fault::Endless, ".index", "answer is cut short"),
            (Fault::NoRanges, ".tree", "ignores ranges"),
            (Fault::Redirect, ".blocks", "redirects to"),
        ] {
            empty_cache(stage);
            let mut attached = Attached::start(stage, &mock.image("app"));
            let mut client = attached.client();
            mock.fail(fault, files);
            assert!(
                client.read(PLACE.0, PLACE.1).is_none(),
                "{fault:?} in {files}"
            );
            let log = attached.await_message("a read gets an I/O error");
            assert!(log.contains(words), "{fault:?} in {files}: {log}");
            mock.mend();
            assert!(
                client.read_all().unwrap() == disk,
                "after {fault:?} in {files}"
            );
        }
    });
}

#[test]
fn a_passing_fault_is_reported_and_costs_a_read_only_time() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        for (fault, files) in [
            (Fault::Altered, ".blocks"),
            (Fault::Endless, ".index"),
            (Fault::Down, ".tree"),
        ] {
            empty_cache(stage);
            let mut attached = Attached::start(stage, &mock.image("app"));
            mock.fail_only(2, fault, files);
            assert!(
                attached.client().read(PLACE.0, PLACE.1) == Some(part(disk)),
                "{fault:?}"
            );
            attached.await_message("trying again");
        }
    });
}

#[test]
fn only_a_manifest_of_this_name_from_a_trusted_key_passes() {
    with_app(|stage, _| {
        let mock = Mock::start(stage);
        let pull =
            |keys: &str| jumpjack(stage, &format!("image pull {} {keys}", mock.image("app")));
        publish(stage, "root --name other --no-start-up-set");
        output_of(&mut jumpjack(stage, "image keygen stranger"));
        assert_refused(
            &mut pull("--trust stranger.pub"),
            "a key that is not trusted",
        );
        assert_refused(&mut pull("--trust key"), "\"PRIVATE KEY\"");
        // With a version accepted, none of these may fall back to that.
        output_of(&mut pull("--trust stranger.pub --trust key.pub"));
        for (change, words) in [
            (
                "sed -i 's/\"version\":1/\"version\":9/' app/manifest",
                "signature is wrong",
            ),
            ("sed -i 1d app/manifest", "no signed manifest"),
            ("truncate -s 300 app/manifest", "signature is wrong"),
            ("cp other/manifest app", "another image, \"other\""),
            ("rm app/manifest", "the store has no manifest"),
        ] {
            shell(stage, &format!("cd store; cp app/1/manifest app; {change}"));
            assert_refused(&mut pull("--trust key.pub"), words);
        }
        shell(stage, "cp store/app/1/manifest store/app");
        mock.fail(Fault::Endless, "manifest");
        assert_refused(&mut pull("--trust key.pub"), "larger than the limit");
    });
}

#[test]
fn an_older_version_never_passes_from_any_store_or_under_any_trusted_key() {
    with_app(|stage, _| {
        let (mock, mirror) = (Mock::start(stage), crate::in_folder(stage, "app"));
        let pull = |image: &str| {
            jumpjack(
                stage,
                &format!("image pull {image} --trust key.pub --trust next.pub"),
            )
        };
        output_of(&mut jumpjack(stage, "image keygen next"));
        let publish_next = |more: &str| {
            stage.write("root/etc/version", more);
            let words = format!(
                "image publish root --name app --key next --to store --no-start-up-set {more}"
            );
            output_of(&mut jumpjack(stage, &words))
        };
        assert!(publish_next("").starts_with("published version 2 "));
        output_of(&mut pull(&mock.image("app")));

        shell(
            stage,
            "cp store/app/1/manifest store/app; rm -r store/app/2",
        );
        for image in [&mock.image("app"), &mirror] {
            assert_refused(
                &mut pull(image),
                "offers version 1, and version 2 has been accepted",
            );
        }
        publish_next("--as-version 2");
        assert_refused(&mut pull(&mirror), "another version 2");
        publish_next("--as-version 7");
        assert!(output_of(&mut pull(&mirror)).starts_with("pulled version 7 "));

        shell(stage, "truncate -s 100 state/jumpjack/verified/*/app");
        assert_refused(&mut pull(&mirror), "cannot read the version floor");
        fs::remove_dir_all(stage.path("state")).unwrap();
        stage.write("state", "");
        assert_refused(&mut pull(&mirror), "version floor");
    });
}

#[test]
fn with_the_store_down_what_is_here_is_read_and_the_rest_is_an_error() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        mock.fail(Fault::Down, "");
        let pull = format!("image pull {} --trust key.pub", mock.image("app"));
        assert_refused(&mut jumpjack(stage, &pull), "the store cannot be reached");
        mock.mend();
        let first = Attached::start(stage, &mock.image("app"));
        assert!(first.client().read(PLACE.0, PLACE.1).is_some());
        jumpjack_tests::eventually("it is cached", || {
            let cached = fs::read(&crate::cached_files(stage)[0]).unwrap();
            (cached.len() > disk.len() && part(&cached) == part(disk)).then_some(())
        });

        mock.fail(Fault::Down, "");
        let mut attached = Attached::start(stage, &mock.image("app"));
        attached.await_message("warning: using version 1 of verified:http://");
        let mut client = attached.client();
        assert!(client.read(PLACE.0, PLACE.1) == Some(part(disk)));
        assert!(client.read(PLACE.0 + PLACE.1, 512).is_none());
        attached
            .await_message("I/O error: this host lacks block 1040: the store cannot be reached");
        mock.mend();
        assert!(client.read_all().unwrap() == disk);
    });
}

#[test]
fn only_a_version_that_was_used_from_this_store_stands_in_for_it() {
    with_app(|stage, _| {
        let (mock, other) = (Mock::start(stage), Mock::start(stage));
        let image = |action: &str, mock: &Mock| {
            let words = format!("image {action} {} --trust key.pub", mock.image("app"));
            jumpjack(stage, &words)
        };
        output_of(&mut image("pull", &mock));
        stage.write("root/etc/version", "2");
        publish(stage, "root --name app --no-start-up-set");
        assert!(output_of(&mut image("verify", &mock)).starts_with("version 2 "));
        [&mock, &other]
            .iter()
            .for_each(|it| it.fail(Fault::Down, ""));
        assert!(output_of(&mut image("pull", &mock)).starts_with("pulled version 1 "));
        assert_refused(&mut image("pull", &other), "the store cannot be reached");
    });
}
