//! Entry points for fuzzers. Each says whether its input got past the first checks.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use crate::backup::Mirror;
use crate::ballots::Record;
use crate::copy::Copy;
use crate::format::{Entry, Header, PAGE, Page, PageId, Root};
use crate::key::Key;
use crate::wire::{self, Answer, Request};
use crate::{Contents, EtcdAccess, Home, Plan, Primary, Volume};

const SIZE: usize = 1 << 20;
const WRITTEN: usize = 8 * PAGE;

/// A lone volume that has had two flushes, as files.
struct Sample {
    key: String,
    registry: Vec<u8>,
    /// The pages of its copy that are not holes, with their offsets.
    pages: Vec<(u64, Vec<u8>)>,
}

static SAMPLE: LazyLock<Sample> = LazyLock::new(|| {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let plan = Plan {
        name: "a".parse().expect("it is a name"),
        size: SIZE as u64,
        contents: Contents::Raw,
        data: folder.path().join("data"),
        backups: Vec::new(),
        registry: Vec::new(),
        etcd: EtcdAccess::default(),
    };
    let volume = Home(folder.path().join("state"))
        .create(&plan)
        .expect("it has room");
    for value in [1, 2] {
        let primary = Primary::start(&volume, drop).expect("it is whole");
        (primary
            .write_at(&mut [value; WRITTEN], 0, None)
            .and_then(|()| primary.stop()))
        .expect("it has room");
    }
    let read = |path| fs::read(path).expect("it was written");
    let copy = read(Copy::path_in(volume.data(), &volume.key));
    let pages = (0..).step_by(PAGE).zip(copy.chunks(PAGE).map(Vec::from));
    let pages = pages.filter(|it| it.1 != [0; PAGE]).collect();
    Sample {
        key: volume.key.to_text(),
        registry: read(volume.folder.join("registry")),
        pages,
    }
});

fn with_sample<T>(work: impl FnOnce(&Volume) -> T) -> T {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let (key, home) = (folder.path().join("key"), Home(folder.path().join("state")));
    fs::write(&key, &SAMPLE.key).expect("it has room");
    let volume = home.open_with_key(
        &"a".parse().expect("it is a name"),
        &key,
        &folder.path().join("data"),
    );
    let volume = volume.expect("it is a key");
    (fs::create_dir_all(&volume.folder).and_then(|()| fs::create_dir(volume.data())))
        .and_then(|()| fs::write(volume.folder.join("registry"), &SAMPLE.registry))
        .expect("it has room");
    work(&volume)
}

/// Changes to a copy, in sixes: a page, a place in it, a mask, a page to copy over it, and whether to.
/// A volume on that gives the last flush or an error. The bytes are also parsed as each signed record.
pub fn copy(input: &[u8]) -> bool {
    let _ = postcard::from_bytes::<Header>(input).map(|it| it.root.describe());
    let _ = postcard::from_bytes::<(u64, Record)>(input);
    let _ = str::from_utf8(input).map(Key::parse);
    let mut pages = SAMPLE.pages.clone();
    for &[page, high, low, mask, other, is_copied] in input.as_chunks().0 {
        let [page, other] = [page, other].map(|it| usize::from(it) % pages.len());
        match is_copied % 2 {
            0 => pages[page].1[usize::from(u16::from_be_bytes([high, low])) % PAGE] ^= mask,
            _ => pages[page].1 = SAMPLE.pages[other].1.clone(),
        }
    }
    with_sample(|volume| {
        let file =
            fs::File::create(Copy::path_in(volume.data(), &volume.key)).expect("it has room");
        file.set_len(volume.key.geometry().slots() * PAGE as u64)
            .expect("it is sparse");
        pages
            .iter()
            .for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).expect("it has room"));
        let Ok(primary) = Primary::start_without_threads(volume, drop) else {
            return false;
        };
        for offset in (0..WRITTEN + PAGE).step_by(PAGE) {
            let (mut bytes, right) = ([9; PAGE], if offset < WRITTEN { 2 } else { 0 });
            let read = primary.read_at(&mut bytes, offset as u64);
            assert!(
                read.is_err() || bytes == [right; PAGE],
                "a changed block has passed"
            );
        }
        true
    })
}

/// For [`copy`].
pub fn copies() -> Vec<Vec<u8>> {
    vec![
        vec![1, 1, 1, 1, 1, 2, 9, 1, 1, 1, 3, 1],
        SAMPLE.key.as_bytes()[..24].into(),
    ]
}

struct Script<'a>(&'a [u8], Vec<u8>);

impl Read for Script<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Script<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The first answer is enough.
        self.1
            .extend(bytes.iter().take(PAGE.saturating_sub(self.1.len())));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a peer that has the key sends a backup. The bytes are also parsed as a backup's answers.
pub fn wire(input: &[u8]) -> bool {
    let mut answers = input;
    while wire::receive::<Answer>(&mut answers).is_ok() {}
    with_sample(|volume| {
        let (path, size) = (
            Copy::path_in(volume.data(), &volume.key),
            volume.key.geometry().slots() * PAGE as u64,
        );
        fs::File::create(&path)
            .and_then(|it| it.set_len(size))
            .expect("it is sparse");
        let mut script = Script(input, Vec::new());
        let _ = Mirror::open(volume, drop)
            .expect("it has room")
            .serve(&mut script, None);
        assert_eq!(
            path.metadata().expect("it is there").len(),
            size,
            "the copy has grown"
        );
        matches!(wire::receive(&script.1[..]), Ok(Answer::Welcome(_)))
    })
}

/// For [`wire`].
pub fn wires() -> Vec<Vec<u8>> {
    let entry = Entry {
        nonce: [1; 12],
        side: 1,
        ..Entry::default()
    };
    let pages = vec![
        Page {
            id: PageId::block(255),
            entry,
        },
        Page {
            id: PageId { level: 2, index: 0 },
            entry,
        },
    ];
    let requests = [
        Request::Hello(Some(3)),
        Request::Commit(Root {
            ballot: 3,
            flush: 1,
            entry,
            ..Root::default()
        }),
        Request::Fetch(pages.clone()),
        Request::Check(pages),
        Request::Ping,
        Request::Store {
            slot: 519,
            count: 1,
        },
    ];
    let (mut asked, mut answered) = (Vec::new(), Vec::new());
    requests
        .iter()
        .for_each(|it| wire::send(&mut asked, it).expect("it has room"));
    asked.extend([0; PAGE]);
    let answers = [
        Answer::Damaged(vec![1, 300]),
        Answer::Failed(jumpjack_error::Error::new("full")),
    ];
    answers
        .iter()
        .for_each(|it| wire::send(&mut answered, it).expect("it has room"));
    vec![asked, answered]
}
