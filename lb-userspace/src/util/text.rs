//! Text from cluster objects, made unable to drive a terminal or to forge a line.

use std::fmt::{self, Display, Write};

/// Shows its content with control characters escaped.
pub struct Printable<T>(pub T);

impl<T: Display> Display for Printable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match steers(c) {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// The same JSON value. Encoders escape only the controls below the space.
pub fn printable_json(json: &str) -> String {
    let mut printable = String::with_capacity(json.len());
    for c in json.chars() {
        match steers(c) && c > ' ' {
            true => printable += &format!("\\u{:04x}", u32::from(c)),
            false => printable.push(c),
        }
    }
    printable
}

/// Controls, line separators and changes of writing direction.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\n\t\x1b[2J\u{9b}\u{202e}";

    #[test]
    fn nothing_that_steers_is_left() {
        assert_eq!(Printable(HOSTILE).to_string(), r"é\n\t\u{1b}[2J\u{9b}\u{202e}");
        let json = printable_json(&serde_json::to_string(HOSTILE).unwrap());
        assert!(!json.contains(steers), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
