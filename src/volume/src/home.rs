//! What a host trusts about its volumes: a private folder for each, with its key and its settings.

use std::fmt::{self, Display};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_base::{InputFile, state_folder};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::copy::{Access, Copy};
use crate::format::Ballot;
use crate::key::Key;
use crate::link::Address;
use crate::registry::{EtcdAccess, Registry};

const KEY: &str = "key";
const SETTINGS: &str = "host.json";
/// With their addresses, a record must fit a page.
const MAX_BACKUPS: usize = 6;

/// A volume's name, which is also that of a folder.
#[derive(Debug, Clone, PartialEq)]
pub struct Name(pub(crate) String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || b"_.-".contains(&it));
        match is_plain
            && text.len() <= 64
            && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        {
            true => Ok(Self(text.into())),
            false => Err(
                "a volume's name has 1 to 64 letters, digits and \"_.-\", and begins with a letter or a digit",
            ),
        }
    }
}

impl Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The folder of all of a user's volumes.
pub struct Home(pub(crate) PathBuf);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    data: PathBuf,
    etcd: EtcdAccess,
}

/// A volume, as one host knows it.
#[derive(Clone)]
pub struct Volume {
    pub(crate) key: Key,
    pub(crate) folder: PathBuf,
    settings: Settings,
}

impl Home {
    /// It may not exist yet.
    pub fn find() -> Result<Self> {
        Ok(Self(state_folder()?.join("volumes")))
    }

    /// In the order of their names.
    pub fn names(&self) -> Vec<Name> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<Name> = entries
            .filter_map(|it| it.file_name().to_str()?.parse().ok())
            .collect();
        names.sort_by(|one, other| one.0.cmp(&other.0));
        names
    }

    /// One that was created or joined here. `data` stands in for its data folder.
    pub fn open(&self, name: &Name, data: Option<&Path>) -> Result<Volume> {
        let folder = self.0.join(&name.0);
        if !folder.exists() {
            let help = "see `jumpjack volume list`; `volume create` makes one, and `volume join` takes another host's";
            let error = Error::new(format!("there is no volume \"{name}\" in {:?}", self.0));
            return Err(error.with_kind(ErrorKind::NotFound).help(help));
        }
        let path = folder.join(SETTINGS);
        let mut settings: Settings = (serde_json::from_str(&InputFile::open(&path)?.text(1)?)
            .map_err(Error::new))
        .context(|| format!("cannot use {path:?}"))
        .help("correct it, or move the volume's folder away and use `jumpjack volume join`")?;
        settings.data = data.map_or(settings.data, Into::into);
        self.assemble(name, &folder.join(KEY), settings)
    }

    /// One that this host need not know, for what takes no registry.
    pub fn open_with_key(&self, name: &Name, key: &Path, data: &Path) -> Result<Volume> {
        self.assemble(
            name,
            key,
            Settings {
                data: data.into(),
                etcd: EtcdAccess::default(),
            },
        )
    }

    fn assemble(&self, name: &Name, key_file: &Path, mut settings: Settings) -> Result<Volume> {
        let key = Key::read(key_file)?;
        if key.name != name.0 {
            return Err(Error::new(format!(
                "{key_file:?} is the key of volume {:?}, not of \"{name}\"",
                key.name
            ))
            .with_kind(ErrorKind::Invalid)
            .help("give the name that it was created with"));
        }
        settings.data =
            std::path::absolute(settings.data).context(|| "cannot use the data folder")?;
        [key_file, &self.0]
            .into_iter()
            .try_for_each(|it| keep_apart(it, &settings.data))?;
        Ok(Volume {
            key,
            folder: self.0.join(&name.0),
            settings,
        })
    }

    /// Lets this host be the primary of a volume that was created elsewhere.
    pub fn join(&self, name: &Name, key: &Path, data: &Path, etcd: &EtcdAccess) -> Result<Volume> {
        let key = self.open_with_key(name, key, data)?.key;
        self.add(key, data, etcd, |volume| {
            match volume.key.registry.is_empty() {
                true => volume.registry().map(drop),
                false => volume.registry()?.find().map(drop),
            }
        })
    }

    /// The volume gets its name only once `prepare` has succeeded and all is on disk.
    pub(crate) fn add(
        &self,
        key: Key,
        data: &Path,
        etcd: &EtcdAccess,
        prepare: impl FnOnce(&Volume) -> Result<()>,
    ) -> Result<Volume> {
        let folder = self.0.join(&key.name);
        let taken = || {
            Error::new("this host has one of that name")
                .with_kind(ErrorKind::Busy)
                .help("choose another name")
        };
        if folder.exists() {
            return Err(taken());
        }
        let make = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0);
        make.context(|| format!("cannot make {:?}", self.0))
            .help("point XDG_STATE_HOME at a folder that you can write to")?;
        let whole =
            |path: &PathBuf| std::path::absolute(path).context(|| format!("cannot use {path:?}"));
        let pair = |(certificate, key): &(_, _)| Ok::<_, Error>((whole(certificate)?, whole(key)?));
        let authority = etcd.authority.as_ref().map(whole).transpose()?;
        let etcd = EtcdAccess {
            authority,
            identity: etcd.identity.as_ref().map(pair).transpose()?,
        };
        let settings = Settings {
            data: whole(&data.into())?,
            etcd,
        };
        let secrets = [&self.0]
            .into_iter()
            .chain(settings.etcd.identity.as_ref().map(|it| &it.1));
        secrets
            .into_iter()
            .try_for_each(|it| keep_apart(it, &settings.data))?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let draft = tempfile::Builder::new()
            .permissions(private)
            .tempdir_in(&self.0)?;
        let text = (serde_json::to_string_pretty(&settings).map_err(Error::new))
            .help("use paths that are UTF-8")?;
        write_atomically(
            &draft.path().join(SETTINGS),
            (text + "\n").as_bytes(),
            PRIVATE,
        )?;
        write_atomically(&draft.path().join(KEY), key.to_text().as_bytes(), PRIVATE)?;
        let volume = Volume {
            key,
            folder: draft.path().into(),
            settings,
        };
        prepare(&volume)?;
        File::open(draft.path())?.sync_all()?;
        fs::rename(draft.path(), &folder).map_err(|error| {
            if folder.exists() {
                taken()
            } else {
                error.into()
            }
        })?;
        for parent in self.0.ancestors().take(4) {
            // A folder that cannot be opened was not made here.
            File::open(parent).map_or(Ok(()), |it| it.sync_all())?;
        }
        Ok(Volume { folder, ..volume })
    }
}

fn keep_apart(secret: &Path, data: &Path) -> Result<()> {
    match (secret.canonicalize(), data.canonicalize()) {
        (Ok(secret), Ok(data)) if secret.starts_with(&data) => Err(Error::new(format!(
            "the data folder {data:?} is not trusted, but holds {secret:?}"
        ))
        .with_kind(ErrorKind::Invalid)
        .help("give a folder that is only for the data, and keep keys elsewhere")),
        _ => Ok(()),
    }
}

impl Volume {
    /// The file to back up, and to copy to other members.
    pub fn key_file(&self) -> PathBuf {
        self.folder.join(KEY)
    }

    /// Where this host's copy is.
    pub fn data(&self) -> &Path {
        &self.settings.data
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.key.size
    }

    /// Changes which backups it has, and gives them all. A primary that runs follows within a second.
    pub fn change_backups(&self, add: &[Address], remove: &[Address]) -> Result<Vec<Address>> {
        let change = |backups: &mut Vec<Address>| {
            if let Some(stranger) = remove.iter().find(|it| !backups.contains(it)) {
                let error = Error::new(format!("{stranger} is none of its backups"));
                return Err(error
                    .with_kind(ErrorKind::NotFound)
                    .help("`jumpjack volume status` lists them"));
            }
            backups.retain(|it| !remove.contains(it));
            for address in add {
                backups.extend((!backups.contains(address)).then(|| address.clone()));
            }
            check_backups(&self.key, backups)
        };
        let record = self
            .registry()
            .and_then(|it| it.update(|record| change(&mut record.backups)));
        record.map(|it| it.backups).map_err(|it| self.named(it))
    }

    pub(crate) fn registry(&self) -> Result<Registry> {
        Registry::open(&self.folder, &self.key, &self.settings.etcd)
    }

    pub(crate) fn open_copy(&self, access: Access) -> Result<Copy> {
        Copy::open(self.data(), &self.key, access)
    }

    pub(crate) fn named(&self, error: Error) -> Error {
        error.context(format!("volume \"{}\"", self.key.name))
    }

    pub(crate) fn status_socket(&self, ballot: Ballot) -> PathBuf {
        self.folder.join(format!("status-{ballot}"))
    }

    /// Those of the primaries that run here, and of those that have crashed.
    pub(crate) fn status_sockets(&self) -> Vec<(Ballot, PathBuf)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ballot = |it: &fs::DirEntry| {
            it.file_name()
                .to_str()?
                .strip_prefix("status-")?
                .parse()
                .ok()
        };
        entries
            .filter_map(|it| Some((ballot(&it)?, it.path())))
            .collect()
    }
}

pub fn check_backups(key: &Key, backups: &[Address]) -> Result<()> {
    let error = match backups.iter().find(|it| !it.is_loopback()) {
        _ if backups.len() > MAX_BACKUPS => {
            Error::new(format!("a volume has at most {MAX_BACKUPS} backups")).help("give fewer")
        }
        Some(remote) if key.registry.is_empty() => Error::new(format!(
            "{remote} is another host, and the registry is a file that would be lost with this one"
        ))
        .help("create the volume with --registry https://HOST:2379, the URL of etcd"),
        _ => return Ok(()),
    };
    Err(error.with_kind(ErrorKind::Invalid))
}
