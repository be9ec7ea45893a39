//! Pax records, which replace and add to the fields of the next header.

use std::str::FromStr;
use std::time::Duration;

use jumpjack_error::Result;

use crate::{damaged, quoted};

/// Keys and values, in the order of the tar.
#[derive(Default)]
pub struct Records(pub Vec<(Vec<u8>, Vec<u8>)>);

pub fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

impl Records {
    /// Each is `LENGTH KEY=VALUE\n`. Only the length says where it ends: a value may hold any byte.
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let mut next = || {
                let blank = bytes.iter().position(|&byte| byte == b' ')?;
                let record = bytes.split_off(..decimal(&bytes[..blank])?)?;
                let pair = record.get(blank + 1..)?.strip_suffix(b"\n")?;
                let equals = pair.iter().position(|&byte| byte == b'=')?;
                Some((pair[..equals].into(), pair[equals + 1..].into()))
            };
            records.push(next().ok_or_else(|| damaged("a pax record is malformed"))?);
        }
        Ok(Self(records))
    }

    /// An empty value leaves the header's own in force.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(other, _)| other == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Option<Result<T>> {
        self.parsed(key, decimal)
    }

    /// A time before 1970 becomes its start, as with containerd.
    pub fn time(&self, key: &str) -> Option<Result<Duration>> {
        self.parsed(key, |text| {
            let text = str::from_utf8(text).ok()?;
            let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
            let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
            let seconds = u64::try_from(seconds.parse::<i64>().ok()?);
            Some(seconds.map_or(Duration::ZERO, |it| Duration::new(it, nanoseconds)))
        })
    }

    fn parsed<T>(&self, key: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Option<Result<T>> {
        let refusal = |value| damaged(format!("its {key} cannot be {}", quoted(value)));
        (self.get(key)).map(|value| parse(value).ok_or_else(|| refusal(value)))
    }
}
