//! The setup header of a bzImage, as the x86 boot protocol describes it.

use std::ops::Range;

use crate::InputFile;
use crate::bytes::{u16_at, u32_at};
use crate::error::{ErrorKind, Result, damaged};
use crate::file::KernelFile;
use crate::file::Source;

const SETUP_SECTORS: usize = 0x1f1;
const SYSTEM_PARAGRAPHS: usize = 0x1f4;
const VERSION: usize = 0x206;
const EXTRA_LOAD_FLAGS: usize = 0x236;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
/// The first protocol that says whether there is a 64-bit entry.
const VERSION_2_12: u16 = 0x20c;
const HAS_64_BIT_ENTRY: u16 = 1;
const MAX_LOADER: u64 = 1 << 20;

/// A whole bzImage with a 64-bit entry.
#[derive(Debug, Clone)]
pub struct BzImage {
    body: u64,
    payload: Range<u64>,
    randomizes_itself: bool,
}

impl BzImage {
    /// Checks the header against the file.
    pub fn read(file: &InputFile) -> Result<Self> {
        Self::parse(file).map_err(|error| file.blame(error))
    }

    /// Where the part that is loaded begins in the file, after the real-mode code.
    pub fn body(&self) -> u64 {
        self.body
    }

    /// Where the packed kernel lies in the file.
    pub fn payload(&self) -> Range<u64> {
        self.payload.clone()
    }

    /// Whether its loader was built with `CONFIG_RANDOMIZE_BASE`.
    pub fn randomizes_itself(&self) -> bool {
        self.randomizes_itself
    }

    fn parse(file: &InputFile) -> Result<Self> {
        let header = file.read(0, 1024)?;
        let half = |at| u16_at(&header, at).unwrap_or_default();
        let word = |at| u64::from(u32_at(&header, at).unwrap_or_default());

        let version = half(VERSION);
        if version < VERSION_2_12 {
            return Err(ErrorKind::OldBootProtocol(format!(
                "{}.{:02}",
                version >> 8,
                version & 0xff
            ))
            .into());
        }
        if half(EXTRA_LOAD_FLAGS) & HAS_64_BIT_ENTRY == 0 {
            return Err(ErrorKind::ForeignArchitecture("32-bit x86".into()).into());
        }
        let setup_sectors = match header[SETUP_SECTORS] {
            0 => 4,
            count => u64::from(count),
        };
        let body = (setup_sectors + 1) * 512;
        // The size is rounded up to whole paragraphs, and the file need not be.
        file.require(body, (word(SYSTEM_PARAGRAPHS) * 16).saturating_sub(15))?;
        let payload =
            body + word(PAYLOAD_OFFSET)..body + word(PAYLOAD_OFFSET) + word(PAYLOAD_LENGTH);
        if payload.end > file.size() {
            return Err(damaged("its packed kernel lies outside the file"));
        }
        // The header has no flag for this, but the loader's messages follow the payload.
        let loader = file.read(payload.end, (file.size() - payload.end).min(MAX_LOADER))?;
        let randomizes_itself = loader
            .split(|&byte| byte == b'K')
            .any(|rest| rest.starts_with(b"ASLR disabled"));
        Ok(Self {
            body,
            payload,
            randomizes_itself,
        })
    }
}
