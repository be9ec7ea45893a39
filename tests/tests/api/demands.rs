//! What an operator can demand of a guest's randomization, and what is said when there is none.

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Guest, Monitor, Stage};

use crate::snapshots::{loading, parent};
use crate::{assert_fault, halting, on_stage, tiny};

fn unprepared(stage: &Stage) -> Guest<'_> {
    stage.write("plain", Sample::new().elf());
    halting(stage).boot("kernel_image_path", "plain")
}

#[test]
fn a_guest_that_falls_short_of_the_flag_or_the_word_does_not_start() {
    on_stage(|stage| {
        type Make = fn(&Stage) -> Guest;
        let cases: [(Make, _, _, _); 6] = [
            (halting, "kaslr", "", Ok("kaslr")),
            (halting, "none", "", Ok("kaslr")),
            (halting, "fgkaslr", "", Err("cannot randomize functions")),
            (halting, "kaslr", "nokaslr", Err("boot_args has nokaslr")),
            (unprepared, "kaslr", "", Err("no relocation table")),
            (
                |stage| halting(stage).boot("randomization", "none"),
                "kaslr",
                "",
                Err("demanded"),
            ),
        ];
        for (guest, mode, words, expected) in cases {
            let by_flag = guest(stage)
                .arguments(words)
                .flags(&format!("--randomization {mode}"));
            let by_word = guest(stage).arguments(&format!("{words} jumpjack.randomization={mode}"));
            for monitor in [by_flag.configure(), by_word.configure()] {
                let answer = monitor.api.action("InstanceStart");
                match expected {
                    Ok(mode) => assert_eq!(monitor.api.get("/randomization").ok()["mode"], mode),
                    Err(cause) => assert_fault(&answer, cause),
                }
            }
        }
        let mistyped = halting(stage)
            .arguments("jumpjack.randomisation=kaslr")
            .run();
        assert!(
            mistyped.status == Some(1) && mistyped.log.contains("did you mean"),
            "{mistyped}"
        );
        assert_eq!(
            halting(stage).flags("--randomization yes").run().status,
            Some(153)
        );
    });
}

#[test]
fn the_flag_holds_for_a_snapshot_too() {
    on_stage(|stage| {
        parent(tiny(stage));
        let load = |mode| {
            let monitor = Monitor::start(stage, &["--randomization", mode]);
            monitor.api.put("/snapshot/load", loading("first"))
        };
        load("kaslr").done();
        assert_fault(&load("fgkaslr"), "its guest has kaslr");
    });
}

#[test]
fn a_guest_that_is_left_unrandomized_is_reported_at_every_level_but_off() {
    on_stage(|stage| {
        for (guest, level, is_reported) in [
            (unprepared(stage), "Error", true),
            (halting(stage).arguments("nokaslr"), "Error", true),
            (unprepared(stage), "Off", false),
            (
                unprepared(stage).boot("randomization", "none"),
                "Warn",
                false,
            ),
        ] {
            let log = guest
                .flags(&format!("--level {level}"))
                .launch()
                .outcome()
                .log;
            assert_eq!(
                log.contains("not randomized"),
                is_reported,
                "{level}: {log}"
            );
        }
    });
}
