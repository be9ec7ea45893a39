//! `jumpjack run`, `emulate` and `doctor` as a user meets them. Boots are slow, so each test asks
//! several things of one.

mod command;
mod containers;
mod doctor;
mod drives;
mod emulate;
mod endings;
mod folders;
mod kernels;
mod launch;
mod network;
mod outside;
mod processes;
mod project;
mod refusals;
mod registry;
mod roots;
mod scratch;
mod streams;
mod terminal;
mod trace;
mod unprivileged;
mod user_network;
