//! What a `Writeback` drive has acknowledged is kept.

use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jumpjack_tests::small::equipped;
use jumpjack_tests::small::on_network;
use jumpjack_tests::{Guest, Stage, kernel, output_of, with_kvm};
use serde_json::json;

use crate::driver::{Descriptor, Driver, Kind, SCRATCH};
use crate::puppet::Puppet;
use crate::tracee::Tracee;

const FLUSH: u32 = 4;
const UNANSWERED: u8 = 0xff;

#[test]
fn a_flush_is_answered_only_after_fdatasync_returns_and_fails_for_good_when_that_fails() {
    on_network(|stage| {
        let mut puppet = Puppet::start(stage, |guest| {
            let mut guest = equipped(guest);
            guest.config["drives"][0]["cache_type"] = json!("Writeback");
            guest
        });
        let mut driver = Driver::start(&puppet, Kind::Block);
        let nothing = Descriptor(SCRATCH, 0, 0, 0);
        for (before, errno, expected) in [(0, None, 0), (1, Some(libc::EIO), 1)] {
            let mut thread = Tracee::thread(&puppet.monitor, "block");
            let status = driver.block_request(FLUSH, 0, nothing);
            driver.offer(0, [0]);
            thread.run_to_call(libc::SYS_fdatasync);
            thread.finish_call(errno);
            assert_eq!(
                (driver.answered(0), puppet.load(status, 1)[0]),
                (before, UNANSWERED)
            );
            drop(thread);
            driver.await_answers(0);
            assert_eq!(puppet.load(status, 1), [expected]);
        }
        // Linux reports a loss once, so the next fdatasync would succeed.
        let status = driver.block_request(FLUSH, 0, nothing);
        driver.offer(0, [0]);
        driver.await_answers(0);
        assert_eq!(puppet.load(status, 1), [1]);
        assert!(puppet.assert_well().contains("Input/output error"));
    });
}

/// Checks the files up to `$last`, and then writes more without end.
const WRITER: &str = r#"
mount /dev/vda /mnt || reboot -f
for n in $(seq 1 $last); do seq $n $((n + 2000)) | cmp -s - /mnt/$n || echo lost=$n; done
n=$last
while n=$((n + 1)); seq $n $((n + 2000)) | dd of=/mnt/$n bs=4k conv=fsync 2>/dev/null; do echo kept=$n.; done
"#;

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_monitor_killed_at_random_moments_loses_no_file_that_its_guest_had_synced() {
    let set_up = |stage: &Stage| {
        stage.link("kernel", kernel("microvm"));
        stage.blank_disk("disk", 64);
        output_of(
            Command::new("/sbin/mke2fs")
                .args(["-q", "-t", "ext4"])
                .arg(stage.path("disk")),
        );
    };
    with_kvm(set_up, |stage| {
        let mut last = 0;
        for _ in 0..6 {
            let guest =
                Guest::new(stage, "kernel").drive("disk", json!({"cache_type": "Writeback"}));
            let mut running = guest.script(&format!("last={last}{WRITER}")).start();
            running.wait_for(&format!("kept={}.", last + 2));
            let jitter = SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap()
                .subsec_nanos();
            std::thread::sleep(Duration::from_nanos(jitter.into()) / 4);
            running.child.kill().unwrap();
            let outcome = running.wait();
            assert!(outcome.values("lost").is_empty(), "{outcome}");
            let whole = outcome
                .values("kept")
                .into_iter()
                .filter_map(|it| it.strip_suffix('.'));
            last = whole.map(|number| number.parse().unwrap()).max().unwrap();
        }
    });
}
