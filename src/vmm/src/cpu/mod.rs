//! The vCPUs: what they claim to be, how they start, and the loop that runs them.

mod model;
mod topology;
mod vcpu;

pub(crate) use model::CpuModel;
pub(crate) use vcpu::{Vcpu, allow_interruption, interrupt_until_finished};
