//! Values as people write them, the same on the command line and in the config file.

use std::fmt::{self, Display};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use jumpjack_sandbox::TimeLimit;
use serde::de::{self, Deserialize, Deserializer, Visitor};

const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

/// A value that is parsed from text. In a file, a number or a boolean stands for its text.
#[derive(Clone, Copy)]
pub struct Parsed<T>(pub T);

impl<T: FromStr> FromStr for Parsed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

struct AnyScalar;

impl Visitor<'_> for AnyScalar {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a number")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_bool<E>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = from.deserialize_any(AnyScalar)?;
        text.parse()
            .map_err(|cause| de::Error::custom(format!("\"{text}\" will not do: {cause}")))
    }
}

/// Above zero.
#[derive(Clone, Copy)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = text.parse().ok().map(|TimeLimit(time)| time);
        let time = time.filter(|time| (Duration::from_millis(1)..=YEAR).contains(time));
        time.map(Self)
            .ok_or("write seconds, or a time such as 500ms, 30s or 5m, from 1 ms to a year")
    }
}

/// A whole number from `LEAST` to `MOST`.
#[derive(Clone, Copy)]
pub struct Count<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> FromStr for Count<LEAST, MOST> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text
            .trim()
            .parse()
            .ok()
            .filter(|count| (LEAST..=MOST).contains(count));
        count
            .map(Self)
            .ok_or_else(|| format!("write a whole number from {LEAST} to {MOST}"))
    }
}

/// An address to listen on. No name is looked up, so it is known at once whether it is the loopback.
#[derive(Clone, Copy)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let port = text
            .strip_prefix("localhost:")
            .unwrap_or(text)
            .parse::<u16>();
        let address = port
            .map(|port| (Ipv4Addr::LOCALHOST, port).into())
            .or_else(|_| text.parse());
        address
            .map(Self)
            .map_err(|_| "write IP:PORT, such as 127.0.0.1:9001")
    }
}

/// Reads `NAME=IMAGE`.
pub fn parse_function(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, image) = text
        .split_once('=')
        .filter(|it| !it.1.is_empty())
        .ok_or("write NAME=IMAGE")?;
    // No shell expands a tilde there.
    Ok((name.into(), from_home(image.into())))
}

/// One path needs no brackets.
pub fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "expected a path in quotes, or a list of those")]
    enum Paths {
        One(PathBuf),
        Many(Vec<PathBuf>),
    }
    Ok(match Paths::deserialize(from)? {
        Paths::One(path) => vec![path],
        Paths::Many(paths) => paths,
    })
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub fn from_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
