//! Guarded volumes: `jumpjack volume`, and `run` on them.

mod backups;
#[path = "../../../src/volume/src/tests/contract.rs"]
mod contract;
mod ext4;
mod guests;
mod kills;
mod lone;
mod refusals;
mod registry;

use std::fs::File;
use std::os::unix::fs::FileExt;

use jumpjack_tests::verified::{Attached, jumpjack};
use jumpjack_tests::volume::{BackupHost, attach, copy_in, volume};
use jumpjack_tests::{Stage, assert_refused};

const BLOCK: usize = 4096;
const SIZE: usize = 2 << 20;

/// Calls `test` with a raw volume of [`SIZE`] in `data`, and backups that have not been started.
fn with_volume<const N: usize>(test: impl FnOnce(&Stage, [BackupHost; N])) {
    Stage::here(|stage| {
        let hosts = std::array::from_fn(|it| BackupHost::new(&format!("backup{it}")));
        let flags: String = hosts
            .iter()
            .map(|it| format!(" --backup {}", it.address))
            .collect();
        volume(
            stage,
            &format!("create db --size 2M --raw --data data{flags}"),
        );
        test(stage, hosts);
    });
}

/// Writes `value` all over, and flushes.
fn fill(attached: &Attached, value: u8) {
    let mut client = attached.client();
    client
        .write(0, &vec![value; SIZE])
        .and_then(|()| client.flush())
        .unwrap();
}

/// As [`fill`], from a start to a clean stop.
fn fill_and_stop(stage: &Stage, value: u8) {
    let attached = attach(stage, "");
    fill(&attached, value);
    stop(attached);
}

#[track_caller]
fn stop(attached: Attached) -> String {
    let outcome = attached.running.stop();
    assert_eq!(outcome.status, Some(0), "{outcome}");
    outcome.log
}

#[track_caller]
fn assert_holds(attached: &Attached, value: u8) {
    assert!(attached.client().read_all() == Some(vec![value; SIZE]));
}

#[track_caller]
fn refuses(stage: &Stage, words: &str, cause: &str) -> String {
    assert_refused(&mut jumpjack(stage, words), cause)
}

/// Changes a byte of both slots of a block, in a volume of [`SIZE`].
fn damage(stage: &Stage, folder: &str, block: u64) {
    let file = File::options()
        .read(true)
        .write(true)
        .open(copy_in(stage, folder))
        .unwrap();
    // Two headers, and both slots of the top node and of four leaves.
    for slot in [12 + block, 12 + 512 + block] {
        let mut byte = [0];
        file.read_exact_at(&mut byte, slot * 4096 + 99).unwrap();
        file.write_all_at(&[!byte[0]], slot * 4096 + 99).unwrap();
    }
}
