//! The service as a guest meets it: through frames, on a clock that the tests move.

mod connections;
mod frames;
mod guest;
mod hostile;
mod requests;
mod segment;
