//! Requests that are nearly right, so that the fuzzer gets past each device's first checks.

use arbitrary::{Result, Unstructured};
use zerocopy::IntoBytes;

use super::{Kind, LENGTHS};

pub(super) const MMDS: [u8; 4] = [169, 254, 77, 2];
pub(super) const SERVICE_PORT: u32 = 52;
const GUEST: [u8; 4] = [10, 0, 0, 2];
const HTTP: [&[u8]; 3] = [
    b"GET /a/b HTTP/1.1\r\nAccept: application/json\r\n\r\n",
    b"PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 5\r\n\r\n",
    b"GET /a HTTP/1.0\r\nX-metadata-token: ",
];

pub(super) fn plausible(kind: Kind, input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut request = match kind {
        Kind::Block | Kind::Uring => {
            let header = [
                input.int_in_range(0..=13)?,
                *input.choose(&[0_u64, 1, 15, 16, 1 << 55, u64::MAX])?,
            ];
            [header.as_bytes(), &filler(input)?].concat()
        }
        Kind::Net => frame(input)?,
        Kind::Vsock => packet(input)?,
        Kind::Entropy => filler(input)?,
        Kind::Pmem => vec![0; *input.choose(&[3, 4, 5])?],
        Kind::Memory => {
            let address = (4 << 30) + (*input.choose(&[0_u64, 1, 63, 64, 127, 128])? << 21);
            let blocks = *input.choose(&[0, 1, 2, 64, 128, 0xffff])?;
            [input.int_in_range(0..=4)?, address, blocks]
                .as_bytes()
                .to_vec()
        }
        Kind::Balloon => {
            let page =
                |_| Ok(input.choose(&[0, 255, 16_383, u32::MAX - 3])? + input.int_in_range(0..=3)?);
            (0..5)
                .map(page)
                .collect::<Result<Vec<u32>>>()?
                .as_bytes()
                .to_vec()
        }
    };
    while !request.is_empty() && input.ratio(1, 4)? && !input.is_empty() {
        let at = input.choose_index(request.len())?;
        request[at] = input.arbitrary()?;
    }
    Ok(request)
}

fn filler(input: &mut Unstructured) -> Result<Vec<u8>> {
    Ok(vec![1; *input.choose(&LENGTHS)?])
}

fn packet(input: &mut Unstructured) -> Result<Vec<u8>> {
    let payload = if input.arbitrary()? {
        filler(input)?
    } else {
        Vec::new()
    };
    let credits = [0, 1, 4096, 1 << 31, u32::MAX];
    let fields = [
        input.int_in_range(1..=2)?,
        *input.choose(&[SERVICE_PORT, 1 << 30, 1 << 30 | 1, 53])?,
        payload.len().try_into().expect("it is short"),
        1 | input.int_in_range(0..=8)? << 16,
        input.int_in_range(0..=4)?,
        *input.choose(&credits)?,
        *input.choose(&credits)?,
    ];
    Ok([[3_u64, 2].as_bytes(), fields.as_bytes(), &payload].concat())
}

/// A virtio header and an Ethernet frame, mostly for the metadata service.
fn frame(input: &mut Unstructured) -> Result<Vec<u8>> {
    let start = [
        &[0; 12][..],
        &[6, 1, 0x23, 0x45, 0x67, 1],
        &[6, 0, 0, 0, 0, 2],
    ]
    .concat();
    let rest = match input.int_in_range(0..=3)? {
        0 => filler(input)?,
        1 => [
            &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1, 6, 0, 0, 0, 0, 2][..],
            &GUEST,
            &[0; 6],
            &MMDS,
        ]
        .concat(),
        _ => [&[8, 0][..], &segment(input)?].concat(),
    };
    Ok([start, rest].concat())
}

/// TCP in an IP packet whose checksum is right.
fn segment(input: &mut Unstructured) -> Result<Vec<u8>> {
    let payload = match input.int_in_range(0..=3)? {
        0 => Vec::new(),
        _ => [
            input.choose(&HTTP)?,
            &input.arbitrary::<[u8; 4]>()?[..input.int_in_range(0..=4)?],
        ]
        .concat(),
    };
    let length = u16::try_from(40 + payload.len()).expect("it is short");
    let mut ip = [
        &[0x45, 0][..],
        &length.to_be_bytes(),
        &[0, 0, 0x40, 0, 64, 6, 0, 0],
        &GUEST,
        &MMDS,
    ]
    .concat();
    let sum: u32 = ip
        .as_chunks()
        .0
        .iter()
        .map(|&pair| u32::from(u16::from_be_bytes(pair)))
        .sum();
    ip[10..12].copy_from_slice(&(!(sum % 0xffff)).to_be_bytes()[2..]);
    let sequence: u32 = if input.ratio(3, 4)? {
        input.int_in_range(0..=1)?
    } else {
        input.arbitrary()?
    };
    let flags = *input.choose(&[0x02, 0x10, 0x18, 0x11, 0x04, 0xff])?;
    let tcp = [
        &[4, input.int_in_range(0..=40)?, 0, 80][..],
        &sequence.to_be_bytes(),
        &input.arbitrary::<[u8; 4]>()?,
        &[0x50, flags, input.arbitrary()?, 0, 0, 0, 0, 0],
    ];
    Ok([ip, tcp.concat(), payload].concat())
}
