//! The tree that says where a file's blocks are.

use jumpjack_error::Result;

use super::INLINE;
use crate::blocks::{BLOCK, put};
use crate::tree::Extent;

const LONGEST: u32 = 32_768;
/// Of an extent, an index entry, and the header before them.
const RECORD: usize = 12;

type Record = [u8; RECORD];

/// Gives the top, which lies in the inode. `store` takes each block below that, and says where it is.
pub fn tree(extents: &[Extent], mut store: impl FnMut(&[u8]) -> Result<u32>) -> Result<Vec<u8>> {
    let (mut records, mut depth): (Vec<_>, _) = (extents.iter().flat_map(records).collect(), 0);
    while records.len() > room_in(INLINE) {
        let index = |below: &[Record]| {
            let mut record = [0; RECORD];
            record[..4].copy_from_slice(&below[0][..4]);
            put::<4>(&mut record, 4, store(&node(below, depth, BLOCK))?);
            Ok(record)
        };
        records = (records.chunks(room_in(BLOCK)).map(index)).collect::<Result<_>>()?;
        depth += 1;
    }
    Ok(node(&records, depth, INLINE))
}

fn records(extent: &Extent) -> impl Iterator<Item = Record> {
    (0..extent.blocks).step_by(LONGEST as usize).map(|done| {
        let mut record = [0; RECORD];
        put::<4>(&mut record, 0, extent.offset + done);
        put::<2>(&mut record, 4, LONGEST.min(extent.blocks - done));
        put::<4>(&mut record, 8, extent.first_block + done);
        record
    })
}

fn room_in(size: usize) -> usize {
    size / RECORD - 1
}

fn node(records: &[Record], depth: u16, size: usize) -> Vec<u8> {
    let mut node = vec![0; size];
    put::<2>(&mut node, 0, 0xf30a_u16);
    put::<2>(&mut node, 2, records.len() as u64);
    put::<2>(&mut node, 4, room_in(size) as u64);
    put::<2>(&mut node, 6, depth);
    node[RECORD..][..size_of_val(records)].copy_from_slice(records.as_flattened());
    node
}
