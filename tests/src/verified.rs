//! Publishing and reading verified images, as a user with a cache and a state of the test's own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{NbdClient, Running, Stage, eventually, output_of, programs};

/// The launcher on the stage, with `words` as its arguments, and the stage's `cache` and `state`.
pub fn jumpjack(stage: &Stage, words: &str) -> Command {
    let mut command = Command::new(&programs().launcher);
    command
        .args(words.split_whitespace())
        .current_dir(stage.folder());
    (command.env("XDG_CACHE_HOME", stage.path("cache"))).env("XDG_STATE_HOME", stage.path("state"));
    command
}

/// Lets that cache find the default kernel and the emulated host. Pruning it would then prune the real one.
pub fn link_builds(stage: &Stage) {
    crate::kernel("microvm");
    let real = jumpjack_sandbox::places::data_folders()
        .last()
        .expect("there is a cache");
    fs::create_dir_all(stage.path("cache/jumpjack")).expect("the stage is writable");
    fs::create_dir_all(real.join("emulated-host")).expect("the cache is writable");
    for name in crate::names_in(&real)
        .iter()
        .filter(|it| !["verified", "images"].contains(&it.as_str()))
    {
        stage.link(&format!("cache/jumpjack/{name}"), real.join(name));
    }
}

/// Publishes to the stage's `store` with its `key`, which is made if need be. Gives the output.
pub fn publish(stage: &Stage, words: &str) -> String {
    if !stage.path("key").exists() {
        output_of(&mut jumpjack(stage, "image keygen key"));
    }
    output_of(&mut jumpjack(
        stage,
        &format!("image publish --key key --to store {words}"),
    ))
}

/// The latest manifest of `name` in that store.
pub fn manifest(stage: &Stage, name: &str) -> Value {
    let text =
        fs::read_to_string(stage.path(&format!("store/{name}/manifest"))).expect("it is published");
    serde_json::from_str(text.split_once('\n').expect("it is signed").1).expect("it is JSON")
}

/// The start-up set of a manifest: the offset and the length of each run, in bytes.
pub fn start_up_set(manifest: &Value) -> Vec<(u64, u64)> {
    let numbers: Vec<u64> =
        serde_json::from_value(manifest["start_up"].clone()).expect("they are numbers");
    let mut end = 0;
    let run = |pair: &[u64]| {
        end += (pair[0] + pair[1]) * 4096;
        (end - pair[1] * 4096, pair[1] * 4096)
    };
    numbers.chunks(2).map(run).collect()
}

/// Removes all blocks from the stage's cache.
pub fn empty_cache(stage: &Stage) {
    let _ = fs::remove_dir_all(stage.path("cache/jumpjack/verified"));
}

/// The process ids of the readers that `parent` has started.
pub fn readers_of(parent: u32) -> Vec<u32> {
    let is_reader = |id: &u32| {
        let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
        status.starts_with("Name:\tjumpjack-reader\n")
            && status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    crate::names_in("/proc")
        .iter()
        .flat_map(|it| it.parse())
        .filter(is_reader)
        .collect()
}

/// A running `image attach` or `volume attach`.
pub struct Attached<'a> {
    /// Its process and its output.
    pub running: Running<'a>,
    /// Where it listens.
    pub socket: PathBuf,
}

impl<'a> Attached<'a> {
    /// `words` follow `image attach`, and it trusts `key.pub`. It waits until the socket listens.
    pub fn start(stage: &'a Stage, words: &str) -> Self {
        Self::spawn(
            stage,
            jumpjack(stage, &format!("image attach --trust key.pub {words}")),
        )
    }

    /// As [`Attached::start`], for a whole command but its socket.
    pub fn spawn(stage: &'a Stage, mut command: Command) -> Self {
        static COUNT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let name = format!(
            "attach{}.",
            COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
        );
        let socket = stage.local(&name);
        let mut this = Self {
            running: Running::spawn(stage, &name, command.arg("--socket").arg(&socket)),
            socket,
        };
        this.await_message(" is on ");
        this
    }

    /// Waits for `text` on standard error, and gives all of that.
    #[track_caller]
    pub fn await_message(&mut self, text: &str) -> String {
        let outcome = self.running.until(|it| it.log.contains(text));
        assert!(outcome.log.contains(text), "no {text:?}: {outcome}");
        outcome.log
    }

    /// Of its export.
    pub fn uri(&self) -> String {
        format!("nbd+unix:///?socket={}", self.socket.display())
    }

    /// The id of its reader.
    pub fn reader(&self) -> u32 {
        eventually("it has a reader", || {
            readers_of(self.running.child.id()).pop()
        })
    }

    /// A new connection.
    pub fn client(&self) -> NbdClient {
        NbdClient::connect(&self.socket)
    }
}
