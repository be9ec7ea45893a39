//! A guest with every device, booted through the API of any monitor, that moves bytes on order.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Instant;

use jumpjack_bench::{Flow, Order, PORT, Pump, read_number};
use jumpjack_tests::{Api, Guest, NbdServer, PATIENCE, Running, Stage, Transport, make_tap};
use serde_json::json;

use crate::host::GUEST_PROGRAM;
use crate::monitors::listening;

const MMDS: &str = "169.254.77.2";
/// One image serves all guests, which then work on the same pages of the host.
const IMAGE_BYTES: usize = 32 << 20;

/// What a guest does beside taking orders.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// Nothing, and its kernel is not randomized, so that it is the same under every monitor.
    Plain,
    /// It reads from MMDS, and is randomized as far as the monitor can.
    Full,
    /// As `Plain`, but qemu-nbd serves its drive.
    Nbd,
}

pub struct Workload<'a> {
    pub running: Running<'a>,
    pub api: Api,
    tcp: TcpStream,
    vsock: UnixStream,
    pump: Pump,
    _server: Option<NbdServer>,
}

impl<'a> Workload<'a> {
    /// `monitor` is on the stage. No two of its guests may have the same `number`.
    pub fn boot(
        stage: &'a Stage,
        monitor: &str,
        number: u8,
        setup: Setup,
        transport: Transport,
    ) -> Self {
        let (name, host) = (format!("guest{number}"), Ipv4Addr::new(10, 77, number, 1));
        make_tap(&name, host);
        let tcp = TcpListener::bind((host, PORT)).expect("the network is ours");
        let vsock = UnixListener::bind(stage.path(&format!("{name}.vsock_{PORT}")));
        let vsock = vsock.expect("the stage takes sockets");

        // Each guest locks its image, so each has its own. It has no holes, which are read in another way.
        let image = format!("image{number}");
        stage.write(&image, vec![1; IMAGE_BYTES]);
        let guest = describe(stage, &name, host, setup).on(transport);
        let (mut running, api) = listening(stage, monitor, &name, &guest.flags);
        let mut config = guest.drive(&image, json!({})).config;
        let server = (setup == Setup::Nbd).then(|| {
            let server = NbdServer::start(&stage.path(&image), "--format raw");
            config["drives"][0]["path_on_host"] = server.uri().into();
            server
        });
        api.configure(&config);
        if setup == Setup::Full {
            api.put("/mmds", json!({"name": name})).done();
        }
        api.action("InstanceStart").done();
        running.wait_for("connected=yes");

        let accept = || -> io::Result<_> {
            let (tcp, vsock) = (tcp.accept()?.0, vsock.accept()?.0);
            tcp.set_nodelay(true)?;
            tcp.set_read_timeout(Some(PATIENCE))?;
            tcp.set_write_timeout(Some(PATIENCE))?;
            vsock.set_read_timeout(Some(PATIENCE))?;
            vsock.set_write_timeout(Some(PATIENCE))?;
            Ok((tcp, vsock))
        };
        let (tcp, vsock) = accept().expect("the guest has connected");
        Self {
            running,
            api,
            tcp,
            vsock,
            pump: Pump::default(),
            _server: server,
        }
    }

    /// Returns MB/s, by this host's clock, from the order to the guest's word that all is through.
    pub fn carry_out(&mut self, order: Order) -> f64 {
        let started = Instant::now();
        let count = self.exchange(order).unwrap_or_else(|error| {
            panic!(
                "{:?} failed: {error}\n{}",
                order.flow,
                self.running.outcome()
            )
        });
        count as f64 / 1e6 / started.elapsed().as_secs_f64()
    }

    fn exchange(&mut self, order: Order) -> io::Result<u64> {
        order.write(&self.vsock)?;
        let ours = match order.flow {
            Flow::BlockRead | Flow::BlockWrite => return read_number(&self.vsock),
            Flow::NetReceive => self.pump.send(&self.tcp, order.duration)?,
            Flow::NetSend => self.pump.receive(&self.tcp)?,
            Flow::VsockReceive => self.pump.send(&self.vsock, order.duration)?,
            Flow::VsockSend => self.pump.receive(&self.vsock)?,
        };
        assert_eq!(
            read_number(&self.vsock)?,
            ours,
            "the two ends counted differently"
        );
        Ok(ours)
    }
}

fn describe<'a>(stage: &'a Stage, name: &str, host: Ipv4Addr, setup: Setup) -> Guest<'a> {
    let own = Ipv4Addr::from_bits(host.to_bits() + 1);
    let guest = Guest::new(stage, "microvm")
        .with(
            "network-interfaces",
            json!([{"iface_id": "eth0", "host_dev_name": name}]),
        )
        .with(
            "vsock",
            json!({"guest_cid": 3, "uds_path": format!("{name}.vsock")}),
        );
    let (guest, first) = match setup {
        Setup::Plain | Setup::Nbd => (guest.arguments("nokaslr"), "true".to_owned()),
        Setup::Full => (
            guest.with(
                "mmds-config",
                json!({"network_interfaces": ["eth0"], "ipv4_address": MMDS}),
            ),
            format!(
                "ip route add {MMDS} dev eth0 && wget -qO- http://{MMDS}/name | grep -qx {name}"
            ),
        ),
    };
    let script = format!(
        "ip address add {own}/24 dev eth0 && ip link set eth0 up && {first} && /{GUEST_PROGRAM} {host}"
    );
    guest.script_with(&script, &[GUEST_PROGRAM])
}
