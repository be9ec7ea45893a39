//! What huge pages add to the resident memory of a guest that has booted and sits idle.

use std::process::Command;

use jumpjack_tests::{Guest, Stage, busybox_folder, is_native, kernel, programs, seed};

const BOOTS: u8 = 3;

pub fn run() {
    Stage::here(|stage| {
        stage.link("busybox", busybox_folder().join("bin/busybox"));
        stage.link("microvm", kernel("microvm"));
        crate::prepare_debian(stage);
        if is_native() {
            return measure(stage);
        }
        // With `always`, all of the guest's RAM would get huge pages, advised or not.
        let script =
            "echo madvise >/sys/kernel/mm/transparent_hugepage/enabled && exec \"$0\" memory-here";
        let mut emulate = Command::new(&programs().launcher);
        emulate
            .args(["emulate", "--", "sh", "-c", script])
            .arg(std::env::current_exe().expect("this program has a path"));
        let status = emulate
            .current_dir(stage.folder())
            .env("JUMPJACK_PROGRAMS", &programs().folder)
            .status();
        assert!(status.expect("jumpjack starts").success());
    });
}

pub fn measure(stage: &Stage) {
    println!("Resident memory of the monitor with an idle guest, in MiB: median of {BOOTS} boots");
    println!(
        "1 vCPU, 256 MiB; huge pages are set to {}",
        crate::huge_page_policy()
    );
    for kernel in ["microvm", "debian"] {
        let [with, without] = [true, false].map(|huge_pages| {
            crate::allow_huge_pages(huge_pages);
            let mut sizes: Vec<f64> = (0..BOOTS)
                .map(|boot| resident_mib(stage, kernel, boot))
                .collect();
            sizes.sort_by(f64::total_cmp);
            sizes[sizes.len() / 2]
        });
        println!(
            "  {kernel:<8} {with:.1} with huge pages, {without:.1} without: they add {:.1}",
            with - without
        );
    }
}

fn resident_mib(stage: &Stage, kernel: &str, boot: u8) -> f64 {
    let mut running = Guest::new(stage, kernel)
        .boot("randomization_seed", seed(boot))
        .script("sleep 1; echo idle=yes; sleep 1000")
        .start();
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
