//! Writing a disk or a kernel as a store's files: its tree, its compressed blocks and their index.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Result};
use jumpjack_image::{Progress, is_zero};

use crate::Part;
use crate::index::{Packed, RECORD};
use crate::manifest::Contents;
use crate::start_up::{self, StartUp};
use crate::tree::{self, BLOCK, Block, FAN_OUT, Hash, OF_ZEROS, Shape};

/// The leaves that a thread takes at once: 8 MiB of data.
const SHARE: usize = 16;
const CANNOT_WRITE: &str = "cannot write to the store";

pub fn pack(
    part: Part,
    source: &InputFile,
    folder: &Path,
    progress: &Progress,
) -> Result<Contents> {
    let size = source.size();
    part.check_size(size)?;
    progress.begin(format!("compressing the {}", part.name()), Some(size));
    let shape = Shape::of(size);
    let create = |extension| File::create_new(folder.join(part.name()).with_extension(extension));
    let mut writer = Writer {
        tree: create("tree")?,
        index: BufWriter::new(create("index")?),
        blocks: BufWriter::new(create("blocks")?),
        offset: 0,
        hashes: Vec::new(),
        shape: &shape,
    };
    let leaves: Vec<_> = (0..shape.blocks()).step_by(FAN_OUT as usize).collect();
    let threads = thread::available_parallelism().map_or(1, usize::from);
    for round in leaves.chunks(SHARE * threads) {
        let pack_share = |share: &[u32]| {
            share
                .iter()
                .map(|&it| pack_leaf(source, it))
                .collect::<Vec<_>>()
        };
        let packed: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = round
                .chunks(SHARE)
                .map(|it| scope.spawn(move || pack_share(it)))
                .collect();
            threads
                .into_iter()
                .flat_map(|it| it.join().expect("it does not panic"))
                .collect()
        });
        for leaf in packed {
            let (node, packed) = leaf?;
            writer.add_leaf(&node, &packed).context(|| CANNOT_WRITE)?;
            progress.advance(packed.lengths.len() / 2 * BLOCK);
        }
    }
    let root_hash = writer.finish().context(|| CANNOT_WRITE)?;
    Ok(Contents { size, root_hash })
}

/// The last block is padded with zeros.
fn read_blocks(source: &InputFile, first: u32, most: u32) -> Result<Vec<Block>> {
    let offset = tree::bytes(first);
    let length =
        usize::try_from(tree::bytes(most).min(source.size() - offset)).expect("they are few");
    let mut blocks = vec![[0; BLOCK]; length.div_ceil(BLOCK)];
    source.read_at(&mut blocks.as_flattened_mut()[..length], offset)?;
    Ok(blocks)
}

fn pack_leaf(source: &InputFile, first: u32) -> Result<(Block, Packed)> {
    let (mut hashes, mut packed) = (Vec::new(), Packed::new());
    for block in &read_blocks(source, first, FAN_OUT)? {
        let block = Some(block).filter(|it| !is_zero(*it));
        hashes.push(block.map_or(*OF_ZEROS, tree::hash));
        packed.push(block);
    }
    Ok((node_of(&hashes), packed))
}

fn node_of(hashes: &[Hash]) -> Block {
    let mut node = [0; BLOCK];
    node[..size_of_val(hashes)].copy_from_slice(hashes.as_flattened());
    node
}

struct Writer<'a> {
    tree: File,
    index: BufWriter<File>,
    blocks: BufWriter<File>,
    offset: u64,
    /// Those of the level that is being written.
    hashes: Vec<Hash>,
    shape: &'a Shape,
}

impl Writer<'_> {
    fn add_leaf(&mut self, node: &Block, packed: &Packed) -> io::Result<()> {
        let mut record = [&self.offset.to_le_bytes()[..], &packed.lengths].concat();
        record.resize(RECORD, 0);
        self.index.write_all(&record)?;
        self.blocks.write_all(&packed.bytes)?;
        self.offset += packed.bytes.len() as u64;
        self.add_node(1, node)
    }

    fn add_node(&mut self, level: usize, node: &Block) -> io::Result<()> {
        let start = self.shape.offset_in_file(self.shape.levels()[level].start);
        self.tree
            .write_all_at(node, start + (self.hashes.len() * BLOCK) as u64)?;
        self.hashes.push(tree::hash(node));
        Ok(())
    }

    /// Gives the root hash.
    fn finish(mut self) -> io::Result<Hash> {
        for level in 2..self.shape.levels().len() {
            let below = std::mem::take(&mut self.hashes);
            below
                .chunks(FAN_OUT as usize)
                .try_for_each(|it| self.add_node(level, &node_of(it)))?;
        }
        self.tree
            .write_all_at(&self.shape.superblock(&self.hashes[0]), 0)?;
        for file in [
            self.tree,
            self.index.into_inner()?,
            self.blocks.into_inner()?,
        ] {
            file.sync_all()?;
        }
        Ok(self.hashes[0])
    }
}

/// For a disk that has been packed into `folder`.
pub fn pack_start_up(blocks: Vec<u32>, disk: &InputFile, folder: &Path) -> Result<()> {
    let (stem, shape) = (folder.join(Part::Disk.name()), Shape::of(disk.size()));
    let (set, tree) = (
        StartUp::of(blocks, &shape),
        InputFile::open(stem.with_extension("tree"))?,
    );
    let mut nodes = vec![[0; BLOCK]; set.nodes.len()];
    for (node, &position) in nodes.iter_mut().zip(&set.nodes) {
        tree.read_at(node, shape.offset_in_file(position))?;
    }
    let (mut packed, mut seen) = (Packed::new(), HashSet::from([*OF_ZEROS]));
    for &position in &set.blocks {
        packed.push(
            read_blocks(disk, position, 1)?
                .first()
                .filter(|it| seen.insert(tree::hash(it))),
        );
    }
    let write = || {
        let mut file = File::create_new(stem.with_extension(start_up::EXTENSION))?;
        [nodes.as_flattened(), &packed.lengths, &packed.bytes]
            .iter()
            .try_for_each(|it| file.write_all(it))?;
        file.sync_all()
    };
    write().context(|| CANNOT_WRITE)
}
