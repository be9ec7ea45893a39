//! Lambda's APIs as a function sees them, and the limits that the host shares.
//!
//! Nothing here starts a process or needs a guest, so it can be tested and fuzzed anywhere.

mod answer;
mod api;
mod extension_routes;
mod extensions;
mod lifecycle;
mod output;
mod reply;
mod shutdown;
mod telemetry;

pub use api::{Api, Identity, Sequel, Waiter};
pub use telemetry::Source;

/// Where a runtime finds the Runtime API.
pub const RUNTIME_API: &str = "127.0.0.1:9001";
/// Lambda's limit on a response.
pub const MAX_RESPONSE: usize = 6 * 1024 * 1024 + 100;
/// The longest account of an extension's failure.
pub const MAX_EXTENSION_ERROR: usize = 64 << 10;
/// Lambda's limit on the shutdown phase.
pub const SHUTDOWN_LIMIT: std::time::Duration = std::time::Duration::from_secs(2);
/// Lambda's limit on a response that its caller takes as it comes.
pub const MAX_STREAMED_RESPONSE: u64 = 200 << 20;
/// Lambda's limit on extensions, internal ones included.
pub const MAX_EXTENSIONS: usize = 10;
/// The names under which extensions listen for telemetry.
pub const SANDBOX_NAMES: [&str; 2] = ["sandbox.localdomain", "sandbox"];

#[cfg(test)]
mod tests;
