//! Real guests under the monitor.

mod devices;
mod kaslr;
mod machine;
mod shuffled;
mod vsock;
