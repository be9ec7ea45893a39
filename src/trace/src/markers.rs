//! What the markers mean.

use std::str::FromStr;

use jumpjack_error::printable;
use jumpjack_init::marker::{self, COMMAND_STARTS, INIT_STARTS, ROOT_IS_READY};

use crate::timeline::{Step, Timeline};

/// The paper's markers, which kernels/patches write: a step's first, its last, its depth and its name.
const BRACKETS: [(u8, u8, usize, &str); 6] = [
    (0x01, 0x02, 0, "bzImage loader"),
    (0x03, 0x10, 1, "extract"),
    (0x04, 0x05, 2, "choose address"),
    (0x06, 0x07, 2, "decompress"),
    (0x08, 0x09, 2, "load ELF"),
    (0x0c, 0x0d, 2, "relocate"),
];
const KERNEL_STARTS: u8 = 0x11;
/// Each of these ends a step that began at the marker before it.
const ENDINGS: [(u8, &str); 3] = [
    (INIT_STARTS, "kernel"),
    (ROOT_IS_READY, "init: root and devices"),
    (COMMAND_STARTS, "init: streams"),
];

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct NamedMarker {
    byte: u8,
    name: String,
}

impl FromStr for NamedMarker {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (byte, name) = text.split_once('=').unwrap_or((text, ""));
        if name.trim().is_empty() {
            return Err("write a byte and a name, such as 0x40=ready");
        }
        Ok(Self {
            byte: marker::parse(byte)?,
            name: printable(name.trim()),
        })
    }
}

/// The guest's steps, in order. A name of the user's comes before any meaning of ours.
pub fn steps(timeline: &Timeline, named: &[NamedMarker]) -> Vec<Step> {
    // The guest runs from some moment in the monitor's last phase.
    let launch = timeline.phases.iter().map(|phase| phase.time.start).max();
    let mut previous = launch.unwrap_or(timeline.origin);
    let mut steps = Vec::new();
    for (index, marker) in timeline.markers.iter().enumerate() {
        let since = std::mem::replace(&mut previous, marker.at)..marker.at;
        let mut add = |name: &str, depth, time| {
            let name = name.into();
            steps.push(Step { name, depth, time });
        };
        let byte = marker.byte;
        // Without the monitor's phases, its time lies before the first marker.
        let holds_monitor = index == 0 && launch.is_none();
        if let Some(own) = named.iter().rfind(|it| it.byte == byte) {
            add(&own.name, 0, since);
        } else if let Some(&(_, last, depth, name)) = BRACKETS.iter().find(|it| it.0 == byte) {
            if holds_monitor {
                add("monitor", 0, since);
            }
            match timeline.markers[index..].iter().find(|it| it.byte == last) {
                Some(end) => add(name, depth, marker.at..end.at),
                None => add(&format!("{name}, unfinished"), depth, marker.at..marker.at),
            }
        } else if let Some(&(_, name)) = ENDINGS.iter().find(|it| it.0 == byte) {
            let prefix = if holds_monitor { "monitor and " } else { "" };
            add(&format!("{prefix}{name}"), 0, since);
        } else if byte == KERNEL_STARTS {
            if holds_monitor {
                add("monitor", 0, since);
            }
        } else if BRACKETS.iter().all(|it| it.1 != byte) {
            add(&format!("marker {byte:#04x}"), 0, since);
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::Marker;

    fn described(bytes: &[u8], named: &[&str]) -> Vec<String> {
        let markers = (bytes.iter().zip(1..)).map(|(&byte, at)| Marker { byte, at });
        let timeline = Timeline {
            markers: markers.collect(),
            ..Timeline::default()
        };
        let named: Vec<_> = named.iter().map(|text| text.parse().unwrap()).collect();
        let steps = steps(&timeline, &named).into_iter();
        (steps.map(|step| format!("{} {:?}", step.name, step.time))).collect()
    }

    #[test]
    fn the_papers_markers_become_steps() {
        assert_eq!(
            described(&[1, 6, 7, 2, 0x11, 0x12], &[]),
            [
                "monitor 0..1",
                "bzImage loader 1..4",
                "decompress 2..3",
                "kernel 5..6"
            ]
        );
        assert_eq!(described(&[0x12], &[]), ["monitor and kernel 0..1"]);
        assert_eq!(described(&[6], &[])[1], "decompress, unfinished 1..1");
    }

    #[test]
    fn any_other_marker_ends_a_step_whose_name_stays_text() {
        assert_eq!(
            described(&[0x40, 0x41], &[" 0x40 = up\x1b[2J"]),
            ["up\\u{1b}[2J 0..1", "marker 0x41 1..2"]
        );
    }
}
