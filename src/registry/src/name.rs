//! The names of images: `docker://REGISTRY/NAME:TAG`, and Docker's short forms.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;

use jumpjack_error::{Error, ErrorKind, Result};
use oci_client::Reference;

const PREFIX: &str = "docker://";
pub const DOCKER_HUB: &str = "docker.io";
const FORM: &str = "write docker://REGISTRY/NAME:TAG or docker://REGISTRY/NAME@sha256:DIGEST, with NAME in lower case";

/// An image in a registry. All the spellings of one are equal.
#[derive(Debug, PartialEq, Eq)]
pub struct Name {
    registry: String,
    repository: String,
    /// `:TAG`, or `@DIGEST`.
    version: String,
}

impl Name {
    /// Gives nothing for a path that does not begin with `docker://`.
    ///
    /// The name is only completed here. The client's parser checks it before a pull: that compiles a
    /// regular expression, which would slow down each start from the cache.
    pub fn of(named: &Path) -> Option<Self> {
        let named = named.to_string_lossy();
        let text = named.strip_prefix(PREFIX)?;
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, rest) = match text.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((first, rest)) if is_host(first) => (first, rest),
            _ => (DOCKER_HUB, text),
        };
        let (repository, version) = rest.split_at(rest.find([':', '@']).unwrap_or(rest.len()));
        // A tag beside a digest is only a remark.
        let version = version.find('@').map_or(version, |at| &version[at..]);
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        Some(Self {
            registry: registry.into(),
            repository: format!("{}{repository}", if is_official { "library/" } else { "" }),
            version: if version.is_empty() {
                ":latest"
            } else {
                version
            }
            .into(),
        })
    }

    pub(crate) fn registry(&self) -> &str {
        &self.registry
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let host = self.registry.split(':').next().unwrap_or_default();
        host == "localhost" || host.parse().is_ok_and(|it: Ipv4Addr| it.is_loopback())
    }

    pub(crate) fn checked(&self) -> Result<Reference> {
        self.to_string().parse().map_err(|cause| {
            Error::new(format!("it is no name of an image: {cause}"))
                .with_kind(ErrorKind::Invalid)
                .help(FORM)
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}/{}{}", self.registry, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        Name::of(format!("{PREFIX}{text}").as_ref()).unwrap()
    }

    #[test]
    fn short_forms_are_completed_as_the_client_completes_them() {
        let pinned = format!("registry.example:5000/app@sha256:{}", "a".repeat(64));
        for (short, whole) in [
            ("debian", "docker.io/library/debian:latest"),
            ("debian:12.5", "docker.io/library/debian:12.5"),
            ("index.docker.io/debian:12", "docker.io/library/debian:12"),
            ("team/app", "docker.io/team/app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("box:5000/a/b/c:v1", "box:5000/a/b/c:v1"),
            (&pinned, &pinned),
        ] {
            assert_eq!(name(short).to_string(), whole);
            assert_eq!(name(short).checked().unwrap(), short.parse().unwrap());
        }
        assert_eq!(name(&pinned.replace('@', ":v1@")), name(&pinned));
        assert_eq!(Name::of("./docker://debian".as_ref()), None);
    }

    #[test]
    fn a_malformed_name_is_refused_with_the_right_form() {
        for text in [
            "",
            "registry.example/",
            "registry.example/App",
            "registry.example/app:",
            "registry.example/../app",
            "registry.example/app@sha256:abc",
            "https://registry.example/app",
        ] {
            let error = name(text).checked().expect_err(text);
            assert_eq!(error.way_out(), Some(FORM));
        }
    }

    #[test]
    fn only_the_loopback_counts_as_such() {
        let hosts = [
            "localhost:5000",
            "127.8.0.1",
            "127.0.0.1.example",
            "localhost.example",
            "192.0.2.1:5000",
        ];
        let found = hosts.map(|host| name(&format!("{host}/app")).is_on_loopback());
        assert_eq!(found, [true, true, false, false, false]);
    }
}
