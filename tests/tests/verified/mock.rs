//! A store that a test can make lie.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use jumpjack_tests::Stage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Every 100th byte is changed.
    Altered,
    /// It gives right bytes of another place.
    Swapped,
    /// It hangs up half way.
    Cut,
    /// It sends noise for as long as that is read.
    Endless,
    /// It sends the whole file.
    NoRanges,
    Redirect,
    Down,
}

#[derive(Default)]
struct State {
    /// With the end of the names that it applies to, and how often.
    fault: Option<(Fault, &'static str, usize)>,
    /// The name and the length of each answer.
    log: Vec<(String, usize)>,
}

#[derive(Clone)]
pub struct Mock {
    address: SocketAddr,
    folder: PathBuf,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// It serves the stage's `store`.
    pub fn start(stage: &Stage) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            address: listener.local_addr().unwrap(),
            folder: stage.path("store"),
            state: Arc::default(),
        };
        let server = mock.clone();
        thread::spawn(move || {
            for (client, server) in listener.incoming().flatten().zip(std::iter::repeat(server)) {
                thread::spawn(move || server.serve(&client));
            }
        });
        mock
    }

    pub fn image(&self, name: &str) -> String {
        format!("verified:http://{}/{name}", self.address)
    }

    pub fn fail(&self, fault: Fault, files: &'static str) {
        self.fail_only(usize::MAX, fault, files);
    }

    pub fn fail_only(&self, times: usize, fault: Fault, files: &'static str) {
        self.state.lock().unwrap().fault = Some((fault, files, times));
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().fault = None;
    }

    /// Since the last call.
    pub fn answers(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state.lock().unwrap().log)
    }

    /// Of the files that end so, since the last call.
    pub fn bytes_sent(&self, files: &str) -> usize {
        self.answers()
            .iter()
            .filter(|it| it.0.ends_with(files))
            .map(|it| it.1)
            .sum()
    }

    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let mut lines = BufReader::new(client).lines().map_while(Result::ok);
        while let Some(first) = lines.next() {
            let name = first.split(' ').nth(1).unwrap()[1..].to_owned();
            let headers: Vec<_> = lines.by_ref().take_while(|it| !it.is_empty()).collect();
            let range = headers
                .iter()
                .find_map(|it| it.strip_prefix("range: bytes=")?.split_once('-'));
            let mut range = range
                .map(|(first, last)| first.parse().unwrap()..last.parse::<usize>().unwrap() + 1);
            let fault = self.take_fault(&name);
            let head = |status, length: usize| {
                format!("HTTP/1.1 {status} \r\ncontent-length: {length}\r\n\r\n")
            };
            let Ok(mut file) = fs::read(self.folder.join(&name)) else {
                return client.write_all(head(404, 0).as_bytes());
            };
            match fault {
                Some(Fault::Altered) => file.iter_mut().step_by(100).for_each(|it| *it ^= 1),
                Some(Fault::Swapped) => {
                    let by = crate::BLOCK.min(file.len() / 2);
                    file.rotate_left(by);
                }
                Some(Fault::NoRanges) => range = None,
                Some(Fault::Down) => return Ok(()),
                Some(Fault::Redirect) => {
                    return write!(
                        client,
                        "HTTP/1.1 302 \r\nlocation: http://{}/elsewhere\r\n\r\n",
                        self.address
                    );
                }
                Some(Fault::Endless) => {
                    let mut answer = b"HTTP/1.1 206 \r\n\r\n".chain(io::repeat(1));
                    return io::copy(&mut answer, &mut client).map(drop);
                }
                Some(Fault::Cut) | None => {}
            }
            let status = if range.is_some() { 206 } else { 200 };
            let body = range.map_or(&file[..], |it| {
                &file[it.start.min(file.len())..it.end.min(file.len())]
            });
            self.state.lock().unwrap().log.push((name, body.len()));
            client.write_all(head(status, body.len()).as_bytes())?;
            if fault == Some(Fault::Cut) {
                return client.write_all(&body[..body.len() / 2]);
            }
            client.write_all(body)?;
        }
        Ok(())
    }

    fn take_fault(&self, name: &str) -> Option<Fault> {
        let mut state = self.state.lock().unwrap();
        let (fault, _, times) = state
            .fault
            .as_mut()
            .filter(|it| name.ends_with(it.1) && it.2 > 0)?;
        *times -= 1;
        Some(*fault)
    }
}
