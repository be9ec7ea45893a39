//! Timestamps that the monitor takes itself.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process::Command;

use jumpjack_error::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use crate::timeline::{Marker, Phase, Timeline};

/// A file in memory, which goes away however the launcher ends.
pub struct Recording {
    file: File,
    origin: u64,
}

impl Recording {
    /// Has `monitor`, which is to be started at once, write its trace here.
    pub fn start(monitor: &mut Command) -> Result<Self> {
        let file = memfd_create("trace", MemfdFlags::CLOEXEC).map_err(io::Error::from);
        let file = File::from(file.context(|| "cannot make a file for the trace")?);
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        monitor.args(["--trace-file", &path]);
        let origin = jumpjack_telemetry::trace::now().as_nanos();
        Ok(Self {
            file,
            origin: origin.try_into().unwrap_or_default(),
        })
    }

    /// Reads the trace, once the monitor has ended.
    pub fn finish(self) -> Result<Timeline> {
        let mut timeline = Timeline::from(self.origin);
        for line in BufReader::new(self.file).lines() {
            // A monitor that is killed may leave half a line.
            if let Ok(event) = serde_json::from_str::<Value>(&line?) {
                timeline.phases.extend(phase(&event));
                timeline.markers.extend(marker(&event));
                timeline.has_lost_markers |= event["markers_lost"] == true;
            }
        }
        // Several vCPUs write in any order.
        timeline.markers.sort_by_key(|marker| marker.at);
        if let Some(first) = timeline.phases.first() {
            let exec = Phase {
                name: "exec".into(),
                thread: first.thread,
                time: self.origin..first.time.start,
            };
            timeline.phases.insert(0, exec);
        }
        Ok(timeline)
    }
}

fn phase(event: &Value) -> Option<Phase> {
    Some(Phase {
        name: event["phase"].as_str()?.into(),
        thread: event["thread"].as_u64()?,
        time: event["start_ns"].as_u64()?..event["end_ns"].as_u64()?,
    })
}

fn marker(event: &Value) -> Option<Marker> {
    Some(Marker {
        byte: event["marker"].as_u64()?.try_into().ok()?,
        at: event["at_ns"].as_u64()?,
    })
}
