//! The HTTP side: connections and routes.

mod auth;
mod body;
mod changes;
mod dead_letters;
mod description;
mod event_stream;
mod functions;
mod invoke;
mod operations;
mod parameters;
mod peer;
mod refusal;
#[cfg(any(test, feature = "fuzzing"))]
pub mod samples;
mod state;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use event_stream::EventStream;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
pub use peer::Peer;
use percent_encoding::percent_decode_str;
use refusal::Refusal;
use rustix::net::sockopt::set_tcp_user_timeout;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinHandle;

use crate::call::Outcome;
use crate::catalog::{Catalog, Phase};

/// More wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 2048;
const MAX_BUFFER: usize = 64 << 10;
/// For the next request's headers, on a new connection or an idle one.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

const UNREAD_TIMEOUT_MS: u32 = 120_000;

type Response = hyper::Response<Either<Full<Bytes>, EventStream>>;

/// Where clients connect.
pub struct Listeners {
    /// For all, unless there is the other.
    pub main: std::net::TcpListener,
    /// On the emulated host, where every client seems to be root: for those of other users.
    pub for_strangers: Option<std::net::TcpListener>,
}

pub struct Front {
    catalog: Arc<Catalog>,
}

/// The headers' values are our own.
fn respond(
    status: StatusCode,
    headers: impl IntoIterator<Item = (&'static str, String)>,
    body: impl Into<Bytes>,
) -> Response {
    let mut response = Response::new(Either::Left(Full::new(body.into())));
    *response.status_mut() = status;
    for (name, value) in [("content-type", "application/json".into())]
        .into_iter()
        .chain(headers)
    {
        response
            .headers_mut()
            .insert(name, value.try_into().expect("it is ASCII"));
    }
    response
}

fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// From the query.
fn parameter(head: &Parts, name: &str) -> Option<String> {
    let mut pairs = head.uri.query()?.split('&');
    let value = pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    Some(percent_decode_str(value).decode_utf8_lossy().into())
}

impl Front {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog }
    }

    /// One function whose own code fails does not make the server unfit for the others. No failure of
    /// a deployed one does, since its deployer may have asked for too much.
    fn can_start_sandboxes(&self) -> bool {
        let entries = self.catalog.entries();
        let all = || entries.iter().map(|it| it.deployment());
        let own = all().filter(|it| !it.is_deployed);
        let failures: Vec<_> = own.map(|it| *it.start_failure.borrow()).collect();
        (failures.is_empty() || all().any(|it| it.start_failure.borrow().is_none()))
            && !failures.contains(&Some(Outcome::Failed))
    }

    /// Serves until the first result is dropped. The second ends once every answer has been sent.
    pub fn listen(
        self: Arc<Self>,
        listeners: Listeners,
    ) -> std::io::Result<(oneshot::Sender<()>, JoinHandle<()>)> {
        let open = |listener: std::net::TcpListener| {
            (listener.set_nonblocking(true)).and_then(|()| TcpListener::from_std(listener))
        };
        let strangers = listeners.for_strangers.map(open).transpose()?;
        let (listener, (close, mut closed)) = (open(listeners.main)?, oneshot::channel());
        let (places, connections) = (
            Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            GracefulShutdown::new(),
        );
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(MAX_BUFFER);
        let listening = tokio::spawn(async move {
            loop {
                let ((stream, place), is_stranger) = tokio::select! {
                    accepted = accept(&listener, &places) => (accepted, false),
                    accepted = accept(strangers.as_ref().unwrap_or(&listener), &places), if strangers.is_some() => (accepted, true),
                    _ = &mut closed => break,
                };
                let peer =
                    Peer::of(stream.peer_addr(), stream.local_addr()).filter(|_| !is_stranger);
                let front = self.clone();
                let service = service_fn(move |request| front.clone().answer(request, peer));
                let connection =
                    connections.watch(http.serve_connection(TokioIo::new(stream), service));
                tokio::spawn(async move { (connection.await.is_ok(), drop(place)) });
            }
            drop((listener, strangers));
            connections.shutdown().await;
        });
        Ok((close, listening))
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Option<Peer>,
    ) -> Result<Response, Infallible> {
        let ((head, mut body), id) = (request.into_parts(), uuid::Uuid::new_v4().to_string());
        let mut response = self
            .route((&head, peer), &mut body, &id)
            .await
            .unwrap_or_else(Refusal::into_response);
        body::discard(body).await;
        response.headers_mut().insert(
            "x-amzn-requestid",
            HeaderValue::try_from(id).expect("it is ASCII"),
        );
        Ok(response)
    }

    async fn route(
        &self,
        (head, peer): (&Parts, Option<Peer>),
        body: &mut Incoming,
        id: &str,
    ) -> Result<Response, Refusal> {
        let path: Vec<_> = head
            .uri
            .path()
            .trim_end_matches('/')
            .split('/')
            .skip(1)
            .collect();
        let config = self.catalog.config();
        let proof = || auth::check_head(&config.credentials, head, SystemTime::now());
        match (head.method.as_str(), &path[..]) {
            ("POST", ["2015-03-31", "functions", name, "invocations"]) => {
                self.invoke(name, false, head, body, proof()?, id).await
            }
            (
                "POST",
                [
                    "2021-11-15",
                    "functions",
                    name,
                    "response-streaming-invocations",
                ],
            ) => self.invoke(name, true, head, body, proof()?, id).await,
            ("GET" | "HEAD", ["health"]) => {
                let (status, word) = match self.catalog.phase() {
                    Phase::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting"),
                    Phase::Ready if !self.can_start_sandboxes() => {
                        (StatusCode::SERVICE_UNAVAILABLE, "failing")
                    }
                    Phase::Ready => (StatusCode::OK, "ready"),
                    Phase::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
                };
                Ok(respond(status, [], json!({"status": word}).to_string()))
            }
            ("GET" | "HEAD", ["metrics"]) => {
                proof()?.check_body(b"")?;
                (self.catalog.entries().iter()).for_each(|it| it.deployment().usage.publish());
                Ok(respond(
                    StatusCode::OK,
                    [("content-type", crate::metrics::CONTENT_TYPE.into())],
                    self.catalog.host.metrics.text(),
                ))
            }
            ("GET" | "PUT", ["state", name]) => {
                self.state(name, (head, peer), body, proof()?).await
            }
            ("GET", ["dead-letters", name]) => {
                proof()?.check_body(b"")?;
                self.check_owner(head, peer)?;
                self.list_dead_letters(name, head).await
            }
            ("DELETE", ["dead-letters", name, request]) => {
                proof()?.check_body(b"")?;
                self.check_owner(head, peer)?;
                self.delete_dead_letter((name, request), head).await
            }
            (method, path) => {
                let operation = operations::find(method, path, head.uri.query()).ok_or_else(|| Refusal::new(
                    StatusCode::NOT_FOUND,
                    "UnknownOperationException",
                    "This server has Lambda's routes, such as POST /2015-03-31/functions/NAME/invocations, and GET /dead-letters/NAME, DELETE /dead-letters/NAME/REQUEST, GET and PUT /state/NAME, GET /health and GET /metrics",
                ))?;
                let named = path.get(2).copied().unwrap_or_default();
                self.manage(operation, named, head, body, proof()?).await
            }
        }
    }
}

async fn accept(
    listener: &TcpListener,
    places: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    let place = places
        .clone()
        .acquire_owned()
        .await
        .expect("it is never closed");
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                // Else a client that never reads would keep its place, and its response in memory.
                let _ = set_tcp_user_timeout(&stream, UNREAD_TIMEOUT_MS);
                return (stream, place);
            }
            // A lack of descriptors passes when other connections close.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}
