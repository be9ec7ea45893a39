//! A sandbox's monitor, driven through its flags, its config file and its API.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::job::VSOCK_PORT;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;

use crate::Uplink;
use crate::host::{Cell, DISK, INITRAMFS, KERNEL};
use crate::log::Level;
use crate::pool::Served;

const API: &str = "api";
const CONFIG: &str = "config.json";
const VSOCK: &str = "vsock";
/// There is no console, since a panic's trace would give the layout away. A panic ends the machine.
const BOOT_ARGS: &str = "reboot=k panic=-1 quiet 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.nokbd swiotlb=noforce noreplace-smp";
/// A sound monitor says far less.
const MAX_COMPLAINTS: u64 = 64 << 10;

/// From `GET /randomization`.
#[derive(Deserialize)]
pub struct Layout {
    pub mode: String,
    pub fingerprint: Option<String>,
}

pub struct Machine {
    process: Child,
    /// Gives the monitor's fatal error.
    complaints: Option<JoinHandle<Option<Error>>>,
    listener: Option<UnixListener>,
    /// The cell's folder, whose path may be longer than a socket's can.
    folder: File,
    cell: Cell,
}

fn config(served: &Served, uplink: Option<&Uplink>) -> Value {
    let (plan, function) = (&served.server.plan, &served.function);
    let interface =
        |it: &Uplink| json!({"iface_id": "eth0", "host_dev_name": it.tap, "guest_mac": it.mac});
    json!({
        "boot-source": {"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": BOOT_ARGS.to_owned() + &plan.extra_boot_args, "randomization": plan.randomization},
        // Not the root device: init mounts it, once it has loaded the drivers.
        "drives": [{"drive_id": "root", "path_on_host": DISK, "is_root_device": false, "is_read_only": true}],
        "machine-config": {"vcpu_count": function.cpus, "mem_size_mib": function.memory_mib},
        "network-interfaces": uplink.into_iter().map(interface).collect::<Value>(),
        "vsock": {"guest_cid": 3, "uds_path": VSOCK},
    })
}

fn inside(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl Machine {
    pub async fn start(served: &Arc<Served>, id: u64, uplink: Option<&Uplink>) -> Result<Self> {
        let (server, own) = (&served.server, served.clone());
        let find = move || own.server.host.boot_files(&own.server.plan, &own.function);
        let files = (tokio::task::spawn_blocking(find).await).map_err(Error::new)??;
        let (cell, command) =
            (server.host).make_cell((&server.plan, &served.function), id, &files, uplink)?;
        let furnish = || {
            let folder = File::open(cell.folder())?;
            let [config_path, socket] =
                [CONFIG, &format!("{VSOCK}_{VSOCK_PORT}")].map(|name| inside(&folder, name));
            fs::write(&config_path, config(served, uplink).to_string())?;
            let listener = UnixListener::bind(&socket)?;
            // For the jail's user. Nobody else can enter the folder.
            for (path, mode) in [(config_path, 0o644), (socket, 0o666)] {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            Ok::<_, Error>((folder, listener))
        };
        let (folder, listener) = (furnish().context(|| format!("cannot fill {:?}", cell.folder())))
            .help("give --state-dir a local folder that has room")?;
        let mut process = Command::from(command)
            .args([
                "--api-sock",
                API,
                "--config-file",
                CONFIG,
                "--level",
                "Warn",
            ])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context(|| "cannot start the monitor")?;
        let complaints = tokio::spawn(relay(
            process.stderr.take().expect("it is piped"),
            served.clone(),
            id,
        ));
        Ok(Self {
            process,
            complaints: Some(complaints),
            listener: Some(listener),
            folder,
            cell,
        })
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.id()
    }

    /// Only init connects, since that is before the function starts, and nothing listens afterwards.
    pub async fn await_init(&mut self) -> Result<UnixStream> {
        let listener = self.listener.take().expect("init is awaited once");
        tokio::select! {
            accepted = listener.accept() => Ok(accepted?.0),
            _ = self.process.wait() => {
                let complaints = self.complaints.take().expect("they are awaited once");
                Err(complaints.await.ok().flatten().unwrap_or_else(|| {
                    Error::new("its microVM ended before init was up")
                        .help("give it more memory; `jumpjack run` with the same --kernel and --memory shows the kernel's log")
                }))
            }
        }
    }

    /// Ask before the function starts: until then, the monitor and its folder can be trusted.
    pub async fn layout(&self) -> Result<Layout> {
        let stream = UnixStream::connect(inside(&self.folder, API)).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(Error::new)?;
        tokio::spawn(connection);
        let request = hyper::Request::get("/randomization").body(Empty::<Bytes>::new());
        let response = sender
            .send_request(request.map_err(Error::new)?)
            .await
            .map_err(Error::new)?;
        let body = Limited::new(response.into_body(), 4096)
            .collect()
            .await
            .map_err(Error::new)?;
        serde_json::from_slice(&body.to_bytes()).map_err(Error::new)
    }

    pub fn kill(&mut self) {
        let _ = self.process.start_kill();
    }

    /// Returns once the process, its files and its hold on a TAP are gone.
    pub async fn destroy(mut self) {
        let _ = self.process.kill().await;
        let _ = tokio::task::spawn_blocking(move || drop(self.cell)).await;
    }
}

/// Logs the monitor's warnings, and keeps its fatal error.
async fn relay(stderr: ChildStderr, served: Arc<Served>, id: u64) -> Option<Error> {
    let (mut lines, mut fatal) = (
        BufReader::new(stderr.take(MAX_COMPLAINTS)).split(b'\n'),
        None,
    );
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        match line.split_once(": ") {
            Some(("error", cause)) => fatal = Some(Error::new(cause)),
            Some(("help", help)) => fatal = fatal.map(|error| error.help(help)),
            _ => {}
        }
        let text = line.split_once("] ").map_or(&*line, |(_origin, text)| text);
        served.log(
            Level::Warning,
            "monitor",
            json!({"sandbox": id, "text": text}),
        );
    }
    fatal
}
