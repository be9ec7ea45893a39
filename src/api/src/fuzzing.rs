//! Entry points for the fuzz targets. No path, socket or TAP that an input names is ever opened.

use std::cell::Cell;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use jumpjack_error::Result;
use jumpjack_mmds::Store;
use jumpjack_rando::fuzzing::MemoryFile;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::bodies::LimiterBody;
use crate::http::connection::Connection;
use crate::http::message::Response;
use crate::request::{Command, MetadataRequest, Preparation, Query, Request, Setting};
use crate::setup::Setup;
use crate::text_file::parse_json;
use crate::{ConfigFile, MonitorOptions, Server, routes};

/// A monitor before its boot, less all that reaches outside the process.
struct DryRun {
    setup: Setup,
    store: Store,
    file: MemoryFile,
}

impl DryRun {
    fn new() -> Self {
        Self {
            setup: Setup::new(&MonitorOptions::default()),
            store: Store::new(1000),
            file: MemoryFile::new(&[0; 512]),
        }
    }

    /// `body`, with our own file in place of each that it names.
    fn redirected<T: Serialize + DeserializeOwned>(&self, body: T) -> T {
        let mut fields = json!(body);
        let paths = fields.as_object_mut().into_iter().flatten();
        for (_, path) in paths.filter(|(name, value)| name.contains("path") && value.is_string()) {
            *path = json!(self.file.path());
        }
        serde_json::from_value(fields).expect("what the API reports, it also takes")
    }

    fn prepare(&mut self, step: Preparation) -> Result<()> {
        let setting = match step {
            Preparation::Set(setting) => *setting,
            Preparation::Logger(body) => return body.check().map(drop),
            Preparation::LoadSnapshot(body) => {
                return body
                    .memory()
                    .and_then(|_| body.change(&mut self.setup.description));
            }
            Preparation::Metrics(_) | Preparation::Serial(_) | Preparation::Start => return Ok(()),
        };
        let setting = match setting {
            Setting::BootSource(body) => Setting::BootSource(self.redirected(body)),
            Setting::Drive(body) if body.socket.is_some() => return Ok(()),
            Setting::Drive(body) => Setting::Drive(self.redirected(body)),
            Setting::Pmem(body) => Setting::Pmem(self.redirected(body)),
            Setting::Interface(body) => return body.mac().map(drop),
            Setting::Vsock(_) | Setting::Mmds(_) | Setting::SharedFolder(_) => return Ok(()),
            harmless => harmless,
        };
        self.setup.apply(setting)
    }

    fn handle(&mut self, request: Request) -> Result<Option<Value>> {
        match request {
            Request::BeforeBoot(step) => self.prepare(step)?,
            Request::Anytime(Query::Metadata(MetadataRequest::Put(value))) => {
                _ = self.store.put(value)
            }
            Request::Anytime(Query::Metadata(MetadataRequest::Patch(value))) => {
                _ = self.store.patch(value)
            }
            Request::Anytime(_) => {
                return Ok(Some(json!([
                    self.store.get(),
                    self.setup.description.as_config_file()
                ])));
            }
            Request::AfterBoot(Command::Drive(patch)) => _ = LimiterBody::limit(patch.rate_limiter),
            Request::AfterBoot(_) | Request::FlushMetrics => {}
        }
        Ok(None)
    }
}

/// A config file. Says whether it was taken.
pub fn config_file(bytes: &[u8]) -> bool {
    let _ = String::from_utf8_lossy(bytes).parse::<jumpjack_rando::Seed>();
    if parse_json::<Value>(bytes).is_ok_and(|file| file["cpu-config"].is_string()) {
        return false;
    }
    let mut monitor = DryRun::new();
    let file = ConfigFile::read(&MemoryFile::new(bytes).path());
    let taken = file.and_then(|file| file.apply(|step| monitor.prepare(step)));
    taken
        .inspect_err(|error| assert!(error.report().lines().count() <= 2))
        .is_ok()
}

/// What a client sends on one connection, in pieces of a size that its length decides. Says whether
/// a request was understood.
pub fn connection(bytes: &[u8]) -> bool {
    let (mut client, server) = UnixStream::pair().expect("two descriptors");
    client.set_nonblocking(true).expect("it is a socket");
    let mut connection =
        Connection::new(server, Server::DEFAULT_PAYLOAD_LIMIT).expect("it is a socket");
    let (mut monitor, mut understood, asked) = (DryRun::new(), false, Cell::new(None));
    let ask =
        |method: &str, path: &str, body: &[u8]| asked.set(Some(routes::parse(method, path, body)));
    let mut answers = Vec::new();
    for piece in bytes.chunks(32 << (bytes.len() % 8)) {
        let _ = client.write_all(piece);
        connection.advance(ask);
        while let Some(call) = asked.take() {
            understood |= call.request.is_ok();
            let answer = call.request.and_then(|request| monitor.handle(request));
            connection.respond(&Response::to_call(
                &answer.map_err(Into::into),
                call.is_deprecated,
            ));
            connection.advance(ask);
        }
        let _ = client.read_to_end(&mut answers);
    }
    assert!(answers.is_empty() || answers.starts_with(b"HTTP/1."));
    understood
}
