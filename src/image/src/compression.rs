//! The ways that a tar is compressed, told by content.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const XZ: &[u8] = b"\xfd7zXZ\0";
const MAX_XZ_DICTIONARY_KIB: u32 = 256 << 10;

/// Its magic is letters, with which a tar's first name could begin too.
fn is_bzip2(start: &[u8]) -> bool {
    start.starts_with(b"BZh") && start.get(4..10) == Some(b"1AY&SY")
}

/// pzstd begins with a frame that is to be skipped.
fn is_zstd(start: &[u8]) -> bool {
    start.starts_with(ZSTD) || matches!(start, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

pub fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || start.starts_with(XZ) || is_zstd(start) || is_bzip2(start)
}

/// The same bytes, decompressed if they are in gzip, zstd, xz or bzip2.
pub fn unpacked<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    packed.by_ref().take(10).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(128 << 10, io::Cursor::new(start.clone()).chain(packed));
    Ok(if start.starts_with(GZIP) {
        Box::new(flate2::bufread::MultiGzDecoder::new(whole))
    } else if is_zstd(&start) {
        Box::new(ZstdFrames {
            source: whole,
            frame: FrameDecoder::new(),
        })
    } else if start.starts_with(XZ) {
        Box::new(lzma_rust2::XzReader::new_mem_limit(
            whole,
            true,
            MAX_XZ_DICTIONARY_KIB,
        ))
    } else if is_bzip2(&start) {
        Box::new(bzip2::bufread::MultiBzDecoder::new(whole))
    } else {
        Box::new(whole)
    })
}

/// The crate's own reader stops after one frame, and Podman writes one for each file.
struct ZstdFrames<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let step = BlockDecodingStrategy::UptoBlocks(1);
                self.frame
                    .decode_blocks(&mut self.source, step)
                    .map_err(io::Error::other)?;
                continue;
            }
            let stored = self.frame.get_checksum_from_data();
            if stored.is_some() && stored != self.frame.get_calculated_checksum() {
                return Err(io::Error::other("its zstd checksum is wrong"));
            }
            if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match self.frame.reset(&mut self.source) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    self.frame = FrameDecoder::new();
                    io::copy(
                        &mut self.source.by_ref().take(length.into()),
                        &mut io::sink(),
                    )?;
                }
                result => result.map_err(io::Error::other)?,
            }
        }
        self.frame.read(buffer)
    }
}
