//! Builds the guests' programs, which this crate embeds. Cargo has no stable way to depend on a
//! program, so this runs a second cargo.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Init is copied into every guest, so it is small whichever profile this crate is built in.
const SETTINGS: [(&str, &str); 5] = [
    ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "s"),
    ("CARGO_PROFILE_RELEASE_LTO", "true"),
    ("CARGO_PROFILE_RELEASE_PANIC", "abort"),
    ("CARGO_PROFILE_RELEASE_STRIP", "symbols"),
    // This replaces the outer build's flags, which may be for the host's CPU or for coverage.
    ("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"),
];

fn main() {
    let variable = |name| env::var_os(name).expect("cargo sets this for build scripts");
    let target_folder = PathBuf::from(variable("OUT_DIR")).join("init");
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--release",
            "--manifest-path",
            "../init/Cargo.toml",
        ])
        .args(["--bins", "--target", TARGET, "--target-dir"])
        .arg(&target_folder)
        .envs(SETTINGS)
        // Sharing the outer build's folder would mean waiting for its lock for ever.
        .env("CARGO_BUILD_BUILD_DIR", &target_folder)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot start cargo");
    assert!(status.success(), "the guests' programs did not build");

    let programs = target_folder.join(TARGET).join("release");
    println!("cargo::rustc-env=GUEST_PROGRAMS={}", programs.display());
    for input in [
        "../init",
        "../error",
        "../http",
        "../netif",
        "../../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
}
