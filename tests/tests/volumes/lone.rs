//! A volume with no backups, whose registry is a file.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use jumpjack_tests::volume::{attach, await_status, copy_in, status, volume};
use jumpjack_tests::{Stage, checkout, shell};

use crate::{BLOCK, SIZE, assert_holds, damage, fill, fill_and_stop, refuses, stop, with_volume};

#[test]
fn other_programs_read_and_write_it_and_its_folder_shows_neither_data_nor_key() {
    with_volume(|stage, []| {
        let attached = attach(stage, "");
        let uri = attached.uri();
        shell(
            stage,
            &format!(
                "yes 'plain text' | head -c {SIZE} >in; nbdcopy --flush in '{uri}'
                qemu-io -f raw '{uri}' -c 'write -P 7 4000 5000' -c 'read -P 7 4000 5000'
                qemu-io -f raw in -c 'write -P 7 4000 5000'; qemu-img compare -f raw -F raw in '{uri}'"
            ),
        );
        assert_eq!(
            attached
                .client()
                .write(SIZE as u64 - 1, &[0; 2])
                .unwrap_err()
                .raw_os_error(),
            Some(libc::ENOSPC)
        );
        stop(attached);
        let mode = |path| stage.path(path).metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(
            ["state/jumpjack/volumes/db", "state/jumpjack/volumes/db/key"].map(mode),
            [0o700, 0o600]
        );
        let key: serde_json::Value =
            serde_json::from_str(&shell(stage, "cat state/*/volumes/db/key")).unwrap();
        let (copy, secret) = (
            shell(stage, "od -An -v -tx1 data/* | tr -d ' \n'"),
            key["secret"].as_str().unwrap(),
        );
        assert!(
            copy.len() > 4 * SIZE && !copy.contains(secret) && !copy.contains("706c61696e2074")
        );
        volume(stage, "recover db --output out");
        shell(stage, "cmp in out");
    });
}

#[test]
fn a_large_one_takes_little_room_and_has_a_clean_file_system_with_a_journal() {
    Stage::here(|stage| {
        volume(stage, "create db --size 1T --data data");
        assert!(copy_in(stage, "data").metadata().unwrap().blocks() * 512 < 64 << 20);
        volume(stage, "recover db --output out");
        let groups = shell(stage, "e2fsck -fn out; dumpe2fs out | head -70");
        // Else the guest would write 16 GiB of zeros.
        assert!(
            groups.contains("has_journal") && groups.contains("ITABLE_ZEROED"),
            "{groups}"
        );
        refuses(
            stage,
            "volume create copy --size 1G --data data --from out",
            "larger than the volume",
        );
        volume(stage, "create copy --size 2T --data data --from out");
        volume(stage, "recover copy --output again");
        shell(stage, "e2fsck -fn again");
        assert_eq!(volume(stage, "list"), "copy\ndb\n");
    });
}

#[test]
fn a_rollback_is_refused_by_name_until_it_is_undone_or_accepted() {
    with_volume(|stage, []| {
        fill_and_stop(stage, 1);
        shell(stage, "cp -a data old");
        // A kill must protect the flush as a stop does.
        fill(&attach(stage, ""), 2);
        shell(stage, "mv data new; cp -a old data");
        for words in [
            "volume \"db\": ",
            "has been rolled back to flush 1, of 20",
            "the latest is flush 2",
            "volume recover",
        ] {
            refuses(stage, "volume attach db --socket s", words);
        }
        assert_holds(&attach(stage, "--data new"), 2);

        assert!(volume(stage, "recover db --output out").contains("no copy has the later flush 2"));
        assert!(fs::read(stage.path("out")).unwrap() == vec![1; SIZE]);
        refuses(stage, "volume attach db --socket s", "rolled back");
        volume(stage, "recover db --accept-rollback");
        assert_holds(&attach(stage, ""), 1);
        // The state that was given up cannot be brought back either.
        fill_and_stop(stage, 3);
        refuses(
            stage,
            "volume attach db --socket s --data new",
            "volume \"db\"",
        );
    });
}

#[test]
fn a_changed_or_older_block_fails_its_read_and_is_found_in_the_background() {
    with_volume(|stage, []| {
        fill_and_stop(stage, 1);
        let old = fs::read(copy_in(stage, "data")).unwrap();
        (2..4).for_each(|value| fill_and_stop(stage, value));
        let (mut mixed, slot) = (
            fs::read(copy_in(stage, "data")).unwrap(),
            (12 + 7) * BLOCK..(12 + 8) * BLOCK,
        );
        mixed[slot.clone()].copy_from_slice(&old[slot]);
        fs::write(copy_in(stage, "data"), mixed).unwrap();
        damage(stage, "data", 300);

        let mut attached = attach(stage, "");
        assert_eq!(
            await_status(stage, "/repair/scrubs", 1)["repair"]["lost_pages"],
            2
        );
        let mut client = attached.client();
        let failing: Vec<_> = (0..512)
            .filter(|it| client.read(it * 4096, 4096) != Some(vec![3; BLOCK]))
            .collect();
        assert!(
            failing == [7, 300]
                && client.read(7 * 4096, 1).is_none()
                && client.read_all().is_none()
        );
        attached.await_message(
            "volume \"db\": a request has failed: block 7 has been changed or rolled back",
        );
        // Part of a block cannot be merged with what is lost, but the whole replaces it.
        assert!(client.write(7 * 4096, &[3; 512]).is_err());
        client.write(7 * 4096, &[3; BLOCK]).unwrap();
        stop(attached);

        refuses(
            stage,
            "volume recover db --output out",
            "up to 4 KiB are damaged",
        );
        let mut expected = vec![3; SIZE];
        expected[300 * BLOCK..][..BLOCK].fill(0);
        assert!(fs::read(stage.path("out")).unwrap() == expected);
    });
}

#[test]
fn a_second_primary_fences_the_first_on_the_same_folder_or_on_a_copy() {
    with_volume(|stage, []| {
        fill_and_stop(stage, 9);
        shell(stage, "cp -a data stale");
        for (value, second) in [(1, ""), (2, "--data copy")] {
            let first = attach(stage, "");
            fill(&first, value);
            // One that cannot start leaves it alone.
            refuses(
                stage,
                "volume attach db --socket s --data stale",
                "rolled back",
            );
            refuses(
                stage,
                "volume attach db --socket missing/s",
                "cannot listen",
            );
            let mut client = first.client();
            client
                .write(0, &[0; BLOCK])
                .and_then(|()| client.write(0, &[value; BLOCK]))
                .and_then(|()| client.flush())
                .unwrap();
            shell(stage, "rm -rf copy; cp -a data copy");
            client.write(0, &[7; BLOCK]).unwrap();

            let second = attach(stage, second);
            assert_eq!(client.flush().unwrap_err().raw_os_error(), Some(libc::EIO));
            assert!(client.write(0, &[7; BLOCK]).is_err() && client.read(0, 1).is_none());
            let outcome = first.running.stop();
            assert!(
                outcome.status == Some(1) && outcome.log.contains("has been fenced"),
                "{outcome}"
            );
            assert_holds(&second, value);
            assert_eq!(status(stage)["state"], "serving");
        }
    });
}

#[test]
fn a_flush_fails_once_the_only_copy_is_deleted_and_the_data_can_still_be_read() {
    with_volume(|stage, []| {
        let attached = attach(stage, "");
        fill(&attached, 1);
        shell(stage, "rm -r data");
        assert!(attached.client().flush().is_err());
        assert_holds(&attached, 1);
        assert_eq!(attached.running.stop().status, Some(1));
        refuses(
            stage,
            "volume attach db --socket s",
            "check the data folder",
        );
    });
}

#[test]
fn the_key_and_the_data_folder_are_enough_to_go_on_after_the_host_is_lost() {
    with_volume(|stage, []| {
        fill_and_stop(stage, 1);
        // As an editor on another system saves it.
        shell(
            stage,
            r"{ printf '\357\273\277'; sed 's/$/\r/' state/*/volumes/db/key; } >key; rm -r state",
        );
        volume(stage, "recover db --key key --data data --output out");
        assert!(fs::read(stage.path("out")).unwrap() == vec![1; SIZE]);
        volume(stage, "join db --key key --data data");
        refuses(stage, "volume attach db --socket s", "no record of it");
        volume(stage, "recover db --accept-rollback");
        assert_holds(&attach(stage, ""), 1);
    });
}

#[test]
fn prometheus_gets_what_the_status_shows() {
    with_volume(|stage, []| {
        let mut attached = attach(stage, "--metrics 127.0.0.1:0");
        fill(&attached, 1);
        let log = attached.await_message("metrics are on");
        let address = log
            .split("http://")
            .nth(1)
            .unwrap()
            .split('/')
            .next()
            .unwrap();
        let get = |path: &str| {
            let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
            stream
                .write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes())
                .unwrap();
            stream.read_to_string(&mut answer).map(|_| answer).unwrap()
        };
        assert!(get("/").starts_with("HTTP/1.1 404"));
        for text in [get("/metrics"), volume(stage, "status db --prometheus")] {
            for line in [
                "jumpjack_volume_flushes_total{volume=\"db\"} 1\n",
                "jumpjack_volume_serving{volume=\"db\"} 1\n",
            ] {
                assert!(text.contains(line), "{text}");
            }
        }
        drop(attached);
        assert!(volume(stage, "status db").contains("or crashed"));
        stop(attach(stage, ""));
        assert_eq!(status(stage)["state"], "stopped");
    });
}

/// The archive has a state folder and a data folder after a kill, with two flushes and a write after them.
/// Never make it again: a new format gets an archive of its own.
#[test]
fn a_volume_of_format_1_opens_whole() {
    Stage::here(|stage| {
        shell(
            stage,
            &format!(
                "tar -xf {}/tests/tests/volumes/format-1.tar.gz",
                checkout().display()
            ),
        );
        let attached = attach(stage, "--data data");
        let mut expected = vec![0; SIZE];
        expected[..BLOCK].fill(1);
        expected[100..200].fill(2);
        expected[SIZE - BLOCK..].fill(3);
        assert!(attached.client().read_all().unwrap() == expected);
        fill(&attached, 4);
        stop(attached);
        assert!(volume(stage, "recover db --data data --output out").contains("flush 3"));
    });
}
