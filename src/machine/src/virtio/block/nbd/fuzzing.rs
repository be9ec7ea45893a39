//! The fuzz target for what an NBD server sends.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use jumpjack_nbd::{Export, Reply, Uri, handshake};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use zerocopy::IntoBytes;

use super::connection::Connection;
use super::engine::NbdEngine;
use crate::memory::FreshMemory;
use crate::virtio::block::storage::{Engine, Operation};
use crate::virtio::buffers::Buffers;
use crate::{MachineConfig, MemoryMap};

/// More would not fit in the socket.
const MAX_INPUT: usize = 32 << 10;
const BUFFER: u64 = 4096;

/// All that a server sends on one connection, to a client that has one operation of each kind for it.
/// Says whether any was completed.
pub fn nbd_server(bytes: &[u8]) -> bool {
    let _ = Uri::parse(&String::from_utf8_lossy(bytes));
    let (mut client, mut server) = UnixStream::pair().expect("two descriptors");
    client.set_nonblocking(true).expect("it is a socket");
    server
        .write_all(&bytes[..bytes.len().min(MAX_INPUT)])
        .expect("it fits");
    // The handshake comes first, and the replies only after the requests.
    let opened = handshake::open_leased(&mut client, "").map(|it| it.0);
    let mut replies = Vec::new();
    let _ = std::io::Read::read_to_end(&mut client, &mut replies);
    let Ok(export) = opened else { return false };

    let config = MachineConfig {
        memory: MemoryMap::new(1).expect("it is in range"),
        ..Default::default()
    };
    let memory: Arc<_> = FreshMemory::new(&config).expect("it is small").share();
    let owned = || {
        let mut buffers = Buffers::default();
        buffers.push(
            memory
                .ram()
                .get_slice(GuestAddress(BUFFER), 512)
                .expect("it is RAM"),
        );
        buffers.to_owned(&memory)
    };
    // No server listens there, so the engine never has a second connection.
    let uri = Uri {
        export: String::new(),
        socket: "/dev/null".into(),
    };
    let mut engine = NbdEngine::new(uri, export, Some(Connection::on(client)));
    let operations = [
        Operation::Read {
            offset: 0,
            buffers: owned(),
        },
        Operation::Write {
            offset: 0,
            buffers: owned(),
        },
        Operation::Discard {
            offset: 0,
            length: 512,
        },
        Operation::Flush,
    ];
    (operations.into_iter().enumerate()).for_each(|(tag, operation)| engine.submit(tag, operation));
    let mut completions = Vec::new();
    engine.complete(&mut completions);
    for piece in replies.chunks(256 + bytes.len() % 16) {
        let _ = server.write_all(piece);
        engine.complete(&mut completions);
    }

    let mut tags: Vec<_> = completions.iter().map(|(tag, _)| tag).collect();
    tags.sort();
    assert!(
        tags.is_sorted_by(|one, next| one < next),
        "none is completed twice"
    );
    for beside in [BUFFER - 1, BUFFER + 512] {
        assert_eq!(
            memory.ram().read_obj::<u8>(GuestAddress(beside)).ok(),
            Some(0)
        );
    }
    !tags.is_empty()
}

/// Sound inputs for [`nbd_server`].
pub fn nbd_server_seeds() -> Vec<Vec<u8>> {
    let export = Export::new(1 << 20, Export::SEND_FLUSH | Export::SEND_TRIM);
    let [read, write, trim, flush] =
        [(1, 0), (2, 0), (3, 5), (4, 0)].map(|(cookie, error)| Reply::new(cookie, error));
    let replies = [
        [write, read].as_bytes(),
        &[7; 512],
        [flush, trim].as_bytes(),
    ]
    .concat();
    vec![
        [
            &handshake::GREETING[..],
            &handshake::grant(export),
            &replies,
        ]
        .concat(),
        b"nbd+unix:///a%20b?socket=/c".into(),
    ]
}
