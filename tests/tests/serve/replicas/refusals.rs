//! Settings under which the guarantee would be false.

use jumpjack_tests::{
    Server, Stage, assert_refused, debian_kernel, ledger_function, shell, with_kvm,
};

use super::{add, configure, start};

#[test]
fn settings_that_would_make_the_guarantee_false_are_refused() {
    Stage::here(|stage| {
        for (settings, flags, cause) in [
            (
                "network = { taps = ['a', 'b', 'c', 'd', 'e'] }",
                "",
                "its replicas have a network",
            ),
            ("", "--randomization kaslr", "replicas need fgkaslr"),
            (
                "max_calls = 1",
                "",
                "it has max_calls, which replicas do not obey",
            ),
            ("epoch = '1ms'", "", "its epoch is not from"),
            ("state = '100M'", "", "more than half"),
            ("state = '8G'", "", "above the limit"),
            (
                "[defaults]\ntolerate = 1",
                "",
                "[defaults]: it has tolerate",
            ),
            (
                "[deployed.other]\ntolerate = 1",
                "",
                "[deployed.other]: it has tolerate",
            ),
            (
                "[functions.other]\nimage = 'x'\nepoch = '1s'",
                "",
                "it has epoch, and no tolerate",
            ),
            (
                "[functions.other]\nimage = 'x'\ntolerate = 0",
                "",
                "from 1 to 5",
            ),
        ] {
            configure(stage, settings);
            assert_refused(
                &mut Server::command(
                    stage,
                    &format!("--config {} {flags}", stage.path("serve.toml").display()),
                ),
                cause,
            );
        }
    });
}

#[test]
#[ignore = "scripts/test --long runs it"]
fn a_kernel_without_fgkaslr_and_a_config_file_that_has_left_its_state_behind_are_refused() {
    let set_up = |stage: &Stage| {
        ledger_function(stage);
        stage.link("debian", debian_kernel("6.12"));
        stage.jumpjack(&["kernel", "prepare", "debian/vmlinuz", "--output", "plain"]);
    };
    with_kvm(set_up, |stage| {
        let refuses = |flags: &str, cause| {
            assert_refused(
                Server::command(stage, flags).current_dir(stage.folder()),
                cause,
            )
        };
        configure(stage, "");
        refuses(
            "--config serve.toml --kernel plain --modules debian/modules",
            "its kernel has no fgkaslr",
        );
        let mut server = start(stage);
        assert_eq!(add(&server, 1), 1);
        server.stop();
        shell(stage, "mv serve.toml moved.toml");
        refuses(
            "--config moved.toml",
            "is that of a config file which is gone",
        );
    });
}
