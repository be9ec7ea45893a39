//! The client against a server that misbehaves on demand. The whole-program tests use qemu-nbd.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use jumpjack_nbd::{Command, Reply, Request, handshake};
use virtio_bindings::virtio_blk::*;
use zerocopy::{FromBytes, IntoBytes};

use super::engine::{CHUNK, MAX_UNFLUSHED};
use super::*;
use crate::Drive;
use crate::virtio::block::Block;
use crate::virtio::block::tests::header;
use crate::virtio::test_driver::Driver;

const SIZE: u64 = 64 << 20;
const NO_SPACE: u32 = 28;

/// The test plays the server, and gives the device a turn whenever it would wait for it.
struct Rig {
    driver: Driver,
    listener: UnixListener,
    server: UnixStream,
    _folder: tempfile::TempDir,
}

fn greet(listener: &UnixListener, size: u64) -> UnixStream {
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(handshake::GREETING).unwrap();
    stream.read_exact(&mut handshake::choose("")).unwrap();
    stream
        .write_all(&handshake::grant(Export::new(size, Export::SEND_FLUSH)))
        .unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        let uri = PathBuf::from(format!("nbd+unix:///?socket={}", socket.display()));
        let client = thread::spawn(move || Storage::open(&uri, false).unwrap());
        let server = greet(&listener, SIZE);
        let driver = Driver::new(Block::new(Drive::new("d", client.join().unwrap())), 0);
        Self {
            driver,
            listener,
            server,
            _folder: folder,
        }
    }

    fn restart(&mut self, size: u64) {
        // The client may have hung up first.
        let _ = self.server.shutdown(std::net::Shutdown::Both);
        self.server = thread::scope(|scope| {
            let accepting = scope.spawn(|| greet(&self.listener, size));
            while !accepting.is_finished() {
                self.driver.take_turn(true);
                thread::sleep(Duration::from_millis(1));
            }
            accepting.join().unwrap()
        });
    }

    fn receive(&mut self, length: usize) -> Vec<u8> {
        let (mut bytes, mut done) = (vec![0; length], 0);
        while done < length {
            self.driver.take_turn(true);
            done += self.server.read(&mut bytes[done..]).unwrap_or(0);
        }
        bytes
    }

    /// Gives its cookie, and a write's data.
    #[track_caller]
    fn expect(&mut self, command: Command, offset: usize) -> (u64, Vec<u8>) {
        let request = Request::read_from_bytes(&self.receive(size_of::<Request>())).unwrap();
        assert_eq!(
            (request.command(), request.offset.get()),
            (Some(command), offset as u64)
        );
        let length = if command == Command::Write {
            request.length.get()
        } else {
            0
        };
        (request.cookie.get(), self.receive(length as usize))
    }

    #[track_caller]
    fn expect_nothing(&mut self) {
        self.driver.take_turn(true);
        assert!(self.server.read(&mut [0]).is_err());
    }

    fn reply(&mut self, cookie: u64, error: u32, data: &[u8]) {
        for piece in [Reply::new(cookie, error).as_bytes(), data]
            .concat()
            .chunks(10_007)
        {
            self.server.write_all(piece).unwrap();
            self.driver.take_turn(true);
        }
    }

    /// Has the guest write, and the server acknowledge it.
    fn write(&mut self, sector: u64, byte: u8) {
        self.driver
            .offer(0, &[&header(VIRTIO_BLK_T_OUT, sector), &[byte; 512]], &[1]);
        let (cookie, _) = self.expect(Command::Write, 512 * crate::to_usize(sector));
        self.reply(cookie, 0, &[]);
        assert_eq!(self.driver.collect(0), Some(1));
    }

    /// Has the guest flush, and returns its status.
    fn flush(&mut self, error: u32) -> u8 {
        let status = self
            .driver
            .offer(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
        let (cookie, _) = self.expect(Command::Flush, 0);
        self.reply(cookie, error, &[]);
        assert_eq!(self.driver.collect(0), Some(1));
        self.driver.read(status, 1)[0]
    }
}

#[test]
fn a_read_is_put_together_from_replies_in_any_order_and_across_a_restart() {
    let mut rig = Rig::new();
    // The longest so far goes whole.
    rig.driver
        .offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[3 * CHUNK + 1]);
    let (cookie, _) = rig.expect(Command::Read, 0);
    rig.reply(cookie, 0, &vec![0; 3 * CHUNK]);
    assert_eq!(rig.driver.collect(0), Some(3 * CHUNK + 1));

    let buffer = rig.driver.offer(
        0,
        &[&header(VIRTIO_BLK_T_IN, 0)],
        &[700, 2 * CHUNK - 188, 1],
    );
    let [first, second, third] = [0, 1, 2].map(|part| rig.expect(Command::Read, part * CHUNK).0);
    rig.reply(third, 0, &[3; 512]);
    rig.reply(first, 0, &vec![1; CHUNK]);
    rig.reply(second, 0, &[0xff; 1000]);
    assert_eq!(rig.driver.collect(0), None);
    rig.restart(SIZE);
    let (again, _) = rig.expect(Command::Read, CHUNK);
    rig.reply(again, 0, &vec![2; CHUNK]);
    assert_eq!(rig.driver.collect(0), Some(2 * CHUNK + 513));
    let expected = [vec![1; CHUNK], vec![2; CHUNK], vec![3; 512], vec![0]].concat();
    assert!(rig.driver.read(buffer, expected.len()) == expected);
}

#[test]
fn a_new_server_first_gets_the_writes_that_were_not_flushed_in_their_order() {
    let mut rig = Rig::new();
    rig.write(0, 1);
    assert_eq!(rig.flush(0), 0);
    rig.write(1, 2);
    rig.write(1, 3);
    rig.driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 1)], &[513]);
    rig.expect(Command::Read, 512);
    // A replay that fails is no reason to let the guest read stale data.
    rig.restart(SIZE);
    let (cookie, _) = rig.expect(Command::Write, 512);
    rig.reply(cookie, NO_SPACE, &[]);
    rig.restart(SIZE);
    for byte in [2, 3] {
        let (cookie, data) = rig.expect(Command::Write, 512);
        assert_eq!(data, [byte; 512]);
        rig.expect_nothing();
        rig.reply(cookie, 0, &[]);
    }
    rig.expect(Command::Read, 512);
}

#[test]
fn a_write_that_was_acknowledged_during_a_flush_is_still_replayed() {
    let mut rig = Rig::new();
    rig.driver.offer(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]);
    let (flush, _) = rig.expect(Command::Flush, 0);
    rig.write(4, 1);
    rig.reply(flush, 0, &[]);
    rig.restart(SIZE);
    rig.expect(Command::Write, 2048);
}

#[test]
fn writes_that_are_kept_for_a_replay_stay_within_their_limit() {
    let mut rig = Rig::new();
    let (mut flush, mut written) = (None, 0);
    while written < MAX_UNFLUSHED {
        rig.driver
            .offer(0, &[&header(VIRTIO_BLK_T_OUT, 0), &vec![1; CHUNK]], &[1]);
        let (cookie, _) = rig.expect(Command::Write, 0);
        rig.reply(cookie, 0, &[]);
        written += CHUNK;
        if written == MAX_UNFLUSHED / 2 {
            flush = Some(rig.expect(Command::Flush, 0).0);
        }
    }
    rig.driver
        .offer(0, &[&header(VIRTIO_BLK_T_OUT, 1), &[1; 512]], &[1]);
    rig.expect_nothing();
    rig.reply(flush.unwrap(), 0, &[]);
    rig.expect(Command::Flush, 0);
    rig.expect(Command::Write, 512);
}

#[test]
fn when_the_machine_ends_its_unflushed_writes_are_replayed_and_flushed() {
    let mut rig = Rig::new();
    rig.write(0, 1);
    rig.driver.has_ended = true;
    rig.restart(SIZE);
    for command in [Command::Write, Command::Flush] {
        let (cookie, _) = rig.expect(command, 0);
        assert!(rig.driver.worker.has_requests_in_flight());
        rig.reply(cookie, 0, &[]);
    }
    assert!(!rig.driver.worker.has_requests_in_flight());
}

#[test]
fn after_a_flush_has_failed_none_claims_success() {
    let mut rig = Rig::new();
    assert_eq!([0, NO_SPACE, 0].map(|error| rig.flush(error)), [0, 1, 1]);
}

#[test]
fn the_guest_waits_through_a_shutdown_nonsense_and_another_disk_but_gets_an_error_as_it_is() {
    let mut rig = Rig::new();
    let status = rig.driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]) + 512;
    let (cookie, _) = rig.expect(Command::Read, 0);
    rig.reply(cookie, Reply::SHUTDOWN, &[]);
    rig.restart(SIZE);
    let (cookie, _) = rig.expect(Command::Read, 0);
    rig.reply(cookie + 1, 0, &[]);
    rig.restart(SIZE / 2);
    rig.expect(Command::Disconnect, 0);
    assert_eq!(rig.driver.collect(0), None);
    rig.restart(SIZE);
    let (cookie, _) = rig.expect(Command::Read, 0);
    rig.reply(cookie, NO_SPACE, &[]);
    assert_eq!(
        (rig.driver.collect(0), rig.driver.read(status, 1)),
        (Some(1), vec![1])
    );
}
