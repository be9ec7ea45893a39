//! The command line.

use std::os::unix::net::UnixListener;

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
            ("--seccomp-level 2", 153, "not supported"),
            ("--seccomp-filter f", 1, "\"f\""),
            ("--seccomp-filter kernel", 1, "not a compiled filter"),
            ("--seccomp-filter f --no-seccomp", 153, "--no-seccomp"),
            ("--allow-path nowhere", 1, "\"nowhere\""),
            ("--api-socket s", 153, "--api-sock"),
            ("--log-path --show-level", 153, "no value"),
            ("--mmds-size-limit 1k", 153, "\"1k\""),
            ("--http-api-max-payload-size -1", 153, "\"-1\""),
            ("--start-time-us soon", 153, "\"soon\""),
            ("--metrics-path no/metrics", 1, "\"no/metrics\""),
            ("--describe-snapshot kernel", 1, "not a jumpjack state file"),
            ("--level loud", 152, "\"loud\""),
            ("--log-path no/log", 1, "\"no/log\""),
        ];
        for (flags, status, cause) in cases {
            assert_refused(&guest(stage).flags(flags).run(), status, &[cause]);
        }
        assert_refused(
            &Running::start(stage, &["--no-api"]).wait(),
            153,
            &["--no-api", "--config-file"],
        );
    });
}

#[test]
fn an_api_socket_that_cannot_be_made() {
    on_stage(|stage| {
        drop(UnixListener::bind(stage.path("stale")).unwrap());
        let _listener = UnixListener::bind(stage.path("busy")).unwrap();
        for (path, cause) in [
            ("kernel", "the file exists, and is not a socket"),
            ("stale", "stale socket"),
            ("busy", "in use"),
            ("no/api", "No such file"),
            (&"a".repeat(108), "108 bytes"),
        ] {
            assert_refused(
                &Running::start(stage, &["--api-sock", path]).wait(),
                1,
                &[path, cause],
            );
        }
    });
}

#[test]
fn a_metadata_file_that_is_missing_malformed_or_too_large() {
    on_stage(|stage| {
        stage.write("cut", "{\n\"a\":");
        stage.write("large", "[1, 2, 3]");
        for (name, cause) in [
            ("missing", "No such file"),
            ("cut", "line 2"),
            ("large", "7 bytes"),
        ] {
            let guest = guest(stage)
                .flags("--mmds-size-limit 6 --metadata")
                .flags(name);
            assert_refused(&guest.run(), 1, &[&format!("\"{name}\""), cause]);
        }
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
