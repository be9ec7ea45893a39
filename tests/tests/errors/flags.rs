//! The command line.

use jumpjack_tests::Running;

use crate::{assert_refused, guest, on_stage};

#[test]
fn a_bad_flag_gets_firecrackers_status() {
    on_stage(|stage| {
        let cases = [
            ("--bogus", 153, "--bogus"),
            ("stray", 153, "stray"),
            ("--id", 153, "--id"),
            ("--id a_b", 153, "\"a_b\""),
            ("--no-api", 153, "twice"),
            ("--enable-pci", 153, "not supported"),
            ("--level loud", 152, "\"loud\""),
            ("--log-path no/log", 1, "\"no/log\""),
        ];
        for (flags, status, cause) in cases {
            assert_refused(&guest(stage).flags(flags).run(), status, &[cause]);
        }
        assert_refused(
            &Running::start(stage, &[]).wait(),
            153,
            &["--no-api", "--config-file"],
        );
    });
}

#[test]
fn the_version_comes_before_any_complaint() {
    on_stage(|stage| {
        let outcome = Running::start(stage, &["--bogus", "--version"]).wait();
        assert!(
            outcome.status == Some(0)
                && outcome
                    .console
                    .starts_with("Firecracker v1.16.1\njumpjack-vmm "),
            "{outcome}"
        );
    });
}
