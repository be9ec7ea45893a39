//! The benchmarks behind `bench/startup` and `bench/memory`. docs/performance.md gives their method.

mod memory;
mod plain_read;
mod startup;
mod stopwatch;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use jumpjack_tests::{Stage, debian_kernel};

#[derive(Parser)]
enum Benchmark {
    /// Time process start to the guest's first instruction; exits with 1 if a target is missed
    Startup(startup::Options),
    /// Measure what huge pages add to an idle guest's resident memory
    Memory,
    #[command(hide = true)]
    MemoryHere,
    #[command(hide = true)]
    PlainRead { kernel: PathBuf },
}

fn main() -> ExitCode {
    match Benchmark::parse() {
        Benchmark::Startup(options) if !startup::run(&options) => return ExitCode::FAILURE,
        Benchmark::Startup(_) => {}
        Benchmark::Memory => memory::run(),
        Benchmark::MemoryHere => memory::measure(&Stage::at(".")),
        Benchmark::PlainRead { kernel } => plain_read::run(&kernel),
    }
    ExitCode::SUCCESS
}

/// Prepares Debian's 6.12 cloud kernel as `debian` on the stage.
fn prepare_debian(stage: &Stage) {
    stage.link("vmlinuz", debian_kernel("6.12").join("vmlinuz"));
    stage.jumpjack(&["kernel", "prepare", "vmlinuz", "--output", "debian"]);
}

/// Has this process's children get huge pages where they ask for them, or never.
fn allow_huge_pages(allowed: bool) {
    rustix::thread::disable_transparent_huge_pages(!allowed)
        .expect("any process may turn them off");
}

fn huge_page_policy() -> String {
    let choices =
        std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    choices
        .split(['[', ']'])
        .nth(1)
        .unwrap_or("absent")
        .to_owned()
}
