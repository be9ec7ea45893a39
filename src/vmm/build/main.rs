//! Compiles the system call filters, so that a start has only to install them.

mod bpf;
mod policy;

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let document = policy::document();
    let mut code = format!("const OWN_PID: u32 = {};\n", policy::OWN_PID);
    code += "const BUILT_IN: &[(&str, &[u64])] = &[\n";
    for (thread, filter) in document.as_object().expect("it is by thread") {
        let words = bpf::compile(filter);
        writeln!(code, "({thread:?}, &{words:?}),").expect("it is in memory");
    }
    code += "];\n";

    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets this"));
    for (name, text) in [("filters.rs", code), ("filters.json", document.to_string())] {
        fs::write(folder.join(name), text).expect("cargo's folder is writable");
    }
    println!("cargo::rerun-if-changed=build");
}
