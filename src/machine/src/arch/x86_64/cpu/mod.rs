//! The vCPUs: what they claim to be, how they start, the loop that runs them, and their saved state.

mod amx;
mod features;
#[cfg(test)]
mod hosts;
mod leaves;
mod model;
mod msrs;
mod offer;
mod state;
mod static_template;
mod template;
mod topology;
mod tsc;
mod vcpu;
mod xsave;

pub(crate) use amx::request_amx;
pub(crate) use model::CpuModel;
pub(crate) use offer::{Offer, host_is_amd};
pub(crate) use state::{restore_vcpus, save_vcpu};
pub use static_template::StaticTemplate;
pub use template::{BitChange, CpuTemplate, LeafChange};
pub(crate) use vcpu::{Counters, Vcpu};
