//! `jumpjack snapshot`: the files that a monitor's snapshots consist of.

use std::io::{self, Write};
use std::path::PathBuf;

use jumpjack_error::{Result, printable};
use jumpjack_machine::{check_snapshot, describe_snapshot_file, merge_diffs};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Bring a memory file up to date with diffs; load it with the last diff's state file
    Merge {
        /// The memory file of a whole snapshot, which is changed
        base: PathBuf,
        /// The memory files of the diffs since, oldest first
        #[arg(required = true, value_name = "DIFF")]
        diffs: Vec<PathBuf>,
    },
    /// Say what a state file or a memory file is; given both, check that they load together
    Inspect {
        /// A state file, or a memory file by itself
        file: PathBuf,
        /// The state file's memory file
        memory: Option<PathBuf>,
        /// Print one JSON object, for programs
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub fn run(self) -> Result<()> {
        let (file, memory, is_json) = match self {
            Self::Merge { base, diffs } => return merge_diffs(&base, &diffs),
            Self::Inspect { file, memory, json } => (file, memory, json),
        };
        let facts = describe_snapshot_file(&file)?;
        if is_json {
            memory.map_or(Ok(()), |memory| check_snapshot(&file, &memory))?;
            return crate::json::print(&facts);
        }
        for (subject, fact) in facts.lines() {
            writeln!(io::stdout(), "{subject:<14} {}", printable(&fact))?;
        }
        if let Some(memory) = memory {
            check_snapshot(&file, &memory)?;
            writeln!(io::stdout(), "{:<14} fits this state file", "memory file")?;
        }
        Ok(())
    }
}
