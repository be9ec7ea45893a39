//! Verified images: what a boot fetches, and what checking costs a read.

mod fetching;
mod link;
mod mac;
mod reading;

use jumpjack_tests::verified::{jumpjack, link_builds, manifest, publish, start_up_set};
use jumpjack_tests::{Nginx, Stage, output_of};
use link::Link;

use crate::rounds::{at_least, at_most, timed};

const MIB: f64 = 1_048_576.0;

#[derive(clap::Args)]
pub struct Options {
    /// Of each timed case
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The size of the second image for the reader's memory, which needs four times that in $TMPDIR
    #[arg(long, value_name = "N", default_value_t = 10)]
    large_gib: u64,
}

/// What the cases share. The image `app` is published, and its disk is the stage's `app.ext4`.
struct Bench<'a> {
    stage: &'a Stage,
    link: Link,
    rounds: usize,
}

pub fn run(options: &Options) -> bool {
    let root = std::env::var("JUMPJACK_BENCH_ROOT").expect("bench/verified names the root");
    Stage::here(|stage| {
        link_builds(stage);
        let nginx = Nginx::start(stage, false);
        let bench = Bench {
            stage,
            link: Link::to(nginx.address),
            rounds: options.rounds,
        };
        bench.shell(&format!("cp -a '{root}' root"));
        stage.write(
            "root/answer.py",
            "import http.client, json, ssl\nprint(json.dumps({'answer': 42}))\n",
        );
        let seconds = timed(|| bench.publish("app", "-- python3 /answer.py"));
        println!(
            "Published in {seconds:.0} s. The link has 100 Mbit/s and 5 ms; times are native."
        );
        let set = start_up_set(&manifest(stage, "app"));
        mac::compare(set.iter().map(|it| it.1 / 4096).sum(), options.rounds);
        let results = [
            bench.first_answer(),
            bench.start_up_time(),
            bench.throughput(),
            bench.during_repair(),
            bench.memory(options.large_gib),
            bench.differences(),
        ];
        results.iter().all(|&is_met| is_met)
    })
}

impl Bench<'_> {
    fn shell(&self, script: &str) -> String {
        jumpjack_tests::shell(self.stage, script)
    }

    /// Also leaves its disk in `NAME.ext4`, past the cache.
    fn publish(&self, name: &str, more: &str) {
        publish(self.stage, &format!("root --name {name} {more}"));
        let pull = format!(
            "image pull {} --trust key.pub --local {name}.ext4",
            self.nearby(name)
        );
        output_of(
            jumpjack(self.stage, &pull).env("XDG_CACHE_HOME", self.stage.path("other-cache")),
        );
    }

    fn nearby(&self, name: &str) -> String {
        format!(
            "verified:file://{}/{name}",
            self.stage.path("store").display()
        )
    }

    fn far_away(&self, name: &str) -> String {
        format!("verified:http://{}/{name}", self.link.address)
    }

    fn pull(&self, image: &str) {
        output_of(&mut jumpjack(
            self.stage,
            &format!("image pull {image} --trust key.pub"),
        ));
    }
}
