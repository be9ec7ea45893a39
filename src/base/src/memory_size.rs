//! Amounts of memory, as people write them.

use std::str::FromStr;

/// A whole number of MiB, above zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemorySize {
    /// In mebibytes.
    pub mib: u32,
}

impl FromStr for MemorySize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let number = text.trim_end_matches(|it: char| it.is_ascii_alphabetic());
        let malformed = || "write a number of MiB, or a size such as 512M or 2G".to_owned();
        let unit: u32 = match &text[number.len()..] {
            "" | "m" | "mb" | "mi" | "mib" => 1,
            "g" | "gb" | "gi" | "gib" => 1 << 10,
            "t" | "tb" | "ti" | "tib" => 1 << 20,
            _ => return Err(malformed()),
        };
        let mib = number.trim_end().parse::<f64>().map_err(|_| malformed())? * f64::from(unit);
        // Through text, because a cast would round, or clamp, without a word.
        match mib.to_string().parse() {
            Ok(mib @ 1..) => Ok(Self { mib }),
            _ => Err(format!(
                "{mib} MiB is not a whole number from 1 to {}",
                u32::MAX
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_read() {
        for (text, mib) in [
            ("512", 512),
            ("512M", 512),
            ("512MiB", 512),
            ("512 mb", 512),
            ("2G", 2048),
            ("1.5GiB", 1536),
            ("1T", 1 << 20),
        ] {
            assert_eq!(text.parse(), Ok(MemorySize { mib }), "{text}");
        }
    }

    #[test]
    fn other_sizes_are_refused() {
        for text in [
            "", "M", "0", "-1", "0.5", "512K", "2GG", "4096T", "inf", "1,5G", "٥",
        ] {
            assert!(text.parse::<MemorySize>().is_err(), "{text}");
        }
    }
}
