//! A trace in the JSON Trace Event format, which Perfetto opens.

use std::ops::Range;

use serde_json::{Value, json};

use crate::timeline::{Step, Timeline};

const PROCESS: u64 = 1;
const GUEST_TRACK: u64 = 1;
const FIRST_MONITOR_TRACK: u64 = 2;

pub fn document(timeline: &Timeline, steps: &[Step]) -> Value {
    let clock = timeline.clock();
    let mut events = vec![
        title("process_name", 0, &format!("boot ({clock} time)")),
        title("thread_name", GUEST_TRACK, "guest"),
    ];
    let last_thread = timeline.phases.iter().map(|phase| phase.thread).max();
    events.extend(last_thread.iter().flat_map(|&last| 0..=last).map(|thread| {
        let name = format!("monitor thread {thread}");
        title("thread_name", FIRST_MONITOR_TRACK + thread, &name)
    }));
    events.extend(
        (timeline.phases.iter())
            .map(|phase| slice(&phase.name, FIRST_MONITOR_TRACK + phase.thread, &phase.time)),
    );
    events.extend((steps.iter()).map(|step| slice(&step.name, GUEST_TRACK, &step.time)));
    events.extend(timeline.markers.iter().map(|marker| {
        json!({
            "ph": "i", "s": "p", "pid": PROCESS, "name": format!("{:#04x}", marker.byte),
            "ts": microseconds(marker.at), "args": {"marker": marker.byte},
        })
    }));
    json!({"traceEvents": events, "metadata": {"clock": clock}})
}

fn title(kind: &str, track: u64, name: &str) -> Value {
    json!({"ph": "M", "pid": PROCESS, "tid": track, "name": kind, "args": {"name": name}})
}

fn slice(name: &str, track: u64, time: &Range<u64>) -> Value {
    json!({
        "ph": "X", "pid": PROCESS, "tid": track, "name": name,
        "ts": microseconds(time.start), "dur": microseconds(time.end.saturating_sub(time.start)),
    })
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}
