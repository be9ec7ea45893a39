//! Mistakes in a config file.

use std::ops::Range;

use crate::{Error, suggestion_for};

/// What a parser says of `span` in `text`, without the line or its value, which may hold a secret.
/// `page` is the doc that lists the settings.
pub fn in_toml(message: &str, span: Option<Range<usize>>, text: &str, page: &str) -> Error {
    let start = span.map_or(0, |span| span.start);
    let (before, rest) = text.split_at_checked(start).unwrap_or((text, ""));
    let line = before.split('\n').count();
    let column = before.chars().rev().take_while(|&it| it != '\n').count() + 1;
    let is_typographic = |it: &char| matches!(it, '\u{a0}' | '\u{200b}' | '\u{2018}'..='\u{201e}');
    let stray = (rest.chars().take_while(|&it| it != '\n')).find(is_typographic);
    let retype = |it| format!("type a plain quote or space in place of U+{it:04X}");
    let help = (suggestion_for(message).or(stray.map(u32::from).map(retype)))
        .unwrap_or_else(|| format!("correct the TOML; {page} lists the settings"));
    let message = message.trim();
    let message = match message.rsplit_once(", expected ") {
        Some((found, expected)) if found.starts_with("invalid type") => {
            format!("expected {expected}")
        }
        _ => message.into(),
    };
    Error::new(format!("line {line} column {column}: {message}")).help(help)
}
