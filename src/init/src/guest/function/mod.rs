//! What init does for a Lambda runtime: finding its bootstrap, and serving it the Runtime API.

mod api;
mod output;

use std::net::TcpListener;
use std::path::Path;

pub use api::Runtime;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_init::function::RUNTIME_API;
use jumpjack_init::protocol::Process;

const BOOTSTRAPS: [&str; 2] = ["/var/runtime/bootstrap", "/var/task/bootstrap"];
const TASK_FOLDER: &str = "/var/task";

/// Fills in Lambda's defaults, and listens at the Runtime API's address.
pub fn prepare(process: &mut Process) -> Result<TcpListener> {
    if process.command.is_empty() {
        let bootstrap = BOOTSTRAPS.iter().find(|path| Path::new(path).exists());
        process
            .command
            .push(bootstrap.ok_or_else(no_bootstrap)?.into());
    }
    // Docker would make a working folder that is missing, so an image may count on having none.
    let mut folders = process
        .folder
        .take()
        .into_iter()
        .chain([TASK_FOLDER.into()]);
    process.folder = folders.find(|folder| Path::new(folder).is_dir());
    (TcpListener::bind(RUNTIME_API).map_err(Error::new))
        .context(|| format!("cannot listen on {RUNTIME_API}"))
        .help("use a kernel with CONFIG_INET")
}

fn no_bootstrap() -> Error {
    let places = BOOTSTRAPS.join(" nor ");
    Error::new(format!(
        "the image names no entry point, and has neither {places}"
    ))
    .with_kind(ErrorKind::Invalid)
    .help("add one of them, or set the function's command")
}
