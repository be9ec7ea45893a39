//! The host's end of the payload's way through each device. Each function checks the checksum.
//!
//! `midway` is called with the transfer under way, and gives the monitor that is to finish it.

use std::fs::File;
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::sync::LazyLock;

use jumpjack_tests::payload::{self, LENGTH, RECEIVE_PORT, Receiver, SEND_PORT, Sender};
use jumpjack_tests::{GUEST_ADDRESS, Guest, PATIENCE, Stage, Vm, eventually};
use serde_json::json;
use socket2::Socket;

static CHECKSUM: LazyLock<String> = LazyLock::new(|| payload::checksum(LENGTH));

/// Off any boundary of a page or a packet.
const MIDDLE: usize = LENGTH / 2 + 12_345;

/// Adds a drive that holds the first `length` bytes of the payload.
pub fn with_payload_drive<'a>(
    stage: &Stage,
    guest: Guest<'a>,
    id: &str,
    length: usize,
) -> Guest<'a> {
    let file = File::create(stage.local(id)).unwrap();
    Sender::default().send(file, length).unwrap();
    guest.drive(id, json!({"path_on_host": stage.local(id)}))
}

/// Makes a sparse file that is not on the stage, whose files may be impossible to map.
pub fn local_disk(stage: &Stage, name: &str, mib: u64) -> PathBuf {
    File::create(stage.local(name))
        .unwrap()
        .set_len(mib << 20)
        .unwrap();
    stage.local(name)
}

/// Waits until a script in the guest succeeds.
#[track_caller]
pub fn in_guest_soon(vm: &Vm, condition: &str) {
    let script = format!("if {condition}; then echo yes; fi");
    eventually(condition, || {
        vm.shell.run(&script).ends_with("yes").then_some(())
    });
}

/// Adds the drives `source` and `sink`.
pub fn with_drives<'a>(stage: &Stage, guest: Guest<'a>) -> Guest<'a> {
    let sink = File::create(stage.local("sink")).unwrap();
    sink.set_len(LENGTH as u64).unwrap();
    with_payload_drive(stage, guest, "source", LENGTH)
        .drive("sink", json!({"path_on_host": stage.local("sink")}))
}

pub fn read_source<'a>(vm: Vm<'a>, midway: impl FnOnce(Vm<'a>) -> Vm<'a>) -> Vm<'a> {
    vm.shell.begin("/probe receive /dev/vda");
    let vm = midway(vm);
    assert_eq!(vm.shell.result(), *CHECKSUM);
    vm
}

pub fn write_sink<'a>(stage: &Stage, vm: Vm<'a>, midway: impl FnOnce(Vm<'a>) -> Vm<'a>) -> Vm<'a> {
    vm.shell.begin("/probe send /dev/vdb");
    let vm = midway(vm);
    assert_eq!(vm.shell.result(), "");
    let mut receiver = Receiver::default();
    let sink = File::open(stage.local("sink")).unwrap();
    receiver.receive(sink, usize::MAX).unwrap();
    assert_eq!(receiver.checksum(), *CHECKSUM);
    vm
}

/// A kind of connection to the guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Tcp,
    Vsock,
}

impl Stream {
    pub fn send_to_guest<'a>(self, vm: Vm<'a>, midway: impl FnOnce(Vm<'a>) -> Vm<'a>) -> Vm<'a> {
        let mut sender = Sender::default();
        let (vm, stream) = self.in_two_halves(vm, "receive", midway, |stream, is_new, end| {
            if is_new {
                sender.greet(stream).unwrap();
            }
            sender.send(stream, end).unwrap();
        });
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(vm.shell.result(), *CHECKSUM);
        vm
    }

    pub fn receive_from_guest<'a>(
        self,
        vm: Vm<'a>,
        midway: impl FnOnce(Vm<'a>) -> Vm<'a>,
    ) -> Vm<'a> {
        let mut receiver = Receiver::default();
        let (vm, stream) = self.in_two_halves(vm, "send", midway, |stream, is_new, end| {
            if is_new {
                receiver.greet(stream).unwrap();
            }
            receiver.receive(stream, end).unwrap();
        });
        // Anything more would be a repeat.
        receiver.receive(&stream, usize::MAX).unwrap();
        assert_eq!(receiver.checksum(), *CHECKSUM);
        assert_eq!(vm.shell.result(), "");
        vm
    }

    /// `transfer` gets a connection, whether it is a new one, and the position to reach.
    fn in_two_halves<'a>(
        self,
        vm: Vm<'a>,
        guests_part: &str,
        midway: impl FnOnce(Vm<'a>) -> Vm<'a>,
        mut transfer: impl FnMut(&Socket, bool, usize),
    ) -> (Vm<'a>, Socket) {
        let way = if self == Self::Tcp { "tcp" } else { "vsock" };
        let port = if guests_part == "send" {
            SEND_PORT
        } else {
            RECEIVE_PORT
        };
        vm.shell.begin(&format!("/probe {guests_part} {way}"));
        let mut stream = self.connect(&vm, port);
        transfer(&stream, true, MIDDLE);

        let first_monitor = vm.monitor.pid();
        let vm = midway(vm);
        // A TCP connection outlives the monitor. Of vsock, only the guest's listener does.
        let has_ended = self == Self::Vsock && vm.monitor.pid() != first_monitor;
        if has_ended {
            stream = self.connect(&vm, port);
        }
        transfer(&stream, has_ended, LENGTH);
        (vm, stream)
    }

    fn connect(self, vm: &Vm, port: u16) -> Socket {
        if self == Self::Vsock {
            return vm.shell.connect(port.into()).into();
        }
        let stream = eventually("the guest listens", || {
            TcpStream::connect((GUEST_ADDRESS, port)).ok()
        });
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.into()
    }
}
