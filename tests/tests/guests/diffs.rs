//! Diff snapshots hold every page that changed, whether a vCPU or a device wrote it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use jumpjack_tests::{Guest, HOST_ADDRESS, Snapshot, Stage, Vm, overlay, payload};
use serde_json::json;

use crate::ways::with_payload_drive;
use crate::with_networked_guest;

const DRIVES: [&str; 3] = ["vda", "vdb", "vdc"];
const DRIVE_LENGTH: usize = 4 << 20;
const MEMORY_MIB: u64 = 128;
/// How much the guest writes before the first snapshot, and never again.
const OLD_MIB: u64 = 24;

/// Has each device write to the guest's memory. The drive's bytes stay in the page cache, unread.
fn use_devices(vm: &Vm, drive: &str) {
    vm.shell.run(&format!(
        "exec 3</dev/{drive}; sleep 9999 >/dev/null 2>&1 &
         dd if=/dev/{drive} of=/dev/null bs=1M; head -c 256 /dev/hwrng >/dev/null; ping -c 1 -s 9000 -W 600 {HOST_ADDRESS}"
    ));
}

/// A snapshot whose memory file starts as a copy of another's.
fn on_top_of(stage: &Stage, base: &Snapshot) -> Snapshot {
    let snapshot = Snapshot::new(stage);
    fs::copy(&base.memory, &snapshot.memory).unwrap();
    snapshot
}

/// Compares it with a full snapshot of the guest, which is still paused.
fn assert_complete(stage: &Stage, vm: &Vm, merged: &Snapshot) {
    // Below it is what the monitor itself notes in each snapshot.
    const FIRST_PAGE: usize = 256;
    let full = Snapshot::new(stage);
    vm.save("Full", &full);
    let [merged, expected] = [merged, &full].map(|snapshot| fs::read(&snapshot.memory).unwrap());
    assert_eq!(merged.len(), expected.len());
    let pages = merged.chunks(4096).zip(expected.chunks(4096)).enumerate();
    let stale = pages.skip(FIRST_PAGE).filter(|(_, (a, b))| a != b);
    assert_eq!(stale.map(|(page, _)| page).collect::<Vec<_>>(), [0; 0]);
}

/// Takes a separate diff, a merged one, and a merged one of a restored guest. Gives the first's size.
fn chain_of_diffs(stage: &Stage, guest: Guest, track_dirty_pages: bool) -> u64 {
    let guest = DRIVES.iter().fold(guest, |guest, drive| {
        with_payload_drive(stage, guest, drive, DRIVE_LENGTH)
    });
    let vm = Vm::boot(
        guest
            .with("entropy", json!({}))
            .machine("track_dirty_pages", track_dirty_pages),
    );
    vm.shell.join_network();
    vm.shell
        .run(&format!("dd if=/dev/zero of=/old bs=1M count={OLD_MIB}"));
    let (first, layer) = (Snapshot::new(stage), Snapshot::new(stage));
    vm.save("Full", &first);

    vm.api.resume();
    use_devices(&vm, "vda");
    vm.save("Diff", &layer);
    let size = fs::metadata(&layer.memory).unwrap();
    assert_eq!(size.len(), MEMORY_MIB << 20);
    overlay(&layer.memory, &first.memory, u64::MAX);
    fs::copy(&layer.state, &first.state).unwrap();

    vm.api.resume();
    use_devices(&vm, "vdb");
    let second = on_top_of(stage, &first);
    vm.save("Diff", &second);
    assert_complete(stage, &vm, &second);
    drop(vm);

    let vm = Vm::restore_with(
        stage,
        &second,
        json!({"track_dirty_pages": track_dirty_pages}),
    );
    use_devices(&vm, "vdc");
    let third = on_top_of(stage, &second);
    vm.save("Diff", &third);
    assert_complete(stage, &vm, &third);
    drop(vm);

    // Now the payload can come from the guest's memory only.
    for drive in DRIVES {
        fs::write(stage.local(drive), vec![0; DRIVE_LENGTH]).unwrap();
    }
    for (snapshot, cached) in [(first, &DRIVES[..1]), (third, &DRIVES[..])] {
        let vm = Vm::restore(stage, &snapshot);
        for drive in cached {
            let checksum = vm.shell.run(&format!("/probe receive - </dev/{drive}"));
            assert_eq!(checksum, payload::checksum(DRIVE_LENGTH), "{drive}");
        }
    }
    (size.blocks() * 512) >> 20
}

#[test]
fn with_tracking_a_diff_holds_the_changed_pages_only() {
    with_networked_guest(|stage, guest| {
        let mib = chain_of_diffs(stage, guest, true);
        assert!(mib < OLD_MIB, "{mib} MiB");
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn without_tracking_a_diff_holds_the_pages_in_use() {
    with_networked_guest(|stage, guest| {
        let mib = chain_of_diffs(stage, guest, false);
        assert!((OLD_MIB..MEMORY_MIB).contains(&mib), "{mib} MiB");
    });
}
