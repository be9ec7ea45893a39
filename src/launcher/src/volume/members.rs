//! `jumpjack volume attach` and `backup`, which run until they are stopped.

use std::net::TcpListener;
use std::path::PathBuf;

use jumpjack_error::{Context, Result};
use jumpjack_sandbox::terminal::say;
use jumpjack_sandbox::volume::{Attached, log};
use jumpjack_sandbox::{await_stop, raise_file_limit, use_one_arena};
use jumpjack_volume::{Home, Name, serve_metrics};

#[derive(clap::Args)]
pub struct Attach {
    /// The volume
    name: Name,
    /// The Unix socket to listen on, which only you may use
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// The folder of this host's copy [default: the one given at create or join]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// Answer Prometheus at /metrics there
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<String>,
}

#[derive(clap::Args)]
pub struct Backup {
    /// The volume
    name: Name,
    /// Where to wait for the primary
    #[arg(long, value_name = "IP:PORT")]
    listen: String,
    /// The folder for its copy, which need not be trusted
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    /// A copy of the volume's key file [default: this host's]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Attach {
    pub fn run(self, home: &Home) -> Result<()> {
        raise_file_limit();
        // Else each thread's arena would keep room for the whole cache of nodes.
        use_one_arena();
        let volume = home.open(&self.name, self.data.as_deref())?;
        let metrics = self.metrics.as_deref().map(listen).transpose()?;
        // Signals are not caught yet, so that one ends a wait for backups.
        let attached = Attached::start(&volume, &self.socket)?;
        await_stop(|| {
            if let Some(listener) = metrics {
                say(format_args!(
                    "jumpjack: metrics are on http://{}/metrics",
                    listener.local_addr()?
                ));
                serve_metrics(listener, attached.primary().watcher())?;
            }
            say(format_args!(
                "jumpjack: volume \"{}\" is on {:?}",
                self.name, self.socket
            ));
            Ok(())
        })?;
        attached.primary().stop()
    }
}

impl Backup {
    pub fn run(self, home: &Home) -> Result<()> {
        let volume = match &self.key {
            Some(key) => home.open_with_key(&self.name, key, &self.data)?,
            None => home.open(&self.name, Some(&self.data))?,
        };
        let listener = listen(&self.listen)?;
        let address = listener.local_addr()?;
        let backup = jumpjack_volume::Backup::start(&volume, listener, log)?;
        await_stop(|| {
            say(format_args!(
                "jumpjack: a backup of volume \"{}\" is on {address}",
                self.name
            ));
            Ok(())
        })?;
        backup.stop()
    }
}

fn listen(address: &str) -> Result<TcpListener> {
    (TcpListener::bind(address).context(|| format!("cannot listen on {address:?}")))
        .help("give an address of this host and a free port, such as 127.0.0.1:7420")
}
