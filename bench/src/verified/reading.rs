//! What the reader costs in time and memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::thread;
use std::time::Duration;

use jumpjack_tests::verified::{Attached, empty_cache, publish};
use jumpjack_tests::{NbdClient, NbdServer, status_field};

use super::{Bench, MIB, at_least, at_most, timed};
use crate::rounds::{Spread, interleave};

impl Bench<'_> {
    /// In seconds. Both servers have to send every byte.
    fn read_whole(&self, uri: &str) -> f64 {
        timed(|| drop(self.shell(&format!("nbdcopy --no-extents '{uri}' null:"))))
    }

    fn repaired(&self, words: &str) -> Attached<'_> {
        let mut attached = Attached::start(self.stage, words);
        attached.await_message("the local copy is whole");
        attached
    }

    pub(super) fn throughput(&self) -> bool {
        self.shell("cp app.ext4 copy.ext4; sync");
        let plain = NbdServer::start(
            &self.stage.path("app.ext4"),
            "--read-only --persistent --shared 8 --format raw",
        );
        let local = self.repaired(&format!("{} --local copy.ext4", self.nearby("app")));
        self.pull(&self.nearby("app"));
        let cached = Attached::start(self.stage, &self.nearby("app"));
        self.shell("sync");
        let mib = cached.client().size as f64 / MIB;
        let times = interleave(
            &[plain.uri(), local.uri(), cached.uri()],
            1,
            self.rounds,
            |uri, _| self.read_whole(uri),
        );
        let [plain, local, cached] =
            [0, 1, 2].map(|case| Spread::of(times[case].iter().map(|it| mib / it)));
        println!(
            "\nMiB/s to nbdcopy: qemu-nbd {plain:.0}; a local copy {local:.0}; the cache {cached:.0}"
        );
        at_least(
            "the slower, as a share of qemu-nbd",
            local.median.min(cached.median) / plain.median,
            0.7,
        )
    }

    /// The foreground reads the intact first quarter, and pauses so that the repair of the rest gets on.
    pub(super) fn during_repair(&self) -> bool {
        let bursts = |client: &mut NbdClient| {
            let mut offsets =
                (0..).map(|it: u64| it * 7919 * 65_536 % (client.size / 4 / 65_536 * 65_536));
            let offsets: Vec<_> = offsets.by_ref().take(256).collect();
            let mut burst = || {
                thread::sleep(Duration::from_millis(100));
                timed(|| {
                    offsets
                        .iter()
                        .for_each(|&at| drop(client.read(at, 65_536).expect("it is there")))
                })
            };
            (0..30).map(|_| burst()).sum::<f64>()
        };
        let mut fetched = 0;
        let times = interleave(&[false, true], 0, self.rounds, |&is_repairing, _| {
            empty_cache(self.stage);
            self.shell("cp app.ext4 copy.ext4");
            if is_repairing {
                self.shell("truncate -s $(($(stat -c %s copy.ext4) / 4)) copy.ext4");
            }
            self.shell("sync");
            let words = format!("{} --local copy.ext4", self.far_away("app"));
            let attached = if is_repairing {
                Attached::start(self.stage, &words)
            } else {
                self.repaired(&words)
            };
            // By then the repair has passed the first quarter.
            thread::sleep(Duration::from_secs(3));
            self.link.traffic();
            let time = bursts(&mut attached.client());
            fetched += self.link.traffic().bytes;
            time
        });
        let [calm, busy] = [0, 1].map(|case| Spread::of(times[case].iter().map(|it| it * 1000.0)));
        let fetched = fetched as f64 / MIB / self.rounds as f64;
        println!(
            "\nms for 30 bursts of reads: {calm:.0}; while a repair fetches {fetched:.0} MiB: {busy:.0}"
        );
        at_most(
            "per cent slower",
            100.0 * (busy.median / calm.median - 1.0),
            9.0,
        )
    }

    /// The peak, when each image is repaired from nothing and read whole at the same time.
    pub(super) fn memory(&self, large_gib: u64) -> bool {
        self.shell("mkdir large");
        let mut file = BufWriter::new(
            File::create(self.stage.path("large/data")).expect("the stage is writable"),
        );
        for block in 1..=large_gib << 18 {
            file.write_all([block.to_le_bytes(); 512].as_flattened())
                .expect("it has room");
        }
        drop(file);
        publish(self.stage, "large --name large --no-start-up-set");
        self.shell("rm -r large");
        println!("\nThe reader's peak resident memory:");
        let is_met = ["app", "large"].map(|name| {
            empty_cache(self.stage);
            self.shell("rm -f copy.ext4");
            let mut attached = Attached::start(
                self.stage,
                &format!("{} --local copy.ext4", self.nearby(name)),
            );
            self.read_whole(&attached.uri());
            assert!(
                !attached
                    .await_message("the local copy is whole")
                    .contains("warning")
            );
            let kib = status_field(attached.reader(), "VmHWM")
                .trim_end_matches(" kB")
                .parse::<f64>();
            let label = format!(
                "MiB, for {:.1} GiB",
                attached.client().size as f64 / MIB / 1024.0
            );
            at_most(&label, kib.expect("Linux gives it") / 1024.0, 64.0)
        });
        self.shell("rm -r copy.ext4 store/large");
        is_met == [true; 2]
    }
}
