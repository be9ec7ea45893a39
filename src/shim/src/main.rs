//! `containerd-shim-jumpjack-v2`: runs each pod, and each container outside one, in a microVM.
//!
//! containerd runs it with `start`, which leaves one server for the pod, and with `delete` once
//! that has gone. The server speaks containerd's task API over ttrpc.
#![deny(unsafe_code)]

mod actions;
mod container;
mod events;
mod guest;
mod host;
mod log;
mod machine;
mod pod;
mod process;
mod service;
mod settings;
mod spec;
mod statistics;
mod stdio;

use std::process::ExitCode;

use jumpjack_error::{Error, Result};

const NAME: &str = "containerd-shim-jumpjack-v2";

/// What containerd passes, in Go's style.
#[derive(Default)]
struct Flags {
    namespace: String,
    address: String,
    id: String,
    bundle: String,
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("{}", error.report()));
    ExitCode::from(u8::from(result.is_err()))
}

fn run() -> Result<()> {
    let usage = |cause: &dyn std::fmt::Display| {
        Error::new(cause).help("containerd runs this program; docs/kubernetes.md sets that up")
    };
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let (mut flags, mut publisher) = (Flags::default(), String::new());
    let [mut debug, mut info, mut v, mut version] = [false; 4];
    let action: Vec<String> = go_flag::parse_args(&words, |it| {
        it.add_flag("namespace", &mut flags.namespace);
        it.add_flag("address", &mut flags.address);
        it.add_flag("id", &mut flags.id);
        it.add_flag("bundle", &mut flags.bundle);
        it.add_flag("publish-binary", &mut publisher);
        it.add_flag("debug", &mut debug);
        it.add_flag("info", &mut info);
        it.add_flag("v", &mut v);
        it.add_flag("version", &mut version);
    })
    .map_err(|error| usage(&error))?;
    if v || version {
        println!("{NAME} {}", env!("CARGO_PKG_VERSION"));
        return Ok(());
    }
    match action.first().map(String::as_str) {
        _ if info => actions::info(),
        _ if flags.id.is_empty() => Err(usage(&"no container is named")),
        Some("start") => actions::start(&flags),
        Some("serve") => actions::serve(&flags),
        Some("delete") => actions::delete(&flags),
        _ => Err(usage(&"the action is neither start nor delete")),
    }
}
