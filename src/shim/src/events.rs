//! Events for containerd, in order. They wait while it restarts.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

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

/// While containerd is away, a process adds one event at most, and a container one more. Beyond this they are logged and dropped.
const MAX_WAITING: usize = 1 << 16;
/// So that a guest cannot flood containerd.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Publisher(mpsc::Sender<Entry>);

/// For an event that a guest can cause as often as it likes: when the last was published, and whether that still waits.
#[derive(Default)]
pub struct Repeats(Option<Instant>, Weak<()>);

enum Entry {
    /// The second lives until containerd has it.
    Event(Envelope, Arc<()>),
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
                    Entry::Event(mut envelope, _waiting) => {
                        envelope.namespace.clone_from(&namespace);
                        forward(&mut client, &address, envelope).await;
                    }
                }
            }
        });
        Self(sender)
    }

    pub fn publish(&self, topic: &str, event: &impl MessageFull) {
        self.enqueue(topic, event);
    }

    /// Leaves it out if the last one is recent or still waits, so that it cannot crowd others out.
    pub fn publish_repeated(&self, repeats: &mut Repeats, topic: &str, event: &impl MessageFull) {
        let Repeats(last, waiting) = repeats;
        if waiting.strong_count() == 0 && last.is_none_or(|it| it.elapsed() > REPEAT_INTERVAL) {
            *repeats = Repeats(Some(Instant::now()), self.enqueue(topic, event));
        }
    }

    fn enqueue(&self, topic: &str, event: &impl MessageFull) -> Weak<()> {
        let envelope = Envelope {
            timestamp: MessageField::some(SystemTime::now().into()),
            topic: topic.into(),
            event: MessageField::some(pack(event)),
            ..Envelope::default()
        };
        let waiting = Arc::new(());
        if self
            .0
            .try_send(Entry::Event(envelope, waiting.clone()))
            .is_err()
        {
            let cause = format!(
                "an event of {topic} is dropped, since containerd has left {MAX_WAITING} waiting"
            );
            log::warn("", &Error::new(cause).help("restart containerd"));
        }
        Arc::downgrade(&waiting)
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

#[cfg(test)]
mod tests {
    use containerd_shim_protos::events::task::TaskOOM;

    use super::*;

    #[test]
    fn an_event_that_repeats_waits_only_once_and_comes_again_when_that_is_taken() {
        let (sender, mut queue) = mpsc::channel(4);
        let (publisher, mut repeats) = (Publisher(sender), Repeats::default());
        let mut publish_much_later = || {
            repeats.0 = None;
            publisher.publish_repeated(&mut repeats, "oom", &TaskOOM::default());
        };
        (0..10).for_each(|_| publish_much_later());
        assert_eq!(queue.len(), 1);
        drop(queue.try_recv());
        publish_much_later();
        assert_eq!(queue.len(), 1);
    }
}
