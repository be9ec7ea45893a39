//! Bad settings and images stop the start, before anything boots.

use std::net::TcpListener;
use std::process::Command;

use jumpjack_tests::{Running, Stage, kernel, names_in, programs};

use crate::shell;

#[track_caller]
fn assert_refused(stage: &Stage, flags: &str, causes: &[&str]) {
    let mut command = Command::new(&programs().launcher);
    (command.env("XDG_STATE_HOME", stage.local("lasting")))
        .args(["serve", "--state-dir", "state"])
        .args(flags.split(' '));
    let outcome = Running::spawn(stage, "", &mut command).wait();
    let is_clear = outcome.log.starts_with("error: ")
        && causes.iter().all(|cause| outcome.log.contains(cause));
    assert!(
        matches!(outcome.status, Some(1 | 2)) && is_clear && outcome.console.is_empty(),
        "{causes:?}: {outcome}"
    );
    assert!(
        !outcome.log.contains("hunter2")
            && (!stage.path("state").exists() || names_in(stage.path("state")).is_empty())
    );
}

#[test]
fn bad_flags_and_images() {
    Stage::here(|stage| {
        stage.link("kernel", kernel("microvm"));
        shell(
            stage,
            "mkfifo fifo; echo text >text; printf 'PK\\003\\004' >zip; tar -czf - kernel text | head -c 100 >cut.tgz; tar -cPf up.tar ../${PWD##*/}/text",
        );
        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let busy = format!("--function f=text --listen {}", taken.local_addr().unwrap());
        for (flags, cause) in [
            ("--kernel kernel", "no function"),
            ("--function f", "NAME=IMAGE"),
            ("--function f/g=text", "letters, digits"),
            ("--function f=text --function f=zip", "twice"),
            ("--function f=text --listen 0.0.0.0:0", "authentication"),
            ("--function f=text --listen [::]:0", "authentication"),
            ("--function f=text --listen example.org:80", "IP:PORT"),
            (&busy, "in use"),
            ("--function f=text --timeout soon", "30s"),
            ("--function f=text --memory 16", "64 MiB"),
            (
                "--function f=text --warm 3 --concurrency 2",
                "above its concurrency",
            ),
            ("--function f=text --max-calls 0", "from 1"),
            (
                "--function f=text --env AWS_LAMBDA_RUNTIME_API=x",
                "reserved",
            ),
            (
                "--function f=text --listen 0 --kernel text",
                "not a Linux kernel",
            ),
            ("--config absent.toml", "No such file"),
        ] {
            assert_refused(stage, flags, &[cause]);
        }
        for (image, cause) in [
            ("absent", "No such file"),
            ("fifo", "no tar"),
            ("text", "no tar"),
            ("zip", "--runtime"),
            ("cut.tgz", "not a whole tar"),
            ("up.tar", "could leave"),
            ("text:v1", "no tar"),
        ] {
            assert_refused(
                stage,
                &format!("--listen 0 --kernel kernel --function f={image}"),
                &["the function \"f\"", image, cause, "help: "],
            );
        }
    });
}

#[test]
fn a_bad_config_file_is_told_by_line_and_a_good_one_reads_however_it_was_saved() {
    Stage::here(|stage| {
        for (config, causes) in [
            (
                "[functions.f]\nimage = 'a'\ntimout = 3",
                &["line 3 column 1", "did you mean \"timeout\"?"][..],
            ),
            ("[function.f]", &["did you mean \"functions\"?"]),
            (
                "[functions.f]\nmemory = 'lots'",
                &["line 2 column 10", "\"lots\"", "512M"],
            ),
            (
                "[functions.f]\nimage = \u{201c}a\u{201d}",
                &["line 2", "U+201C"],
            ),
            ("[functions.f]", &["no image"]),
            ("auth.tokens = ['hunter2' 'x']", &["line 1"]),
            ("auth.tokens = 'hunter2'", &["line 1"]),
            (
                "auth.tokens = ['hunter2']\nfunctions.f.image = 'a'",
                &["shorter than 16"],
            ),
            (
                "functions.f = { image = 'a', network.taps = ['tap0'] }",
                &["1 TAPs for a concurrency of 4"],
            ),
        ] {
            stage.write("serve.toml", config);
            assert_refused(stage, "--config serve.toml", causes);
        }

        // Its paths start at its own folder.
        shell(stage, "mkdir sub");
        stage.link("sub/kernel", kernel("microvm"));
        let windows = "\u{feff}kernel = 'kernel'\r\nlisten = 0\r\n[functions.f]\r\nimage = 'café'\r\nmemory = '1 GB'\r\ntimeout = 2.5\r\n";
        for saved in [
            windows.into(),
            windows
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>(),
        ] {
            stage.write("sub/serve.toml", saved);
            assert_refused(
                stage,
                "--config sub/serve.toml",
                &["cannot use \"sub/café\" as its image"],
            );
        }
    });
}
