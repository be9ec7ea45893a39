//! `jumpjack run`, `emulate` and `doctor` as a user meets them. Boots are slow, so each test asks
//! several things of one.

mod containers;
mod doctor;
mod drives;
mod emulate;
mod endings;
mod kernels;
mod launch;
mod network;
mod processes;
mod refusals;
mod registry;
mod roots;
mod streams;
mod terminal;
mod trace;
