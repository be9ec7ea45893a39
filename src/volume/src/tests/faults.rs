//! Power cuts, full disks and a registry that goes back in time.

use std::fs;
use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use jumpjack_base::lock;
use jumpjack_nbd::server::Disk;

use super::{NONCES, Rig, SIZE, power};
use crate::Primary;
use crate::cipher::Cipher;

impl Rig {
    /// Works until the power of the primary's host goes. Gives how many sectors were lost.
    fn cut_primary(&mut self, primary: Primary) -> usize {
        let host = self.path("host");
        power::fail_after(&host, self.random.u32(..120));
        assert!(self.work(&primary, usize::MAX).is_err() && power::has_failed(&host));
        drop(primary);
        power::restore(&host, &mut self.random)
    }
}

#[test]
fn a_lone_volume_keeps_every_flushed_write_through_power_cuts() {
    let mut rig = Rig::new(0, 1);
    let cut = |_| {
        let primary = rig.primary();
        rig.cut_primary(primary)
    };
    assert!((0..500).map(cut).sum::<usize>() > 1000);
    rig.primary();
}

#[test]
fn a_power_cut_of_any_one_member_or_of_all_loses_no_flushed_write() {
    let mut rig = Rig::new(2, 2);
    let mut backups = [0, 1].map(|it| Some(rig.backup(it)));
    let (mut primary, mut refusals) = (rig.primary(), 0);
    for round in 0..150 {
        let victims = [&[0][..], &[1], &[], &[0, 1]][rig.random.usize(..4)];
        rig.work(&primary, 10).unwrap();
        let survivor = match victims.len() {
            1 => Some(primary),
            _ => {
                rig.cut_primary(primary);
                None
            }
        };
        for &victim in victims {
            drop(backups[victim].take());
            power::restore(&rig.path(&victim.to_string()), &mut rig.random);
            backups[victim] = Some(rig.backup(victim));
        }
        if victims.len() == 2 {
            let refusal = Primary::start(&rig.volume, drop).err().unwrap().to_string();
            assert!(refusal.contains("crashed at once"), "{refusal}");
            assert_eq!(
                rig.volume.accept_rollback(drop).unwrap().damaged_bytes,
                0,
                "{round}"
            );
            refusals += 1;
        }
        primary = survivor.unwrap_or_else(|| rig.primary());
        rig.flush(&primary).unwrap();
    }
    assert!(refusals > 10);

    // After all that, each backup's copy is whole by itself.
    rig.flush(&primary).unwrap();
    primary.stop().unwrap();
    drop(backups);
    for folder in ["0", "1"] {
        let name = "test".parse().unwrap();
        let copy = crate::Home(rig.path("none")).open_with_key(
            &name,
            &rig.volume.key_file(),
            &rig.path(folder),
        );
        let image = rig.path(&format!("{folder}.img"));
        assert_eq!(copy.unwrap().export(&image, drop).unwrap().damaged_bytes, 0);
        rig.contract.check(&fs::read(image).unwrap());
    }
}

#[test]
fn no_nonce_repeats_across_crashes_or_when_the_registry_and_the_copy_go_back_together() {
    let mut rig = Rig::new(0, 3);
    let files = [
        rig.path("host/state/test/registry"),
        crate::copy::Copy::path_in(rig.volume.data(), &rig.volume.key),
    ];
    let saved = files.each_ref().map(|it| fs::read(it).unwrap());
    for round in 0..60 {
        if round % 6 == 0 {
            files
                .iter()
                .zip(&saved)
                .for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
            rig.contract = super::Contract::new(SIZE, 3);
        } else if round % 6 == 3 {
            fs::remove_file(&files[0]).unwrap();
            rig.volume.accept_rollback(drop).unwrap();
        }
        let primary = rig.primary();
        rig.work(&primary, 20)
            .and_then(|()| rig.flush(&primary))
            .unwrap();
        rig.cut_primary(primary);
    }
    let uses = lock(&NONCES)[&Cipher::new(&rig.volume.key).fingerprint()].clone();
    assert!(uses.len() > 5000 && uses.values().all(|&it| it == 1));
}

#[test]
fn a_full_disk_fails_the_request_and_nothing_else() {
    let mut rig = Rig::new(0, 4);
    for room in 0..60 {
        let primary = rig.primary();
        power::leave_room(&rig.path("host/data"), Some(room));
        assert_eq!(
            rig.work(&primary, usize::MAX).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        primary.read(&mut vec![0; SIZE], 0).unwrap();
        if room % 2 == 0 {
            // What the failed write has left must stay, once a flush has covered it.
            power::leave_room(&rig.path("host/data"), None);
            primary.flush().unwrap();
            rig.check(&primary);
        }
        drop(primary);
        power::leave_room(&rig.path("host/data"), None);
    }
}

#[test]
fn a_backup_with_a_full_disk_holds_flushes_up_until_it_has_room() {
    let mut rig = Rig::new(1, 5);
    let (_backup, primary) = (rig.backup(0), rig.primary());
    rig.work(&primary, 10)
        .and_then(|()| rig.flush(&primary))
        .unwrap();
    let (folder, status) = (rig.path("0"), primary.watcher());
    power::leave_room(&folder, Some(0));
    thread::scope(|scope| {
        let flush = scope.spawn(|| rig.work(&primary, 1).and_then(|()| rig.flush(&primary)));
        while !status().backups[0]
            .problem
            .as_ref()
            .is_some_and(|it| it.contains("cannot write"))
        {
            assert!(!flush.is_finished());
            thread::sleep(Duration::from_millis(5));
        }
        primary.read(&mut [0; 4096], 0).unwrap();
        assert!(!flush.is_finished());
        power::leave_room(&folder, None);
        flush.join().unwrap().unwrap();
    });
    drop(primary);
    fs::remove_dir_all(rig.path("host/data")).unwrap();
    rig.primary();
}

#[test]
fn reads_beside_writes_to_the_same_blocks_never_fail_or_mix_them() {
    let mut rig = Rig::new(0, 6);
    let primary = rig.primary();
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for value in (0..=255).cycle().take(4000) {
                primary.write(&mut [value; 8192], 512, None).unwrap();
                (value % 3 == 0).then(|| primary.flush().unwrap());
            }
        });
        while !writer.is_finished() {
            let mut bytes = [0; 8192];
            primary.read(&mut bytes, 512).unwrap();
            assert_eq!(bytes, [bytes[0]; 8192]);
        }
    });
}
