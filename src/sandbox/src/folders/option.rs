//! Docker's way to name a shared folder.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::drives::mount_point;

/// `HOST:GUEST[:ro]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FolderOption {
    pub(super) path: PathBuf,
    pub(super) mount_point: PathBuf,
    pub(super) is_read_only: bool,
}

impl FromStr for FolderOption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form =
            "write HOST:GUEST or HOST:GUEST:ro, where GUEST is an absolute path such as /src";
        // The host's path may hold colons.
        let cut = text.rfind(":/").filter(|&at| at > 0).ok_or(form)?;
        let rest = &text[cut + 1..];
        let (guest, mode) = rest.split_once(':').unwrap_or((rest, "rw"));
        if !matches!(mode, "ro" | "rw") {
            return Err(format!("{mode:?} is neither ro nor rw"));
        }
        Ok(Self {
            path: text[..cut].into(),
            mount_point: mount_point(guest)?,
            is_read_only: mode == "ro",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_absolute_path_is_the_guests() {
        for (text, path, mount_point, is_read_only) in [
            (".:/src", ".", "/src", false),
            ("/a:/b:ro", "/a", "/b", true),
            ("/12:30:/a, b:/c/:rw", "/12:30:/a, b", "/c", false),
        ] {
            let (path, mount_point) = (path.into(), mount_point.into());
            let expected = FolderOption {
                path,
                mount_point,
                is_read_only,
            };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn a_mode_that_is_not_understood_never_means_writable() {
        for text in [
            "/a",
            ":/b",
            "/a:b",
            "/a:/",
            "/a:/b/..",
            "/a:/b:",
            "/a:/b:readonly",
            "/a:/b:RO",
        ] {
            assert!(text.parse::<FolderOption>().is_err(), "{text}");
        }
    }
}
