//! The shim's life: how containerd starts it, finds it again, and has it clean up.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use containerd_shim_protos::api::DeleteResponse;
use containerd_shim_protos::protobuf::{Message, MessageField};
use containerd_shim_protos::shim_async::create_task;
use containerd_shim_protos::ttrpc::asynchronous::Server;
use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use jumpjack_error::{Context, Error, Result};
use sha2::{Digest, Sha256};

use crate::Flags;
use crate::events::Publisher;
use crate::host::Footprint;
use crate::pod::Pod;
use crate::process::LOST;
use crate::service::Service;
use crate::spec::Spec;

/// Where every shim's socket is, since a bundle's path is too long for one.
const SOCKETS: &str = "/run/containerd/s";

fn socket(flags: &Flags, pod: &str) -> PathBuf {
    let name = [&flags.address, &flags.namespace, pod].join("/");
    Path::new(SOCKETS).join(hex::encode(Sha256::digest(name)))
}

fn print(message: &impl Message) -> Result<()> {
    let mut output = io::stdout();
    message.write_to_writer(&mut output).map_err(Error::new)?;
    Ok(output.flush()?)
}

pub fn info() -> Result<()> {
    print(&RuntimeInfo {
        name: "io.containerd.jumpjack.v2".into(),
        version: MessageField::some(RuntimeVersion {
            version: env!("CARGO_PKG_VERSION").into(),
            ..RuntimeVersion::default()
        }),
        ..RuntimeInfo::default()
    })
}

/// It runs in the bundle, and prints the address of the pod's server, which it starts if there is none.
pub fn start(flags: &Flags) -> Result<()> {
    let spec = Spec::read(".".as_ref())?;
    let pod = spec.sandbox().unwrap_or(&flags.id);
    let socket = socket(flags, pod);
    let address = format!("unix://{}", socket.display());
    // After a restart, containerd finds the server by this file.
    fs::write("address", &address).context(|| "cannot write to the bundle")?;
    if UnixStream::connect(&socket).is_err() {
        start_server(flags, pod, &socket).context(|| "cannot start the shim's server")?;
    }
    Ok(io::stdout().write_all(address.as_bytes())?)
}

fn start_server(flags: &Flags, pod: &str, socket: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(SOCKETS)?;
    // A server that was killed has left it. If it stays, the next line says why.
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    // containerd copies this FIFO to its log. While it is away, lines wait there or are lost.
    let log = (File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK))
    .open("log")?;
    Command::new(env::current_exe()?)
        .args(["-namespace", &flags.namespace, "-address", &flags.address])
        .args(["-id", pod, "serve"])
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .map(drop)
}

/// Serves the socket that is its standard input, until the pod has no container left.
pub fn serve(flags: &Flags) -> Result<()> {
    // So a signal for containerd's terminal ends no pod.
    rustix::process::setsid().map_err(io::Error::from)?;
    jumpjack_sandbox::use_one_arena();
    jumpjack_sandbox::raise_file_limit();
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let containerd =
        env::var("TTRPC_ADDRESS").map_err(|_| Error::new("TTRPC_ADDRESS is not set"))?;
    let runtime = jumpjack_sandbox::runtime()?;
    let result = runtime.block_on(async {
        let events = Publisher::start(containerd, flags.namespace.clone());
        let pod = Arc::new(Pod::new(flags.id.clone(), events.clone()));
        let mut server = Server::new()
            .add_listener(listener.try_into()?)
            .register_service(create_task(Arc::new(Service(pod.clone()))));
        server.start().await.map_err(Error::new)?;
        pod.await_shutdown().await;
        fs::remove_file(socket(flags, &flags.id))?;
        events.flush().await;
        Ok(())
    });
    // A FIFO that nobody opens would keep its thread for ever.
    runtime.shutdown_background();
    result
}

/// containerd runs it for each container whose connection has closed, even after an orderly end.
pub fn delete(flags: &Flags) -> Result<()> {
    let bundle = if flags.bundle.is_empty() {
        "."
    } else {
        &flags.bundle
    };
    let socket = socket(flags, &flags.id);
    if let Some(footprint) = Footprint::left_in(bundle.as_ref()) {
        footprint.remove()?;
    }
    if UnixStream::connect(&socket).is_err() {
        let _ = fs::remove_file(socket);
    }
    print(&DeleteResponse {
        exit_status: LOST,
        exited_at: MessageField::some(SystemTime::now().into()),
        ..DeleteResponse::default()
    })
}
