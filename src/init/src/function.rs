//! The constants of Lambda's execution environment that init and the function server share.

/// Where a runtime finds the Runtime API.
pub const RUNTIME_API: &str = "127.0.0.1:9001";
/// Lambda's limit on a response.
pub const MAX_RESPONSE: usize = 6 * 1024 * 1024 + 100;
