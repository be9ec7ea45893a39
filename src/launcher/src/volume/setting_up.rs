//! `jumpjack volume create` and `join`.

use std::path::PathBuf;

use jumpjack_base::{MIB, MemorySize};
use jumpjack_error::{Context, Result};
use jumpjack_volume::{Address, Contents, EtcdAccess, Home, Name, Plan};

use crate::output::print;

#[derive(clap::Args)]
pub struct Create {
    /// What to call it
    name: Name,
    /// From 1M to 4T; its copies take room only as it is written to
    #[arg(long, value_name = "SIZE")]
    size: MemorySize,
    /// The folder for this host's copy, which need not be trusted
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    /// Where a `jumpjack volume backup` will listen; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    backup: Vec<Address>,
    /// Leave it all zeros [default: an empty ext4 file system]
    #[arg(long, conflicts_with = "from")]
    raw: bool,
    /// Fill it from a raw disk image
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// The URLs of etcd, with commas between them [default: a private file]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    registry: Vec<String>,
    #[command(flatten)]
    etcd: EtcdOptions,
}

#[derive(clap::Args)]
pub struct Join {
    /// The volume
    name: Name,
    /// A copy of its key file
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The folder for this host's copy, which need not be trusted
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    #[command(flatten)]
    etcd: EtcdOptions,
}

#[derive(clap::Args)]
struct EtcdOptions {
    /// The authority that vouches for etcd, as PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    registry_ca: Option<PathBuf>,
    /// The certificate that this host shows etcd, as PEM
    #[arg(long, value_name = "FILE", requires = "registry_key")]
    registry_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "registry_cert")]
    registry_key: Option<PathBuf>,
}

impl From<EtcdOptions> for EtcdAccess {
    fn from(options: EtcdOptions) -> Self {
        let identity = options.registry_cert.zip(options.registry_key);
        Self {
            authority: options.registry_ca,
            identity,
        }
    }
}

impl Create {
    pub fn run(self, home: &Home) -> Result<()> {
        let empty = if self.raw {
            Contents::Raw
        } else {
            Contents::Ext4
        };
        let plan = Plan {
            name: self.name,
            size: u64::from(self.size.mib) * MIB,
            contents: self.from.map_or(empty, Contents::Image),
            data: self.data,
            backups: self.backup,
            registry: self.registry,
            etcd: self.etcd.into(),
        };
        let key = home.create(&plan)?.key_file();
        print(&format!(
            "created volume \"{}\"; back up its key, without which it cannot be read: {key:?}\n",
            plan.name
        ))
    }
}

impl Join {
    pub fn run(self, home: &Home) -> Result<()> {
        let joined = home.join(&self.name, &self.key, &self.data, &self.etcd.into());
        joined
            .map(drop)
            .context(|| format!("cannot join volume \"{}\"", self.name))
    }
}
