//! Noticing that the emulated host has hung. QEMU 7.2 does that now and then under a nested guest,
//! and no timeout inside it can fire.

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const FILE: &str = "pulse";
const BEAT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(180);

/// On the emulated host: keeps a file in `folder` changing.
pub fn start(folder: &Path) {
    let file = folder.join(FILE);
    thread::spawn(move || {
        while fs::write(&file, format!("{:?}", Instant::now())).is_ok() {
            thread::sleep(BEAT);
        }
    });
}

/// Runs `command`. Gives nothing, and kills it, if the pulse in `folder` stops.
pub fn output_unless_hung(command: &mut Command, folder: &Path) -> Option<Output> {
    command.stdin(Stdio::null());
    let child = (command.stdout(Stdio::piped()).stderr(Stdio::piped())).spawn();
    let child = child.expect("the launcher starts");
    let (process, (sender, ended)) = (Pid::from_child(&child), channel());
    thread::spawn(move || sender.send(child.wait_with_output().expect("it is our child")));
    let (mut last, mut changed) = (None, Instant::now());
    loop {
        match ended.recv_timeout(BEAT) {
            Err(RecvTimeoutError::Timeout) => {}
            result => return Some(result.expect("the thread sends before it ends")),
        }
        let beat = fs::read(folder.join(FILE)).ok();
        if beat.is_none() || beat != last {
            (last, changed) = (beat, Instant::now());
        } else if changed.elapsed() > SILENCE {
            kill_process(process, Signal::KILL).expect("it is our child");
            return None;
        }
    }
}
