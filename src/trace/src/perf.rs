//! Timestamps from the host's kernel, through perf: the method of "KASLR in the age of MicroVMs".

use std::ffi::OsString;
use std::process::Command;

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::child::output_of;
use jumpjack_telemetry::trace::{MARKER_PORT, MAX_MARKERS};

use crate::run_to_end;
use crate::timeline::{Marker, Timeline};

const EXEC: &str = "sched:sched_process_exec";
const PORT_ACCESS: &str = "kvm:kvm_pio";
const WAY_OUT: &str = "perf must be installed (linux-perf on Debian) and run as root; without --perf, jumpjack-vmm takes the timestamps itself";

/// Runs `monitor`, and returns its status too. Only its own process is traced.
pub fn run_under_perf(monitor: &[OsString]) -> Result<(u8, Timeline)> {
    output_of(Command::new("perf").arg("--version")).help(WAY_OUT)?;
    let scratch = TempFolder::new()?;
    let data = scratch.path().join("perf.data");
    let writes = format!("port == {MARKER_PORT} && rw == 1 && size == 1");
    let status = run_to_end(
        Command::new("perf")
            .args(["record", "--clockid=CLOCK_MONOTONIC", "--max-size=16M"])
            .args(["--no-buildid", "--no-bpf-event", "--synth=no"])
            .args(["-e", EXEC, "-e", PORT_ACCESS, "--filter", &writes, "-o"])
            .arg(&data)
            .arg("--")
            .args(monitor),
    )?;
    let events = output_of(
        Command::new("perf")
            .args(["script", "--ns", "--show-lost-events"])
            .args(["-F", "time,event,trace", "-i"])
            .arg(&data),
    );
    let timeline = events.and_then(|events| parse(&events));
    Ok((
        status,
        timeline.context(|| "perf traced nothing").help(WAY_OUT)?,
    ))
}

fn parse(events: &str) -> Result<Timeline> {
    let of_kind = |kind: &'static str| {
        events.lines().filter_map(move |line| {
            let (time, rest) = line.split_once(':')?;
            Some((nanoseconds(time.trim())?, rest.trim().strip_prefix(kind)?))
        })
    };
    let (origin, _) = of_kind(EXEC)
        .next()
        .ok_or_else(|| Error::new("the monitor did not start"))?;
    let mut markers = of_kind(PORT_ACCESS).filter_map(|(at, details)| {
        let digits = details.split_once(" val 0x")?.1.split(' ').next()?;
        let byte = u8::from_str_radix(digits, 16).ok()?;
        Some(Marker { byte, at })
    });
    Ok(Timeline {
        markers: markers.by_ref().take(MAX_MARKERS).collect(),
        has_lost_markers: markers.next().is_some() || events.contains("PERF_RECORD_LOST"),
        ..Timeline::from(origin)
    })
}

/// From seconds with nine decimals.
fn nanoseconds(time: &str) -> Option<u64> {
    time.replace('.', "").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_pass_for_a_marker() {
        let timeline = parse(
            "  7.000000100: sched:sched_process_exec: filename=/kvm:kvm_pio val 0x5 pid=9\n\
               7.000002000:              kvm:kvm_pio: pio_write at 0xf4 size 1 count 1 val 0x12 \n",
        )
        .unwrap();
        assert_eq!(timeline.origin, 7_000_000_100);
        let at = 7_000_002_000;
        assert_eq!(timeline.markers, [Marker { byte: 0x12, at }]);
    }
}
