//! Guarded volumes and their members, with a state of the test's own. The volume is always `db`.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use socket2::Socket;

use crate::fixtures::unpacked;
use crate::verified::{Attached, jumpjack};
use crate::{Running, Stage, eventually, names_in, output_of, reserve_port, shell, with_network};

/// Runs `jumpjack volume WORDS`, which must succeed.
pub fn volume(stage: &Stage, words: &str) -> String {
    output_of(&mut jumpjack(stage, &format!("volume {words}")))
}

/// Starts a primary, and waits until it serves.
pub fn attach<'a>(stage: &'a Stage, more: &str) -> Attached<'a> {
    Attached::spawn(stage, jumpjack(stage, &format!("volume attach db {more}")))
}

/// As JSON.
pub fn status(stage: &Stage) -> Value {
    serde_json::from_str(&volume(stage, "status db --json")).expect("it is JSON")
}

/// Waits until the field at `pointer` of the [`status`] is `value`, and gives the whole.
#[track_caller]
pub fn await_status(stage: &Stage, pointer: &str, value: impl Into<Value>) -> Value {
    let value = value.into();
    eventually(&format!("{pointer} is {value}"), || {
        Some(status(stage)).filter(|it| it.pointer(pointer) == Some(&value))
    })
}

/// The one file in a data folder.
pub fn copy_in(stage: &Stage, folder: &str) -> PathBuf {
    let [name] = &names_in(stage.path(folder))[..] else {
        panic!("{folder} does not have one file");
    };
    stage.path(folder).join(name)
}

/// A place on the loopback for a backup.
pub struct BackupHost {
    /// Where it listens.
    pub address: SocketAddr,
    folder: String,
    _reserved: Socket,
}

impl BackupHost {
    /// With its data in that folder of the stage.
    pub fn new(folder: &str) -> Self {
        let (_reserved, address) = reserve_port();
        Self {
            address,
            folder: folder.into(),
            _reserved,
        }
    }

    /// Starts it, and waits until it listens.
    pub fn start<'a>(&self, stage: &'a Stage) -> Running<'a> {
        let words = format!(
            "volume backup db --listen {} --data {}",
            self.address, self.folder
        );
        start_member(stage, &self.folder, &mut jumpjack(stage, &words))
    }
}

/// Waits until it says where it is.
#[track_caller]
pub fn start_member<'a>(stage: &'a Stage, name: &str, command: &mut Command) -> Running<'a> {
    let mut running = Running::spawn(stage, &format!("{name}."), command);
    let outcome = running.until(|it| it.log.contains(" is on "));
    assert!(outcome.log.contains(" is on "), "{outcome}");
    running
}

/// Makes an authority, `ca.crt`, and one certificate for etcd at `ip` and for its clients. Gives our flags for them.
pub fn make_certificates(stage: &Stage, ip: &str) -> &'static str {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let script = format!(
        "{new} -subj /CN=ca -keyout ca.key -out ca.crt
        {new} -subj /CN=etcd -keyout etcd.key -out etcd.crt -CA ca.crt -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ip}"
    );
    shell(stage, &script);
    "--registry-ca ca.crt --registry-cert etcd.crt --registry-key etcd.key"
}

static ETCD: LazyLock<PathBuf> = LazyLock::new(|| unpacked("etcd-server", "usr/bin/etcd"));

/// Calls `test` in a network of its own, where etcd's ports are free.
pub fn with_room_for_etcd(test: impl FnOnce(&Stage)) {
    // It may have to be downloaded, and that network has no way out.
    LazyLock::force(&ETCD);
    with_network(|| Stage::here(test));
}

/// Starts Debian's etcd at `address`, with its data in `etcd`. After [`make_certificates`], it demands TLS
/// and a certificate. It is for the body of [`with_room_for_etcd`].
pub fn start_etcd(stage: &Stage, address: SocketAddr) -> Running<'_> {
    let (scheme, tls) = match stage.path("etcd.crt").exists() {
        true => (
            "https",
            "--cert-file etcd.crt --key-file etcd.key --trusted-ca-file ca.crt --client-cert-auth",
        ),
        false => ("http", ""),
    };
    let (url, peers) = (format!("{scheme}://{address}"), "http://127.0.0.1:2380");
    let flags = format!(
        "--data-dir etcd --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peers} \
        --initial-advertise-peer-urls {peers} --initial-cluster default={peers} {tls}"
    );
    let mut command = Command::new(&*ETCD);
    let mut etcd = Running::spawn(
        stage,
        "etcd.",
        command.args(flags.split_whitespace()).env_clear(),
    );
    let outcome = etcd.until(|it| {
        it.log.contains("ready to serve client requests") && TcpStream::connect(address).is_ok()
    });
    assert!(outcome.status.is_none(), "{outcome}");
    etcd
}
