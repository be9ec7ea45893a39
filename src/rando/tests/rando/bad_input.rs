use jumpjack_rando::prepare::{Options, prepare};
use jumpjack_rando::sample::{Sample, bzimage};
use jumpjack_rando::{ErrorKind, Result};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{file, load, open};

fn boot(elf: &[u8], table: Option<&[u8]>) -> Result<()> {
    load(&open(elf, table)?, 0, 1).map(drop)
}

fn with_many_sites() -> Sample {
    let sites = |first: u32| {
        (0..100)
            .map(|number| first + 8 * number)
            .collect::<Vec<_>>()
    };
    let mut sample = Sample {
        wide: sites(0x1000),
        inverse: Some(sites(0x1400)),
        narrow: sites(0x1800),
        ..Sample::new()
    };
    sample.bytes[0x1000..].fill(0x77);
    sample
}

#[test]
fn a_table_cut_in_its_middle_list_is_not_taken_for_one_with_two_lists() {
    let sample = with_many_sites();
    for length in [0, 4, 6, 4 * 150, 4 * 202] {
        let error = boot(&sample.elf(), Some(&sample.table()[..length])).unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::BadTable(_)),
            "{length}: {error}"
        );
    }
}

#[test]
fn a_table_of_another_build_is_told_by_its_sites_or_by_what_they_hold() {
    let sample = with_many_sites();
    let shifted = Sample {
        narrow: sample.narrow.iter().map(|site| site + 2).collect(),
        ..sample.clone()
    };
    let beyond = Sample {
        wide: vec![0x2ffc],
        ..sample.clone()
    };
    let unsorted = Sample {
        narrow: vec![0x1808, 0x1800],
        ..sample.clone()
    };
    for other in [&shifted, &beyond, &unsorted] {
        for elf in [sample.elf(), sample.prepared()] {
            let error = boot(&elf, Some(&other.table())).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::ForeignTable(_)),
                "{error}"
            );
        }
    }
    boot(&sample.prepared(), Some(&sample.table())).unwrap();
}

#[test]
fn the_papers_fgkaslr_table_is_refused_by_name() {
    let sample = with_many_sites();
    let calls = Sample {
        inverse: Some((0..150).map(|number| 0x1c00 + 4 * number).collect()),
        ..sample.clone()
    };
    assert!(matches!(
        boot(&sample.elf(), Some(&calls.table()))
            .unwrap_err()
            .kind(),
        ErrorKind::PatchedLinuxTable
    ));
}

/// Bytes to overwrite, most of them in the headers at either end.
fn damage() -> impl Strategy<Value = Vec<(bool, Index, u8)>> {
    prop::collection::vec(
        (
            any::<bool>(),
            any::<Index>(),
            prop_oneof![Just(0), Just(0xff), any::<u8>()],
        ),
        1..6,
    )
}

fn damaged(mut bytes: Vec<u8>, reach: usize, damage: &[(bool, Index, u8)]) -> Vec<u8> {
    for (from_end, at, value) in damage {
        let at = at.index(reach.min(bytes.len()));
        let at = if *from_end { bytes.len() - 1 - at } else { at };
        bytes[at] = *value;
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(600))]

    #[test]
    fn a_kernel_cut_anywhere_is_refused(at in any::<Index>()) {
        let (prepared, packed) = (Sample::new().prepared(), bzimage(&Sample::new().payload()));
        prop_assert!(boot(&prepared[..at.index(prepared.len())], None).is_err());
        prop_assert!(prepare(file(&packed[..at.index(packed.len())]).path(), &Options::default()).is_err());
    }

    #[test]
    fn damage_gives_a_kernel_or_an_error_that_names_the_file(damage in damage()) {
        let sample = with_many_sites();
        let results = [
            boot(&damaged(sample.prepared(), 240, &damage), None),
            boot(&damaged(sample.elf(), 240, &damage), Some(&sample.table())),
            boot(&sample.elf(), Some(&damaged(sample.table(), 2000, &damage))),
            prepare(file(&damaged(bzimage(&sample.payload()), 2100, &damage)).path(), &Options::default()).map(drop),
        ];
        for error in results.into_iter().filter_map(Result::err) {
            prop_assert!(error.to_string().starts_with("cannot use \""), "{}", error);
        }
    }
}
