//! `jumpjack doctor`: what this host has, and how to fix what it lacks.

mod probes;
mod report;

use jumpjack_error::Result;
use jumpjack_sandbox::{kvm, places, self_test};
use report::{Checks, Fact, GuestsBoot, Report};

use crate::json;
use crate::output::print;

const SHARING: &str = "-v";
const USER_NETWORK: &str = "--network user";

#[derive(clap::Args)]
pub struct Options {
    /// Print nothing, and exit with 0 only if this host's own KVM can boot Linux
    #[arg(long)]
    native: bool,
    /// Boot guests, move data, restore a snapshot, check clocks and registers, and print a report
    #[arg(long, conflicts_with = "native")]
    self_test: bool,
    /// Print one JSON object, for programs
    #[arg(long, conflicts_with_all = ["native", "self_test"])]
    json: bool,
}

impl Options {
    /// Exits with 0 if a plain `jumpjack run` can work, natively or not.
    pub fn run(self) -> Result<u8> {
        if self.self_test {
            return self_test::run();
        }
        if self.native {
            return Ok(u8::from(kvm::check().is_err()));
        }
        let report = examine();
        match self.json {
            true => json::print(&report)?,
            false => print(&report.to_string())?,
        }
        Ok(u8::from(!report.ready))
    }
}

fn examine() -> Report {
    let mut checks = Checks::default();
    checks.add("processor", probes::processor());
    let is_native = checks.add("KVM", probes::kvm());
    checks.add("huge pages", probes::huge_pages());
    let can_emulate =
        checks.add("QEMU", probes::qemu()) & checks.add("host kernel", probes::host_kernel());
    let has_parts = checks.add("monitor", places::monitor().map(Fact::file))
        & checks.add("guest kernel", places::GUEST_KERNEL.find().map(Fact::file))
        & checks.add("guest root", places::GUEST_ROOT.find().map(Fact::file));
    checks.add_for(&[SHARING], "virtiofsd", probes::virtiofsd());
    checks.add_for(&[USER_NETWORK], "passt", probes::passt());
    checks.add_for(
        &[SHARING, USER_NETWORK],
        "namespaces",
        probes::user_namespaces(),
    );

    let guests_boot = match (is_native, can_emulate) {
        (true, _) => Some(GuestsBoot::Native),
        (false, true) => Some(GuestsBoot::Emulated),
        (false, false) => None,
    };
    Report {
        ready: has_parts && guests_boot.is_some(),
        guests_boot,
        checks,
    }
}
