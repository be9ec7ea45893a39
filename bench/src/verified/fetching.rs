//! What crosses the link.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;

use jumpjack_tests::output_of;
use jumpjack_tests::verified::{Attached, empty_cache, jumpjack, manifest, start_up_set};

use super::{Bench, MIB, at_least, at_most, timed};
use crate::rounds::Spread;

const LIBRARY: &str = "root/usr/lib/x86_64-linux-gnu/libssl.so.3";

impl Bench<'_> {
    pub(super) fn first_answer(&self) -> bool {
        let zeros = fingerprint(&[0; 4096]);
        let size = self
            .blocks_of("app.ext4")
            .iter()
            .filter(|&&it| it != zeros)
            .count() as f64
            * 4096.0;
        empty_cache(self.stage);
        self.link.traffic();
        let run = format!(
            "run --trust key.pub --rootfs {} python3 /answer.py",
            self.far_away("app")
        );
        assert_eq!(
            output_of(&mut jumpjack(self.stage, &run)),
            "{\"answer\": 42}\n"
        );
        let traffic = self.link.traffic();
        let (bytes, round_trips) = (traffic.bytes as f64, traffic.round_trips as f64);
        println!(
            "\nUp to Python's first answer, from nothing: {:.1} MiB of {:.0}, not counting zeros",
            bytes / MIB,
            size / MIB
        );
        at_most("per cent of the image", 100.0 * bytes / size, 6.0)
            & at_most("round trips", round_trips, 20.0)
    }

    pub(super) fn start_up_time(&self) -> bool {
        self.shell("zstd -qf -T0 app.ext4 -o store/whole.zst");
        let fetch = format!(
            "curl -fsS --noproxy '*' -o /dev/null http://{}/whole.zst",
            self.link.address
        );
        let whole = timed(|| drop(self.shell(&fetch)));
        let whole_mib = self.link.traffic().bytes as f64 / MIB;
        let set = start_up_set(&manifest(self.stage, "app"));
        let lazy = Spread::of((0..self.rounds).map(|_| {
            empty_cache(self.stage);
            timed(|| {
                let attached = Attached::start(self.stage, &self.far_away("app"));
                let mut client = attached.client();
                set.iter()
                    .for_each(|it| drop(client.read(it.0, it.1).expect("the store is up")));
            })
        }));
        let set_mib = set.iter().map(|it| it.1).sum::<u64>() as f64 / MIB;
        println!(
            "\nSeconds to read the start-up set of {set_mib:.1} MiB: {lazy:.2}; to fetch {whole_mib:.0} MiB of zstd: {whole:.1}"
        );
        at_least("times sooner", whole / lazy.median, 12.0)
    }

    pub(super) fn differences(&self) -> bool {
        empty_cache(self.stage);
        self.pull(&self.nearby("app"));
        let mut known: HashSet<_> = self.all_blocks_of("app").collect();
        // A rebuilt library differs all through, and is a little larger.
        let library = fs::read(self.stage.path(LIBRARY)).expect("Python needs it");
        let file = File::options().write(true).open(self.stage.path(LIBRARY));
        file.and_then(|it| it.write_all_at(&library, 5000))
            .expect("the stage is writable");
        let mut fetch = |label: &str, name: &str, more: &str| {
            self.publish(name, &format!("{more} -- python3 /answer.py"));
            let new: HashSet<_> = self
                .all_blocks_of(name)
                .filter(|it| !known.contains(it))
                .collect();
            self.link.traffic();
            self.pull(&self.far_away(name));
            let (bytes, differing) = (self.link.traffic().bytes as f64, new.len() as f64 * 4096.0);
            known.extend(new);
            println!(
                "\n{label}: {:.2} MiB fetched; {:.2} MiB of data and tree differ",
                bytes / MIB,
                differing / MIB
            );
            at_most("share", bytes / differing, 1.2)
        };
        let version = fetch("A version with one library changed", "app", "");
        self.shell("mkdir root/app; find root/usr/lib/python3/dist-packages/pandas -name '*.py' | sort | xargs cat | split -b 50K - root/app/");
        version & fetch("A second image on the same base", "second", "--base app")
    }

    /// Those of the latest version's disk and tree.
    fn all_blocks_of(&self, name: &str) -> impl Iterator<Item = u64> + use<> {
        let tree = format!(
            "store/{name}/{}/disk.tree",
            manifest(self.stage, name)["version"]
        );
        self.blocks_of(&format!("{name}.ext4"))
            .into_iter()
            .chain(self.blocks_of(&tree))
    }

    fn blocks_of(&self, file: &str) -> Vec<u64> {
        let mut file = BufReader::new(File::open(self.stage.path(file)).expect("it has been made"));
        let mut block = [0; 4096];
        std::iter::from_fn(|| {
            file.read_exact(&mut block)
                .ok()
                .map(|()| fingerprint(&block))
        })
        .collect()
    }
}

fn fingerprint(block: &[u8; 4096]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(block)
}
