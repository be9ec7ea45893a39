//! The fuzz targets and their seeds. `fuzz/run` gives them to libFuzzer, and the tests to proptest.
#![forbid(unsafe_code)]

mod image;
mod protocols;
mod seeds;
mod zip;

use jumpjack_api::fuzzing as api;
use jumpjack_machine::fuzzing::{self as machine, Kind};
use jumpjack_rando::fuzzing as rando;
use jumpjack_sandbox::network::user::fuzzing as firewall;
use jumpjack_verified::fuzzing as verified;
use jumpjack_volume::fuzzing as volume;

/// One parser or device.
#[derive(Clone, Copy)]
pub struct Target {
    /// As `fuzz/run` takes it.
    pub name: &'static str,
    /// Panics on a finding. Says whether the input got past the first checks.
    pub run: fn(&[u8]) -> bool,
    /// Inputs to begin with.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]) -> bool, seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

/// All of them.
pub const TARGETS: [Target; 31] = [
    target(
        "elf",
        |bytes| rando::elf(bytes) & machine::boot(bytes),
        rando::elf_seeds,
    ),
    target(
        "bzimage",
        |bytes| rando::bzimage(bytes) & machine::boot(bytes),
        rando::bzimage_seeds,
    ),
    target("pvh", machine::boot, seeds::pvh_kernels),
    target("relocs", rando::table, rando::table_seeds),
    target("prepared", rando::prepared_section, rando::section_seeds),
    target("link-map", rando::link_map, rando::link_map_seeds),
    target("image", image::convert, image::seeds),
    target("zip", zip::convert, zip::seeds),
    target("manifest", verified::manifest, verified::manifests),
    target("index", verified::index, verified::indexes),
    target("volume-copy", volume::copy, volume::copies),
    target("volume-wire", volume::wire, volume::wires),
    target("config", api::config_file, seeds::config_files),
    target("api", api::connection, seeds::requests),
    target("snapshot", machine::state_file, seeds::state_files),
    target("signature", protocols::signature, protocols::signatures),
    target("runtime", protocols::runtime, protocols::runtime_requests),
    target(
        "state",
        jumpjack_serve::replica_state,
        jumpjack_serve::replica_states,
    ),
    target("session", protocols::link, protocols::links),
    target("firewall", firewall::frame, firewall::frames),
    target("nbd", machine::nbd_server, machine::nbd_server_seeds),
    target(
        "vhost-user",
        machine::vhost_back_end,
        machine::vhost_back_end_seeds,
    ),
    target("pci", machine::pci, seeds::moves),
    target(
        "uring",
        |bytes| machine::device(Kind::Uring, bytes),
        seeds::moves,
    ),
    target(
        "pmem",
        |bytes| machine::device(Kind::Pmem, bytes),
        seeds::moves,
    ),
    target(
        "virtio-mem",
        |bytes| machine::device(Kind::Memory, bytes),
        seeds::moves,
    ),
    target(
        "block",
        |bytes| machine::device(Kind::Block, bytes),
        seeds::moves,
    ),
    target(
        "net",
        |bytes| machine::device(Kind::Net, bytes),
        seeds::moves,
    ),
    target(
        "vsock",
        |bytes| machine::device(Kind::Vsock, bytes),
        seeds::moves,
    ),
    target(
        "entropy",
        |bytes| machine::device(Kind::Entropy, bytes),
        seeds::moves,
    ),
    target(
        "balloon",
        |bytes| machine::device(Kind::Balloon, bytes),
        seeds::moves,
    ),
];
