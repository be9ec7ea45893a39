//! What huge pages add to the resident memory of a guest that has booted and sits idle.

use std::process::Command;

use jumpjack_tests::{Guest, Running, Stage, seed};

use crate::host::Host;
use crate::rounds::Spread;

const BOOTS: u8 = 3;

pub fn measure(stage: &Stage, host: Host) {
    println!(
        "\nResident memory of the monitor with an idle guest, {host}, in MiB: median of {BOOTS} boots"
    );
    println!(
        "1 vCPU, 256 MiB; huge pages are set to {}",
        crate::huge_page_policy()
    );
    for kernel in ["microvm", "debian"] {
        let [with, without] = [true, false].map(|huge_pages| {
            crate::allow_huge_pages(huge_pages);
            Spread::of((0..BOOTS).map(|boot| resident_mib(stage, kernel, boot))).median
        });
        println!(
            "  {kernel:<8} {with:.1} with huge pages, {without:.1} without: they add {:.1}",
            with - without
        );
    }
}

fn resident_mib(stage: &Stage, kernel: &str, boot: u8) -> f64 {
    let guest = Guest::new(stage, kernel)
        .boot("randomization_seed", seed(boot))
        .script("sleep 1; echo idle=yes; sleep 1000");
    stage.write("config.json", guest.config.to_string());
    let mut command = Command::new(stage.path("monitor"));
    command.args(["--no-api", "--config-file", "config.json"]);
    let mut running = Running::spawn(stage, "", &mut command);
    running.wait_for("idle=yes");
    let totals = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", running.child.id()))
        .expect("the monitor is running");
    let kib = totals.lines().find_map(|line| {
        line.strip_prefix("Rss:")?
            .trim_end_matches("kB")
            .trim()
            .parse::<f64>()
            .ok()
    });
    kib.expect("Linux gives the resident size") / 1024.0
}
