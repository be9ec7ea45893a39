//! Verified images: `jumpjack image`, and `run` and `serve` on what it publishes.

mod cache;
mod export;
mod guests;
mod hostile;
mod mock;
mod publishing;
mod repair;
mod serving;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jumpjack_tests::verified::{jumpjack, publish};
use jumpjack_tests::{Stage, assert_refused, output_of, shell};
use xxhash_rust::xxh64::xxh64;

const BLOCK: usize = 4096;

/// Bytes that do not compress, and that are the same for the same seed.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let words = (0_u64..).flat_map(|it| xxh64(&it.to_le_bytes(), seed).to_le_bytes());
    words.take(length).collect()
}

/// Makes the folder `root`, of 6 MiB in files that do and do not compress.
fn make_root(stage: &Stage) {
    shell(
        stage,
        "mkdir -p root/lib root/etc; seq 300000 >root/etc/numbers; ln -s numbers root/etc/link",
    );
    for number in 0..16 {
        stage.write(
            &format!("root/lib/{number}.so"),
            noise(number, 64 * BLOCK - 100),
        );
    }
}

/// Calls `test` with that root published as `app`, and with its disk.
fn with_app(test: impl FnOnce(&Stage, &[u8])) {
    Stage::here(|stage| {
        make_root(stage);
        publish(stage, "root --name app --no-start-up-set");
        test(stage, &disk_of(stage, "app"));
    });
}

fn in_folder(stage: &Stage, name: &str) -> String {
    format!("verified:file://{}/{name}", stage.path("store").display())
}

/// The latest version's disk, which is left in `NAME.ext4`. It touches neither the cache nor the floors.
fn disk_of(stage: &Stage, name: &str) -> Vec<u8> {
    let (image, other) = (in_folder(stage, name), tempfile::tempdir().unwrap());
    let mut pull = jumpjack(
        stage,
        &format!("image pull {image} --trust key.pub --local {name}.ext4"),
    );
    output_of(
        pull.env("XDG_CACHE_HOME", other.path())
            .env("XDG_STATE_HOME", other.path()),
    );
    fs::read(stage.path(&format!("{name}.ext4"))).unwrap()
}

/// Changes one byte in that share of the file's blocks, and gives their number.
fn damage(path: &Path, percent: u64) -> usize {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let blocks = 0..file.metadata().unwrap().len() / 4096;
    let change = |block: &u64| {
        let (mut byte, at) = ([0], block * 4096 + block % 4096);
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[!byte[0]], at).unwrap();
    };
    blocks
        .filter(|it| xxh64(&it.to_le_bytes(), percent) % 100 < percent)
        .inspect(change)
        .count()
}

/// The cache's files of blocks.
fn cached_files(stage: &Stage) -> Vec<PathBuf> {
    let entries = fs::read_dir(stage.path("cache/jumpjack/verified")).unwrap();
    entries
        .map(|it| it.unwrap().path())
        .filter(|it| !it.ends_with("finder"))
        .collect()
}
