//! A guest's side of the link, with a TCP stack for each of its connections.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use smoltcp::socket::tcp::Socket;
use smoltcp::wire::{Ipv4Packet, TcpPacket};

use crate::tcp::Endpoint;
use crate::{CLAIM_BYTES, Port, Service, Settings, Store, Version};

pub const SERVICE: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);
pub const SERVICE_MAC: [u8; 6] = [6, 1, 0x23, 0x45, 0x67, 1];
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
pub const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 10];
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const IPV4: [u8; 2] = [8, 0];
const FIRST_PORT: u16 = 40_000;

/// A string that takes many segments, and in which no two are alike.
pub fn long_text() -> String {
    (0..9000).map(|number| format!("{number},")).collect()
}

pub struct Guest {
    pub store: Arc<Mutex<Store>>,
    pub service: Arc<Service>,
    pub port: Port,
    pub now: Duration,
    pub tags: Vec<u8>,
    clients: Vec<Endpoint>,
}

#[derive(Clone, Copy)]
pub struct Client(usize);

impl Guest {
    pub fn new(version: Version, imds_compat: bool) -> Self {
        let mut store = Store::new(51_200);
        let document = json!({
            "latest": {"id": "i-1", "keys": {"a/b": "slash"}, "ports": [80, "ssh"]},
            "long": long_text(),
        });
        store.put(document).unwrap();
        let store = Arc::new(Mutex::new(store));
        let settings = Settings::new(version, Some(SERVICE), imds_compat).unwrap();
        let service = Arc::new(Service::new(settings, store.clone()).unwrap());
        Self {
            store,
            port: Port::new(service.clone()),
            service,
            now: Duration::ZERO,
            tags: Vec::new(),
            clients: Vec::new(),
        }
    }

    pub fn v1() -> Self {
        Self::new(Version::V1, false)
    }

    /// A frame as the guest sends it through its gateway.
    pub fn frame(&self, kind: [u8; 2], payload: &[u8]) -> Vec<u8> {
        [&GATEWAY_MAC[..], &GUEST_MAC, &self.tags, &kind, payload].concat()
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        assert!(self.port.claims(&frame[..frame.len().min(CLAIM_BYTES)]));
        self.port.receive_at(frame, self.now);
    }

    pub fn send_packet(&mut self, packet: &[u8]) {
        self.send_frame(&self.frame(IPV4, packet));
    }

    /// The service's next packet, once all that every frame must have is checked.
    pub fn next_packet(&mut self) -> Option<Vec<u8>> {
        let frame = self.port.next_frame_at(self.now)?;
        assert!(frame.len() <= 1514);
        let header = [&GUEST_MAC[..], &SERVICE_MAC, &self.tags, &IPV4].concat();
        let packet = frame
            .strip_prefix(&header[..])
            .expect("a frame that goes back the way it came");
        let ip = Ipv4Packet::new_checked(packet).unwrap();
        assert!(ip.verify_checksum());
        assert_eq!((ip.src_addr(), ip.hop_limit()), (SERVICE, 1));
        let tcp = TcpPacket::new_checked(ip.payload()).unwrap();
        assert!(tcp.verify_checksum(&SERVICE.into(), &ip.dst_addr().into()));
        Some(packet.to_vec())
    }

    /// Carries packets both ways until both sides are silent.
    pub fn settle(&mut self) {
        loop {
            let now = self.now;
            if let Some(packet) = self
                .clients
                .iter_mut()
                .find_map(|client| client.next_packet(now))
            {
                self.send_packet(&packet);
            } else if let Some(packet) = self.next_packet() {
                let port = TcpPacket::new_unchecked(&packet[20..]).dst_port();
                let index = port.checked_sub(FIRST_PORT).map(usize::from);
                if let Some(reply) =
                    index.and_then(|index| self.clients[index].receive(&packet, now))
                {
                    self.send_packet(&reply);
                }
            } else {
                return;
            }
        }
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.settle();
    }

    pub fn connect(&mut self) -> Client {
        let index = self.clients.len();
        let mut endpoint = Endpoint::closed(GUEST, self.now);
        endpoint.connect((SERVICE, 80), FIRST_PORT + u16::try_from(index).unwrap());
        self.clients.push(endpoint);
        self.wait(Duration::from_micros(1));
        Client(index)
    }

    pub fn socket(&mut self, client: Client) -> &mut Socket<'static> {
        self.clients[client.0].socket()
    }

    pub fn write(&mut self, client: Client, text: &str) {
        assert_eq!(
            self.socket(client).send_slice(text.as_bytes()),
            Ok(text.len())
        );
        self.settle();
    }

    /// All that the service has to say for now.
    pub fn read(&mut self, client: Client) -> String {
        let mut bytes = Vec::new();
        while self.socket(client).can_recv() {
            let take = |data: &mut [u8]| (data.len(), bytes.extend_from_slice(data));
            self.socket(client).recv(take).unwrap();
            self.settle();
        }
        String::from_utf8(bytes).unwrap()
    }

    /// Sends a request line and headers, and returns the whole response.
    pub fn ask_on(&mut self, client: Client, line: &str, headers: &[&str]) -> String {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        self.write(client, &format!("{line} HTTP/1.1\r\n{headers}\r\n"));
        self.read(client)
    }

    /// The status and body of the response, on a new connection.
    pub fn ask(&mut self, line: &str, headers: &[&str]) -> (u16, String) {
        let client = self.connect();
        let response = self.ask_on(client, line, headers);
        self.socket(client).close();
        self.settle();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(
            head.lines()
                .any(|line| line == format!("Content-Length: {}", body.len()))
        );
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    pub fn count(&self, name: &str) -> u64 {
        self.service.take_counts()[name]
    }
}
