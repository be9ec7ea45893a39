use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tempfile::TempDir;
use zerocopy::FromBytes;

use super::connection::CAPACITY;
use super::packet::*;
use super::*;
use crate::exit::Ending;
use crate::virtio::test_driver::Driver;
use crate::virtio::worker;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const SERVICE: u32 = 52;

struct Rig {
    driver: Driver,
    events: Arc<OwnedFd>,
    folder: TempDir,
    service: UnixListener,
    /// The receive buffer that the device holds.
    offered: Option<u64>,
}

fn packet(operation: u16) -> Header {
    Header {
        source_cid: 3,
        destination_cid: HOST_CID,
        source_port: 1000,
        destination_port: SERVICE,
        kind: STREAM,
        operation,
        capacity: 4096,
        ..Header::default()
    }
}

fn read_to_end(mut stream: UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    // A socket that is closed with unread input gives a reset in place of the end.
    assert!(
        stream
            .read_to_end(&mut bytes)
            .map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |_| true)
    );
    bytes
}

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let device = VsockDevice::new(Vsock::new(3, folder.path().join("v")).unwrap()).unwrap();
        let service = UnixListener::bind(folder.path().join(format!("v_{SERVICE}"))).unwrap();
        Self {
            events: device.switch.events.clone(),
            driver: Driver::new(device, 0),
            folder,
            service,
            offered: None,
        }
    }

    fn send(&mut self, header: Header, payload: &[u8]) {
        let header = Header {
            length: payload.len().try_into().unwrap(),
            ..header
        };
        self.driver
            .offer(TRANSMIT, &[header.as_bytes(), payload], &[]);
        assert_eq!(self.driver.collect(TRANSMIT), Some(0));
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        let buffer = *self
            .offered
            .get_or_insert_with(|| self.driver.offer(RECEIVE, &[], &[4096]));
        let length = (0..3).find_map(|_| self.driver.collect(RECEIVE))?;
        self.offered = None;
        let bytes = self.driver.read(buffer, length);
        let (header, payload) = Header::read_from_prefix(&bytes).unwrap();
        Some((header, payload.to_vec()))
    }

    fn next_operation(&mut self) -> Option<u16> {
        self.receive().map(|(header, _)| header.operation)
    }

    fn connect_to_service(&mut self) -> UnixStream {
        self.send(packet(REQUEST), &[]);
        assert_eq!(self.next_operation(), Some(RESPONSE));
        self.service.accept().unwrap().0
    }

    fn call(&mut self, line: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(self.folder.path().join("v")).unwrap();
        stream.write_all(line).unwrap();
        stream
    }

    /// Sends until the host's socket is full and the device holds all that it may. Returns how much.
    fn fill(&mut self) -> usize {
        let (mut sent, mut forwarded) = (0, 0);
        while sent + 4096 - forwarded <= CAPACITY {
            self.send(packet(DATA), &[1; 4096]);
            sent += 4096;
            self.send(packet(CREDIT_REQUEST), &[]);
            while let Some((update, _)) = self.receive() {
                forwarded = update.forwarded;
            }
        }
        sent as usize
    }
}

#[test]
fn the_guest_gets_no_more_than_its_credit() {
    let mut rig = Rig::new();
    // The host closes with more written than the guest has room for, and the guest hears of both.
    rig.connect_to_service().write_all(&[5; 5000]).unwrap();
    let lengths = |rig: &mut Rig| {
        std::iter::from_fn(|| rig.receive())
            .map(|(header, payload)| (header.operation, payload.len()))
            .collect::<Vec<_>>()
    };
    assert_eq!(lengths(&mut rig), [(DATA, 4052), (DATA, 44), (SHUTDOWN, 0)]);
    rig.send(
        Header {
            forwarded: 4096,
            ..packet(CREDIT_UPDATE)
        },
        &[],
    );
    assert_eq!(lengths(&mut rig), [(DATA, 904), (SHUTDOWN, 0)]);
}

#[test]
fn the_interrupt_for_a_short_message_waits_but_is_never_lost() {
    let mut rig = Rig::new();
    let _host = rig.connect_to_service();
    let interrupts = |rig: &Rig| rig.driver.interrupts.load(Ordering::SeqCst);
    let before = interrupts(&rig);

    rig.send(packet(DATA), b"short");
    let due = rig.driver.take_turn(false).deadline;
    // On a busy machine the time may be up already.
    assert_eq!(interrupts(&rig) - before, usize::from(due.is_none()));
    std::thread::sleep(due.map_or(Duration::ZERO, |it| it - Instant::now()));
    assert_eq!(rig.driver.take_turn(false).deadline, None);
    assert_eq!(interrupts(&rig) - before, 1);

    rig.send(packet(DATA), &[0; SHORT_MESSAGE + 1]);
    assert_eq!(interrupts(&rig) - before, 2);
    // Nor can a run of short ones fill the queue.
    (0..20).for_each(|_| rig.send(packet(DATA), b"short"));
    assert!((3..22).contains(&(interrupts(&rig) - before)));
}

#[test]
fn a_guest_that_exceeds_its_credit_is_reset() {
    let mut rig = Rig::new();
    let _unread = rig.connect_to_service();
    rig.fill();
    rig.send(packet(DATA), &[1; 4096]);
    assert_eq!(rig.next_operation(), Some(RESET));
    assert_eq!(rig.driver.counts(["conns_killed"]), [1]);
}

#[test]
fn what_the_guest_sent_before_closing_reaches_a_slow_host() {
    for operation in [RESET, SHUTDOWN] {
        let mut rig = Rig::new();
        let stream = rig.connect_to_service();
        let sent = rig.fill();
        rig.send(
            Header {
                flags: CLOSED,
                ..packet(operation)
            },
            &[],
        );
        let reader = std::thread::spawn(|| read_to_end(stream));
        while !reader.is_finished() {
            rig.receive();
        }
        assert_eq!(reader.join().unwrap().len(), sent);
    }
}

#[test]
fn strange_packets_are_refused_and_forged_ones_dropped() {
    let mut rig = Rig::new();
    let strange = [
        Header {
            destination_port: 53,
            ..packet(REQUEST)
        },
        Header {
            destination_cid: 4,
            ..packet(REQUEST)
        },
        Header {
            kind: 2,
            ..packet(REQUEST)
        },
        packet(DATA),
        packet(99),
    ];
    for header in strange {
        rig.send(header, &[]);
        assert_eq!(rig.next_operation(), Some(RESET), "{header:?}");
    }
    for header in [
        Header {
            source_cid: 4,
            ..packet(REQUEST)
        },
        packet(RESET),
    ] {
        rig.send(header, &[]);
        assert_eq!(rig.next_operation(), None, "{header:?}");
    }
    rig.driver.offer(
        TRANSMIT,
        &[Header {
            length: 1,
            ..packet(DATA)
        }
        .as_bytes()],
        &[],
    );
    assert!(rig.driver.collect(TRANSMIT).is_none() && rig.driver.is_stopped());
}

#[test]
fn a_flood_of_refusals_is_bounded() {
    let mut rig = Rig::new();
    for _ in 0..3000 {
        rig.send(packet(DATA), &[]);
    }
    assert_eq!(std::iter::from_fn(|| rig.receive()).count(), 1024);
}

#[test]
fn bytes_sent_with_the_greeting_wait_for_the_guests_answer() {
    let mut rig = Rig::new();
    let mut stream = rig.call(b"CONNECT 1000\nearly");
    let (request, _) = rig.receive().unwrap();
    assert_eq!(
        (
            request.operation,
            request.destination_port,
            rig.next_operation()
        ),
        (REQUEST, 1000, None)
    );
    rig.send(
        Header {
            destination_port: request.source_port,
            ..packet(RESPONSE)
        },
        &[],
    );
    assert_eq!(rig.receive().unwrap().1, b"early");
    let mut greeting = [0; 14];
    stream.read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"OK 1073741824\n");
}

#[test]
fn a_bad_greeting_or_a_silent_guest_closes_the_socket_with_no_reply() {
    let mut rig = Rig::new();
    for line in [
        &b"HELLO 1\n"[..],
        b"CONNECT\n",
        b"CONNECT 4294967296\n",
        b"CONNECT 1 2\n",
        &[b' '; 40],
    ] {
        let stream = rig.call(line);
        assert_eq!(rig.next_operation(), None);
        assert_eq!(read_to_end(stream), b"");
    }
    let stream = rig.call(b"CONNECT 1\n");
    assert_eq!(rig.next_operation(), Some(REQUEST));
    std::thread::sleep(rig.driver.take_turn(true).deadline.unwrap() - Instant::now());
    assert_eq!(rig.next_operation(), Some(RESET));
    assert_eq!(read_to_end(stream), b"");
    assert_eq!(rig.driver.counts(["conns_killed"]), [1]);
}

#[test]
fn a_reset_of_the_device_closes_its_connections() {
    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    rig.driver.configure(0);
    assert_eq!(read_to_end(stream), b"");
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_without_asking() {
    let mut rig = Rig::new();
    let _stream = rig.connect_to_service();
    rig.send(packet(DATA), &[1; 4096]);
    let (update, _) = rig.receive().unwrap();
    assert_eq!((update.operation, update.forwarded), (CREDIT_UPDATE, 4096));
}

#[test]
fn the_host_cannot_write_to_a_guest_that_reads_no_more() {
    let mut rig = Rig::new();
    let mut stream = rig.connect_to_service();
    let flags = NO_MORE_RECEIVING;
    rig.send(
        Header {
            flags,
            ..packet(SHUTDOWN)
        },
        &[],
    );
    let refusal = stream.write(b"unheard").unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::BrokenPipe);
}

#[test]
fn a_half_closed_connection_is_idle() {
    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    rig.send(
        Header {
            flags: NO_MORE_SENDING,
            ..packet(SHUTDOWN)
        },
        &[],
    );
    assert_eq!(read_to_end(stream.try_clone().unwrap()), b"");
    assert_eq!(rig.next_operation(), None);
    assert_eq!(
        wait([(rig.events.as_fd(), PollFlags::IN)], Some(Duration::ZERO)),
        Ok([false])
    );
}

#[test]
fn what_the_guest_sent_last_reaches_the_host_after_the_machine_has_ended() {
    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    let sent = rig.fill();
    let reader = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(50));
        read_to_end(stream)
    });
    let ending = Ending::new().unwrap();
    ending.stop();
    worker::serve(
        rig.driver.device(),
        &mut worker::Inline,
        &Default::default(),
        &ending,
    )
    .unwrap();
    drop(rig);
    assert_eq!(reader.join().unwrap().len(), sent);
}

#[test]
fn a_restored_guest_gets_no_call_until_it_has_taken_the_reset_even_if_it_is_slow() {
    const EVENTS: usize = 2;
    let mut rig = Rig::new();
    let event = rig.driver.offer(EVENTS, &[], &[4]);
    rig.driver.write(event, &[9; 4]);
    let path = rig.folder.path().join("clone");
    let clone = VsockDevice::new(Vsock::new(3, &path).unwrap()).unwrap();
    rig.driver.restore_into(clone).unwrap();
    assert_eq!(rig.next_operation(), None);
    std::thread::sleep(super::connection::PATIENCE);
    let mut caller = UnixStream::connect(&path).unwrap();
    caller.write_all(b"CONNECT 7\n").unwrap();

    assert_eq!(rig.next_operation(), None);
    assert_eq!(rig.driver.collect(EVENTS), Some(4));
    assert_eq!(rig.driver.read(event, 4), [0; 4]);
    rig.driver.offer(EVENTS, &[], &[4]);
    assert_eq!(rig.next_operation(), Some(REQUEST));
}

#[test]
fn a_host_that_closes_too_early_is_counted_by_what_failed() {
    let names = [
        "tx_write_fails",
        "tx_flush_fails",
        "conn_event_fails",
        "rx_read_fails",
    ];
    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    stream.shutdown(std::net::Shutdown::Read).unwrap();
    rig.send(packet(DATA), b"late");
    assert_eq!(rig.driver.counts(names), [1, 0, 0, 0]);

    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    rig.fill();
    drop(stream);
    while rig.next_operation() != Some(SHUTDOWN) {}
    assert!(matches!(rig.driver.counts(names), [0, 1, (1..), _]));

    let mut rig = Rig::new();
    let stream = rig.connect_to_service();
    rig.send(packet(DATA), b"unread");
    drop(stream);
    while rig.next_operation() != Some(SHUTDOWN) {}
    assert!(matches!(rig.driver.counts(names), [0, 0, (1..), 1]));
}

#[test]
fn a_stop_is_counted_for_the_queue_that_caused_it() {
    let names = [
        "rx_queue_event_fails",
        "tx_queue_event_fails",
        "ev_queue_event_fails",
    ];
    for queue in 0..3 {
        let mut rig = Rig::new();
        // The other two queues are looked at only for a packet, and after a restore.
        let _caller = rig.call(b"CONNECT 1\n");
        if queue == 2 {
            let clone = Vsock::new(3, rig.folder.path().join("clone")).unwrap();
            rig.driver
                .restore_into(VsockDevice::new(clone).unwrap())
                .unwrap();
        }
        rig.driver.offer(queue, &[], &[1]);
        (0..3).for_each(|_| _ = rig.driver.take_turn(true));
        assert_eq!(
            rig.driver.counts(names),
            [0, 1, 2].map(|it| u64::from(it == queue))
        );
    }
}

#[test]
fn a_caller_that_finds_no_place_is_counted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("v");
    let mut device = VsockDevice::new(Vsock::new(3, &path).unwrap()).unwrap();
    device.switch.max_connections = 1;
    let mut driver = Driver::new(device, 0);
    let _callers = [(); 3].map(|()| UnixStream::connect(&path).unwrap());
    driver.take_turn(true);
    assert_eq!(driver.counts(["muxer_event_fails"]), [2]);
}
