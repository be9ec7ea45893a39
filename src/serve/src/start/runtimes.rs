//! The roots that zips run on: those that the operator names, and those that runtimes/build has made.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use jumpjack_error::{Error, Result};
use jumpjack_image::Settings;
use jumpjack_sandbox::places;
use jumpjack_sandbox::terminal::warn;

use super::sources::Sources;
use crate::plan::{Runtime, Variables};

/// Their zips bring all that they need. The first has a root of its own, if that has been built.
const PROVIDED: [&str; 2] = ["provided.al2023", "provided.al2"];

/// Each is converted when it is first asked for.
pub struct Runtimes<'a> {
    pub sources: &'a mut Sources,
    images: BTreeMap<String, PathBuf>,
    converted: BTreeMap<String, Runtime>,
}

impl<'a> Runtimes<'a> {
    pub fn find(named: &BTreeMap<String, PathBuf>, sources: &'a mut Sources) -> Self {
        let mut images = named.clone();
        let folders = places::data_folders().flat_map(|it| it.join("runtimes").read_dir());
        for path in folders.flatten().flatten().map(|it| it.path()) {
            if let Some(name) = path
                .file_name()
                .and_then(|it| it.to_str()?.strip_suffix(".tar"))
            {
                images.entry(name.into()).or_insert(path.clone());
            }
        }
        let plain = (images.get(PROVIDED[0]).cloned()).or_else(|| places::GUEST_ROOT.find().ok());
        for (name, root) in PROVIDED
            .iter()
            .flat_map(|&name| Some((name, plain.clone()?)))
        {
            images.entry(name.into()).or_insert(root);
        }
        Self {
            sources,
            images,
            converted: BTreeMap::new(),
        }
    }

    pub fn get(&mut self, name: &str) -> Result<&Runtime> {
        let place = match self.converted.entry(name.into()) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let named = self.images.get(name).ok_or_else(|| {
            Error::new(format!("there is no runtime {name:?}"))
                .help("build it with runtimes/build, or name an image for it under [runtimes]")
        })?;
        let (root, image) = self.sources.root(named, &format!("the runtime {name:?}"))?;
        Ok(place.insert(Runtime {
            root,
            environment: variables(&image),
            entry_point: image.entrypoint,
        }))
    }

    /// One that is only found, and not among those `named`, keeps no server from starting.
    pub fn into_all(
        mut self,
        named: &BTreeMap<String, PathBuf>,
    ) -> Result<BTreeMap<String, Runtime>> {
        for name in self.images.clone().keys() {
            match self.get(name) {
                Err(error) if named.contains_key(name) => return Err(error),
                Err(error) => warn(&error),
                Ok(_) => {}
            }
        }
        Ok(self.converted)
    }
}

pub fn variables(image: &Settings) -> Variables {
    (image.environment().map(|it| (it.0.into(), it.1.into()))).collect()
}
