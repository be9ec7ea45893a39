//! Starting a Lambda function: its APIs, then its extensions, and then its runtime.

mod extensions;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::UNIX_EPOCH;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_init::function::{Api, Identity, MAX_EXTENSIONS, RUNTIME_API, Source};
use jumpjack_init::protocol::{Link, Outgoing, Process, ProcessId, Report};

use crate::scratch;
use crate::supervisor::{SideStreams, Supervisor};

/// In the order of AWS's emulator.
const BOOTSTRAPS: [&str; 3] = [
    "/var/task/bootstrap",
    "/opt/bootstrap",
    "/var/runtime/bootstrap",
];
const TASK_FOLDER: &str = "/var/task";

/// A function whose processes have yet to start.
pub struct Function {
    pub api: Arc<Api>,
    link: Link,
    runtime: Process,
    listener: TcpListener,
}

impl Function {
    /// Fills in Lambda's defaults, and listens at the Runtime API's address.
    pub fn prepare(
        mut runtime: Process,
        link: &Link,
        stdout: Outgoing,
        scratch: Option<&str>,
    ) -> Result<Self> {
        if runtime.command.is_empty() {
            let bootstrap = BOOTSTRAPS.iter().find(|path| Path::new(path).is_file());
            (runtime.command).push(bootstrap.ok_or_else(no_bootstrap)?.into());
        }
        // Docker would make a working folder that is missing, so an image may count on having none.
        let mut folders = (runtime.folder.take().into_iter()).chain([TASK_FOLDER.into()]);
        runtime.folder = folders.find(|folder| Path::new(folder).is_dir());
        let listener = (TcpListener::bind(RUNTIME_API).map_err(Error::new))
            .context(|| format!("cannot listen on {RUNTIME_API}"))
            .help("use a kernel with CONFIG_INET")?;
        let losses = scratch.and_then(scratch::Losses::of);
        let check = Box::new(move || losses.iter().try_for_each(scratch::Losses::check));
        Ok(Self {
            api: Api::new(link.clone(), stdout, identity(&runtime), check),
            link: link.clone(),
            runtime,
            listener,
        })
    }

    /// It does not wait for the extensions, since its thread is the one that reads the host's requests.
    pub fn start(
        self,
        supervisor: &Arc<Supervisor>,
        id: ProcessId,
        streams: SideStreams,
    ) -> Result<()> {
        let Self {
            api,
            link,
            runtime,
            listener,
        } = self;
        let paths = extensions::find();
        if paths.is_empty() {
            start_runtime(supervisor, &api, id, &runtime, streams)?;
            api.serve(listener);
            return Ok(());
        }
        let supervisor = supervisor.clone();
        thread::spawn(move || {
            if let Err(error) = start_extensions(&supervisor, &api, &paths, &runtime, listener) {
                return api.on_launch_error(&error.in_one_line());
            }
            if api.await_extensions()
                && let Err(error) = start_runtime(&supervisor, &api, id, &runtime, streams)
            {
                return link.send(Report::NotStarted(id, error), &[]);
            }
            Ok(())
        });
        Ok(())
    }
}

fn start_extensions(
    supervisor: &Supervisor,
    api: &Arc<Api>,
    paths: &[PathBuf],
    runtime: &Process,
    listener: TcpListener,
) -> Result<()> {
    if paths.len() > MAX_EXTENSIONS {
        let folder = extensions::FOLDER;
        return Err(Error::new(format!(
            "{folder} has more than {MAX_EXTENSIONS} extensions"
        )));
    }
    let names: Vec<_> = paths.iter().map(|it| extensions::name(it)).collect();
    api.expect_extensions(&names);
    api.serve(listener);
    paths.iter().zip(names).try_for_each(|(path, name)| {
        let relay = |pipe| api.relay(pipe, Source::Extension);
        supervisor.start_extension(name, &extensions::process(path, runtime), relay)
    })
}

fn start_runtime(
    supervisor: &Supervisor,
    api: &Arc<Api>,
    id: ProcessId,
    runtime: &Process,
    streams: SideStreams,
) -> Result<()> {
    supervisor.start(id, runtime, streams, |pipe| {
        api.relay(pipe, Source::Function)?;
        api.set_runtime_running(true)
    })
}

fn identity(runtime: &Process) -> Identity {
    let variable = |name: &str| {
        let found = runtime.environment.iter().rfind(|it| it.0 == name);
        found.map_or(String::new(), |it| it.1.to_string_lossy().into())
    };
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    Identity {
        name: variable("AWS_LAMBDA_FUNCTION_NAME"),
        version: variable("AWS_LAMBDA_FUNCTION_VERSION"),
        handler: variable("_HANDLER"),
        memory_mib: variable("AWS_LAMBDA_FUNCTION_MEMORY_SIZE")
            .parse()
            .unwrap_or(0),
        seed: now.as_secs() << 32 | u64::from(now.subsec_nanos()),
    }
}

fn no_bootstrap() -> Error {
    let places = BOOTSTRAPS.join(", ");
    Error::new(format!(
        "the image names no entry point, and has none of {places}"
    ))
    .with_kind(ErrorKind::Invalid)
    .help("add one of them, or set the function's command")
}
