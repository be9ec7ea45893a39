//! Volumes with backups on the loopback.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use jumpjack_tests::verified::jumpjack;
use jumpjack_tests::volume::{BackupHost, attach, await_status, start_member, status, volume};
use jumpjack_tests::{Stage, eventually, shell, status_field};
use rustix::process::Signal;

use crate::{BLOCK, SIZE, assert_holds, damage, fill, fill_and_stop, refuses, stop, with_volume};

/// What that folder's copy holds by itself.
#[track_caller]
fn assert_copy_holds(stage: &Stage, folder: &str, value: u8) {
    shell(
        stage,
        &format!("rm -rf out alone; cp -a {folder} alone; cp state/*/volumes/db/key key"),
    );
    let mut export = jumpjack(
        stage,
        "volume recover db --key key --data alone --output out",
    );
    jumpjack_tests::output_of(export.env("XDG_STATE_HOME", stage.path("none")));
    assert!(
        fs::read(stage.path("out")).unwrap() == vec![value; SIZE],
        "{folder}"
    );
}

#[test]
fn any_two_of_three_copies_can_be_rolled_back_damaged_or_lost_and_are_repaired() {
    with_volume(|stage, hosts: [_; 2]| {
        let folders = ["data", "backup0", "backup1"];
        let mut backups = hosts.each_ref().map(|it| it.start(stage));
        fill_and_stop(stage, 100);
        shell(stage, "mkdir old; cp -a data backup0 backup1 old");
        for value in 0..9_u8 {
            fill_and_stop(stage, value);
            drop(backups);
            let spared = folders[usize::from(value % 3)];
            for folder in folders.into_iter().filter(|it| *it != spared) {
                match value / 3 {
                    0 => drop(shell(stage, &format!("cp old/{folder}/* {folder}"))),
                    1 => drop(shell(stage, &format!("rm -r {folder}"))),
                    _ => (0..512)
                        .step_by(5)
                        .for_each(|block| damage(stage, folder, block)),
                }
            }
            backups = hosts.each_ref().map(|it| it.start(stage));
            // Nothing is read, so it is all done in the background.
            let attached = attach(stage, "");
            let status = await_status(stage, "/repair/scrubs", 1);
            assert!(
                status["repair"]["is_whole"] == true && status["repair"]["lost_pages"] == 0,
                "{status}"
            );
            assert_eq!(
                status["repair"]["repaired_pages"] == 0,
                spared == "data",
                "{status}"
            );
            stop(attached);
            folders
                .iter()
                .for_each(|it| assert_copy_holds(stage, it, value));
        }
    });
}

#[test]
fn a_backup_remembers_the_latest_flush_of_a_primary_that_crashes() {
    with_volume(|stage, [host]| {
        let backup = host.start(stage);
        let attached = attach(stage, "");
        fill(&attached, 1);
        shell(stage, "mkdir old; cp -a data backup0 old");
        fill(&attached, 2);
        drop(attached);
        assert_eq!(status(stage)["flush"], 2);
        shell(stage, "cp old/data/* data");
        let attached = attach(stage, "");
        assert_holds(&attached, 2);
        fill(&attached, 3);
        drop(attached);

        shell(stage, "cp old/data/* data; cp old/backup0/* backup0");
        refuses(
            stage,
            "volume attach db --socket s",
            "every copy has been rolled back to flush 1",
        );
        drop(backup);
        let _backup = host.start(stage);
        refuses(stage, "volume attach db --socket s", "have crashed at once");
        volume(stage, "recover db --accept-rollback");
        assert_holds(&attach(stage, ""), 1);
    });
}

#[test]
fn a_backup_that_is_newer_than_an_accepted_rollback_is_filled_again() {
    with_volume(|stage, [host]| {
        let backup = host.start(stage);
        fill_and_stop(stage, 1);
        shell(stage, "cp -a data old");
        (2..5).for_each(|value| fill_and_stop(stage, value));
        drop(backup);
        shell(stage, "cp old/* data");
        volume(stage, "recover db --accept-rollback");
        let (_backup, attached) = (host.start(stage), attach(stage, ""));
        attached.client().flush().unwrap();
        assert_copy_holds(stage, "backup0", 1);
    });
}

#[test]
fn copies_that_are_deleted_or_rolled_back_under_running_members_are_repaired() {
    with_volume(|stage, [host]| {
        let (_backup, attached) = (host.start(stage), attach(stage, ""));
        fill(&attached, 1);
        shell(stage, "cp -a data old");
        for (value, script) in [
            (2, "rm -r data"),
            (3, "rm -r backup0"),
            (4, "cp old/* data"),
        ] {
            let mut client = attached.client();
            client.write(0, &vec![value; SIZE]).unwrap();
            shell(stage, script);
            client.flush().unwrap();
            await_status(stage, "/repair/is_whole", true);
            assert_copy_holds(stage, "backup0", value);
            (value < 4).then(|| assert_copy_holds(stage, "data", value));
            assert_holds(&attached, value);
        }
    });
}

#[test]
fn a_lost_backup_is_replaced_while_a_flush_only_waits() {
    with_volume(|stage, [lost]| {
        let (backup, attached) = (lost.start(stage), attach(stage, ""));
        fill(&attached, 1);
        let (mut client, new) = (attached.client(), BackupHost::new("new"));
        client.write(0, &vec![2; SIZE]).unwrap();
        assert_eq!(status(stage)["backups"][0]["lag_bytes"], SIZE);
        drop(backup);
        thread::scope(|scope| {
            let flush = scope.spawn(|| client.flush());
            assert_eq!(
                await_status(stage, "/backups/0/state", "away")["state"],
                "waiting"
            );
            let metrics = volume(stage, "status db --prometheus");
            assert!(
                metrics.contains(&format!(
                    "backup_current{{volume=\"db\",backup=\"{}\"}} 0",
                    lost.address
                )),
                "{metrics}"
            );
            assert_holds(&attached, 2);
            let _backup = new.start(stage);
            assert!(!flush.is_finished());
            let list = volume(
                stage,
                &format!("members db --remove {} --add {}", lost.address, new.address),
            );
            assert_eq!(list, format!("{}\n", new.address));
            flush.join().unwrap().unwrap();
            assert_copy_holds(stage, "new", 2);
        });
        // With none left, the registry takes the flushes.
        volume(stage, &format!("members db --remove {}", new.address));
        fill(&attached, 3);
        drop(attached);
        assert_holds(&attach(stage, ""), 3);
    });
}

#[test]
fn a_stalled_backup_holds_writes_back_and_the_primary_does_not_grow() {
    with_volume(|stage, [host]| {
        let (backup, attached) = (host.start(stage), attach(stage, ""));
        fill(&attached, 1);
        backup.signal(Signal::STOP);
        let (mut client, written) = (attached.client(), AtomicUsize::new(0));
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                while written.fetch_add(SIZE, SeqCst) < 512 << 20 {
                    client.write(0, &vec![2; SIZE]).unwrap();
                }
                client.flush().unwrap();
            });
            await_status(stage, "/backups/0/state", "away");
            // Only the sockets' buffers have filled.
            assert!(!writer.is_finished() && written.load(SeqCst) < 64 << 20);
            let kib: u64 = status_field(attached.running.child.id(), "RssAnon")
                .trim_end_matches(" kB")
                .parse()
                .unwrap();
            assert!(kib < 32 << 10, "{kib}");
            backup.signal(Signal::CONT);
        });
        assert_copy_holds(stage, "backup0", 2);
    });
}

#[test]
fn members_without_the_key_are_refused_on_both_sides() {
    with_volume(|stage, [host]| {
        let stranger = |words: &str| {
            let mut command = jumpjack(stage, &format!("volume {words}"));
            command.env("XDG_STATE_HOME", stage.path("stranger"));
            command
        };
        let create = format!(
            "create db --size 2M --raw --data other --backup {}",
            host.address
        );
        jumpjack_tests::output_of(&mut stranger(&create));
        let impostor = start_member(
            stage,
            "impostor",
            &mut stranger(&format!("backup db --data fake --listen {}", host.address)),
        );
        let mut attached = attach(stage, "");
        attached.await_message("it does not have this volume's key");
        drop(impostor);

        let _backup = host.start(stage);
        fill(&attached, 1);
        let mut intruder = start_member(
            stage,
            "intruder",
            &mut stranger("attach db --socket intruder"),
        );
        intruder.until(|it| it.log.contains("it does not have this volume's key"));
        // Nor does garbage or silence keep the primary out.
        let _silent = TcpStream::connect(host.address).unwrap();
        TcpStream::connect(host.address)
            .unwrap()
            .write_all(&[0x16; 5000])
            .unwrap();
        drop(attached);
        fill(&attach(stage, ""), 2);
        assert_copy_holds(stage, "backup0", 2);
    });
}

#[test]
fn the_network_sees_no_page_and_what_it_changes_is_sent_again() {
    Stage::here(|stage| {
        let (host, relay) = (
            BackupHost::new("backup0"),
            TcpListener::bind("127.0.0.1:0").unwrap(),
        );
        volume(
            stage,
            &format!(
                "create db --size 2M --raw --data data --backup {}",
                relay.local_addr().unwrap()
            ),
        );
        let (_backup, seen) = (
            host.start(stage),
            &*Box::leak(Box::new(Mutex::new(Vec::<u8>::new()))),
        );
        thread::spawn(move || {
            for mut primary in relay.incoming().flatten() {
                let mut backup = TcpStream::connect(host.address).unwrap();
                let (mut from, mut to) =
                    (backup.try_clone().unwrap(), primary.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).map(|_| to.shutdown(Shutdown::Both))
                });
                let mut bytes = vec![0; 1 << 16];
                while let Ok(count @ 1..) = primary.read(&mut bytes) {
                    let mut seen = seen.lock().unwrap();
                    bytes[0] ^= u8::from((seen.len()..seen.len() + count).contains(&(SIZE / 2)));
                    seen.extend(&bytes[..count]);
                    if backup.write_all(&bytes[..count]).is_err() {
                        break;
                    }
                }
                let _ = primary.shutdown(Shutdown::Both);
            }
        });
        let mut attached = attach(stage, "");
        fill(&attached, 1);
        attached.await_message("is back");
        assert_copy_holds(stage, "backup0", 1);
        let (copy, seen) = (
            fs::read(jumpjack_tests::volume::copy_in(stage, "data")).unwrap(),
            seen.lock().unwrap().clone(),
        );
        let sealed = &copy[12 * BLOCK..][..16];
        assert!(
            seen.len() > SIZE
                && sealed != [0; 16]
                && !seen.windows(16).any(|it| it == sealed || it == [1; 16])
        );
    });
}

#[test]
fn a_registry_that_has_gone_back_is_noticed_by_a_backup() {
    with_volume(|stage, [host]| {
        let _backup = host.start(stage);
        shell(stage, "cp state/*/volumes/db/registry old");
        (1..3).for_each(|value| fill_and_stop(stage, value));
        shell(stage, "cp old state/*/volumes/db/registry");
        // Each attempt takes a higher ballot.
        for _ in 0..4 {
            refuses(
                stage,
                "volume attach db --socket s",
                "its registry has gone back in time",
            );
        }
        volume(stage, "recover db --accept-rollback");
        assert_holds(&attach(stage, ""), 2);
        eventually("the backup is current", || {
            (status(stage)["backups"][0]["state"] == "current").then_some(())
        });
    });
}

#[test]
fn a_deleted_copy_stays_in_use_until_a_backup_has_all_of_it() {
    with_volume(|stage, [host]| {
        let (backup, attached) = (host.start(stage), attach(stage, ""));
        fill(&attached, 1);
        drop(backup);
        shell(stage, "rm -r data backup0");
        let mut client = attached.client();
        thread::scope(|scope| {
            scope.spawn(|| client.flush().unwrap());
            await_status(stage, "/backups/0/state", "away");
            assert_holds(&attached, 1);
            let _backup = host.start(stage);
            eventually("it has a new file", || {
                stage.path("data").exists().then_some(())
            });
            attached.client().flush().unwrap();
            await_status(stage, "/repair/is_whole", true);
        });
        ["data", "backup0"]
            .iter()
            .for_each(|it| assert_copy_holds(stage, it, 1));
    });
}

#[test]
fn a_copy_is_not_whole_while_only_a_removed_backup_has_its_pages() {
    with_volume(|stage, [host]| {
        let backup = host.start(stage);
        fill_and_stop(stage, 1);
        shell(stage, "rm -r data; cp -a backup0 saved");
        damage(stage, "backup0", 5);
        let attached = attach(stage, "");
        assert_eq!(
            await_status(stage, "/repair/scrubs", 1)["repair"]["is_whole"],
            false
        );
        drop(backup);
        let saved = BackupHost::new("saved");
        let _backup = saved.start(stage);
        volume(
            stage,
            &format!(
                "members db --remove {} --add {}",
                host.address, saved.address
            ),
        );
        await_status(stage, "/repair/is_whole", true);
        assert_copy_holds(stage, "data", 1);
        stop(attached);
    });
}
