//! What runs, with which variables, and for how long.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jumpjack_tests::{busybox_folder, output_of, with_kvm};
use rustix::process::{Signal, kill_process};

use crate::launch::{CommandExt, Launch, run};
use crate::network::expect_refusal;
use crate::unprivileged::{Way, both_ways};

const IMAGE: &str = r#"tar -cf layer.tar -C "$0" .
umoci init --layout image; umoci new --image image:v1; umoci raw add-layer --image image:v1 layer.tar
umoci config --image image:v1 --config.entrypoint env --config.cmd FROM_CMD=1 \
    --config.env KEPT=image --config.env A=image --config.env DROPPED=image"#;

#[test]
fn an_images_entry_point_runs_with_its_variables_under_those_given() {
    let set_up = |stage: &jumpjack_tests::Stage| {
        drop(run());
        let mut script = Command::new("sh");
        output_of(
            script
                .args(["-ec", IMAGE])
                .arg(busybox_folder())
                .current_dir(stage.folder()),
        );
        stage.write(
            "variables",
            "\u{feff}# Saved on Windows\r\nA=file\r\nB=file\r\nC=\"é\" $A\r\n",
        );
    };
    with_kvm(set_up, |stage| {
        let mut command = Way::Kvm.run_in(stage.folder());
        command
            .env_remove("TERM")
            .env("PASSED", "two\nlines")
            .env("PRIVATE", "secret");
        let options = "--rootfs image -e B=flag=1 --env-file variables -e PASSED --env DROPPED -e PATH=/bin:/usr/bin -e HOME=";
        let outcome = command.args(options.split(' ')).outcome().expect_code(0);
        let expected = "A=file\nB=flag=1\nC=\"é\" $A\nHOME=\nKEPT=image\nPASSED=two\nlines\nPATH=/bin:/usr/bin\nFROM_CMD=1\n";
        assert_eq!(outcome.stdout, expected);
    });
}

both_ways!(long: a_command_that_outlives_its_time_is_asked_and_then_made_to_stop);
fn a_command_that_outlives_its_time_is_asked_and_then_made_to_stop(way: Way, folder: &Path) {
    let script = "trap 'echo asked >/out/note' TERM; while :; do sleep 1000 & wait; done";
    let outcome = way
        .run_in(folder)
        .args(["--timeout", "5s", "-v", ".:/out"])
        .script(script)
        .outcome();
    outcome
        .expect_code(124)
        .expect_stderr(&["time limit of 5s"]);
    assert_eq!(fs::read_to_string(folder.join("note")).unwrap(), "asked\n");
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_guest_that_does_not_obey_is_ended_all_the_same() {
    Way::Kvm.test(|folder| {
        let mut command = Way::Kvm.run_in(folder);
        let mut launch = command
            .args(["--timeout", "20"])
            .script("echo up; sleep 1000")
            .launch();
        launch.await_output("up");
        kill_process(launch.await_hypervisor(), Signal::STOP).unwrap();
        launch.finish().expect_code(124);
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_slow_reader_gets_all_the_output_of_a_command_that_ended_in_time() {
    Way::Kvm.test(|folder| {
        let mut command = Way::Kvm.run_in(folder);
        let mut launch = Launch::unwatched(
            command
                .args(["--timeout", "5"])
                .script("head -c 200000 /dev/zero"),
        );
        let (mut output, mut bytes) = (launch.child.stdout.take().unwrap(), vec![0]);
        output.read_exact(&mut bytes).unwrap();
        std::thread::sleep(Duration::from_secs(20));
        assert_eq!(output.read_to_end(&mut bytes).unwrap(), 199_999);
        launch.finish().expect_code(0);
    });
}

#[test]
fn a_bad_variable_or_time_is_refused_before_the_boot() {
    for (arguments, parts) in [
        ("-e =1", &["--env", "no name"][..]),
        (
            "--env-file /no/such/file",
            &["/no/such/file", "No such file"],
        ),
        ("--env-file /dev/zero", &["limit of 2 MiB"]),
        ("--timeout soon", &["such as 30s"]),
        ("--scratch 1M", &["from 16M to 1T"]),
    ] {
        expect_refusal(arguments, parts);
    }
}
