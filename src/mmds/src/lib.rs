//! The metadata service (MMDS): JSON that the host writes, and that a guest reads over HTTP.
//!
//! A VM has one [`Store`] and one [`Service`]. Each network interface that may reach the service
//! has a [`Port`], which takes the guest's Ethernet frames and gives back the answers:
//!
//! ```
//! use jumpjack_mmds::{Port, Service, Settings, Store, Version};
//! use std::sync::{Arc, Mutex};
//!
//! let store = Arc::new(Mutex::new(Store::new(51_200)));
//! let settings = Settings::new(Version::V2, Some([169, 254, 77, 2].into()), false)?;
//! let mut port = Port::new(Arc::new(Service::new(settings, store)?));
//!
//! # let (frame, send_to_guest) = ([0; 60], drop::<Vec<u8>>);
//! if port.claims(&frame) {
//!     port.receive(&frame);
//! }
//! while let Some(answer) = port.next_frame() {
//!     send_to_guest(answer);
//! }
//! # Ok::<(), jumpjack_error::Error>(())
//! ```
#![forbid(unsafe_code)]

mod connection;
mod ethernet;
mod http;
mod port;
mod service;
mod settings;
mod store;
mod tcp;
#[cfg(test)]
mod tests;
mod token;

pub use ethernet::CLAIM_BYTES;
pub use port::Port;
pub use service::Service;
pub use settings::{Settings, Version};
pub use store::{Store, StoreError};
