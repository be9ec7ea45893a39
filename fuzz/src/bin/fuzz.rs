//! Runs the target that `JUMPJACK_FUZZ` names. If `JUMPJACK_CORPUS` is set, its seeds go there first.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use jumpjack_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("JUMPJACK_FUZZ").unwrap_or_default();
    TARGETS
        .iter()
        .find(|target| target.name == name)
        .unwrap_or_else(|| {
            let names = TARGETS.map(|target| target.name).join(" ");
            eprintln!(
                "error: there is no target \"{name}\"\nhelp: set JUMPJACK_FUZZ to one of: {names}"
            );
            std::process::exit(2)
        })
});

fn write_seeds(target: &Target) {
    if let Some(folder) = env::var_os("JUMPJACK_CORPUS") {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            fs::write(Path::new(&folder).join(format!("seed-{number}")), seed)
                .expect("the corpus is writable");
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(&TARGET), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});
