//! Building and driving the programs in `tests/clients`, which take the same steps.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use jumpjack_tests::{
    Guest, HOST_ADDRESS, MMDS_ADDRESS, PATIENCE, Running, Shell, Stage, checkout, kernel, make_tap,
    output_of, programs, with_emulated_host, with_kvm, with_network,
};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

/// A client's process. It is killed, with its monitors, if the test ends first.
pub struct Client<'a> {
    pub stage: &'a Stage,
    pub shell: Shell,
    running: Running<'a>,
    steps: BufReader<UnixStream>,
}

pub fn build_go_sdk(stage: &Stage) {
    jumpjack_tests::build_go("tests/clients/go-sdk", &stage.path("client"));
}

pub fn build_fctools(stage: &Stage) {
    let messages = output_of(
        Command::new(env!("CARGO"))
            .args([
                "build",
                "--locked",
                "-p",
                "fctools-client",
                "--message-format=json",
            ])
            .args(["--config", "profile.dev.opt-level=0"])
            .current_dir(checkout()),
    );
    let program = messages.lines().find_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(str::to_owned)
    });
    stage.link("client", program.expect("cargo names the program"));
}

/// Calls `body` with the client that `build` puts on the stage, in a network of its own.
pub fn with_client(build: fn(&Stage), body: impl FnOnce(&mut Client)) {
    with_kvm(|stage| set_up(stage, build), |stage| drive(stage, body));
}

/// As [`with_client`], where the test is root and may change the host.
pub fn with_client_as_root(build: fn(&Stage), body: impl FnOnce(&mut Client)) {
    with_emulated_host(|stage| set_up(stage, build), |stage| drive(stage, body));
}

fn set_up(stage: &Stage, build: fn(&Stage)) {
    build(stage);
    stage.link("kernel", kernel("microvm"));
    stage.link("probe", env!("CARGO_BIN_EXE_probe"));
    stage.link("firecracker", &programs().monitor);
    stage.blank_disk("disk", 1);
}

fn drive(stage: &Stage, body: impl FnOnce(&mut Client)) {
    with_network(|| {
        make_tap("tap0", HOST_ADDRESS);
        body(&mut Client::start(stage));
    });
}

impl<'a> Client<'a> {
    fn start(stage: &'a Stage) -> Self {
        let guest = Guest::new(stage, "kernel").script_with("/probe shell", &["probe"]);
        let listener = UnixListener::bind(stage.local("steps")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let patience = PATIENCE.as_secs();
        let mut command = Command::new(stage.path("client"));
        command
            .arg(stage.local(""))
            .arg(guest.config["boot-source"]["boot_args"].as_str().unwrap())
            .arg(MMDS_ADDRESS.to_string())
            .env("PATH", stage.folder())
            // The SDK's own deadlines are for a host that is neither emulated nor busy.
            .env(
                "FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS",
                patience.to_string(),
            )
            .env(
                "FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS",
                format!("{patience}000"),
            )
            .process_group(0);
        let mut running = Running::spawn(stage, "client.", &mut command);
        let mut steps = None;
        let outcome = running.until(|_| {
            steps = listener.accept().ok();
            steps.is_some()
        });
        let (steps, _) = steps.unwrap_or_else(|| panic!("the client ended: {outcome}"));
        steps.set_read_timeout(Some(PATIENCE)).unwrap();
        Self {
            stage,
            shell: Shell::at(stage.local("vsock")),
            running,
            steps: BufReader::new(steps),
        }
    }

    /// Has the client take a step, which must work, and gives its answer.
    #[track_caller]
    pub fn step(&mut self, step: &str) -> String {
        let mut answer = String::new();
        let result = writeln!(self.steps.get_mut(), "{step}")
            .and_then(|()| self.steps.read_line(&mut answer));
        assert!(answer.ends_with('\n'), "{step} failed: {result:?}");
        answer.trim().to_owned()
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.running.child), Signal::KILL);
        if std::thread::panicking() {
            let log = fs::read_to_string(self.stage.local("log")).unwrap_or_default();
            eprintln!(
                "client: {}\n-- monitor's log\n{log}",
                self.running.outcome()
            );
        }
    }
}
