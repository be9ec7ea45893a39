//! `verified:URL/NAME`.

use std::fmt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::invalid;

const SCHEME: &str = "verified:";
const MAX_NAME: usize = 128;
const FORMS: &str = "write verified:https://HOST/STORE/NAME, the same with http, or verified:file:///STORE/NAME with an absolute path";

/// An image in a store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "PathBuf")]
pub struct Address {
    /// Of the image's folder. It has no slash at its end.
    url: Url,
    name: String,
}

impl Address {
    /// Whether `named` is meant as one, and so is no path.
    pub fn is_meant(named: &Path) -> bool {
        (named.as_os_str().as_encoded_bytes()).starts_with(SCHEME.as_bytes())
    }

    /// Reads one as a user writes it.
    pub fn parse(named: &Path) -> Result<Self> {
        let text = named.to_str().and_then(|it| it.strip_prefix(SCHEME));
        let url = text.filter(|it| it.contains("://") || it.starts_with("file:/"));
        let url = url.and_then(|it| Url::parse(it.trim_end_matches('/')).ok());
        let is_known = |url: &Url| match url.scheme() {
            "file" => url.to_file_path().is_ok(),
            other => matches!(other, "http" | "https"),
        };
        let url =
            (url.filter(is_known)).ok_or_else(|| invalid("it is no store's URL").help(FORMS))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid("its URL holds a login, which logs would show")
                .help("limit the store by network, or put a proxy that logs in before it"));
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err(invalid("its URL has a ? or a #").help("write them as %3F and %23"));
        }
        let name = url.path().rsplit('/').next().unwrap_or_default().to_owned();
        check_name(&name).help(FORMS).map(|()| Self { url, name })
    }

    /// That of the image `name` in a folder.
    pub fn in_folder(store: &Path, name: &str) -> Result<Self> {
        let url = Url::from_file_path(store.canonicalize()?.join(name));
        let url = url.expect("the path is absolute");
        let name = name.into();
        Ok(Self { url, name })
    }

    /// The image's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The image's folder, if the store is on this host.
    pub fn folder(&self) -> Option<PathBuf> {
        (self.url.scheme() == "file").then(|| self.url.to_file_path().ok())?
    }

    pub(crate) fn url(&self) -> &Url {
        &self.url
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{SCHEME}{}", self.url)
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl TryFrom<PathBuf> for Address {
    type Error = Error;

    fn try_from(named: PathBuf) -> Result<Self> {
        Self::parse(&named)
    }
}

/// A name is a folder in a store and a file among the version floors.
pub fn check_name(name: &str) -> Result<()> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
    let begins_well = name.starts_with(|it: char| it.is_ascii_alphanumeric());
    if name.len() > MAX_NAME || !begins_well || !name.chars().all(is_allowed) {
        return Err(invalid(format!("{name:?} cannot be an image's name")).help(format!(
            "use at most {MAX_NAME} letters, digits, dots, hyphens and underscores, and begin with a letter or a digit"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_part_is_the_name_and_a_file_url_is_a_folder() {
        let parse = |text: &str| Address::parse(text.as_ref()).unwrap();
        let address = parse("verified:file:///my store/a%23/app/");
        assert_eq!(address.folder(), Some("/my store/a#/app".into()));
        assert_eq!(parse(&address.to_string()), address);
        let address = parse("verified:https://store.example:8443/app.v2");
        assert_eq!((address.name(), address.folder()), ("app.v2", None));
    }

    #[test]
    fn anything_else_is_refused_with_a_way_out() {
        for text in [
            "verified:store/app",
            "verified:file:store/app",
            "verified:file://store/app",
            "verified:ftp://store.example/app",
            "verified:http://store.example",
            "verified:http://store.example/app?v=1",
            "verified:http://me:secret@store.example/app",
            "verified:http://store.example/a%2F..",
        ] {
            let error = Address::parse(text.as_ref()).unwrap_err();
            assert!(error.way_out().is_some(), "{text}");
        }
    }
}
