//! Why a guest leaves the processor, and how long it waits, from KVM's tracepoints.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rustix::mount::{MountFlags, mount};

const EVENTS: &str = "kvm:kvm_exit kvm:kvm_userspace_exit kvm:kvm_vcpu_wakeup";

#[derive(Default, Debug, PartialEq)]
pub struct Exits {
    /// By KVM's name for the reason.
    pub by_kind: BTreeMap<String, usize>,
    /// Those that KVM passes on to the monitor, each of which costs several of the others.
    pub to_monitor: usize,
    /// The time for which the vCPU was halted.
    pub halted: Duration,
}

/// The emulated host's tracer. Nothing else runs there.
pub struct Tracer(PathBuf);

impl Tracer {
    pub fn mount() -> Self {
        let folder = PathBuf::from("/sys/kernel/tracing");
        mount("tracefs", &folder, "tracefs", MountFlags::empty(), None)
            .expect("the emulated host's kernel has a tracer, as Debian's does");
        let tracer = Self(folder);
        tracer.set("buffer_size_kb", "16384");
        tracer
    }

    fn set(&self, file: &str, text: &str) {
        fs::write(self.0.join(file), text).unwrap_or_else(|error| panic!("{file}: {error}"));
    }

    pub fn during(&self, work: impl FnOnce()) -> Exits {
        self.set("trace", "");
        self.set("set_event", EVENTS);
        work();
        self.set("set_event", "");
        Exits::of(&fs::read_to_string(self.0.join("trace")).expect("it was written to"))
    }
}

impl Exits {
    fn of(trace: &str) -> Self {
        let mut exits = Self::default();
        for line in trace.lines() {
            let word_after = |word| line.split(' ').skip_while(|it| *it != word).nth(1);
            if line.contains(" kvm_exit: ") {
                let kind = word_after("reason").expect("an exit has a reason");
                *exits.by_kind.entry(kind.into()).or_default() += 1;
            } else if line.contains(" kvm_userspace_exit: ") {
                exits.to_monitor += 1;
            } else if line.contains(" kvm_vcpu_wakeup: ") {
                let time = word_after("time").and_then(|it| it.parse().ok());
                exits.halted += Duration::from_nanos(time.expect("a halt has a length"));
            }
        }
        exits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_is_summed_up() {
        let exits = Exits::of(
            "# tracer: nop
             fc_vcpu 0-97 [000] d.... 1.5: kvm_exit: vcpu 0 reason io rip 0x1 info1 0x0
             fc_vcpu 0-97 [000] ..... 1.6: kvm_userspace_exit: reason KVM_EXIT_IO (2)
             fc_vcpu 0-97 [000] d.... 1.7: kvm_exit: vcpu 0 reason hlt rip 0x2 info1 0x0
             fc_vcpu 0-97 [000] ..... 1.8: kvm_vcpu_wakeup: wait time 4000 ns, polling valid
             fc_vcpu 0-97 [000] d.... 1.9: kvm_exit: vcpu 0 reason io rip 0x3 info1 0x0",
        );
        let expected = Exits {
            by_kind: [("hlt".into(), 1), ("io".into(), 2)].into(),
            to_monitor: 1,
            halted: Duration::from_micros(4),
        };
        assert_eq!(exits, expected);
    }
}
