//! `jumpjack trace`.

use std::ffi::OsString;

use jumpjack_error::Result;
use jumpjack_trace::Report;

#[derive(clap::Args)]
pub struct Options {
    /// Take the timestamps with perf, which works with any monitor but shows none of its phases
    #[arg(long)]
    perf: bool,
    #[command(flatten)]
    report: Report,
    /// The monitor and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        self.report.check()?;
        let (status, timeline) = match self.perf {
            true => jumpjack_trace::run_under_perf(&self.command)?,
            false => jumpjack_trace::run(&self.command)?,
        };
        self.report.show(&timeline).map(|()| status)
    }
}
