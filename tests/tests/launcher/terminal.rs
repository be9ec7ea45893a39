//! The launcher on a terminal.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt as _;
use std::process::Command;

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::launch::{Capture, CommandExt, Launch, jumpjack, run};

/// The user's side of a pseudo-terminal.
struct Terminal(File);

impl Terminal {
    fn new() -> Self {
        let terminal = Self(pty::openpt(Self::FLAGS).unwrap().into());
        pty::unlockpt(&terminal.0).unwrap();
        terminal.resize(31, 97);
        terminal
    }

    const FLAGS: OpenptFlags = OpenptFlags::RDWR
        .union(OpenptFlags::NOCTTY)
        .union(OpenptFlags::CLOEXEC);

    /// Starts `command` as a terminal emulator starts a shell.
    fn launch(&self, mut command: Command) -> Launch {
        let side = || pty::ioctl_tiocgptpeer(&self.0, Self::FLAGS).unwrap();
        command.stdin(side()).stdout(side()).stderr(side());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(take_terminal) };
        let mut launch = command.launch();
        launch.stdout = Capture::of(self.0.try_clone().unwrap());
        launch
    }

    fn press(&self, keys: &str) {
        (&self.0).write_all(keys.as_bytes()).unwrap();
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(
            &self.0,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap();
    }

    fn settings(&self) -> String {
        format!("{:?}", termios::tcgetattr(&self.0).unwrap())
    }

    fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.0)
            .unwrap()
            .local_modes
            .contains(LocalModes::ICANON)
    }
}

#[test]
fn a_shell_has_a_terminal_with_its_size_and_ctrl_c() {
    let terminal = Terminal::new();
    let before = terminal.settings();
    let mut launch = terminal.launch(run());
    launch.await_output("# ");
    assert!(terminal.is_raw());

    terminal.press("test -t 2 && stty size\r");
    launch.await_output("31 97\r\n");
    terminal.resize(40, 120);
    terminal.press("while stty size | grep -q 97; do sleep 0.1; done; stty size\r");
    launch.await_output("40 120\r\n");

    // The sums tell the command's output from the echo of its text.
    terminal.press("sh -c 'echo asleep $((1 + 1)); exec sleep 9999'\r");
    launch.await_output("asleep 2");
    terminal.press("\x03");
    launch.await_output("^C");
    terminal.press("exit $(($? - 100))\r");
    launch.finish().expect_code(30);
    assert_eq!(terminal.settings(), before);
}

#[test]
fn the_terminal_is_restored_after_sigterm() {
    let terminal = Terminal::new();
    let before = terminal.settings();
    let mut command = jumpjack("emulate");
    command.script("echo up; exec sleep 9999");
    let mut launch = terminal.launch(command);
    launch.await_output("up");
    assert!(terminal.is_raw());
    launch.signal(Signal::TERM);
    launch.finish().expect_code(143);
    assert_eq!(terminal.settings(), before);
}

#[test]
fn a_background_job_leaves_the_terminal_alone() {
    let terminal = Terminal::new();
    let mut shell = Command::new("bash");
    shell
        .args([
            "-mc",
            r#""$0" emulate sh -c 'test -t 1 || exit 9' & wait $!"#,
        ])
        .arg(jumpjack("emulate").get_program());
    terminal.launch(shell).finish().expect_code(9);
}
