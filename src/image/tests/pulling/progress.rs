//! What a slow pull shows.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;
use std::time::Duration;

use rustix::pty::{self, OpenptFlags};

use crate::Scene;
use crate::proxy::Pace;

fn pausing_for(seconds: u64) -> Scene {
    let (scene, pace) = (Scene::new(), Pace::Pause(Duration::from_secs(seconds)));
    (scene.proxy).answer_for(scene.layer(1), move |it| it.forward().paced(pace));
    scene
}

#[test]
fn off_a_terminal_there_is_one_plain_line() {
    let scene = pausing_for(6);
    let (image, said) = scene.user.watch("missing", &scene.name);
    let start = format!("jumpjack: {}/app:v1: downloading, 14", scene.proxy.host);
    assert!(image.is_ok() && said.starts_with(&start), "{said}");
    assert!(
        said.ends_with(" KiB\n") && said.lines().count() == 1,
        "{said}"
    );
}

#[test]
fn on_a_terminal_there_is_a_bar_that_is_wiped_at_the_end() {
    let scene = pausing_for(2);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let mut command = scene.user.command("missing", &scene.name);
    command.stderr(pty::ioctl_tiocgptpeer(&screen, flags).unwrap());
    let mut pull = command
        .env("TERM", "xterm")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal's end is an error.
    File::from(screen).read_to_end(&mut shown).unwrap_err();
    let shown = String::from_utf8(shown).unwrap();
    assert!(pull.wait().unwrap().success());
    assert!(
        shown.contains("downloading [=========") && shown.contains("KiB of 29"),
        "{shown:?}"
    );
    assert!(shown.ends_with("\r\x1b[2K"), "{shown:?}");
}
