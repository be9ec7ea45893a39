//! Whole members in one process, on disks that can fail, and with a cache of only four nodes.

mod contract;
mod faults;
mod model;
pub mod power;

use std::collections::HashMap;
use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use contract::Contract;
use jumpjack_base::lock;
use jumpjack_nbd::server::Disk;
use tempfile::TempDir;

use crate::cipher::Cipher;
use crate::format::Nonce;
use crate::{Backup, Contents, EtcdAccess, Home, Plan, Primary, Volume};

const SIZE: usize = 4 << 20;

/// How often each key has sealed with each nonce.
type Uses = HashMap<Vec<u8>, HashMap<Nonce, u32>>;
static NONCES: LazyLock<Mutex<Uses>> = LazyLock::new(Mutex::default);

pub fn note_nonce(cipher: &Cipher, nonce: Nonce) {
    *lock(&NONCES)
        .entry(cipher.fingerprint())
        .or_default()
        .entry(nonce)
        .or_default() += 1;
}

struct Rig {
    folder: TempDir,
    volume: Volume,
    /// Each stays bound, so that no other test is given its port.
    ports: Vec<socket2::Socket>,
    contract: Contract,
    random: fastrand::Rng,
}

impl Rig {
    /// The folder `host` has the registry and the primary's copy, and `0`, `1` and so on the backups'.
    fn new(backups: usize, seed: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let reserve = |number: usize| {
            fs::create_dir(folder.path().join(number.to_string())).unwrap();
            power::mind(&folder.path().join(number.to_string()));
            let socket =
                socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket
                .bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into())
                .unwrap();
            socket
        };
        let ports: Vec<_> = (0..backups).map(reserve).collect();
        let plan = Plan {
            name: "test".parse().unwrap(),
            size: SIZE as u64,
            contents: Contents::Raw,
            data: folder.path().join("host/data"),
            backups: ports
                .iter()
                .map(|it| address(it).parse().unwrap())
                .collect(),
            registry: Vec::new(),
            etcd: EtcdAccess::default(),
        };
        let volume = Home(folder.path().join("host/state"))
            .create(&plan)
            .unwrap();
        Self {
            folder,
            volume,
            ports,
            contract: Contract::new(SIZE, seed),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn backup(&self, number: usize) -> Backup {
        let data = self.path(&number.to_string());
        let volume = Home(self.path("host/state"))
            .open(&"test".parse().unwrap(), Some(&data))
            .unwrap();
        Backup::start(
            &volume,
            TcpListener::bind(address(&self.ports[number])).unwrap(),
            drop,
        )
        .unwrap()
    }

    /// It is checked against the contract.
    #[track_caller]
    fn primary(&mut self) -> Primary {
        let primary = Primary::start(&self.volume, drop).unwrap();
        self.check(&primary);
        primary
    }

    #[track_caller]
    fn check(&mut self, primary: &Primary) {
        let mut disk = vec![0; SIZE];
        primary.read_at(&mut disk, 0).unwrap();
        self.contract.check(&disk);
    }

    /// Writes and flushes, up to the first failure.
    fn work(&mut self, primary: &Primary, writes: usize) -> std::io::Result<()> {
        for _ in 0..writes {
            let (offset, mut bytes) = self.contract.write();
            primary.write(&mut bytes, offset, None)?;
            if self.random.u8(..4) == 0 {
                self.flush(primary)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self, primary: &Primary) -> std::io::Result<()> {
        primary.flush().map(|()| self.contract.flushed())
    }
}

fn address(socket: &socket2::Socket) -> String {
    socket
        .local_addr()
        .unwrap()
        .as_socket()
        .unwrap()
        .to_string()
}
