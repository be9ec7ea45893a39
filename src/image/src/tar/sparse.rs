//! The map of a sparse file, in GNU's own form and in its three for pax.

use std::ops::Range;

use jumpjack_error::{Error, Result};

use super::header::{self, Header};
use super::pax::{Records, decimal};
use super::{Reader, unreadable};
use crate::{damaged, too_large};

const MAX_PARTS: usize = 1_000_000;
const GNU_FIELD: usize = 12;

/// Gives the file's length, and the parts of it whose bytes follow in the tar.
pub fn read_map(
    reader: &mut Reader,
    header: &Header,
    records: &Records,
) -> Result<(u64, Vec<Range<u64>>)> {
    let pax_length =
        (records.number("GNU.sparse.size")).or_else(|| records.number("GNU.sparse.realsize"));
    let (length, numbers) = match (header.kind(), pax_length, records.get("GNU.sparse.major")) {
        (b'S', ..) => (header.number(483..495, "size")?, in_gnu(reader, header)?),
        (_, None, _) => (reader.unread, vec![0, reader.unread]),
        (_, Some(length), Some(b"1")) => (length?, before_data(reader)?),
        (_, Some(length), None | Some(b"0")) => (length?, in_records(records)?),
        _ => return Err(malformed()),
    };
    let (mut parts, mut end, mut stored) = (Vec::new(), 0, 0);
    for &[start, size] in numbers.as_chunks().0 {
        let next = start.checked_add(size);
        end = (next.filter(|&next| start >= end && next <= length)).ok_or_else(malformed)?;
        stored += size;
        parts.extend((size > 0).then_some(start..end));
    }
    (stored == reader.unread)
        .then_some((length, parts))
        .ok_or_else(malformed)
}

fn malformed() -> Error {
    damaged("its map of holes is malformed")
}

fn check_count(numbers: &[u64]) -> Result<()> {
    if numbers.len() > 2 * MAX_PARTS {
        let cause = format!("it has more than the limit of {MAX_PARTS} holes");
        return Err(too_large(cause));
    }
    Ok(())
}

/// The header has four parts, and each block after it 21. A byte behind them says if more follow.
fn in_gnu(reader: &mut Reader, header: &Header) -> Result<Vec<u64>> {
    let (mut numbers, mut block, mut fields) = (Vec::new(), header.0, 386..482);
    loop {
        let pairs = block[fields.clone()].chunks(2 * GNU_FIELD);
        for field in (pairs.take_while(|pair| pair[0] != 0)).flat_map(|it| it.chunks(GNU_FIELD)) {
            let number = header::number(field).and_then(|it| it.try_into().ok());
            numbers.push(number.ok_or_else(malformed)?);
        }
        if block[fields.end] == 0 {
            return Ok(numbers);
        }
        check_count(&numbers)?;
        let next = reader.block()?.ok_or_else(|| unreadable("it is cut"))?;
        (block, fields) = (next.0, 0..504);
    }
}

/// Version 0.1 has one list, and 0.0 a record for each number.
fn in_records(records: &Records) -> Result<Vec<u64>> {
    let keys = ["map", "offset", "numbytes"].map(|key| format!("GNU.sparse.{key}").into_bytes());
    (records.0.iter())
        .filter(|(key, value)| keys.contains(key) && !value.is_empty())
        .flat_map(|(_, value)| value.split(|&byte| byte == b','))
        .map(|digits| decimal(digits).ok_or_else(malformed))
        .collect()
}

/// Version 1.0 has a line for the count and for each number, in blocks that count as the file's.
fn before_data(reader: &mut Reader) -> Result<Vec<u64>> {
    let (mut numbers, mut digits) = (Vec::<u64>::new(), Vec::new());
    loop {
        reader.unread = (reader.unread.checked_sub(header::SIZE as u64)).ok_or_else(malformed)?;
        for byte in reader.block()?.ok_or_else(|| unreadable("it is cut"))?.0 {
            if byte != b'\n' && digits.len() <= 20 {
                digits.push(byte);
                continue;
            }
            numbers.push(decimal(&std::mem::take(&mut digits)).ok_or_else(malformed)?);
            if numbers.len() as u64 > numbers[0].saturating_mul(2) {
                return Ok(numbers.split_off(1));
            }
        }
        check_count(&numbers)?;
    }
}
