//! docs/openapi.json, held against the running monitor.

mod document;
mod fields;
mod operations;
