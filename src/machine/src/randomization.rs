//! What may be told of a guest's layout. It holds no seed and no address.

use std::time::Duration;

use jumpjack_rando::Mode;
use serde::{Deserialize, Serialize};

use crate::arch::boot::Loaded;
use crate::snapshot::schema;

/// How a guest's kernel was randomized.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Randomization {
    /// The mode in force.
    pub mode: Mode,
    /// Nothing for a bzImage, whose own loader chooses the layout.
    pub entropy_bits: Option<EntropyBits>,
    /// How long it took to read, place and patch the kernel.
    pub load_time: Duration,
    /// Equal for two guests just if their functions have the same addresses. Under `fgkaslr` only.
    pub fingerprint: Option<[u8; 16]>,
}

/// The bits in each of the choices that make a layout.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EntropyBits {
    /// In the virtual slide.
    pub virtual_base: f64,
    /// In the physical base.
    pub physical_base: f64,
    /// In the order of functions.
    pub function_order: f64,
}

impl Randomization {
    pub(crate) fn of(loaded: &Loaded, load_time: Duration) -> Self {
        let layout = loaded.layout.as_ref();
        // Adding 0 turns the -0 of an empty sum into 0.
        let rounded = |bits: f64| (bits * 100.0).round() / 100.0 + 0.0;
        Self {
            mode: loaded.mode,
            entropy_bits: layout.map(|(_, entropy)| EntropyBits {
                virtual_base: rounded(entropy.slide_bits()),
                physical_base: rounded(entropy.physical_bits()),
                function_order: rounded(entropy.order_bits()),
            }),
            load_time,
            fingerprint: layout.and_then(|(layout, _)| layout.fingerprint()),
        }
    }

    pub(crate) fn save(&self) -> schema::Randomization {
        schema::Randomization {
            mode: match self.mode {
                Mode::None => schema::Mode::None,
                Mode::Kaslr => schema::Mode::Kaslr,
                Mode::Fgkaslr => schema::Mode::Fgkaslr,
            },
            entropy_bits: self.entropy_bits.map(|bits| schema::EntropyBits {
                virtual_base: bits.virtual_base,
                physical_base: bits.physical_base,
                function_order: bits.function_order,
            }),
            load_time: self.load_time,
            fingerprint: self.fingerprint,
        }
    }

    pub(crate) fn restore(saved: &schema::Randomization) -> Self {
        Self {
            mode: match saved.mode {
                schema::Mode::None => Mode::None,
                schema::Mode::Kaslr => Mode::Kaslr,
                schema::Mode::Fgkaslr => Mode::Fgkaslr,
            },
            entropy_bits: saved.entropy_bits.map(|bits| EntropyBits {
                virtual_base: bits.virtual_base,
                physical_base: bits.physical_base,
                function_order: bits.function_order,
            }),
            load_time: saved.load_time,
            fingerprint: saved.fingerprint,
        }
    }
}
