use std::process::Command;

use jumpjack_rando::prepare::{Options, prepare};
use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_rando::{ErrorKind, Result};

use crate::file;

/// As the kernel's build packs: the command, and whether it appends the unpacked length.
const PACKERS: [(&str, bool); 7] = [
    ("gzip -n -9", false),
    ("bzip2 -9", true),
    ("xz --format=lzma -9", true),
    ("xz --check=crc32 --x86 --lzma2=dict=128MiB", true),
    ("lzop -9", true),
    ("lz4 -l -9 - -", true),
    ("zstd -22 --ultra", true),
];

fn pack(bytes: &[u8], (command, appends_length): (&str, bool)) -> Vec<u8> {
    let output = Command::new("sh")
        .args(["-c", &format!("cat | {command}")])
        .stdin(file(bytes).reopen().unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{command} failed; scripts/setup installs it"
    );
    let length = u32::try_from(bytes.len()).unwrap().to_le_bytes();
    [
        &output.stdout[..],
        if appends_length { &length[..] } else { &[] },
    ]
    .concat()
}

fn prepared(bytes: &[u8]) -> Result<Vec<u8>> {
    prepare(file(bytes).path(), &Options::default())
}

/// Longer than one block of any format, with a stretch that does not compress.
fn large_sample() -> Sample {
    let mut sample = Sample::new();
    let noise = std::iter::successors(Some(1_u64), |state| {
        Some(
            state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1),
        )
    });
    sample
        .bytes
        .extend(noise.map(|state| state.to_le_bytes()[7]).take(600_000));
    sample.bytes.resize(9 << 20, 0xe8);
    sample
}

#[test]
fn all_seven_packings_give_the_same_kernel_and_none_passes_when_cut() {
    let sample = large_sample();
    for packer in PACKERS {
        let packed = pack(&sample.payload(), packer);
        assert!(
            prepared(&bzimage(&packed)).unwrap() == sample.prepared(),
            "{packer:?}"
        );
        let error = prepared(&bzimage(&packed[..packed.len() / 2])).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Damaged(_)),
            "{packer:?}: {error}"
        );
    }
}

#[test]
fn the_table_is_found_where_it_is_named_appended_or_beside_the_kernel() {
    let (sample, folder) = (Sample::new(), tempfile::tempdir().unwrap());
    let vmlinux = folder.path().join("vmlinux");
    std::fs::write(&vmlinux, sample.elf()).unwrap();
    assert!(matches!(
        prepare(&vmlinux, &Options::default()).unwrap_err().kind(),
        ErrorKind::NoTable
    ));

    let (table, mut options) = (file(&sample.table()), Options::default());
    options.table = Some(table.path().into());
    assert!(prepare(&vmlinux, &options).unwrap() == sample.prepared());
    std::fs::write(folder.path().join("vmlinux.relocs"), sample.table()).unwrap();
    assert!(prepare(&vmlinux, &Options::default()).unwrap() == sample.prepared());
    assert!(prepared(&sample.payload()).unwrap() == sample.prepared());
}

#[test]
fn a_prepared_kernel_can_be_prepared_again() {
    let again = prepared(&Sample::new().prepared()).unwrap();
    let loaded =
        |bytes: &[u8]| crate::load(&crate::open(bytes, None).unwrap(), 2 << 20, 1).unwrap();
    assert!(loaded(&again) == loaded(&Sample::new().prepared()));
}
