//! HTTP/1 framing for programs that must stay small: the monitor's API and its client, the metadata
//! service, and the Runtime API in the guest's init. Each server does its own I/O and limits its own bodies.
#![forbid(unsafe_code)]

mod client;
mod request;
mod response;

pub use client::Response;
pub use request::{BodyLength, Error, MAX_HEADERS, RequestHead};
pub use response::{CONTINUE, ResponseHead};
