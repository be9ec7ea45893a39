//! HTTP/1 framing for servers that must stay small: the monitor's API, its metadata service, and
//! the Runtime API in the guest's init. Each server does its own I/O and limits its own bodies.
#![forbid(unsafe_code)]

mod request;
mod response;

pub use request::{BodyLength, Error, MAX_HEADERS, RequestHead};
pub use response::{CONTINUE, ResponseHead};
