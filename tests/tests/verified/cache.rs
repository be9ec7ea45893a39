//! The cache: shared, bounded, and never believed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use jumpjack_tests::verified::{Attached, jumpjack, publish};
use jumpjack_tests::{Stage, output_of, programs};

use crate::mock::{Fault, Mock};
use crate::{
    BLOCK, assert_refused, cached_files, damage, disk_of, in_folder, noise, shell, with_app,
};

fn pull(stage: &Stage, image: &str) -> Command {
    jumpjack(stage, &format!("image pull {image} --trust key.pub"))
}

#[test]
fn damage_is_reported_and_replaced_and_only_that_is_fetched() {
    with_app(|stage, disk| {
        let mock = Mock::start(stage);
        let verify = || {
            jumpjack(
                stage,
                &format!(
                    "image verify {} --trust key.pub --cached",
                    mock.image("app")
                ),
            )
        };
        assert!(output_of(&mut verify()).contains(" not fetched"));
        output_of(&mut pull(stage, &mock.image("app")));
        let damaged = damage(&cached_files(stage)[0], 10);
        assert!(assert_refused(&mut verify(), "it is damaged").contains("disk in the cache: "));
        mock.answers();
        let attached = Attached::start(stage, &mock.image("app"));
        assert!(attached.client().read_all().unwrap() == disk);
        assert!((1..=damaged * BLOCK).contains(&mock.bytes_sent(".blocks")));
        mock.fail(Fault::Down, "");
        jumpjack_tests::eventually("it is written back", || {
            verify().output().unwrap().status.success().then_some(())
        });
        assert!(
            Attached::start(stage, &mock.image("app"))
                .client()
                .read_all()
                .unwrap()
                == disk
        );
    });
}

#[test]
fn a_block_that_keeps_changing_is_right_at_every_read() {
    with_app(|stage, disk| {
        let image = in_folder(stage, "app");
        output_of(&mut pull(stage, &image));
        let (attached, is_done) = (Attached::start(stage, &image), AtomicBool::new(false));
        let (mut client, file) = (attached.client(), cached_files(stage).remove(0));
        let wrong_reads = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    damage(&file, 100);
                }
            });
            let wrong = (0..10)
                .filter(|_| client.read_all().as_deref() != Some(disk))
                .count();
            is_done.store(true, Relaxed);
            wrong
        });
        assert_eq!(wrong_reads, 0);
    });
}

#[test]
fn whatever_takes_the_place_of_its_files_is_replaced_and_leads_no_write_elsewhere() {
    with_app(|stage, disk| {
        let image = in_folder(stage, "app");
        output_of(&mut pull(stage, &image));
        stage.write("precious", "mine");
        for change in [
            "rm $entry; ln -s $OLDPWD/precious $entry",
            "rm $entry; ln $OLDPWD/precious $entry",
            "rm $entry; mkfifo $entry",
            "rm $entry; mkfifo stranger",
            "rm $entry; mkdir -p $entry/deep",
            "rm $entry finder/*; seq 5000 >finder/blocks-1.sqlite",
            "rm $entry finder/*; ln -s $OLDPWD/precious finder/blocks-1.sqlite",
            "rm -r $entry finder; ln -s $OLDPWD finder",
        ] {
            shell(
                stage,
                &format!("cd cache/jumpjack/verified; entry=$(echo ????????????????); {change}"),
            );
            output_of(&mut pull(stage, &image));
            assert!(
                Attached::start(stage, &image).client().read_all().unwrap() == disk,
                "{change}"
            );
            assert_eq!(
                fs::read(stage.path("precious")).unwrap(),
                b"mine",
                "{change}"
            );
            assert!(!stage.path("blocks-1.sqlite").exists());
        }
    });
}

/// Those of `new` that are nowhere in `old`.
fn blocks_added(old: &[u8], new: &[u8]) -> usize {
    let known: HashSet<_> = old.chunks(BLOCK).collect();
    new.chunks(BLOCK).filter(|it| !known.contains(it)).count()
}

#[test]
fn a_new_version_or_another_image_costs_only_what_differs() {
    with_app(|stage, first| {
        let mock = Mock::start(stage);
        output_of(&mut pull(stage, &mock.image("app")));
        // Without stable placement, these would move every file and inode after them.
        stage.write("root/lib/0.so", noise(99, 70 * BLOCK));
        stage.write("root/a", "new");
        fs::remove_file(stage.path("root/lib/5.so")).unwrap();
        for (name, more) in [("app", ""), ("second", "--base app")] {
            let before = disk_of(stage, "app");
            stage.write(
                &format!("root/etc/{name}"),
                noise(name.len() as u64 + 50, 3 * BLOCK),
            );
            publish(
                stage,
                &format!("root --name {name} --no-start-up-set {more}"),
            );
            let after = disk_of(stage, name);
            shell(
                stage,
                &format!(
                    "e2fsck -fn {name}.ext4; debugfs -R 'cat lib/0.so' {name}.ext4 | cmp - root/lib/0.so"
                ),
            );
            let moved = before
                .chunks(BLOCK)
                .zip(after.chunks(BLOCK))
                .filter(|it| it.0 != it.1)
                .count();
            assert!(moved < 230, "{moved} of {} blocks", first.len() / BLOCK);
            mock.answers();
            output_of(&mut pull(stage, &mock.image(name)));
            assert!(
                (1..=blocks_added(&before, &after) * BLOCK).contains(&mock.bytes_sent(".blocks"))
            );
        }
    });
}

#[test]
fn it_keeps_its_bound_and_spares_an_image_in_use() {
    with_app(|stage, disk| {
        let bounded = |mut command: Command, size| {
            command.env("JUMPJACK_CACHE_SIZE", size);
            command
        };
        let kib = || {
            shell(stage, "du -sk cache/jumpjack/verified | cut -f1")
                .trim()
                .parse::<u32>()
                .unwrap()
        };
        let (app, other) = (in_folder(stage, "app"), in_folder(stage, "other"));
        assert_refused(
            &mut bounded(pull(stage, &app), "4M"),
            "raise JUMPJACK_CACHE_SIZE",
        );
        let attach = || jumpjack(stage, &format!("image attach {app} --trust key.pub"));
        let mut attached = Attached::spawn(stage, bounded(attach(), "4M"));
        assert!(attached.client().read_all().unwrap() == disk);
        attached.await_message("fill the cache to its bound");
        assert!(kib() <= 4096, "{}", kib());

        fs::create_dir(stage.path("other")).unwrap();
        stage.write("other/data", noise(77, 8 << 20));
        publish(stage, "other --name other --no-start-up-set");
        let in_use = cached_files(stage);
        assert_refused(
            &mut bounded(pull(stage, &other), "10M"),
            "fill the cache to its bound",
        );
        assert!(in_use[0].exists());
        drop(attached);
        jumpjack_tests::eventually("its reader has ended", || {
            fs::File::open(&in_use[0]).unwrap().try_lock().ok()
        });
        output_of(&mut bounded(pull(stage, &other), "10M"));
        assert!(!in_use[0].exists() && kib() <= 10 << 10, "{}", kib());
        output_of(&mut jumpjack(stage, "cache prune"));
        assert!(kib() < 100);
    });
}

#[test]
fn it_is_private_unless_it_is_set_up_for_a_group() {
    with_app(|stage, _| {
        let folder = stage.path("cache/jumpjack/verified");
        fs::create_dir_all(&folder).unwrap();
        for (before, after) in [(0o755, 0o700), (0o2775, 0o700), (0o2770, 0o2770)] {
            fs::set_permissions(&folder, fs::Permissions::from_mode(before)).unwrap();
            output_of(&mut pull(stage, &in_folder(stage, "app")));
            assert_eq!(
                folder.metadata().unwrap().permissions().mode() & 0o7777,
                after
            );
        }
    });
}

#[test]
fn a_full_disk_is_an_error_and_reads_stay_right() {
    with_app(|stage, disk| {
        let on_small_disk = |words: String| {
            let script = r#"mount -t tmpfs -o size=2M tmpfs small && exec "$0" "$@""#;
            let mut command = Command::new("unshare");
            command
                .args(["--map-root-user", "--mount", "sh", "-c", script])
                .arg(&programs().launcher);
            command.args(words.split(' ')).current_dir(stage.folder());
            command
                .env("XDG_CACHE_HOME", stage.path("small"))
                .env("XDG_STATE_HOME", stage.path("state"));
            command
        };
        fs::create_dir(stage.path("small")).unwrap();
        let image = format!("{} --trust key.pub", in_folder(stage, "app"));
        for local in ["", " --local small/copy"] {
            assert_refused(
                &mut on_small_disk(format!("image pull {image}{local}")),
                "No space left",
            );
            let mut attached =
                Attached::spawn(stage, on_small_disk(format!("image attach {image}{local}")));
            (0..2).for_each(|_| assert!(attached.client().read_all().unwrap() == disk));
            assert!(!attached.await_message("No space left").contains("is whole"));
        }
        let publish = "image publish root --name app --key key --to small --no-start-up-set";
        assert_refused(&mut on_small_disk(publish.into()), "No space left");
    });
}
