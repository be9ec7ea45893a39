//! Serves a restored guest's memory through userfaultfd, as a platform's own program would.

use std::collections::HashSet;
use std::fs::File;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jumpjack_tests::small::{furnish, tiny};
use jumpjack_tests::{Monitor, Snapshot, Stage, Vm, tiny_guest, with_kvm};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::{Value, json};

const EVENT_PAGE_FAULT: u8 = 0x12;
const EVENT_REMOVE: u8 = 0x15;
const UFFDIO_COPY: libc::Ioctl = 0xc028_aa03;

/// What the server has done so far.
#[derive(Default)]
pub struct Served {
    page_size: AtomicU64,
    copied: AtomicU64,
    removed: AtomicU64,
}

impl Served {
    pub fn page_size(&self) -> u64 {
        self.page_size.load(Ordering::Relaxed)
    }

    pub fn copied_mib(&self) -> u64 {
        self.copied.load(Ordering::Relaxed) >> 20
    }

    pub fn removed_mib(&self) -> u64 {
        self.removed.load(Ordering::Relaxed) >> 20
    }
}

/// Restores a snapshot from a server that ends with the monitor.
pub fn restore_through_server<'a>(stage: &'a Stage, snapshot: &Snapshot) -> (Vm<'a>, Arc<Served>) {
    let socket = snapshot.memory.with_extension("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    let memory = File::open(&snapshot.memory).unwrap();
    // So that the server is the only way to it.
    std::fs::remove_file(&snapshot.memory).unwrap();
    let served = Arc::new(Served::default());
    let record = served.clone();
    std::thread::spawn(move || Server::accept(&listener, memory, record).run());
    let backend = json!({"mem_backend": {"backend_type": "Uffd", "backend_path": socket}});
    (Vm::restore_with(stage, snapshot, backend), served)
}

/// Calls `body` with a new monitor, the request that loads a tiny guest through a page server, that
/// server's socket, and the process that the monitor takes for the server.
fn with_mortal_server(body: impl FnOnce(&Stage, Monitor, Value, UnixListener, Child)) {
    let on_stage = |stage: &Stage| {
        furnish(stage);
        let parent = tiny(stage).launch();
        parent.api.pause();
        let files = json!({"snapshot_path": "state", "mem_file_path": "memory"});
        parent.api.put("/snapshot/create", files).done();
        drop(parent);

        let listener = UnixListener::bind(stage.path("pages")).unwrap();
        let (descriptor, mut command) = (listener.as_raw_fd(), Command::new("cat"));
        // A socket's peer is the last process that has called listen.
        // SAFETY: that call is safe between a fork and an exec, and takes no pointers.
        unsafe { command.pre_exec(move || Ok(_ = libc::listen(descriptor, 1))) };
        let process = command.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let backend = json!({"backend_type": "Uffd", "backend_path": "pages"});
        let request = json!({"snapshot_path": "state", "mem_backend": backend, "resume_vm": true});
        body(
            stage,
            Monitor::start(stage, &[]),
            request,
            listener,
            process,
        );
    };
    with_kvm(|_| {}, |_| Stage::here(on_stage));
}

#[track_caller]
fn assert_ends_with(mut server: Child, monitor: Monitor) {
    server.kill().unwrap();
    server.wait().unwrap();
    let outcome = monitor.wait();
    assert!(
        outcome.status == Some(1) && outcome.log.contains("\"pages\" has died"),
        "{outcome}"
    );
}

#[test]
fn a_server_may_hang_up_but_its_death_ends_the_guest() {
    with_mortal_server(|stage, mut monitor, request, listener, process| {
        let memory = File::open(stage.path("memory")).unwrap();
        let (_until_the_end, stand_in) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            let mut server = Server::accept(&listener, memory, Arc::default());
            server.monitor = stand_in;
            server.run();
        });
        monitor.api.put("/snapshot/load", request).done();
        assert_eq!(tiny_guest::count(&mut monitor), "a1");
        assert_ends_with(process, monitor);
    });
}

#[test]
fn while_a_load_waits_for_pages_the_api_answers_and_the_servers_death_ends_the_monitor() {
    with_mortal_server(|_, monitor, request, listener, process| {
        let (mut loading, body) = (monitor.api.connect(), request.to_string());
        let head = format!(
            "PUT /snapshot/load HTTP/1.1\r\nContent-Length: {}",
            body.len()
        );
        write!(loading.get_mut(), "{head}\r\n\r\n{body}").unwrap();
        let (connection, _) = listener.accept().unwrap();
        (&connection).read_exact(&mut [0]).unwrap();
        assert_eq!(monitor.api.get("/").ok()["state"], "Not started");
        drop(connection);
        assert_ends_with(process, monitor);
    });
}

struct Server {
    monitor: UnixStream,
    faults: OwnedFd,
    regions: Vec<Value>,
    memory: File,
    /// Pages that the balloon has taken, which are zero from then on.
    removed: HashSet<u64>,
    served: Arc<Served>,
}

fn number(region: &Value, field: &str) -> u64 {
    region[field].as_u64().expect(field)
}

impl Server {
    fn accept(listener: &UnixListener, memory: File, served: Arc<Served>) -> Self {
        let (monitor, _) = listener.accept().unwrap();
        let mut text = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut text)];
        let message = recvmsg(&monitor, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
            panic!("no descriptor came");
        };
        let regions: Vec<Value> = serde_json::from_slice(&text[..message.bytes]).unwrap();
        let page_size = number(&regions[0], "page_size");
        served.page_size.store(page_size, Ordering::Relaxed);
        Self {
            monitor,
            faults: descriptors.next().unwrap(),
            regions,
            memory,
            removed: HashSet::new(),
            served,
        }
    }

    fn run(mut self) {
        let mut waiting = Vec::new();
        loop {
            let mut watched = [
                PollFd::new(&self.monitor, PollFlags::IN),
                PollFd::new(&self.faults, PollFlags::IN),
            ];
            let soon = Timespec {
                tv_sec: 0,
                tv_nsec: 1_000_000,
            };
            let _ = poll(&mut watched, (!waiting.is_empty()).then_some(&soon));
            if !watched[0].revents().is_empty() {
                return;
            }
            self.read_events(&mut waiting);
            waiting.retain(|&page| !self.fill(page));
        }
    }

    fn read_events(&mut self, waiting: &mut Vec<u64>) {
        let page_size = self.served.page_size();
        let mut event = [0; 32];
        while rustix::io::read(&self.faults, &mut event).is_ok() {
            let word = |index: usize| u64::from_ne_bytes(event.as_chunks().0[index]);
            match event[0] {
                EVENT_PAGE_FAULT => waiting.push(word(2) - word(2) % page_size),
                EVENT_REMOVE => {
                    let pages = (word(1)..word(2)).step_by(page_size.try_into().unwrap());
                    self.removed.extend(pages);
                    self.served
                        .removed
                        .fetch_add(word(2) - word(1), Ordering::Relaxed);
                }
                other => panic!("event {other:#x}"),
            }
        }
    }

    /// False while a removal is under way, during which the kernel takes no pages.
    fn fill(&self, page: u64) -> bool {
        let size = self.served.page_size();
        let mut bytes = vec![0; size.try_into().unwrap()];
        if !self.removed.contains(&page) {
            let offset = self.regions.iter().find_map(|region| {
                let inside = page.checked_sub(number(region, "base_host_virt_addr"))?;
                (inside < number(region, "size")).then(|| number(region, "offset") + inside)
            });
            self.memory
                .read_exact_at(&mut bytes, offset.unwrap())
                .unwrap();
            self.served.copied.fetch_add(size, Ordering::Relaxed);
        }
        let mut request = [page, bytes.as_ptr() as u64, size, 0, 0];
        // SAFETY: the kernel reads `bytes`, and writes only the last word of the request.
        let status = unsafe { libc::ioctl(self.faults.as_raw_fd(), UFFDIO_COPY, &raw mut request) };
        match (status, std::io::Error::last_os_error().raw_os_error()) {
            // Another thread's fault has brought the page, or the monitor has ended.
            (0, _) | (_, Some(libc::EEXIST | libc::ESRCH | libc::ENOENT)) => true,
            (_, Some(libc::EAGAIN)) => false,
            (_, error) => panic!("cannot fill a page: {error:?}"),
        }
    }
}
