//! A shared folder that the stock virtiofsd serves.

use std::io::Write;
use std::process::{Child, Command};

use jumpjack_tests::small::{on_stage, tiny};
use jumpjack_tests::{Stage, Transport, for_each_transport, tiny_guest};
use serde_json::{Value, json};

use crate::driver::{Descriptor, Driver, Kind, NEXT, SCRATCH, WRITABLE};
use crate::puppet::{Puppet, soon};

for_each_transport!(a_folder_is_served_across_pauses_and_resets_until_its_server_dies);

// FUSE's operations.
const LOOKUP: u64 = 1;
const FORGET: u64 = 2;
const INIT: u64 = 26;

const HIGH_PRIORITY: u8 = 0;
const REQUESTS: u8 = 1;
const CONTENTS: &str = "twelve bytes";

struct Virtiofsd(Child);

impl Virtiofsd {
    fn start(stage: &Stage) -> Self {
        std::fs::create_dir(stage.path("folder")).unwrap();
        stage.write("folder/file", CONTENTS);
        let mut command = Command::new(jumpjack_sandbox::places::virtiofsd().unwrap());
        command.args(
            "--socket-path fs.sock --shared-dir folder --sandbox none --log-level error".split(' '),
        );
        let server = Self(command.current_dir(stage.folder()).spawn().unwrap());
        // Its socket's file is there before it listens, and a connection would be its only one.
        let descriptors = format!("/proc/{}/fd", server.0.id());
        soon("virtiofsd listens", || {
            let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
            let is_listener = |name: &String| {
                let link = std::fs::read_link(format!("{descriptors}/{name}")).unwrap_or_default();
                let inode = link
                    .to_string_lossy()
                    .replace("socket:[", "")
                    .replace(']', "");
                sockets.lines().any(|it| {
                    it.contains(" 00010000 ") && it.ends_with(&format!(" {inode} fs.sock"))
                })
            };
            jumpjack_tests::names_in(&descriptors)
                .iter()
                .any(is_listener)
        });
        server
    }
}

impl Drop for Virtiofsd {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn folder() -> Value {
    json!({"id": "work", "socket": "fs.sock"})
}

/// Sends a request about the root, which must not fail, and gives the address of the answer's body.
fn ask(driver: &mut Driver, queue: u8, operation: u64, body: &[u8]) -> u64 {
    let (length, answer) = (40 + u32::try_from(body.len()).unwrap(), SCRATCH + 4096);
    let header = [operation << 32 | u64::from(length), 7, 1, 0, 0].map(u64::to_le_bytes);
    driver
        .puppet
        .store(SCRATCH, &[&header.concat(), body].concat());
    driver.puppet.store(answer, &[0; 256]);
    driver.describe(
        queue,
        &[
            Descriptor(SCRATCH, length, NEXT, 1),
            Descriptor(answer, 256, WRITABLE, 0),
        ],
    );
    driver.offer(queue, [0]);
    driver.await_answers(queue);
    assert_eq!(
        driver.puppet.word(answer + 4),
        0,
        "the error of {operation}"
    );
    answer + 16
}

fn assert_serves(driver: &mut Driver) {
    let entry = ask(driver, REQUESTS, LOOKUP, b"file\0");
    assert_eq!(driver.puppet.word(entry + 48) as usize, CONTENTS.len());
    ask(driver, HIGH_PRIORITY, FORGET, &[0; 8]);
}

fn a_folder_is_served_across_pauses_and_resets_until_its_server_dies(transport: Transport) {
    on_stage(|stage| {
        let server = Virtiofsd::start(stage);
        // The second `PUT` must keep the connection of the first.
        let folders = json!([folder(), folder()]);
        let mut puppet = Puppet::start(stage, |guest| {
            guest.with("shared-folders", folders).on(transport)
        });
        let api = puppet.monitor.api.clone();
        let mut driver = Driver::start_at(&puppet, Kind::Folder, 0);
        for _ in 0..3 {
            driver.restart();
            let version = [7_u32, 31, 0, 0].map(u32::to_le_bytes).concat();
            assert_eq!(puppet.word(ask(&mut driver, REQUESTS, INIT, &version)), 7);
            assert_serves(&mut driver);
            api.pause();
            api.resume();
            assert_serves(&mut driver);
        }

        drop(server);
        driver.await_stop();
        api.pause();
        api.resume();
        let log = puppet.assert_well();
        assert_eq!(
            log.matches("shared_folder work: its back end has failed")
                .count(),
            1,
            "{log}"
        );
    });
}

#[test]
fn a_guest_with_a_folder_runs_without_an_api() {
    on_stage(|stage| {
        let mut server = Virtiofsd::start(stage);
        let mut running = tiny(stage).adding("shared-folders", folder()).start();
        let mut keys = running.child.stdin.take().unwrap();
        keys.write_all(b"c").unwrap();
        running.wait_for("a1");
        keys.write_all(&[tiny_guest::REBOOT]).unwrap();
        assert_eq!(running.wait().status, Some(0));
        soon("virtiofsd ends with the monitor", || {
            server.0.try_wait().unwrap().is_some()
        });
    });
}
