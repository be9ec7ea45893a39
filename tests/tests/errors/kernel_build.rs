//! `kernels/build`, which refuses these before it builds anything.

use std::process::Command;

use jumpjack_tests::{Outcome, Stage, checkout};

use crate::assert_refused;

#[test]
fn a_bad_name_fragment_or_source() {
    Stage::here(|stage| {
        stage.write("typo", "\u{feff}# mine\r\nCONFIG_A=y\r\nXFS_FS=y\r\n");
        std::fs::create_dir(stage.path("empty")).unwrap();
        let cases = [
            ("tiny", "\"tiny\""),
            ("microvm --linux 5.4", "\"5.4\""),
            ("microvm --loader rar", "\"rar\""),
            ("microvm --fragment none", "\"none\""),
            ("microvm --fragment typo", "typo, line 3: \"XFS_FS=y\""),
            ("microvm --config typo", "both microvm and --config"),
            ("microvm --source empty --linux 6.1", "is not Linux source"),
        ];
        for (words, cause) in cases {
            let mut build = Command::new(checkout().join("kernels/build"));
            build
                .args(words.split(' '))
                .current_dir(stage.folder())
                .env("XDG_CACHE_HOME", stage.path("cache"));
            let output = build.output().unwrap();
            let [console, log] =
                [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
            assert_refused(
                &Outcome {
                    status: output.status.code(),
                    console,
                    log,
                },
                1,
                &[cause],
            );
        }
    });
}
