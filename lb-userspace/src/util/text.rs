//! Escapes text that comes from cluster objects, so that it cannot send commands to a terminal or
//! forge a log line. Also splits the lists that people type.

use std::fmt::{self, Display, Write};

/// Displays its content with control characters escaped.
pub struct Printable<T>(pub T);

impl<T: Display> Display for Printable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match needs_escaping(c) {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// Escapes the same characters in encoded JSON, without changing its value. A JSON encoder escapes
/// only the control characters below U+0020.
pub fn printable_json(json: &str) -> String {
    let mut printable = String::with_capacity(json.len());
    for c in json.chars() {
        match needs_escaping(c) && c > ' ' {
            true => printable += &format!("\\u{:04x}", u32::from(c)),
            false => printable.push(c),
        }
    }
    printable
}

/// Splits a list at commas and white space. Spaces around a hyphen belong to a range, and are
/// dropped.
pub fn list_items(text: &str) -> impl Iterator<Item = String> + use<> {
    let text = Vec::from_iter(text.split('-').map(str::trim)).join("-");
    let items = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
    Vec::from_iter(items.map(String::from)).into_iter()
}

/// Whether `c` is a control character, a Unicode line or paragraph separator, or a character that
/// changes the writing direction.
fn needs_escaping(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\n\t\x1b[2J\u{9b}\u{202e}";

    #[test]
    fn control_characters_are_escaped_in_text_and_in_json() {
        assert_eq!(Printable(HOSTILE).to_string(), r"é\n\t\u{1b}[2J\u{9b}\u{202e}");
        let json = printable_json(&serde_json::to_string(HOSTILE).unwrap());
        assert!(!json.contains(needs_escaping), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
