//! `jumpjack volume recover`.

use std::path::PathBuf;

use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_sandbox::volume::log;
use jumpjack_volume::{Home, Name};

use crate::output::print;

#[derive(clap::Args)]
pub struct Options {
    /// The volume
    name: Name,
    /// Write that state to a new raw image, which is not encrypted, and change nothing else
    #[arg(long, value_name = "FILE", required_unless_present = "accept_rollback")]
    output: Option<PathBuf>,
    /// Go on from that state, even though later writes may have been lost
    #[arg(long, conflicts_with = "output")]
    accept_rollback: bool,
    /// The folder of any member's copy [default: the one given at create or join]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// A copy of the volume's key file, on a host that does not know it
    #[arg(
        long,
        value_name = "FILE",
        requires = "data",
        conflicts_with = "accept_rollback"
    )]
    key: Option<PathBuf>,
}

impl Options {
    pub fn run(self, home: &Home) -> Result<()> {
        let volume = match self.key.as_ref().zip(self.data.as_ref()) {
            Some((key, data)) => home.open_with_key(&self.name, key, data)?,
            None => home.open(&self.name, self.data.as_deref())?,
        };
        let (found, done) = match &self.output {
            Some(output) => (volume.export(output, log)?, format!("{output:?} has")),
            None => (
                volume.accept_rollback(log)?,
                format!("volume \"{}\" goes on from", self.name),
            ),
        };
        let lost = found
            .lost_state
            .map(|it| format!("; no copy has the later {it}"));
        print(&format!(
            "{done} {}{}\n",
            found.state,
            lost.unwrap_or_default()
        ))?;
        if found.damaged_bytes == 0 {
            return Ok(());
        }
        let fate = if self.output.is_some() {
            "are zeros in the image"
        } else {
            "cannot be read"
        };
        Err(Error::new(format!("up to {} KiB are damaged in every copy, and {fate}", found.damaged_bytes >> 10))
            .with_kind(ErrorKind::Invalid)
            .help("mend an image from --output with e2fsck, and give it to `jumpjack volume create --from`"))
    }
}
