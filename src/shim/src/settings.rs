//! The node's settings, from the file that containerd's `ConfigPath` names. No pod can change them.

use std::fmt::Display;
use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use containerd_shim_protos::api::Empty;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::{Message, UnknownValueRef};
use jumpjack_base::{InputFile, MemorySize};
use jumpjack_error::{Context, Error, Result, in_toml};
use jumpjack_sandbox::Jailer;
use serde::{Deserialize, Deserializer, de};

/// Of `runtimeoptions.v1.Options`, which the crate of containerd's messages lacks.
const CONFIG_PATH_FIELD: u32 = 2;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub kernel: Option<PathBuf>,
    /// For containers without a limit.
    #[serde(deserialize_with = "parsed")]
    pub memory: MemorySize,
    /// For containers without a limit.
    #[serde(deserialize_with = "parsed")]
    pub cpus: NonZeroU8,
    #[serde(deserialize_with = "parsed")]
    pub first_jail_user: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kernel: None,
            memory: MemorySize { mib: 512 },
            cpus: NonZeroU8::MIN,
            first_jail_user: Jailer::FIRST_USER,
        }
    }
}

/// With quotes or without.
fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a whole number, or text")]
    enum Scalar {
        Number(i64),
        Text(String),
    }
    match Scalar::deserialize(from)? {
        Scalar::Number(number) => number.to_string().parse(),
        Scalar::Text(text) => text.parse(),
    }
    .map_err(de::Error::custom)
}

impl Settings {
    /// From a task's options. Those of another runtime's type say nothing to us.
    pub fn from_options(options: Option<&Any>) -> Result<Self> {
        let ours = options.filter(|it| it.type_url.ends_with("runtimeoptions.v1.Options"));
        let fields =
            Empty::parse_from_bytes(ours.map_or(&[], |it| &it.value)).map_err(Error::new)?;
        match fields.unknown_fields().get(CONFIG_PATH_FIELD) {
            Some(UnknownValueRef::LengthDelimited(path @ [_, ..])) => {
                Self::read(Path::new(&*String::from_utf8_lossy(path)))
            }
            _ => Ok(Self::default()),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let text = InputFile::open(path)?.text(1)?;
        let mut settings =
            Self::parse(&text).context(|| format!("cannot use the config file {path:?}"))?;
        let kernel = settings.kernel.filter(|it| !it.as_os_str().is_empty());
        settings.kernel = kernel.map(|it| path.with_file_name("").join(it));
        Ok(settings)
    }

    fn parse(text: &str) -> Result<Self> {
        let settings: Self = toml::from_str(text)
            .map_err(|it| in_toml(it.message(), it.span(), text, "docs/kubernetes.md"))?;
        if !(1000..=4_000_000_000).contains(&settings.first_jail_user) {
            let error = Error::new("first_jail_user is not from 1000 to 4000000000");
            return Err(error.help("leave it out, or name the first of 2^24 unused numbers"));
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_turns_randomization_or_the_jail_off() {
        for text in [
            "randomization = 'none'",
            "jail = false",
            "first_jail_user = 0",
        ] {
            assert!(Settings::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_number_reads_the_same_in_quotes() {
        let settings = Settings::parse("cpus = '2'\nmemory = 300").unwrap();
        assert_eq!((settings.cpus.get(), settings.memory.mib), (2, 300));
    }

    #[test]
    fn a_misspelt_setting_is_named_with_its_line() {
        let error = Settings::parse("cpus = 2\nmemroy = '1G'").err().unwrap();
        assert!(error.in_one_line().contains("line 2"), "{error}");
        assert!(error.way_out().unwrap().contains("memory"), "{error}");
    }
}
