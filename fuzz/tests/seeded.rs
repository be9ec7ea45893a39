//! Every fuzz target, on damage that is the same in each run, and on what fuzzing has found.

use std::fs;
use std::path::Path;

use jumpjack_fuzz::TARGETS;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const CASES: u32 = 1000;

/// Most of a kernel is zeros, so the damage goes near bytes that are not.
fn damaged(seed: &[u8], damage: &[(Index, u8, u8)]) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    let places: Vec<usize> = (0..seed.len()).filter(|&at| seed[at] != 0).collect();
    for (place, distance, value) in damage {
        bytes[(place.get(&places) + usize::from(*distance)).min(seed.len() - 1)] = *value;
    }
    bytes
}

#[test]
fn no_damage_to_a_seed_crashes_its_target_and_some_gets_through() {
    for target in TARGETS {
        let (seeds, taken) = ((target.seeds)(), std::cell::Cell::new(0));
        let values = prop_oneof![Just(0), Just(0xff), b'0'..=b'9', any::<u8>()];
        let damage = prop::collection::vec((any::<Index>(), 0..8_u8, values), 1..4);
        let config = Config {
            cases: CASES,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let result = TestRunner::new(config).run(&(any::<Index>(), damage), |(seed, damage)| {
            let is_taken = (target.run)(&damaged(&seeds[seed.index(seeds.len())], &damage));
            taken.set(taken.get() + u32::from(is_taken));
            Ok(())
        });
        assert!(result.is_ok(), "{}: {result:?}", target.name);
        assert!(
            taken.get() >= CASES / 100,
            "{} took only {taken:?}",
            target.name
        );
    }
}

/// Each file's name begins with its target's.
#[test]
fn past_findings_stay_fixed() {
    let findings = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("findings")).unwrap();
    for path in findings.map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let target = TARGETS.iter().find(|target| name.starts_with(target.name));
        let (run, bytes) = (target.unwrap().run, fs::read(&path).unwrap());
        assert!(std::panic::catch_unwind(|| run(&bytes)).is_ok(), "{name}");
    }
}
