//! Shuffling functions at boot, from a plan that `prepare` worked out.
//!
//! The text is cut into *units*, most of them one function. Each unit moves by some distance, and
//! everything else follows from those distances with no searching or sorting.

mod apply;
mod order;
mod part;
mod plan;
mod rows;
mod symbols;
mod text;

pub(crate) use apply::{Rebuilt, Shuffle};
pub(crate) use order::Order;
pub(crate) use part::{Part, Patched};
pub(crate) use plan::*;
pub(crate) use rows::Sorted;
#[cfg(feature = "prepare")]
pub(crate) use {symbols::name_record_size, text::TRAP};
