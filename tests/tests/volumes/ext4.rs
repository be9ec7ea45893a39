//! Changing an ext4 file system through its journal as Linux does, for more crashes than guests have time for.
//! The stage's `ext4` is the image, and its blocks have 1 KiB.

use std::fs;

use jumpjack_tests::{Stage, shell};

const BLOCK: usize = 1024;
const SUPERBLOCK: u64 = 1024;
/// Its magic number, and its kind.
const JOURNAL_SUPERBLOCK: [u8; 8] = [0xc0, 0x3b, 0x39, 0x98, 0, 0, 0, 4];

/// Writes that may land in any order. A flush follows them.
pub type Step = Vec<(u64, Vec<u8>)>;

fn changes(old: &[u8], new: &[u8]) -> Step {
    let blocks = (0..)
        .step_by(BLOCK)
        .zip(old.chunks(BLOCK).zip(new.chunks(BLOCK)));
    blocks
        .filter(|(_, (old, new))| old != new)
        .map(|(offset, (_, new))| (offset, new.into()))
        .collect()
}

/// Asserts that `image` is clean once its journal is replayed. Gives the writes of that, and whether it had any.
pub fn check(stage: &Stage, image: &[u8]) -> (Step, bool) {
    stage.write("ext4", image);
    let said = shell(
        stage,
        "e2fsck -y -E journal_only ext4 || test $? = 1; e2fsck -fn ext4",
    );
    (
        changes(image, &fs::read(stage.path("ext4")).unwrap()),
        said.contains("recovering journal"),
    )
}

/// Replaces one of eight files.
pub fn transaction(stage: &Stage, number: u32) -> Vec<Step> {
    let (read, name) = (|name| fs::read(stage.path(name)).unwrap(), number % 8);
    let script = format!(
        "cp ext4 new; seq {} >file; printf 'rm {name}\\nwrite file {name}' | debugfs -w new -f -",
        500 + number % 7 * 900
    );
    shell(stage, &script);
    let (old, new) = (read("ext4"), read("new"));
    let (numbers, blocks): (Vec<_>, Vec<_>) = changes(&old, &new)
        .into_iter()
        .map(|it| ((it.0 / 1024).to_string(), it.1))
        .unzip();
    stage.write("blocks", blocks.concat());
    shell(
        stage,
        &format!(
            "cp ext4 logged; printf 'jo\\njw -b {} blocks\\njc' | debugfs -w logged -f -",
            numbers.join(",")
        ),
    );
    let logged = read("logged");
    let part = |old, new, rank| {
        let rank_of = |(offset, bytes): &(u64, Vec<u8>)| {
            u8::from(bytes.starts_with(&JOURNAL_SUPERBLOCK)) + 2 * u8::from(*offset == SUPERBLOCK)
        };
        changes(old, new)
            .into_iter()
            .filter(|it| rank_of(it) == rank)
            .collect()
    };
    // The log, the journal's start and the flag for recovery; then the blocks in place, the flag and the start.
    let steps = [
        (&old, &logged, 0),
        (&old, &logged, 1),
        (&old, &logged, 2),
        (&old, &new, 0),
        (&logged, &new, 2),
        (&logged, &new, 1),
    ];
    steps.map(|(old, new, rank)| part(old, new, rank)).into()
}
