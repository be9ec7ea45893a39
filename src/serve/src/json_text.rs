//! JSON that is safe where it is going.

use std::fmt::Write;

/// Also escapes each character that `is_unsafe`. Those can only be inside strings, so it stays the same JSON.
pub fn escaped(value: &impl serde::Serialize, is_unsafe: fn(char) -> bool) -> String {
    let plain = serde_json::to_string(value).expect("its keys are strings");
    if !plain.contains(is_unsafe) {
        return plain;
    }
    let mut text = String::new();
    for character in plain.chars() {
        if !is_unsafe(character) {
            text.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            write!(text, "\\u{unit:04x}").expect("it is in memory");
        }
    }
    text
}
