//! The API's thread. It reads and parses requests, and sends their responses.

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::connection::Connection;
use super::mailbox::{ClientId, Mailbox};
use super::message::Response;
use crate::routes;

const MAX_CONNECTIONS: usize = 64;
/// With no place free, a connection that has been silent this long gives its own to a new one.
const SILENCE: Duration = Duration::from_secs(5);
/// While calls are queued, the thread looks this often whether it can answer them itself.
const RECHECK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

pub(super) struct Worker {
    pub listener: UnixListener,
    pub payload_limit: usize,
    pub mailbox: Arc<Mailbox>,
    pub after_input: fn(),
}

type Clients = Vec<(ClientId, Connection)>;

impl Worker {
    pub fn serve(&self) {
        let (mut clients, mut last_id) = (Clients::new(), 0);
        loop {
            let (has_newcomer, ready) = self.wait(&clients);
            self.mailbox.has_response.clear();
            for &id in &ready {
                self.advance(&mut clients, id, None);
            }
            let (responses, is_closed) = {
                let mut contents = self.mailbox.lock();
                contents.answer_without_main_thread();
                (std::mem::take(&mut contents.responses), contents.is_closed)
            };
            let has_worked = !ready.is_empty() || !responses.is_empty();
            for (id, response) in responses {
                self.advance(&mut clients, id, Some(response));
            }
            if has_worked {
                (self.after_input)();
            }
            if is_closed {
                return;
            }
            if has_newcomer {
                last_id += 1;
                self.accept(&mut clients, last_id);
            }
        }
    }

    /// Says whether a client wants to connect, and which of the others are ready.
    fn wait(&self, clients: &Clients) -> (bool, Vec<ClientId>) {
        let mut sources = vec![
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.mailbox.has_response, PollFlags::IN),
        ];
        let mut ids = Vec::new();
        for (id, connection) in clients {
            if let Some(interest) = connection.interest() {
                sources.push(interest);
                ids.push(*id);
            }
        }
        // After a signal nothing is ready, and the loop comes back here.
        let _ = poll(
            &mut sources,
            (ids.len() < clients.len()).then_some(&RECHECK),
        );
        let is_ready = |source: &PollFd| !source.revents().is_empty();
        let mut polled = sources[2..].iter();
        ids.retain(|_| polled.next().is_some_and(is_ready));
        (is_ready(&sources[0]), ids)
    }

    fn advance(&self, clients: &mut Clients, id: ClientId, response: Option<Response>) {
        let Some(index) = clients.iter().position(|client| client.0 == id) else {
            return;
        };
        let connection = &mut clients[index].1;
        if let Some(response) = response {
            connection.respond(&response);
        }
        let is_open = connection.advance(|method, path, body| {
            let call = routes::parse(method, path, body);
            self.mailbox.lock().calls.push_back((id, call));
            self.mailbox.has_call.wake();
        });
        if !is_open {
            clients.remove(index);
        }
    }

    fn accept(&self, clients: &mut Clients, id: ClientId) {
        let accepted = (self.listener.accept())
            .and_then(|(stream, _)| Connection::new(stream, self.payload_limit));
        if accepted.is_ok() && clients.len() == MAX_CONNECTIONS {
            clients.sort_by_key(|(_, connection)| std::cmp::Reverse(connection.last_active));
            if let Some((dropped, _)) = clients.pop_if(|(_, it)| it.last_active.elapsed() > SILENCE)
            {
                self.mailbox
                    .lock()
                    .calls
                    .retain(|(client, _)| *client != dropped);
            }
        }
        match accepted {
            Ok(connection) if clients.len() < MAX_CONNECTIONS => clients.push((id, connection)),
            Ok(connection) => connection.turn_away(&Response::busy(MAX_CONNECTIONS)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Out of descriptors, say. The listener stays readable, so this must not spin.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
