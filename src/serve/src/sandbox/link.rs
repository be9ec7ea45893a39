//! Frames to and from a sandbox's init, which is not trusted.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use jumpjack_init::function::{HEAD, Kind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::call::Fault;

const READ_SIZE: usize = 8 << 10;

pub struct Link {
    stream: UnixStream,
    received: BytesMut,
}

fn gone(_: io::Error) -> Fault {
    Fault::Lost("has ended, as it does when its kernel panics".into())
}

pub fn out_of_turn() -> Fault {
    Fault::Lost("broke the protocol".into())
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            received: BytesMut::new(),
        }
    }

    pub async fn send(&mut self, kind: Kind, start: &[u8], rest: &[u8]) -> Result<(), Fault> {
        let head = kind.head(start.len() + rest.len());
        let mut frame = Buf::chain(&head[..], start).chain(rest);
        self.stream.write_all_buf(&mut frame).await.map_err(gone)
    }

    /// Nothing is lost if this is cancelled.
    pub async fn receive(&mut self) -> Result<(Kind, Bytes), Fault> {
        // A flood of small frames would otherwise keep this task from its timers.
        tokio::task::consume_budget().await;
        loop {
            let mut wanted = HEAD;
            if let Some(&head) = self.received.first_chunk() {
                let (kind, length) = Kind::parse(head).ok_or_else(out_of_turn)?;
                wanted += length;
                if self.received.len() >= wanted {
                    let frame = self.received.split_to(wanted).freeze().slice(HEAD..);
                    if wanted > READ_SIZE {
                        // Else an idle sandbox would keep the room of its largest response.
                        self.received = self.received[..].into();
                    }
                    return Ok((kind, frame));
                }
            }
            self.received
                .reserve(wanted.max(READ_SIZE) - self.received.len());
            if self
                .stream
                .read_buf(&mut self.received)
                .await
                .map_err(gone)?
                == 0
            {
                return Err(gone(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }
}
