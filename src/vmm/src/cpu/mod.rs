//! The vCPUs: what they claim to be, how they start, the loop that runs them, and their saved state.

mod model;
mod state;
mod template;
mod topology;
mod vcpu;

pub(crate) use model::CpuModel;
pub(crate) use state::VcpuState;
pub use template::{BitChange, CpuTemplate, LeafChange};
pub(crate) use vcpu::{Counters, Vcpu, allow_interruption, interrupt};
