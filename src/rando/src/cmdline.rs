//! The kernel command line, split into words by Linux's own rules.

use std::fmt;
use std::ops::Range;

/// A kernel command line. Whatever follows `--` belongs to init, and is never changed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommandLine(String);

impl CommandLine {
    /// Takes the line as the user wrote it.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The whole line.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the kernel gets the bare word `flag`.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.parameters().any(|parameter| parameter == (flag, None))
    }

    /// The value that the kernel takes for `name`, which is the last that it is given.
    pub fn value(&self, name: &str) -> Option<&str> {
        let named = self.parameters().filter(|(other, _)| *other == name);
        named.last()?.1
    }

    /// Whether the kernel's part ends inside double quotes, which would swallow any added word.
    pub fn has_open_quote(&self) -> bool {
        self.0[..self.end_of_kernel_part()].matches('"').count() % 2 == 1
    }

    /// Adds a word at the end of the kernel's part.
    pub fn add(&mut self, word: &str) {
        let at = self.end_of_kernel_part();
        if at < self.0.len() {
            self.0.insert_str(at, &format!("{word} "));
        } else if self.0.is_empty() {
            self.0.push_str(word);
        } else {
            self.0.push_str(&format!(" {word}"));
        }
    }

    /// Keeps the guest from creating `/proc/kallsyms`. Stack traces and kprobes still have names.
    pub fn hide_symbols(&mut self) {
        // Linux adds up the lists of repeated words, so the user's own list stays in force.
        self.add("initcall_blacklist=kallsyms_init");
    }

    /// The kernel's parameters, as names and values without their quotes.
    pub(crate) fn parameters(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        words(&self.0[..self.end_of_kernel_part()]).map(|word| parameter(&self.0[word]))
    }

    /// The names and values of the whole line, init's part too.
    pub fn all_parameters(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        words(&self.0).map(|word| parameter(&self.0[word]))
    }

    fn end_of_kernel_part(&self) -> usize {
        words(&self.0)
            .find(|word| parameter(&self.0[word.clone()]) == ("--", None))
            .map_or(self.0.len(), |word| word.start)
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Splits at white space outside double quotes.
fn words(text: &str) -> impl Iterator<Item = Range<usize>> {
    let is_space = |byte: u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = at
            + text.as_bytes()[at..]
                .iter()
                .position(|&byte| !is_space(byte))?;
        let mut quoted = false;
        let length = text.as_bytes()[start..].iter().position(|&byte| {
            quoted ^= byte == b'"';
            is_space(byte) && !quoted
        });
        at = length.map_or(text.len(), |length| start + length);
        Some(start..at)
    })
}

fn parameter(word: &str) -> (&str, Option<&str>) {
    fn unquote(text: &str) -> &str {
        text.strip_prefix('"')
            .map_or(text, |rest| rest.strip_suffix('"').unwrap_or(rest))
    }
    match unquote(word).split_once('=') {
        Some((name, value)) => (name, Some(unquote(value))),
        None => (unquote(word), None),
    }
}

/// Reads a size such as `64M` or `0x1000` as Linux does, and returns the text after it.
pub(crate) fn size(text: &str) -> Option<(u64, &str)> {
    let (radix, digits) = match text.as_bytes() {
        [b'0', b'x' | b'X', next, ..] if next.is_ascii_hexdigit() => (16, &text[2..]),
        [b'0', ..] => (8, text),
        _ => (10, text),
    };
    let (number, rest) = digits.split_at(
        digits
            .find(|digit: char| !digit.is_digit(radix))
            .unwrap_or(digits.len()),
    );
    let number = u64::from_str_radix(number, radix).ok()?;
    let unit = rest.bytes().next().and_then(|letter| {
        b"KMGTPE"
            .iter()
            .position(|&unit| unit == letter.to_ascii_uppercase())
    });
    Some(match unit {
        Some(unit) => (number.saturating_mul(1 << (10 * (unit + 1))), &rest[1..]),
        None => (number, rest),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_word(line: &str) -> String {
        let mut line = CommandLine::new(line);
        line.add("NEW");
        line.0
    }

    #[test]
    fn words_are_added_before_the_part_for_init() {
        assert_eq!(with_word(""), "NEW");
        assert_eq!(with_word("a b"), "a b NEW");
        assert_eq!(
            with_word("a -- b  \"c d\" -- e"),
            "a NEW -- b  \"c d\" -- e"
        );
        assert_eq!(with_word("-- b"), "NEW -- b");
        assert_eq!(with_word("a\t--"), "a\tNEW --");
        assert_eq!(with_word("a=\"x -- y\" --z"), "a=\"x -- y\" --z NEW");
    }

    #[test]
    fn only_a_whole_word_of_the_kernels_part_is_a_flag() {
        for line in ["nokaslr", "a nokaslr -- b", "a\nnokaslr\r\n", "\"nokaslr\""] {
            assert!(CommandLine::new(line).has_flag("nokaslr"), "{line}");
        }
        for line in ["-- nokaslr", "xnokaslr", "nokaslr=1", "a=\"b nokaslr c\""] {
            assert!(!CommandLine::new(line).has_flag("nokaslr"), "{line}");
        }
    }

    #[test]
    fn an_open_quote_matters_only_in_the_kernels_part() {
        assert!(CommandLine::new("a=\"b -- c").has_open_quote());
        assert!(!CommandLine::new("a=\"b\" -- c\"").has_open_quote());
    }

    #[test]
    fn sizes_have_bases_and_units() {
        assert_eq!(size("64M"), Some((64 << 20, "")));
        assert_eq!(size("0x10k$1"), Some((16 << 10, "$1")));
        assert_eq!(size("010"), Some((8, "")));
        assert_eq!(size("99999E"), Some((u64::MAX, "")));
        assert_eq!(size("nopentium"), None);
    }
}
