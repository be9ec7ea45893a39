//! `jumpjack`: the program for people.
#![allow(dead_code)]
mod kernel;

use clap::Parser;

#[derive(Parser)]
enum Arguments {
    /// Prepare and examine kernels
    #[command(subcommand)]
    Kernel(kernel::Command),
}

fn main() {
    let Arguments::Kernel(command) = Arguments::parse();
    if let Err(error) = command.run() {
        eprintln!("{}", error.report());
        std::process::exit(1);
    }
}
