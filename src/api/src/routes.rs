//! From a method, a path and a body to a request. docs/openapi.json describes each route.

use std::time::Instant;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::Pluggable;
use serde::Deserialize;

use crate::bodies::*;
use crate::metrics;
use crate::request::Request::{AfterBoot, Anytime, BeforeBoot};
use crate::request::{Call, Command, MetadataRequest, Preparation, Query, Request, Setting};
use crate::text_file::parse_json;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with action_type")]
struct ActionBody {
    action_type: Action,
}

#[derive(Deserialize)]
enum Action {
    InstanceStart,
    SendCtrlAltDel,
    FlushMetrics,
}

impl Body for ActionBody {}

/// A body that has yet to be parsed.
struct Payload<'a> {
    bytes: &'a [u8],
    is_deprecated: bool,
}

impl Payload<'_> {
    fn parse<T: Body>(&mut self) -> Result<T> {
        if self.bytes.is_empty() {
            return Err(Error::new("the request has no body")
                .help("send a JSON body, with its Content-Length"));
        }
        let body: T = parse_json(self.bytes).context(|| "cannot use the request's body")?;
        self.is_deprecated = body.is_deprecated();
        Ok(body)
    }

    /// For a body that repeats the id in the path.
    fn parse_for<T: Body>(&mut self, id: &str, id_of: fn(&T) -> &String) -> Result<T> {
        if !id
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_')
        {
            return Err(Error::new(format!("\"{id}\" cannot be an id"))
                .help("use letters, digits and underscores"));
        }
        let body = self.parse()?;
        if id_of(&body) != id {
            return Err(Error::new(format!(
                "the path has the id \"{id}\", and the body has \"{}\"",
                id_of(&body)
            ))
            .help("make them the same"));
        }
        Ok(body)
    }
}

pub(crate) fn parse(method: &str, path: &str, body: &[u8]) -> Call {
    let received = Instant::now();
    let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
    let mut payload = Payload {
        bytes: body,
        is_deprecated: false,
    };
    let request = match (method, &parts[..]) {
        ("GET" | "DELETE", _) if !body.is_empty() => {
            Err(Error::new(format!("a {method} cannot have a body")).help("leave it out"))
        }
        ("DELETE", parts) => Ok(delete(parts)),
        ("GET", parts) => Ok(get(parts)),
        ("PUT", parts) => put(parts, &mut payload),
        ("PATCH", parts) => patch(parts, &mut payload),
        _ => Ok(None),
    };
    let name = format!("{method} {path}");
    let no_route = || {
        Error::new(format!("there is no route {name}")).help("docs/openapi.json lists the routes")
    };
    Call {
        request: request.and_then(|request| request.ok_or_else(no_route)),
        is_deprecated: payload.is_deprecated,
        counted_as: metrics::counter_of(method, parts.first().copied().unwrap_or("")),
        name,
        received,
    }
}

fn get(path: &[&str]) -> Option<Request> {
    Some(match path {
        [] => Anytime(Query::Instance),
        ["version"] => Anytime(Query::Version),
        ["vm", "config"] => Anytime(Query::WholeConfig),
        ["machine-config"] => Anytime(Query::MachineConfig),
        ["mmds"] => Anytime(Query::Metadata(MetadataRequest::Get)),
        ["balloon"] => Anytime(Query::Balloon),
        ["balloon", "statistics"] => AfterBoot(Command::BalloonStatistics),
        ["balloon", "hinting", "status"] => AfterBoot(Command::HintingStatus),
        ["hotplug", "memory"] => AfterBoot(Command::PluggedMemory),
        ["randomization"] => AfterBoot(Command::Randomization),
        _ => return None,
    })
}

fn delete(path: &[&str]) -> Option<Request> {
    let (kind, id) = match *path {
        ["drives", id] => (Pluggable::Drive, id),
        ["network-interfaces", id] => (Pluggable::Interface, id),
        ["pmem", id] => (Pluggable::Pmem, id),
        _ => return None,
    };
    Some(AfterBoot(Command::Unplug(kind, id.into())))
}

fn set(setting: Setting) -> Request {
    BeforeBoot(Preparation::Set(Box::new(setting)))
}

fn put(path: &[&str], body: &mut Payload) -> Result<Option<Request>> {
    Ok(Some(match path {
        ["actions"] => match body.parse::<ActionBody>()?.action_type {
            Action::InstanceStart => BeforeBoot(Preparation::Start),
            Action::SendCtrlAltDel => AfterBoot(Command::CtrlAltDel),
            Action::FlushMetrics => Request::FlushMetrics,
        },
        ["boot-source"] => set(Setting::BootSource(body.parse()?)),
        ["machine-config"] => set(Setting::Machine(body.parse()?)),
        ["cpu-config"] => set(Setting::Cpu(body.parse()?)),
        ["drives", id] => set(Setting::Drive(
            body.parse_for(id, |drive: &DriveBody| &drive.drive_id)?,
        )),
        ["network-interfaces", id] => set(Setting::Interface(
            body.parse_for(id, |net: &InterfaceBody| &net.iface_id)?,
        )),
        ["pmem", id] => set(Setting::Pmem(
            body.parse_for(id, |pmem: &PmemBody| &pmem.id)?,
        )),
        ["shared-folders", id] => set(Setting::SharedFolder(
            body.parse_for(id, |folder: &SharedFolderBody| &folder.id)?,
        )),
        ["hotplug", "memory"] => set(Setting::MemoryHotplug(body.parse()?)),
        ["vsock"] => set(Setting::Vsock(body.parse()?)),
        ["entropy"] => set(Setting::Entropy(body.parse()?)),
        ["balloon"] => set(Setting::Balloon(body.parse()?)),
        ["mmds", "config"] => set(Setting::Mmds(body.parse()?)),
        ["mmds"] => Anytime(Query::Metadata(MetadataRequest::Put(body.parse()?))),
        ["logger"] => BeforeBoot(Preparation::Logger(body.parse()?)),
        ["metrics"] => BeforeBoot(Preparation::Metrics(body.parse()?)),
        ["serial"] => BeforeBoot(Preparation::Serial(body.parse()?)),
        ["snapshot", "load"] => BeforeBoot(Preparation::LoadSnapshot(body.parse()?)),
        ["snapshot", "create"] => {
            let body: CreateSnapshotBody = body.parse()?;
            AfterBoot(Command::Snapshot(body.kind()?, body))
        }
        _ => return Ok(None),
    }))
}

fn patch(path: &[&str], body: &mut Payload) -> Result<Option<Request>> {
    Ok(Some(match path {
        ["vm"] => AfterBoot(match body.parse::<StateBody>()?.state {
            VmState::Paused => Command::Pause,
            VmState::Resumed => Command::Resume,
        }),
        ["machine-config"] => set(Setting::MachinePatch(body.parse()?)),
        ["mmds"] => Anytime(Query::Metadata(MetadataRequest::Patch(body.parse()?))),
        ["drives", id] => AfterBoot(Command::Drive(
            body.parse_for(id, |drive: &DrivePatch| &drive.drive_id)?,
        )),
        ["network-interfaces", id] => AfterBoot(Command::Interface(
            body.parse_for(id, |net: &InterfacePatch| &net.iface_id)?,
        )),
        ["pmem", id] => AfterBoot(Command::Pmem(
            body.parse_for(id, |pmem: &PmemPatch| &pmem.id)?,
        )),
        ["hotplug", "memory"] => AfterBoot(Command::RequestMemory(body.parse()?)),
        ["balloon", "hinting", "start"] => AfterBoot(Command::StartHinting(match body.bytes {
            [] => HintingStart::default(),
            _ => body.parse()?,
        })),
        ["balloon", "hinting", "stop"] => AfterBoot(Command::StopHinting),
        ["balloon"] => AfterBoot(Command::Balloon(body.parse()?)),
        ["balloon", "statistics"] => AfterBoot(Command::StatisticsInterval(body.parse()?)),
        _ => return Ok(None),
    }))
}
