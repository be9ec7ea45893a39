//! `jumpjack kernel prepare`.

use std::path::{Path, PathBuf};

use jumpjack_base::output::{PUBLIC, write_atomically};
use jumpjack_error::{Result, printable};
use jumpjack_rando::prepare::{Options, prepare};
use jumpjack_rando::{Kernel, Mode};

use crate::output::{print, refuse_to_replace};

#[derive(clap::Args)]
pub struct Arguments {
    /// A bzImage, a vmlinux, or the folder that a kernel was built in
    kernel: PathBuf,
    /// The vmlinux.relocs of a vmlinux [default: beside it, or where its build left it]
    #[arg(long, value_name = "FILE")]
    relocs: Option<PathBuf>,
    /// Where to write the prepared kernel [default: NAME.prepared in the current folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Randomize the bases only, and leave the functions in their order
    #[arg(long)]
    kaslr_only: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let vmlinux = if arguments.kernel.is_dir() {
        arguments.kernel.join("vmlinux")
    } else {
        arguments.kernel.clone()
    };
    let default_output =
        || Path::new(vmlinux.file_name().unwrap_or_default()).with_added_extension("prepared");
    let output = arguments.output.clone().unwrap_or_else(default_output);
    let unstripped = vmlinux.with_added_extension("unstripped");
    for input in [Some(&vmlinux), Some(&unstripped), arguments.relocs.as_ref()]
        .into_iter()
        .flatten()
    {
        refuse_to_replace(&output, input)?;
    }

    let mut options = Options::default();
    options.table = arguments.relocs.clone();
    options.kaslr_only = arguments.kaslr_only;
    write_atomically(&output, &prepare(&arguments.kernel, &options)?, PUBLIC)?;

    let mode = Kernel::open(&output)?.mode();
    let why = if mode == Mode::Kaslr && !arguments.kaslr_only {
        " (shuffling functions needs the kernel's build folder)"
    } else {
        ""
    };
    eprintln!("prepared for {mode}{why}");
    print(&format!("{}\n", printable(&output.to_string_lossy())))
}
