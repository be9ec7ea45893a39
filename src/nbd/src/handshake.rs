//! The fixed newstyle handshake, in which a client chooses an export.

use std::io::{self, Read, Write};

use jumpjack_error::{Error, ErrorKind, Result};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Export, Lease};

/// What a server sends first: two magic numbers, and the flag for fixed newstyle.
pub const GREETING: &[u8; 18] = b"NBDMAGICIHAVEOPT\0\x01";
const FIXED_NEWSTYLE: u8 = 1;
const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_EXPORT_NAME: u32 = 1;
const OPTION_ABORT: u32 = 2;
const OPTION_LIST: u32 = 3;
const OPTION_INFO: u32 = 6;
const OPTION_GO: u32 = 7;

const REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const ACK: u32 = 1;
const SERVER: u32 = 2;
const INFO: u32 = 3;
const ERROR: u32 = 1 << 31;
const ERROR_UNSUPPORTED: u32 = ERROR | 1;
const ERROR_INVALID: u32 = ERROR | 3;
const ERROR_TLS_REQUIRED: u32 = ERROR | 5;
const ERROR_UNKNOWN_EXPORT: u32 = ERROR | 6;
const INFO_EXPORT: [u8; 2] = [0, 0];
/// The protocol has not assigned it.
const INFO_LEASE: [u8; 2] = *b"jj";

/// A string has at most 4096 bytes, and a server has a few kinds of information.
const MAX_REPLY_SIZE: u32 = 8192;
const MAX_REPLIES: usize = 64;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct OptionReply {
    magic: U64,
    option: U32,
    kind: U32,
    length: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct OptionRequest {
    magic: [u8; 8],
    option: U32,
    length: U32,
}

/// All that a client sends, after the greeting, to choose the export `name` and ask for a lease.
pub fn choose(name: &str) -> Vec<u8> {
    choose_asking(name, &[INFO_LEASE])
}

fn choose_asking(name: &str, asked: &[[u8; 2]]) -> Vec<u8> {
    let length = u32::try_from(name.len()).expect("a URI's export name is short");
    let count = u16::try_from(asked.len()).expect("they are few");
    [
        U32::new(FIXED_NEWSTYLE.into()).as_bytes(),
        OPTION_MAGIC,
        [OPTION_GO, length + 6 + 2 * u32::from(count), length]
            .map(U32::new)
            .as_bytes(),
        name.as_bytes(),
        // It asks for no block sizes, so the server must take any whole sectors, up to 32 MiB.
        U16::new(count).as_bytes(),
        asked.as_bytes(),
    ]
    .concat()
}

/// All that a server sends to grant that choice.
pub fn grant(export: Export) -> Vec<u8> {
    describe(OPTION_GO, export)
}

fn describe(option: u32, export: Export) -> Vec<u8> {
    let info = [&INFO_EXPORT, export.as_bytes()].concat();
    [reply_to(option, INFO, &info), reply_to(option, ACK, &[])].concat()
}

fn reply_to(option: u32, kind: u32, data: &[u8]) -> Vec<u8> {
    let header = OptionReply {
        magic: REPLY_MAGIC.into(),
        option: option.into(),
        kind: kind.into(),
        length: u32::try_from(data.len()).expect("it is short").into(),
    };
    [header.as_bytes(), data].concat()
}

/// The side of a server whose one export has the empty name. Says whether the client has chosen that.
/// `lease` is called if it asks for one.
pub fn accept(
    mut client: impl Read + Write,
    export: Export,
    mut lease: impl FnMut() -> io::Result<Option<Lease>>,
) -> io::Result<bool> {
    client.write_all(GREETING)?;
    if U32::read_from_io(&mut client)? > u32::from(FIXED_NEWSTYLE) {
        return Ok(false);
    }
    for _ in 0..MAX_REPLIES {
        let request = OptionRequest::read_from_io(&mut client)?;
        let (option, length) = (request.option.get(), request.length.get());
        if &request.magic != OPTION_MAGIC || length > MAX_REPLY_SIZE {
            break;
        }
        let mut data = vec![0; length as usize];
        client.read_exact(&mut data)?;
        let reply = |kind, data: &[u8]| reply_to(option, kind, data);
        let (answer, outcome) = match (option, &data[..]) {
            (OPTION_EXPORT_NAME, []) => ([export.as_bytes(), &[0; 124]].concat(), Some(true)),
            (OPTION_EXPORT_NAME, _) => break,
            (OPTION_ABORT, _) => (reply(ACK, &[]), Some(false)),
            (OPTION_LIST, []) => ([reply(SERVER, &[0; 4]), reply(ACK, &[])].concat(), None),
            (OPTION_GO, [0, 0, 0, 0, _, _, asked @ ..])
                if asked.as_chunks().0.contains(&INFO_LEASE) =>
            {
                let info = lease()?.map(|it| reply(INFO, &[&INFO_LEASE, it.as_bytes()].concat()));
                (
                    [info.unwrap_or_default(), grant(export)].concat(),
                    Some(true),
                )
            }
            (OPTION_INFO | OPTION_GO, [0, 0, 0, 0, _, _, ..]) => (
                describe(option, export),
                (option == OPTION_GO).then_some(true),
            ),
            (OPTION_INFO | OPTION_GO, [_, _, _, _, _, _, ..]) => (
                reply(ERROR_UNKNOWN_EXPORT, b"its one export has the empty name"),
                None,
            ),
            (OPTION_LIST | OPTION_INFO | OPTION_GO, _) => (reply(ERROR_INVALID, &[]), None),
            _ => (reply(ERROR_UNSUPPORTED, &[]), None),
        };
        client.write_all(&answer)?;
        if let Some(is_chosen) = outcome {
            return Ok(is_chosen);
        }
    }
    Ok(false)
}

/// The client's side. It reads nothing past the handshake.
pub fn open(server: impl Read + Write, name: &str) -> Result<Export> {
    exchange(server, name, &choose_asking(name, &[])).map(|it| it.0)
}

/// As [`open`], with a lease if the server has those.
pub fn open_leased(server: impl Read + Write, name: &str) -> Result<(Export, Option<Lease>)> {
    exchange(server, name, &choose(name))
}

fn exchange(
    mut server: impl Read + Write,
    name: &str,
    choice: &[u8],
) -> Result<(Export, Option<Lease>)> {
    let mut greeting = [0; GREETING.len()];
    server.read_exact(&mut greeting).map_err(hung_up)?;
    if greeting[..16] != GREETING[..16] || greeting[17] & FIXED_NEWSTYLE == 0 {
        return Err(not_nbd());
    }
    server.write_all(choice)?;
    let (mut export, mut lease) = (None, None);
    for _ in 0..MAX_REPLIES {
        let header = OptionReply::read_from_io(&mut server).map_err(hung_up)?;
        let length = header.length.get();
        if header.magic != REPLY_MAGIC || header.option != OPTION_GO || length > MAX_REPLY_SIZE {
            break;
        }
        let mut data = vec![0; length as usize];
        server.read_exact(&mut data).map_err(hung_up)?;
        match (header.kind.get(), data.split_first_chunk()) {
            (INFO, Some((&INFO_EXPORT, fields))) => export = Export::read_from_bytes(fields).ok(),
            (INFO, Some((&INFO_LEASE, fields))) => {
                lease = Some(Lease::read_from_bytes(fields).map_err(|_| not_nbd())?);
            }
            (INFO, _) => {}
            (ACK, _) => return export.map(|it| (it, lease)).ok_or_else(not_nbd),
            (kind @ ERROR.., _) => return Err(refusal(kind, name, &data)),
            _ => break,
        }
    }
    Err(not_nbd())
}

fn hung_up(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::new("the server hung up during the handshake")
            .with_kind(ErrorKind::Unavailable)
            .help("see the server's log"),
        _ => error.into(),
    }
}

fn not_nbd() -> Error {
    Error::new("the server does not speak fixed newstyle NBD")
        .with_kind(ErrorKind::Unsupported)
        .help("give the socket of an NBD server, such as qemu-nbd")
}

fn refusal(reply: u32, name: &str, message: &[u8]) -> Error {
    let (kind, help) = match reply {
        ERROR_UNKNOWN_EXPORT => (
            ErrorKind::NotFound,
            "`qemu-nbd --list --socket PATH` shows the names that it has",
        ),
        ERROR_TLS_REQUIRED => (
            ErrorKind::Unsupported,
            "serve it without TLS, on a socket that only the monitor can reach",
        ),
        ERROR_UNSUPPORTED => (ErrorKind::Unsupported, "use a server that knows NBD_OPT_GO"),
        _ => (ErrorKind::Other, "see the server's log"),
    };
    let message = String::from_utf8_lossy(message);
    let error = Error::new(format!(
        "the server refuses the export \"{name}\": {message}"
    ));
    error.with_kind(kind).help(help)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn reply(kind: u32, data: &[u8]) -> Vec<u8> {
        reply_to(OPTION_GO, kind, data)
    }

    #[test]
    fn our_server_grants_only_the_empty_name() {
        let export = Export::new(4096, Export::READ_ONLY);
        let (client, server) = UnixStream::pair().unwrap();
        let accepted = std::thread::spawn(move || accept(server, export, || Ok(None)).unwrap());
        assert_eq!(open(&client, ""), Ok(export));
        assert!(accepted.join().unwrap());
        let (client, server) = UnixStream::pair().unwrap();
        std::thread::spawn(move || accept(server, export, || Ok(None)));
        assert_eq!(
            open(&client, "other").unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }

    /// Also gives what the client has left unread.
    fn open_after(answer: &[u8]) -> (Result<Export>, Vec<u8>) {
        let (mut client, mut server) = UnixStream::pair().unwrap();
        server.write_all(answer).unwrap();
        server.shutdown(std::net::Shutdown::Write).unwrap();
        let (opened, mut rest) = (open(&mut client, "disk"), Vec::new());
        client.read_to_end(&mut rest).unwrap();
        (opened, rest)
    }

    #[test]
    fn information_that_was_not_asked_for_is_passed_over() {
        let export = Export::new(1 << 40, Export::SEND_TRIM);
        let answer = [
            &GREETING[..],
            &reply(INFO, b"\0\x02about"),
            &grant(export),
            b"next",
        ];
        assert_eq!(open_after(&answer.concat()), (Ok(export), b"next".to_vec()));
    }

    #[test]
    fn a_server_that_is_wrong_or_endless_gets_an_error_of_its_kind() {
        let greeted = |rest: Vec<u8>| [&GREETING[..], &rest].concat();
        for (answer, kind) in [
            (
                b"HTTP/1.1 400 Bad Request\r\n".to_vec(),
                ErrorKind::Unsupported,
            ),
            (greeted(vec![]), ErrorKind::Unavailable),
            (greeted(reply(ACK, &[])), ErrorKind::Unsupported),
            (greeted(reply(INFO, &[1; 9000])), ErrorKind::Unsupported),
            (
                greeted(reply(INFO, &[1; 2]).repeat(100)),
                ErrorKind::Unsupported,
            ),
            (
                greeted(reply(ERROR_UNKNOWN_EXPORT, b"no")),
                ErrorKind::NotFound,
            ),
        ] {
            assert_eq!(open_after(&answer).0.unwrap_err().kind(), kind);
        }
    }
}
