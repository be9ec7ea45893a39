//! A trace as text.

use std::ops::Range;

use crate::timeline::{Step, Timeline};

const NAME_WIDTH: usize = 26;
const BAR_WIDTH: usize = 30;

struct Row {
    name: String,
    time: Range<u64>,
    /// Less than the time between its ends if it has gaps, and more if threads share it.
    busy: u64,
}

pub fn lines(timeline: &Timeline, steps: &[Step]) -> Vec<String> {
    let clock = timeline.clock();
    let mut lines = vec![format!(
        "jumpjack: the boot, in {clock} ms from the start of the monitor's process"
    )];
    let step_rows = steps.iter().map(|step| Row {
        name: "  ".repeat(step.depth) + &step.name,
        time: step.time.clone(),
        busy: step.time.end.saturating_sub(step.time.start),
    });
    // The guest takes so much longer that each part needs a scale of its own.
    for (title, rows) in [("monitor", phases(timeline)), ("boot", step_rows.collect())] {
        let Some(end) = rows.iter().map(|row| row.time.end).max() else {
            continue;
        };
        lines.push(format!(
            "{title:<NAME_WIDTH$}{:>9}{:>9}{:>9}",
            "from", "to", "busy"
        ));
        lines.extend(rows.iter().map(|row| line(row, timeline.origin..end)));
    }
    if timeline.markers.is_empty() {
        lines.push("the guest wrote no marker to port 0xf4; see docs/tracing.md".into());
    }
    if timeline.has_lost_markers {
        lines.push("the guest wrote too many markers, and some are left out".into());
    }
    lines
}

/// One row for all the pieces of a phase.
fn phases(timeline: &Timeline) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for phase in &timeline.phases {
        let busy = phase.time.end.saturating_sub(phase.time.start);
        match rows.iter_mut().find(|row| row.name == phase.name) {
            Some(row) => {
                row.time.end = row.time.end.max(phase.time.end);
                row.busy += busy;
            }
            None => rows.push(Row {
                name: phase.name.clone(),
                time: phase.time.clone(),
                busy,
            }),
        }
    }
    rows
}

fn line(row: &Row, whole: Range<u64>) -> String {
    let [from, to, total] =
        [row.time.start, row.time.end, whole.end].map(|at| at.saturating_sub(whole.start));
    let column = |time: u64| {
        let column = time.min(total) * (BAR_WIDTH as u64 - 1) / total.max(1);
        usize::try_from(column).unwrap_or_default()
    };
    let bar = " ".repeat(column(from)) + &"█".repeat(column(to).saturating_sub(column(from)) + 1);
    let [from, to, busy] = [from, to, row.busy].map(|time| time as f64 / 1e6);
    let name = format!("  {}", row.name);
    format!("{name:<NAME_WIDTH$} {from:>8.2} {to:>8.2} {busy:>8.2}  {bar}")
}
