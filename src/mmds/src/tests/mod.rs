//! The service as a guest meets it: through frames, on a clock that the tests move.

mod guest;
mod requests;
