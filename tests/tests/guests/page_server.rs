//! Serves a restored guest's memory through userfaultfd, as a platform's own program would.

use std::collections::HashSet;
use std::fs::File;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jumpjack_tests::{Snapshot, Stage, Vm};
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
