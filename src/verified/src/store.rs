//! Reading a store's files, from a folder or a web server. Nothing that it gives is believed.

use std::error::Error as _;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use reqwest::StatusCode;
use reqwest::blocking::{Client, Response};
use reqwest::header::{CACHE_CONTROL, HeaderName, LOCATION, RANGE};
use reqwest::redirect::Policy;

use crate::{Address, invalid, manifest};

/// How long a server may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
/// Once its patience is over, an answer that is slower than this is given up.
const MIN_BYTES_PER_SECOND: u64 = 4 << 10;
const MAX_REDIRECTS: usize = 5;
const CHECK_THE_STORE: &str = "check that the store is up, and its URL";

/// The files of one image. Use it outside any async runtime.
pub struct Store {
    address: Address,
    /// A boot that finds all its blocks on this host never makes it.
    client: OnceLock<Result<Client>>,
}

impl Store {
    /// It connects only when it is read.
    pub fn at(address: Address) -> Self {
        let client = OnceLock::new();
        Self { address, client }
    }

    /// Where it is.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The latest manifest's file, cut just beyond its limit.
    pub(crate) fn manifest(&self) -> Result<Vec<u8>> {
        let source: Box<dyn Read> = match self.address.folder() {
            Some(folder) => Box::new(open(folder, manifest::FILE)?),
            None => Box::new(self.request(manifest::FILE, CACHE_CONTROL, "no-cache")?),
        };
        let mut bytes = Vec::new();
        let mut limited = Timed::new(source).take((manifest::MAX_MIB << 20) + 1);
        limited.read_to_end(&mut bytes).map_err(broken_off)?;
        Ok(bytes)
    }

    /// A part of `file`, which must not be empty. Turn an error in reading it with [`broken_off`].
    pub(crate) fn get(&self, file: &str, range: Range<u64>) -> Result<impl Read + use<>> {
        let source: Box<dyn Read> = match self.address.folder() {
            Some(folder) => {
                let mut file = open(folder, file)?;
                file.seek(io::SeekFrom::Start(range.start))?;
                Box::new(file)
            }
            None => {
                let wanted = format!("bytes={}-{}", range.start, range.end - 1);
                let response = self.request(file, RANGE, &wanted)?;
                if response.status() != StatusCode::PARTIAL_CONTENT && range.start > 0 {
                    return Err(Error::new("the store's server ignores ranges")
                        .with_kind(ErrorKind::Unsupported)
                        .help("serve it with one that has range requests, such as nginx"));
                }
                Box::new(response)
            }
        };
        Ok(Timed::new(source).take(range.end - range.start))
    }

    pub(crate) fn read(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(range.end - range.start).map_err(Error::new)?];
        self.get(file, range)?
            .read_exact(&mut bytes)
            .map_err(broken_off)?;
        Ok(bytes)
    }

    fn request(&self, file: &str, header: HeaderName, value: &str) -> Result<Response> {
        let client = self.client.get_or_init(|| self.make_client()).as_ref();
        let request = client
            .map_err(Error::clone)?
            .get(format!("{}/{file}", self.address.url()));
        let response = request.header(header, value).send().map_err(|error| {
            let causes = std::iter::successors(error.source(), |&it| it.source());
            unreachable(causes.last().unwrap_or(&error))
        })?;
        let status = response.status();
        let answer = format!("it answers {status} for {file}");
        match status.as_u16() {
            200 | 206 => Ok(response),
            408 | 429 | 500.. => Err(unreachable(answer)),
            300..400 => {
                let target = response
                    .headers()
                    .get(LOCATION)
                    .and_then(|it| it.to_str().ok());
                Err(invalid(format!(
                    "the store redirects to {:?}",
                    target.unwrap_or_default()
                ))
                .help(
                    "name the store by that URL; only redirects from https to https are followed",
                ))
            }
            404 | 410 => Err(lacking(file)),
            416 => Err(invalid(format!("the store's {file} is cut short"))),
            _ => Err(Error::new(format!("the store refuses: {answer}"))
                .help("let this host read the store's files")),
        }
    }

    fn make_client(&self) -> Result<Client> {
        let url = self.address.url();
        let has_tls = url.scheme() == "https";
        jumpjack_registry::set_up_clients(has_tls)?;
        let mut client = Client::builder()
            .timeout(PATIENCE)
            .connect_timeout(CONNECT_PATIENCE);
        client = match has_tls {
            true => client
                .https_only(true)
                .redirect(Policy::limited(MAX_REDIRECTS)),
            // Anyone on the way could send us anywhere.
            false => client.tls_certs_only([]).redirect(Policy::none()),
        };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        // A proxy would reach its own loopback.
        if host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback()) {
            client = client.no_proxy();
        }
        client
            .build()
            .map_err(Error::new)
            .context(|| "cannot set up an HTTP client")
    }
}

fn open(folder: PathBuf, file: &str) -> Result<File> {
    InputFile::open(folder.join(file))
        .map(File::from)
        .map_err(|error| {
            match (
                error.kind(),
                folder.parent().is_some_and(|store| store.exists()),
            ) {
                (ErrorKind::NotFound, true) => lacking(file),
                (ErrorKind::NotFound, false) => unreachable("its folder does not exist"),
                _ => error,
            }
        })
}

fn lacking(file: &str) -> Error {
    let help = match file {
        manifest::FILE => "check the store's URL and the image's name",
        _ => "copy all of the store, and keep a version for as long as it has readers",
    };
    (Error::new(format!("the store has no {file}")).with_kind(ErrorKind::NotFound)).help(help)
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(format!("the store cannot be reached: {cause}"))
        .with_kind(ErrorKind::Unavailable)
        .help(CHECK_THE_STORE)
}

pub fn broken_off(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid("the store's answer is cut short"),
        _ => unreachable(format_args!("its answer broke off: {error}")),
    }
}

/// Ends an answer that only trickles.
struct Timed {
    source: Box<dyn Read>,
    waited: Duration,
    count: u64,
}

impl Timed {
    fn new(source: Box<dyn Read>) -> Self {
        let (waited, count) = Default::default();
        Self {
            source,
            waited,
            count,
        }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.waited > PATIENCE + Duration::from_secs(self.count / MIN_BYTES_PER_SECOND) {
            return Err(io::Error::other("it is too slow"));
        }
        let start = Instant::now();
        let count = self.source.read(buffer)?;
        (self.waited, self.count) = (self.waited + start.elapsed(), self.count + count as u64);
        Ok(count)
    }
}
