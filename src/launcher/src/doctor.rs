//! `jumpjack doctor`: what this host has, and how to fix what it lacks.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use jumpjack_error::{Error, Result, printable};
use jumpjack_sandbox::emulated::{Emulator, host_kernel};
use jumpjack_sandbox::{kvm, places, self_test};

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

#[derive(clap::Args)]
pub struct Options {
    /// Print nothing, and exit with 0 only if this host's own KVM can boot Linux
    #[arg(long)]
    native: bool,
    /// Boot guests, move data, restore a snapshot, check clocks and registers, and print a report
    #[arg(long, conflicts_with = "native")]
    self_test: bool,
}

impl Options {
    /// Exits with 0 if a plain `jumpjack run` can work, natively or not.
    pub fn run(self) -> Result<u8> {
        if self.self_test {
            return self_test::run();
        }
        let is_native = kvm::check().is_ok();
        if self.native {
            return Ok(u8::from(!is_native));
        }
        let mut report = Report::default();
        report.add(
            "processor",
            kvm::check_processor().map(|()| "has VT-x or AMD-V".into()),
        );
        report.add(
            "KVM",
            kvm::check_device().map(|()| "you may use /dev/kvm".into()),
        );
        report.add("huge pages", huge_pages());
        let emulator = Emulator::present().map(|it| it.describe());
        let can_emulate = report.add("QEMU", emulator) & report.add("host kernel", host_kernel());
        let has_parts = report.add_file("monitor", places::monitor())
            & report.add_file("guest kernel", places::GUEST_KERNEL.find())
            & report.add_file("guest root", places::GUEST_ROOT.find());

        let verdict = match (is_native, can_emulate, has_parts) {
            (false, false, _) => {
                "Guests cannot boot: fix the processor and KVM, or else QEMU and the host kernel."
            }
            (_, _, false) => "`jumpjack run` needs the monitor, a guest kernel and a guest root.",
            (true, _, true) => "Guests boot on this host's own KVM.",
            (false, true, true) => "Guests boot on the emulated host, which works but is slow.",
        };
        writeln!(io::stdout(), "{}\n{verdict}", report.text)?;
        Ok(u8::from(!(has_parts && (is_native || can_emulate))))
    }
}

#[derive(Default)]
struct Report {
    text: String,
}

impl Report {
    /// Returns whether the finding is good.
    fn add(&mut self, subject: &str, finding: Result<String>) -> bool {
        self.text += &match &finding {
            Ok(fact) => format!("ok    {subject:<13} {fact}\n"),
            Err(error) => {
                let fix = (error.way_out()).map(|it| format!("{:20}fix: {}\n", "", printable(it)));
                let cause = printable(&error.to_string());
                format!("lacks {subject:<13} {cause}\n{}", fix.unwrap_or_default())
            }
        };
        finding.is_ok()
    }

    fn add_file(&mut self, subject: &str, finding: Result<PathBuf>) -> bool {
        self.add(subject, finding.map(|path| format!("{path:?}")))
    }
}

fn huge_pages() -> Result<String> {
    let setting = fs::read_to_string(HUGE_PAGES).unwrap_or_default();
    let cost = "so loading a kernel takes longer";
    match setting.split(['[', ']']).nth(1) {
        Some(mode @ ("always" | "madvise")) => Ok(format!("transparent huge pages: {mode}")),
        Some(_) => Err(
            Error::new(format!("transparent huge pages are off, {cost}"))
                .help(format!("echo madvise | sudo tee {HUGE_PAGES}")),
        ),
        None => Err(
            Error::new(format!("there are no transparent huge pages, {cost}"))
                .help("use a host kernel with CONFIG_TRANSPARENT_HUGEPAGE"),
        ),
    }
}

fn host_kernel() -> Result<String> {
    match host_kernel::present() {
        Some(image) => Ok(format!("{image:?}")),
        None => Ok(format!(
            "{} will be fetched when needed",
            host_kernel::debian_package()?
        )),
    }
}
