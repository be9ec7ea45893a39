//! The constants of Lambda's execution environment that init and the function server share.

/// Where a runtime finds the Runtime API.
pub const RUNTIME_API: &str = "127.0.0.1:9001";
/// Lambda's limit on a response.
pub const MAX_RESPONSE: usize = 6 * 1024 * 1024 + 100;
/// The longest account of an extension's failure.
pub const MAX_EXTENSION_ERROR: usize = 64 << 10;
/// Lambda's limit on the shutdown phase.
pub const SHUTDOWN_LIMIT: std::time::Duration = std::time::Duration::from_secs(2);
