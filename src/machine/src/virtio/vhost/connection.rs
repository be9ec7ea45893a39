//! The front end's side of the vhost-user protocol.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::event::PollFlags;
use virtio_queue::QueueState;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::memory::Memory;
use crate::{Wakeup, to_u32, wait};

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_BASE: u32 = 10;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_KICK: u32 = 12;
const SET_VRING_CALL: u32 = 13;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_PROTOCOL_FEATURES: u32 = 16;
const SET_VRING_ENABLE: u32 = 18;
const GET_CONFIG: u32 = 24;

const VERSION: u32 = 1;
const REPLY: u32 = 1 << 2;
const PROTOCOL_FEATURES: u64 = 1 << 30;
const PROTOCOL_CONFIG: u64 = 1 << 9;
/// The protocol names a queue by the front end's own addresses. These stand for them, so that a
/// back end learns nothing of the monitor's address space.
const ALIAS: u64 = 1 << 56;
/// `virtio_blk_config`, up to its fields for zeroing.
pub(super) const CONFIG_SIZE: usize = 60;

pub(super) struct Connection {
    /// It does not block.
    stream: UnixStream,
    /// For every wait.
    pub deadline: Option<Instant>,
}

impl Connection {
    pub fn on(stream: UnixStream, deadline: Option<Instant>) -> Self {
        Self { stream, deadline }
    }

    /// Returns the device's features. With `needs_config`, the back end must have a configuration space.
    pub fn greet(&self, needs_config: bool) -> Result<u64> {
        self.send(SET_OWNER, &[], &[])?;
        let features = self.ask_number(GET_FEATURES)?;
        if features & PROTOCOL_FEATURES == 0 {
            return Err(Error::new("it has no protocol features")
                .help("use one that has VHOST_USER_F_PROTOCOL_FEATURES"));
        }
        let needed = if needs_config { PROTOCOL_CONFIG } else { 0 };
        if self.ask_number(GET_PROTOCOL_FEATURES)? & needed != needed {
            return Err(Error::new(
                "it does not give a configuration space, so it is no block device",
            )
            .help("serve a vhost-user-blk export there"));
        }
        self.send(SET_PROTOCOL_FEATURES, needed.as_bytes(), &[])?;
        Ok(features)
    }

    pub fn config(&self) -> Result<Vec<u8>> {
        let (offset, flags) = (0, 0);
        let range = [offset, to_u32(CONFIG_SIZE as u64), flags];
        let mut message = [range.as_bytes(), &[0; CONFIG_SIZE]].concat();
        self.send(GET_CONFIG, &message, &[])?;
        self.receive(GET_CONFIG, &mut message)?;
        Ok(message.split_off(size_of_val(&range)))
    }

    /// Shows the back end all of the guest's RAM.
    pub fn share(&self, memory: &Memory) -> Result<()> {
        let (file, regions) =
            (memory.for_sharing()).ok_or_else(|| Error::new("the guest's RAM is not shared"))?;
        let mut table = vec![regions.len() as u64];
        for (guest, offset) in &regions {
            table.extend([
                guest.start.0,
                guest.end - guest.start,
                ALIAS + guest.start.0,
                *offset as u64,
            ]);
        }
        self.send(
            SET_MEM_TABLE,
            table.as_bytes(),
            &vec![file.as_raw_fd(); regions.len()],
        )
    }

    pub fn set_features(&self, features: u64) -> Result<()> {
        self.send(SET_FEATURES, (features | PROTOCOL_FEATURES).as_bytes(), &[])
    }

    /// The queue lies in RAM. The back end serves it until [`Connection::stop_queue`].
    pub fn start_queue(
        &self,
        index: u32,
        queue: &QueueState,
        kick: &Wakeup,
        call: &Wakeup,
    ) -> Result<()> {
        self.set(SET_VRING_NUM, index, queue.size)?;
        self.set(SET_VRING_BASE, index, queue.next_avail)?;
        let [table, used, available] =
            [queue.desc_table, queue.used_ring, queue.avail_ring].map(|it| ALIAS + it);
        self.send(
            SET_VRING_ADDR,
            [index.into(), table, used, available, 0].as_bytes(),
            &[],
        )?;
        for (request, eventfd) in [(SET_VRING_CALL, call), (SET_VRING_KICK, kick)] {
            self.send(
                request,
                u64::from(index).as_bytes(),
                &[eventfd.as_fd().as_raw_fd()],
            )?;
        }
        self.set(SET_VRING_ENABLE, index, 1)?;
        // None of these has a reply, and this one shows that the back end has taken them.
        self.ask_number(GET_FEATURES).map(drop)
    }

    /// Returns the index of the first request that the back end has not taken.
    pub fn stop_queue(&self, index: u32) -> Result<u16> {
        // If virtiofsd sees a late kick of a queue that is stopped but enabled, it loops for ever.
        self.set(SET_VRING_ENABLE, index, 0)?;
        self.set(GET_VRING_BASE, index, 0)?;
        let mut state = [0_u16; 4];
        self.receive(GET_VRING_BASE, state.as_mut_bytes())?;
        Ok(state[2])
    }

    pub fn hang_up(&self) {
        // It fails only if the other side has gone first.
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }

    fn set(&self, request: u32, queue: u32, value: u16) -> Result<()> {
        self.send(request, [queue, value.into()].as_bytes(), &[])
    }

    fn ask_number(&self, request: u32) -> Result<u64> {
        let mut number = 0_u64;
        self.send(request, &[], &[])?;
        self.receive(request, number.as_mut_bytes())
            .map(|()| number)
    }

    /// The messages are so few and short that only a back end that reads none lets the socket fill.
    fn send(&self, request: u32, payload: &[u8], descriptors: &[i32]) -> Result<()> {
        let header = [request, VERSION, to_u32(payload.len() as u64)];
        let message = [header.as_bytes(), payload].concat();
        match self.stream.send_with_fds(&[&message[..]], descriptors) {
            Ok(length) if length == message.len() => Ok(()),
            Ok(_) => Err(Error::new("it does not read its socket")),
            Err(errno) => Err(io::Error::from(errno).into()),
        }
    }

    fn receive(&self, request: u32, payload: &mut [u8]) -> Result<()> {
        let mut header = [0_u32; 3];
        self.fill(header.as_mut_bytes())?;
        if header[0] != request || header[1] & REPLY == 0 || header[2] as usize != payload.len() {
            return Err(Error::new(format!(
                "it has not answered request {request} as the protocol demands"
            )));
        }
        self.fill(payload)
    }

    fn fill(&self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            match (&self.stream).read(bytes) {
                Ok(0) => return Err(Error::new("it has hung up").with_kind(ErrorKind::Unavailable)),
                Ok(length) => bytes = &mut bytes[length..],
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) => {
                    let left = self
                        .deadline
                        .map(|it| it.saturating_duration_since(Instant::now()));
                    if left.is_some_and(|it| it.is_zero()) {
                        return Err(Error::new("it does not answer")
                            .with_kind(ErrorKind::TimedOut)
                            .help("it may be serving another front end"));
                    }
                    wait([(self.as_fd(), PollFlags::IN)], left)?;
                }
            }
        }
        Ok(())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
