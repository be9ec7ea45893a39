//! Shuffling functions at boot, from a plan that `prepare` worked out.
//!
//! The text is cut into *units*, most of them one function. Each unit moves by some distance, and
//! everything else follows from those distances with no searching or sorting.

mod apply;
mod order;
mod plan;
mod scatter;

pub(crate) use apply::*;
pub(crate) use order::Order;
pub(crate) use plan::*;
pub(crate) use scatter::{Scatter, Scratch};
