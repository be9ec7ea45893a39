//! A function's zip in the cache, with the faults of the zip kept apart from those of the host.

use std::cell::Cell;
use std::fs::File;
use std::path::Path;

use jumpjack_error::{Context, Error, ErrorKind, Result};

use super::{Conversion, Image, Kind};
use crate::Source;

pub fn image(zip: &Path) -> Result<Image> {
    let is_refused = Cell::new(false);
    let unzip = |zip: &Path, disk: &Path| {
        let converted = crate::convert(Source::Zip(&File::open(zip)?), None, disk);
        (converted.map(drop)).inspect_err(|it| is_refused.set(it.kind() == ErrorKind::Invalid))
    };
    cached(zip, &unzip).map_err(|error| match error.kind() {
        // A file in the place of the cache's folder has that kind too.
        ErrorKind::Invalid if !is_refused.get() => Error::new(error.in_one_line()),
        _ => error,
    })
}

fn cached(zip: &Path, unzip: super::Copier) -> Result<Image> {
    let source = &zip
        .canonicalize()
        .context(|| format!("cannot open {zip:?}"))?;
    if !source.is_file() {
        return Err(Error::new(format!("{zip:?} is not a regular file")).help("give a zip file"));
    }
    let conversion = Conversion {
        source,
        kind: Kind::Zip,
        tag: None,
        copy: Some(unzip),
    };
    conversion.cached()
}
