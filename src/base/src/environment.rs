//! Paths that environment variables name.

use std::env;
use std::path::PathBuf;

use jumpjack_error::{Error, Result};

/// The path in `variable`, unless that is unset or empty.
pub fn path_from_env(variable: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).filter(|path| !path.is_empty());
    path.map(PathBuf::from)
}

/// Our folder under an XDG base directory, whose default is `in_home`. It may not exist yet.
pub fn xdg_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = path_from_env(variable).filter(|it| it.is_absolute());
    let base = named.or_else(|| Some(env::home_dir()?.join(in_home)))?;
    Some(base.join("jumpjack"))
}

/// Our folder for what must last, or be trusted. It may not exist yet.
pub fn state_folder() -> Result<PathBuf> {
    xdg_folder("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
        Error::new("there is no home folder for what must last")
            .help("point XDG_STATE_HOME at a folder that you can write to")
    })
}
