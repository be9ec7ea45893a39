//! Random kills, takeovers, partitions and rollbacks among four hosts, each in a network namespace, with etcd over TLS.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use jumpjack_tests::volume::{make_certificates, start_etcd, start_member, with_room_for_etcd};
use jumpjack_tests::{NbdClient, Running, Stage, eventually, output_of, programs, shell};

use crate::contract::Contract;
use crate::ext4::{self, Step};

/// The volume begins with an ext4 file system, and the contract has the rest.
const EXT4: usize = 4 << 20;
const REST: usize = 2 << 20;

/// Hosts 0 and 1 take turns as the primary, and 2 and 3 are backups.
struct Cluster<'a> {
    stage: &'a Stage,
    namespaces: Vec<Running<'a>>,
    members: [Option<Running<'a>>; 4],
    primary: usize,
    random: fastrand::Rng,
    kills: u32,
}

struct Workload {
    contract: Contract,
    /// What is left of a transaction of the file system's.
    steps: VecDeque<Step>,
    flushes: u32,
}

impl<'a> Cluster<'a> {
    fn new(stage: &'a Stage, seed: u64) -> Self {
        shell(
            stage,
            "ip link add switch type bridge; ip address add 192.168.77.1/24 dev switch; ip link set switch up",
        );
        let namespace = |host| {
            let mut holder = Running::spawn(
                stage,
                "namespace.",
                Command::new("unshare").args(["--net", "sh", "-c", "echo in; exec cat"]),
            );
            holder.wait_for("in");
            let id = holder.child.id();
            let script = format!(
                "ip link add port{host} type veth peer name eth0 netns {id}; ip link set port{host} master switch up
                nsenter --net --target {id} sh -ec 'ip address add 192.168.77.1{host}/24 dev eth0; ip link set eth0 up'"
            );
            shell(stage, &script);
            holder
        };
        let (namespaces, random) = (
            (0..4).map(namespace).collect(),
            fastrand::Rng::with_seed(seed),
        );
        Self {
            stage,
            namespaces,
            members: Default::default(),
            primary: 0,
            random,
            kills: 0,
        }
    }

    fn on(&self, host: usize, words: &str) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args([
                "--net",
                "--target",
                &self.namespaces[host].child.id().to_string(),
            ])
            .arg(&programs().launcher);
        command
            .arg("volume")
            .args(words.split_whitespace())
            .current_dir(self.stage.folder());
        command.env("XDG_STATE_HOME", self.stage.path(&format!("state{host}")));
        command
    }

    fn member(&self, host: usize) -> Command {
        match host {
            0 | 1 => self.on(host, &format!("attach db --socket socket{host}")),
            _ => self.on(host, &format!("backup db --key state0/jumpjack/volumes/db/key --data data{host} --listen 192.168.77.1{host}:7420")),
        }
    }

    fn start(&mut self, host: usize) {
        self.members[host] = Some(start_member(
            self.stage,
            &format!("host{host}"),
            &mut self.member(host),
        ));
    }

    fn client(&self) -> NbdClient {
        NbdClient::connect(&self.stage.path(&format!("socket{}", self.primary)))
    }

    fn pause(&mut self, most_ms: u64) {
        thread::sleep(Duration::from_micros(self.random.u64(..most_ms * 1000)));
    }

    /// Strikes at most two of the three members. Says whether the primary is one.
    fn strike(&mut self) -> bool {
        let (old, backup) = (self.primary, self.random.usize(2..4));
        let (victims, takes_over) = match self.random.u8(..10) {
            0..3 => (vec![old], self.random.bool()),
            3..6 => (vec![backup], false),
            6 => (vec![2, 3], false),
            7 | 8 => (vec![backup, old], false),
            // The old primary lives on.
            _ => (vec![backup], true),
        };
        victims.iter().for_each(|&host| self.members[host] = None);
        self.kills += u32::try_from(victims.len()).unwrap();
        for host in &victims {
            let script = match self.random.u8(..8) {
                0 => format!("rm -rf old{host}; cp -a data{host} old{host}"),
                1 => format!("! test -d old{host} || cp old{host}/* data{host}"),
                2 => format!("rm -r data{host}"),
                _ => continue,
            };
            // The host that takes over has an old copy, which is the second fault.
            if !takes_over || *host == old {
                shell(self.stage, &script);
            }
        }
        victims
            .iter()
            .filter(|&&host| host != old)
            .for_each(|&host| self.start(host));
        self.primary = old ^ usize::from(takes_over);
        let is_new = self.members[self.primary].is_none();
        if is_new && self.random.u8(..4) == 0 {
            // In the middle of its recovery.
            let _doomed = Running::spawn(self.stage, "doomed.", &mut self.member(self.primary));
            self.pause(40);
            self.kills += 1;
        }
        is_new.then(|| self.start(self.primary)).is_some()
    }
}

impl Workload {
    fn run(&mut self, client: &mut NbdClient, is_over: &AtomicBool) -> std::io::Result<()> {
        let mut random = fastrand::Rng::with_seed(self.flushes.into());
        loop {
            for (offset, bytes) in self.steps.pop_front().unwrap_or_default() {
                client.write(offset, &bytes)?;
            }
            let is_last = is_over.load(SeqCst) && self.steps.is_empty();
            for _ in 0..random.u8(1..8) {
                let (offset, bytes) = self.contract.write();
                client.write(EXT4 as u64 + offset, &bytes)?;
            }
            client.flush()?;
            self.contract.flushed();
            self.flushes += 1;
            if is_last {
                return Ok(());
            }
        }
    }
}

fn survives(kills: u32, seed: u64) {
    with_room_for_etcd(|stage| {
        let (mut cluster, flags) = (
            Cluster::new(stage, seed),
            make_certificates(stage, "192.168.77.1"),
        );
        let _etcd = start_etcd(stage, "192.168.77.1:2379".parse().unwrap());
        shell(stage, "mkfs.ext4 -q -b 1024 -J size=1 ext4 4M");
        let members = "--backup 192.168.77.12:7420 --backup 192.168.77.13:7420 --registry https://192.168.77.1:2379";
        output_of(&mut cluster.on(
            0,
            &format!("create db --size 6M --from ext4 --data data0 {members} {flags}"),
        ));
        output_of(&mut cluster.on(
            1,
            &format!("join db --key state0/jumpjack/volumes/db/key --data data1 {flags}"),
        ));
        [2, 3, 0].into_iter().for_each(|host| cluster.start(host));
        let mut workload = Workload {
            contract: Contract::new(REST, seed),
            steps: VecDeque::new(),
            flushes: 0,
        };
        let mut replays = 0;
        let (mut partitions, mut fencings) = (0, 0);
        for round in 0.. {
            // Once a flush is through, all members are back, and two more may fail.
            let (mut client, is_over, old) =
                (cluster.client(), AtomicBool::new(false), cluster.primary);
            let (steps, has_replayed) = ext4::check(stage, &client.read(0, EXT4 as u64).unwrap());
            (workload.steps, replays) = ([steps].into(), replays + u32::from(has_replayed));
            workload.run(&mut client, &true.into()).unwrap();
            if cluster.kills >= kills {
                break;
            }
            workload.steps = ext4::transaction(stage, round).into();
            let (is_new, outcome) = thread::scope(|scope| {
                let worker = scope.spawn(|| workload.run(&mut client, &is_over));
                if cluster.random.u8(..8) == 0 {
                    let (host, ms) = (cluster.random.usize(..4), cluster.random.u64(20..400));
                    shell(stage, &format!("ip link set port{host} nomaster"));
                    partitions += 1;
                    let folder = stage.folder();
                    scope.spawn(move || {
                        thread::sleep(Duration::from_millis(ms));
                        shell(
                            &Stage::at(folder),
                            &format!("ip link set port{host} master switch"),
                        );
                    });
                }
                cluster.pause(15);
                let is_new = cluster.strike();
                is_over.store(true, SeqCst);
                (is_new, worker.join().unwrap())
            });
            // Its last flush began after the strike.
            assert_eq!(outcome.is_err(), is_new, "round {round}: {outcome:?}");
            if old != cluster.primary
                && let Some(fenced) = cluster.members[old].take()
            {
                assert_eq!(fenced.stop().status, Some(1));
                fencings += 1;
            }
            if is_new {
                workload
                    .contract
                    .check(&cluster.client().read_all().expect("no page is lost")[EXT4..]);
            }
        }
        workload
            .contract
            .check(&cluster.client().read_all().unwrap()[EXT4..]);
        let status = || output_of(&mut cluster.on(cluster.primary, "status db --prometheus"));
        eventually("a scrub has ended", || {
            status()
                .contains("scrubs_total{volume=\"db\"} 1")
                .then_some(())
        });
        assert!(
            status().contains("lost_pages{volume=\"db\"} 0")
                && partitions > 0
                && fencings > 0
                && replays > 0
        );
        println!(
            "{} kills, {partitions} partitions, {fencings} fencings, {replays} journal replays, {} flushes",
            cluster.kills, workload.flushes
        );
    });
}

#[test]
fn a_hundred_kills_lose_no_flushed_write_and_invent_no_block() {
    survives(100, 1);
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn nor_do_a_thousand() {
    survives(1000, 2);
}
