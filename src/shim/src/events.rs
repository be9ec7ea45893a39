//! Events for containerd, in order. They wait while it restarts.

use std::time::{Duration, SystemTime};

use containerd_shim_protos::api::ForwardRequest;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::{MessageField, MessageFull};
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::shim_async::{Client, EventsClient};
use containerd_shim_protos::ttrpc::{self, context};
use jumpjack_error::Error;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::log;

/// Later ones are dropped. containerd asks for each task's state when it is back.
const MAX_WAITING: usize = 1024;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Publisher(mpsc::Sender<Entry>);

enum Entry {
    Event(Envelope),
    Flush(oneshot::Sender<()>),
}

/// As containerd names a type: without a host.
pub fn pack<M: MessageFull>(message: &M) -> Any {
    Any {
        type_url: M::descriptor().full_name().into(),
        value: message.write_to_bytes().expect("it is in memory"),
        ..Any::default()
    }
}

impl Publisher {
    pub fn start(socket: String, namespace: String) -> Self {
        let (sender, mut entries) = mpsc::channel(MAX_WAITING);
        let address = format!("unix://{}", socket.trim_start_matches("unix://"));
        tokio::spawn(async move {
            let mut client = None;
            while let Some(entry) = entries.recv().await {
                match entry {
                    Entry::Flush(done) => _ = done.send(()),
                    Entry::Event(mut envelope) => {
                        envelope.namespace.clone_from(&namespace);
                        forward(&mut client, &address, envelope).await;
                    }
                }
            }
        });
        Self(sender)
    }

    pub fn publish(&self, topic: &str, event: &impl MessageFull) {
        let _ = self.0.try_send(Entry::Event(Envelope {
            timestamp: MessageField::some(SystemTime::now().into()),
            topic: topic.into(),
            event: MessageField::some(pack(event)),
            ..Envelope::default()
        }));
    }

    /// Waits a short while for containerd to take all that came before.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.0.try_send(Entry::Flush(done));
        let _ = timeout(FLUSH_TIMEOUT, flushed).await;
    }
}

async fn forward(client: &mut Option<EventsClient>, address: &str, envelope: Envelope) {
    let request = ForwardRequest {
        envelope: MessageField::some(envelope),
        ..ForwardRequest::default()
    };
    loop {
        let connected = match client.take() {
            Some(kept) => Ok(kept),
            None => Client::connect(address).await.map(EventsClient::new),
        };
        let Ok(connected) = connected else {
            sleep(RECONNECT_PAUSE).await;
            continue;
        };
        match connected
            .forward(context::with_duration(ANSWER_TIMEOUT), &request)
            .await
        {
            Ok(_) => {}
            Err(ttrpc::Error::RpcStatus(status)) => {
                log::warn(
                    "",
                    &Error::new(status.message).context("containerd refused an event"),
                );
            }
            // The connection was that to an earlier containerd.
            Err(_) => continue,
        }
        *client = Some(connected);
        return;
    }
}
