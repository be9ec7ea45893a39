//! Compiles the system call filters, so that a start has only to install them.

mod policy;

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use seccompiler::TargetArch;

fn main() {
    let source = policy::document().to_string();
    let compiled = seccompiler::compile_from_json(source.as_bytes(), TargetArch::x86_64);
    let mut filters: Vec<_> = (compiled.expect("the policy is sound").into_iter()).collect();
    filters.sort_by(|one, other| one.0.cmp(&other.0));

    let mut code = format!("const OWN_PID: u32 = {};\n", policy::OWN_PID);
    code += "const BUILT_IN: &[(&str, &[u64])] = &[\n";
    for (thread, program) in filters {
        let pack = |it: &seccompiler::sock_filter| {
            u64::from(it.code)
                | u64::from(it.jt) << 16
                | u64::from(it.jf) << 24
                | u64::from(it.k) << 32
        };
        let words: Vec<u64> = program.iter().map(pack).collect();
        writeln!(code, "({thread:?}, &{words:?}),").expect("it is in memory");
    }
    code += "];\n";

    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets this"));
    for (name, text) in [("filters.rs", code), ("filters.json", source)] {
        fs::write(folder.join(name), text).expect("cargo's folder is writable");
    }
    println!("cargo::rerun-if-changed=build");
}
