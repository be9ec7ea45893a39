//! Real guests on volumes.

use std::process::Command;
use std::thread;
use std::time::Duration;

use jumpjack_tests::verified::{jumpjack, link_builds};
use jumpjack_tests::volume::{BackupHost, attach, status, volume};
use jumpjack_tests::{
    Running, Stage, assert_refused, busybox_folder, eventually, output_of, shell,
};

use crate::refuses;

/// Counts its boots on each mount.
const COUNT: &str = r#"for file in "$@"; do
    echo $(($(cat $file/count 2>/dev/null || echo 0) + 1)) >$file/new; sync $file/new; mv $file/new $file/count; sync
    cat $file/count
done"#;

fn run(stage: &Stage, flags: &str, script: &str) -> Command {
    let mut command = jumpjack(stage, &format!("run {flags}"));
    command.args(["--", "sh", "-c", script, "sh"]);
    command
}

#[test]
fn after_a_rollback_a_plain_drive_forgets_a_lone_volume_refuses_and_one_with_a_backup_has_the_count()
 {
    Stage::here(|stage| {
        link_builds(stage);
        let host = BackupHost::new("backup");
        shell(stage, "mkdir data; mkfs.ext4 -q data/plain 16M");
        volume(stage, "create lone --size 16M --data data");
        volume(
            stage,
            &format!("create db --size 16M --data data --backup {}", host.address),
        );
        let _backup = host.start(stage);
        let drives = "--drive volume:db,mount=/db --drive data/plain,mount=/plain";
        let all = format!("{drives} --drive volume:lone,mount=/lone");
        let count =
            |flags: &str, mounts: &str| output_of(run(stage, flags, COUNT).args(mounts.split(' ')));
        assert_eq!(count(&all, "/plain /db /lone"), "1\n1\n1\n");
        shell(stage, "mkdir old; cp -a data backup old");
        assert_eq!(count(&all, "/plain /db /lone"), "2\n2\n2\n");

        shell(stage, "rm -r data; cp -a old/data .");
        let mut on_lone = run(stage, "--drive volume:lone,mount=/lone", "true");
        assert_refused(&mut on_lone, "error: volume \"lone\": ");
        assert_refused(&mut on_lone, "has been rolled back");
        assert_eq!(count(drives, "/plain /db"), "2\n3\n");

        shell(stage, "rm -r data backup; cp -a old/* .");
        assert_refused(
            &mut run(stage, drives, "true"),
            "volume \"db\": every copy has been rolled back",
        );
        volume(stage, "recover db --output out");
        assert!(shell(stage, "e2fsck -fn out >&2; debugfs -R 'cat count' out") == "1\n");
        refuses(
            stage,
            "run --drive volume:db --drive volume:db,ro",
            "two drives are volume \"db\"",
        );
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_guest_that_is_fenced_gets_errors_and_its_run_fails() {
    Stage::here(|stage| {
        link_builds(stage);
        volume(stage, "create db --size 16M --data data");
        let script = "echo mounted; while dd if=/dev/zero of=/db/file count=1 conv=fsync 2>/dev/null; do :; done; echo failed";
        let mut running = Running::spawn(
            stage,
            "run.",
            &mut run(stage, "--drive volume:db,mount=/db", script),
        );
        running.wait_for("mounted");
        let _second = attach(stage, "");
        let outcome = running.wait();
        assert!(
            outcome.console.contains("failed") && outcome.status == Some(125),
            "{outcome}"
        );
        assert!(
            outcome
                .log
                .contains("error: volume \"db\": it has been fenced"),
            "{outcome}"
        );
    });
}

/// Each transaction moves money between two accounts, and is printed once it is durable.
const TRANSFERS: &str = r#"
sqlite3 /db/bank "PRAGMA integrity_check; SELECT 'sum=' || sum(balance) FROM accounts; SELECT 'last=' || count(*) FROM log"
test "$1" = go || exit 0
while :; do
    echo "BEGIN; UPDATE accounts SET balance = balance + 1 WHERE id = 1; UPDATE accounts SET balance = balance - 1 WHERE id = 200;
        INSERT INTO log VALUES (randomblob(3000)); COMMIT; SELECT 'done=' || count(*) FROM log;"
done | sqlite3 -cmd "PRAGMA synchronous = EXTRA" /db/bank"#;

fn sqlite_survives(crashes: u64) {
    Stage::here(|stage| {
        link_builds(stage);
        let (host, mut random) = (BackupHost::new("backup"), fastrand::Rng::with_seed(crashes));
        let script = format!(
            r#"cp -R {}/. root; mkdir files; program=$(command -v sqlite3); cp $program root/bin
            cp --parents -L $(ldd $program | grep -o '/[^ ]*') root
            sqlite3 files/bank 'CREATE TABLE log (note); CREATE INDEX notes ON log (note); CREATE TABLE accounts AS
                SELECT value AS id, 100 AS balance, zeroblob(500) FROM generate_series(1, 200)'
            mkfs.ext4 -q -b 4096 -d files ext4 64M"#,
            busybox_folder().display()
        );
        shell(stage, &script);
        volume(
            stage,
            &format!(
                "create db --size 64M --from ext4 --data data --backup {}",
                host.address
            ),
        );
        let (mut backup, mut durable) = (Some(host.start(stage)), 0);
        for boot in 0..=crashes {
            let mut command = run(
                stage,
                "--rootfs root --drive volume:db,mount=/db",
                TRANSFERS,
            );
            let mut running = Running::spawn(
                stage,
                "run.",
                command.arg(if boot < crashes { "go" } else { "check" }),
            );
            let outcome = running.until(|it| it.values("done").len() > 1);
            let last: u64 = outcome.value("last").parse().unwrap();
            assert!(
                outcome.console.starts_with("ok\nsum=20000\n") && last >= durable,
                "{durable}: {outcome}"
            );
            if boot == crashes {
                return assert_eq!(outcome.status, Some(0), "{outcome}");
            }
            for _ in 0..3 {
                drop(backup.take());
                backup = Some(host.start(stage));
                let flush = status(stage)["flush"].as_u64().unwrap();
                eventually("the guest goes on", || {
                    (status(stage)["flush"].as_u64().unwrap() > flush + 2).then_some(())
                });
            }
            thread::sleep(Duration::from_millis(random.u64(..300)));
            running.child.kill().unwrap();
            let outcome = running.wait();
            durable = outcome
                .values("done")
                .iter()
                .flat_map(|it| it.parse())
                .max()
                .unwrap();
            assert!(
                !outcome.log.contains("I/O error") && !outcome.log.contains("has failed"),
                "{outcome}"
            );
            // The guest had it mounted, so its journal is replayed first.
            volume(stage, "recover db --output out");
            shell(
                stage,
                "e2fsck -y -E journal_only out || test $? = 1; e2fsck -fn out; rm out",
            );
        }
    });
}

#[test]
fn sqlite_passes_its_check_after_kills_of_its_backup_and_of_its_whole_run() {
    sqlite_survives(1);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn and_after_many() {
    sqlite_survives(12);
}
