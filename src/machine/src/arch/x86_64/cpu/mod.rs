//! The vCPUs: what they claim to be, how they start, the loop that runs them, and their saved state.

mod amx;
#[cfg(test)]
mod hosts;
mod leaves;
mod model;
mod msrs;
mod offer;
mod state;
mod template;
mod topology;
mod tsc;
mod vcpu;
mod xsave;

pub(crate) use amx::request_amx;
pub(crate) use model::CpuModel;
pub(crate) use offer::{Offer, host_is_amd};
pub(crate) use state::{restore_vcpus, save_vcpu};
pub use template::{BitChange, CpuTemplate, LeafChange};
pub(crate) use vcpu::{Counters, Vcpu};
