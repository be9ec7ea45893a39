//! The 512 bytes before each file of a tar, in all of their dialects.

use std::ops::Range;

use jumpjack_error::Result;

use crate::damaged;

pub const SIZE: usize = 512;

pub const MODE: Range<usize> = 100..108;
pub const USER: Range<usize> = 108..116;
pub const GROUP: Range<usize> = 116..124;
pub const LENGTH: Range<usize> = 124..136;
pub const MODIFIED: Range<usize> = 136..148;
const NAME: Range<usize> = 0..100;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const TARGET: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const DEVICE: [Range<usize>; 2] = [329..337, 337..345];
const PREFIX: Range<usize> = 345..500;
/// What GNU's dialect has in place of the prefix.
const GNU_TIMES: [Range<usize>; 2] = [345..357, 357..369];

pub struct Header(pub [u8; SIZE]);

/// Octal digits, or big-endian bytes behind a set top bit. Some tools leave a field blank for 0.
pub fn number(field: &[u8]) -> Option<i64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let top = i64::from((first << 1).cast_signed() >> 1);
        let add = |sum: i64, &byte: &u8| sum.checked_mul(256)?.checked_add(byte.into());
        return rest.iter().try_fold(top, add);
    }
    let start = field.iter().position(|byte| !b" \0".contains(byte));
    let digits = start.map_or(&b"0"[..], |start| until_nul(&field[start..]));
    i64::from_str_radix(str::from_utf8(digits).ok()?.trim_end(), 8).ok()
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl Header {
    /// Some old tars summed their bytes with a sign.
    pub fn has_right_checksum(&self) -> bool {
        let mut bytes = self.0;
        bytes[CHECKSUM].fill(b' ');
        let sum = |value: fn(u8) -> i64| Some(bytes.into_iter().map(value).sum());
        [sum(i64::from), sum(|byte| byte.cast_signed().into())].contains(&number(&self.0[CHECKSUM]))
    }

    pub fn kind(&self) -> u8 {
        self.0[KIND]
    }

    pub fn number<T: TryFrom<i64>>(&self, field: Range<usize>, what: &str) -> Result<T> {
        let value = number(&self.0[field]).and_then(|value| value.try_into().ok());
        value.ok_or_else(|| damaged(format!("its {what} is no number, or out of range")))
    }

    pub fn target(&self) -> &[u8] {
        until_nul(&self.0[TARGET])
    }

    pub fn device(&self) -> Result<[u32; 2]> {
        let [major, minor] = DEVICE.map(|field| self.number(field, "device"));
        Ok([major?, minor?])
    }

    pub fn path(&self) -> Vec<u8> {
        let has_prefix = match &self.0[MAGIC] {
            b"ustar\0" => true,
            // Before 1.8, Go wrote a prefix in this dialect too.
            b"ustar " => (GNU_TIMES.into_iter())
                .any(|time| self.0[time.start] != 0 && number(&self.0[time]).is_none()),
            _ => false,
        };
        match (until_nul(&self.0[PREFIX]), until_nul(&self.0[NAME])) {
            (prefix @ [_, ..], name) if has_prefix => [prefix, b"/", name].concat(),
            (_, name) => name.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn numbers_are_octal_binary_or_blank() {
        for (field, value) in [
            (&b"0000755\0"[..], Some(0o755)),
            (b"   755 \0", Some(0o755)),
            (b"\0\0\0\0", Some(0)),
            (b"\x80\0\0\0\0\x2d\xc6\xc0", Some(3_000_000)),
            (b"\xff\xff\xff\xff\xff\xff\xff\xfe", Some(-2)),
            (&[0xbf; 12], None),
            (b"usr/lib\0", None),
        ] {
            assert_eq!(number(field), value, "{field:?}");
        }
    }
}
