//! The results of commands.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};

/// Keeps a result from replacing what it is made from.
pub fn refuse_to_replace(output: &Path, input: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if identity(output).is_some() && identity(output) == identity(input) {
        return Err(Error::new(format!(
            "the output \"{}\" is also an input",
            output.display()
        ))
        .help("give the output another name"));
    }
    Ok(())
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context(|| "cannot write to standard output")
        }
        _ => Ok(()),
    }
}
