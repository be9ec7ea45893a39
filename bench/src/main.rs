//! The benchmarks behind the scripts in `bench`. docs/performance.md gives their method.

mod api;
mod bare_copy;
mod boots;
mod chart;
mod deployed;
mod exits;
mod host;
mod huge_pages;
mod launch;
mod memory;
mod monitors;
mod page_cache;
mod pods;
mod replicas;
mod resident;
mod restore;
mod rounds;
mod serve;
mod startup;
mod stopwatch;
mod throughput;
mod verified;
mod volumes;
mod watch;
mod whole_boot;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use jumpjack_tests::{Stage, debian_kernel};

#[derive(Parser)]
enum Benchmark {
    /// Time process start to the guest's first instruction; exits with 1 if a target is missed
    Startup(startup::Options),
    /// Count the instructions, exits and waits of a whole boot; exits with 1 if a target is missed
    Boot(whole_boot::Options),
    /// Count what `jumpjack run` and its options add to a bare boot; exits with 1 if the target is missed
    Launch(launch::Options),
    /// Time restoring a snapshot, up to the guest's first answer; exits with 1 if a peer is faster
    Restore(restore::Options),
    /// Time process start to the API's first answer; exits with 1 if the target is missed
    Api(api::Options),
    /// Measure the monitor's memory; exits with 1 if the target is missed
    Memory(memory::Options),
    /// Measure block, net and vsock throughput; exits with 1 if any is below the peer's
    Throughput(throughput::Options),
    /// Measure the function server; with --instructions, exits with 1 if the target is missed
    Serve(serve::Options),
    /// Measure replicated functions; exits with 1 if a target is missed
    Replicas(replicas::Options),
    /// Measure verified images; exits with 1 if a target is missed
    Verified(verified::Options),
    /// Measure guarded volumes beside qemu-nbd; exits with 1 if a target is missed
    Volumes(volumes::Options),
    /// Measure containers under containerd; exits with 1 if a target is missed
    Pods(pods::Options),
    /// Boot guests for bench/run
    Boots(boots::Options),
    /// Copy a kernel, with a first instruction that stops the clock
    MarkKernel { kernel: PathBuf, copy: PathBuf },
    #[command(hide = true)]
    BareCopy { kernel: PathBuf, plan: PathBuf },
}

fn main() -> ExitCode {
    let all_met = match Benchmark::parse() {
        Benchmark::Startup(options) => startup::run(&options),
        Benchmark::Boot(options) => whole_boot::run(&options),
        Benchmark::Launch(options) => launch::run(&options),
        Benchmark::Restore(options) => restore::run(&options),
        Benchmark::Api(options) => api::run(&options),
        Benchmark::Memory(options) => memory::run(&options),
        Benchmark::Throughput(options) => throughput::run(&options),
        Benchmark::Serve(options) => serve::run(&options),
        Benchmark::Replicas(options) => replicas::run(&options),
        Benchmark::Verified(options) => verified::run(&options),
        Benchmark::Volumes(options) => volumes::run(&options),
        Benchmark::Pods(options) => pods::run(&options),
        Benchmark::Boots(options) => boots::run(&options),
        Benchmark::MarkKernel { kernel, copy } => {
            std::fs::write(copy, stopwatch::marking_file(&kernel)).expect("the folder is writable");
            true
        }
        Benchmark::BareCopy { kernel, plan } => {
            bare_copy::run(&kernel, &plan);
            true
        }
    };
    ExitCode::from(u8::from(!all_met))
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
