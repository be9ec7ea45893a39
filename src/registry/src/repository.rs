//! One repository of a registry, behind calls that block.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use oci_client::client::{BlobResponse, ClientConfig, SizedStream};
use oci_client::errors::{DigestError, OciDistributionError as Failure};
use oci_client::{Client, Reference, RegistryOperation, manifest};
use tokio::runtime::{self, Runtime};

use crate::credentials::Credentials;
use crate::failure::{self, PUSH_IT_AGAIN, TRY_AGAIN};
use crate::patience::within_limits;
use crate::route::Route;
use crate::{Name, certificates};

const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
/// One call of the client may make so many requests: for the challenge, a token, a redirect and its target.
const REQUESTS_PER_CALL: u32 = 4;

/// The repository that holds an image. Use it outside any async runtime.
pub struct Repository {
    client: Client,
    image: Reference,
    credentials: Credentials,
    patience: Duration,
    runtime: Runtime,
}

impl Repository {
    /// Connects, and logs in if the registry asks for that. It may stay silent for `patience` at a time.
    pub fn open(name: &Name, patience: Duration) -> Result<Self> {
        let image = name.checked()?;
        crate::set_up_clients(true)?;
        let route = match name.is_on_loopback() {
            true => Route::Loopback,
            false => Route::Remote,
        };
        let mut this = Self {
            client: client(name, route, patience)?,
            image,
            credentials: Credentials::stored_for(name.registry()),
            patience,
            runtime: runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
        };
        let mut login = this.log_in()?;
        if name.is_on_loopback() && login.as_ref().is_err_and(failure::is_lack_of_tls) {
            this.client = client(name, Route::PlainLoopback, patience)?;
            login = this.log_in()?;
        }
        let token = login.map_err(|failure| this.explain(&failure))?;
        // The client panics on a token that cannot be put in a header.
        if token.is_some_and(|token| token.contains(char::is_control)) {
            return Err(failure::malformed(name.registry()));
        }
        Ok(this)
    }

    /// The manifest or index with `digest`, or else the one that the name names. Gives its digest too,
    /// which has been checked.
    pub fn manifest(&self, digest: Option<&str>) -> Result<(Vec<u8>, String)> {
        let other = digest.map(|digest| self.image.clone_with_digest(digest.into()));
        let (image, auth) = (
            other.as_ref().unwrap_or(&self.image),
            &self.credentials.auth,
        );
        let answer = self.wait(self.client.pull_manifest_raw(image, auth, &MANIFEST_TYPES))?;
        let (bytes, digest) = answer.map_err(|failure| self.explain(&failure))?;
        Ok((bytes.into(), digest))
    }

    /// Gives `keep` the `rest` of a blob, which ends where the blob does, as pieces with their offsets.
    /// They begin at 0 if the registry cannot resume. The caller must check the digest.
    pub fn blob(
        &self,
        digest: &str,
        rest: Range<u64>,
        mut keep: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut at, mut body) = self.request_blob(digest, rest.start)?;
        let (registry, size) = (self.image.registry(), rest.end);
        let wrong_size = || {
            Error::new(format!("it is not {size} bytes long, as its manifest says"))
                .with_kind(ErrorKind::Invalid)
                .help(PUSH_IT_AGAIN)
        };
        if body.content_length.is_some_and(|it| it != size - at) {
            return Err(wrong_size());
        }
        while at < size {
            let next = async { tokio::time::timeout(self.patience, body.next()).await };
            let next = self.runtime.block_on(next);
            let broken = |cause: String| {
                let how_far = format!("{registry} broke off after {at} of {size} bytes{cause}");
                (Error::new(how_far).with_kind(ErrorKind::Unavailable)).help(TRY_AGAIN)
            };
            let piece = match next.map_err(|_| failure::stalled(registry))? {
                Some(Ok(piece)) => piece,
                // The client checks a digest where the body ends, and here that is too early.
                Some(Err(error)) if !failure::root_cause(&error).is::<DigestError>() => {
                    return Err(broken(format!(": {}", failure::root_cause(&error))));
                }
                _ => return Err(broken(String::new())),
            };
            if piece.len() as u64 > size - at {
                return Err(wrong_size());
            }
            keep(at, &piece)?;
            at += piece.len() as u64;
        }
        Ok(())
    }

    /// Gives the offset at which the body begins. The bare digest is passed, so that the client tries
    /// none of the other URLs that a manifest may list.
    fn request_blob(&self, digest: &str, from: u64) -> Result<(u64, SizedStream)> {
        let (client, image) = (&self.client, &self.image);
        let answer = match from {
            0 => (self.wait(client.pull_blob_stream(image, digest))?).map(BlobResponse::Full),
            _ => self.wait(client.pull_blob_stream_partial(image, digest, from, None))?,
        };
        match answer.map_err(|failure| self.explain(&failure))? {
            BlobResponse::Full(body) => Ok((0, body)),
            BlobResponse::Partial(body) => Ok((from, body)),
        }
    }

    fn log_in(&self) -> Result<Result<Option<String>, Failure>> {
        let auth = &self.credentials.auth;
        self.wait(self.client.auth(&self.image, auth, RegistryOperation::Pull))
    }

    fn wait<T>(&self, call: impl Future<Output = T>) -> Result<T> {
        let deadline = self.patience * REQUESTS_PER_CALL;
        self.runtime.block_on(within_limits(deadline, call))
    }

    fn explain(&self, failure: &Failure) -> Error {
        failure::explain(failure, self.image.registry(), &self.credentials)
    }
}

fn client(name: &Name, route: Route, patience: Duration) -> Result<Client> {
    let own = Path::new(certificates::DOCKER_FOLDER).join(name.registry());
    let config = ClientConfig {
        extra_root_certificates: certificates::in_folder(&own)?,
        connect_timeout: Some(patience),
        // This is longer, so that a silence within a blob meets our own timeout first.
        read_timeout: Some(patience + patience / 10),
        user_agent: concat!("jumpjack/", env!("CARGO_PKG_VERSION")),
        ..route.config(|variable| std::env::var(variable).ok())
    };
    (Client::try_from(config).map_err(|it| Error::new(failure::root_cause(&it))))
        .context(|| "cannot set up HTTPS")
        .help(&format!("check HTTPS_PROXY, and the files in {own:?}"))
}
