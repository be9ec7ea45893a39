//! The one cache, in `$XDG_CACHE_HOME/jumpjack`: its parts, their bounds, and the locks on entries in use.

mod entry;
mod part;

pub use entry::{Entry, hold, hold_until_exit};
pub(crate) use entry::{children, remove};
pub use part::{EMULATED_HOST, IMAGES, PARTS, PREPARED, Part, VERIFIED, folder};
pub(crate) use part::{KEEP_UNUSED, LAYERS, SOURCES};
