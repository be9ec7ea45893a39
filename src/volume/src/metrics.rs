//! A status for Prometheus.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_http::{RequestHead, ResponseHead};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::status::{Member, MemberState, State, Status};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MAX_HEAD: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(2);

/// Neither a name nor an address can hold a character that needs escaping.
type Labels = Vec<(&'static str, String)>;

/// In the OpenMetrics format.
pub fn metrics_text(status: &Status) -> String {
    let mut registry = Registry::with_prefix("jumpjack_volume");
    let volume = || vec![("volume", status.name.clone())];
    let one = |value: u64| vec![(volume(), value)];
    let each = |value: fn(&Member) -> u64| {
        let labels = |it: &Member| [volume(), vec![("backup", it.address.to_string())]].concat();
        status
            .backups
            .iter()
            .map(|it| (labels(it), value(it)))
            .collect()
    };
    let mut gauges: Vec<(_, _, Vec<(Labels, u64)>)> = vec![
        ("size_bytes", "The disk's size", one(status.size)),
        (
            "serving",
            "Whether writes and flushes go through",
            one((status.state == State::Serving).into()),
        ),
        (
            "failed",
            "Whether it is fenced, or its disk has failed",
            one((status.state == State::Failed).into()),
        ),
        (
            "ballot",
            "Rises with each primary",
            one(status.ballot.into()),
        ),
        (
            "backup_current",
            "Whether a backup has every flush",
            each(|it| (it.state == MemberState::Current).into()),
        ),
        (
            "backup_lag_flushes",
            "Flushes that a backup lacks",
            each(|it| it.lag_flushes),
        ),
        (
            "backup_lag_bytes",
            "Written since the last flush that a backup confirmed",
            each(|it| it.lag_bytes),
        ),
    ];
    let mut counters = vec![(
        "flushes",
        "Flushes that changed something",
        one(status.flush),
    )];
    if let Some(repair) = &status.repair {
        gauges.extend([
            (
                "repairing",
                "Whether the primary's copy is known to lack pages",
                one((!repair.is_whole).into()),
            ),
            (
                "lost_pages",
                "Pages that no copy has",
                one(repair.lost_pages),
            ),
        ]);
        counters.extend([
            (
                "scrubs",
                "Checks of every page of every copy",
                one(repair.scrubs),
            ),
            (
                "checked_pages",
                "Pages checked in the background",
                one(repair.checked_pages),
            ),
            (
                "repaired_pages",
                "Pages replaced in the primary's copy",
                one(repair.repaired_pages),
            ),
            (
                "backup_repaired_pages",
                "Pages sent again to a backup",
                each(|it| it.repaired_pages),
            ),
            (
                "failed_requests",
                "Requests that got an error",
                one(repair.failed_requests),
            ),
        ]);
    }
    for (name, help, values) in gauges {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value.cast_signed());
        }
        registry.register(name, help, family);
    }
    for (name, help, values) in counters {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        registry.register(name, help, family);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string has room");
    text
}

/// Answers `GET /metrics`, one client at a time, for as long as the process lives.
pub fn serve_metrics(
    listener: TcpListener,
    status: impl Fn() -> Status + Send + 'static,
) -> io::Result<()> {
    let serve = move || {
        for client in listener.incoming() {
            if client.and_then(|it| answer(it, &status)).is_err() {
                // It may be a lack of descriptors.
                thread::sleep(Duration::from_millis(10));
            }
        }
    };
    thread::Builder::new().spawn(serve).map(drop)
}

fn answer(mut client: TcpStream, status: &impl Fn() -> Status) -> io::Result<()> {
    let (mut head, mut length, began) = ([0; MAX_HEAD], 0, Instant::now());
    let (is_found, version) = loop {
        client.set_read_timeout(Some(PATIENCE.saturating_sub(began.elapsed())))?;
        length += Some(client.read(&mut head[length..])?)
            .filter(|&it| it > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        if let Some(request) =
            RequestHead::parse(&head[..length], MAX_HEAD).map_err(|_| io::ErrorKind::InvalidData)?
        {
            let path = request.path.split('?').next();
            break (
                (request.method, path) == ("GET", Some("/metrics")),
                request.minor_version,
            );
        }
    };
    let (code, kind, body) = match is_found {
        true => ("200 OK", CONTENT_TYPE, metrics_text(&status())),
        false => (
            "404 Not Found",
            "text/plain",
            "there is only GET /metrics\n".into(),
        ),
    };
    let head = ResponseHead::new(code)
        .content(kind, body.len())
        .connection(false);
    client.set_write_timeout(Some(PATIENCE))?;
    client.write_all(&[head.encode(version), body.into()].concat())
}
