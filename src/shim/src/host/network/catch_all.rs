//! Has one listener take the TCP connections to every port of a network namespace.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// The commands of bpf(2).
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;

const MAP_TYPE_SOCKMAP: u64 = 15;
const PROG_TYPE_SK_LOOKUP: u64 = 30;
const ATTACH_SK_LOOKUP: u64 = 36;

/// An opcode, the destination and source registers, an offset and a number.
fn instruction(code: u8, to: u8, from: u8, offset: i16, number: i32) -> u64 {
    let low =
        u64::from(code) | u64::from(to | from << 4) << 8 | u64::from(offset.cast_unsigned()) << 16;
    pair(low, number.cast_unsigned().into())
}

/// Two fields of 32 bits.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

/// It offers the map's one socket for every lookup. Linux passes that over for all but TCP on IPv4.
fn program(map: i32) -> Vec<u64> {
    let copy = |to, from| instruction(0xbf, to, from, 0, 0);
    let set = |to, number| instruction(0xb7, to, 0, 0, number);
    let call = |helper| instruction(0x85, 0, 0, 0, helper);
    let (map_lookup_elem, sk_release, sk_assign, sk_pass) = (1, 86, 124, 1);
    // r7 = map[0], by a key on the stack; r6 keeps the context.
    let look_up = [
        copy(6, 1),
        instruction(0x62, 10, 0, -4, 0),
        instruction(0x18, 1, 1, 0, map),
        0,
        copy(2, 10),
        instruction(0x07, 2, 0, 0, -4),
        call(map_lookup_elem),
        copy(7, 0),
    ];
    let assign = [
        copy(1, 6),
        copy(2, 7),
        set(3, 0),
        call(sk_assign),
        copy(1, 7),
        call(sk_release),
    ];
    let skip_if_none = instruction(0x15, 7, 0, 6, 0);
    let exit = [set(0, sk_pass), instruction(0x95, 0, 0, 0, 0)];
    [&look_up[..], &[skip_if_none], &assign, &exit].concat()
}

/// # Safety
/// Each address among the `attributes` must lead to what `command` reads there.
unsafe fn bpf(command: i32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: the call reads the attributes, and the caller vouches for the rest.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => result.try_into().map_err(io::Error::other),
    }
}

/// It holds until the descriptor is closed.
pub fn attach(listener: &TcpListener, namespace: &File) -> io::Result<OwnedFd> {
    fn number(file: &impl AsRawFd) -> u64 {
        file.as_raw_fd().cast_unsigned().into()
    }
    let (key, value, licence) = (0_u32, number(listener), c"Apache-2.0");
    // SAFETY: the addresses are of the values above and of the program, which outlive each call, and
    // each command but the update gives a new descriptor.
    unsafe {
        let map = OwnedFd::from_raw_fd(bpf(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?);
        bpf(
            MAP_UPDATE_ELEM,
            &[number(&map), &raw const key as u64, &raw const value as u64],
        )?;
        let code = program(map.as_raw_fd());
        let (kind, attach_type) = (
            pair(PROG_TYPE_SK_LOOKUP, code.len() as u64),
            pair(0, ATTACH_SK_LOOKUP),
        );
        let load = [
            kind,
            code.as_ptr() as u64,
            licence.as_ptr() as u64,
            0,
            0,
            0,
            0,
            0,
            attach_type,
        ];
        let loaded = OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?);
        let link = bpf(
            LINK_CREATE,
            &[pair(number(&loaded), number(namespace)), ATTACH_SK_LOOKUP],
        )?;
        Ok(OwnedFd::from_raw_fd(link))
    }
}
