//! Checks the syntax of Kubernetes names and labels, for objects, flags and command arguments.
//!
//! These checks catch typing mistakes. They are looser than the API server's own validation, so
//! that they never refuse what a cluster has accepted.

/// Kubernetes limits an object's name to the length of a DNS name.
const MAX_NAME_LENGTH: usize = 253;
const NAME_PUNCTUATION: &str = "-.";
const LABEL_PUNCTUATION: &str = "-_.";

/// Checks the name of an object, a namespace or a port. An empty name passes, since a port may
/// have none.
pub fn object_name(text: &str) -> Result<&str, String> {
    let is_valid = text.len() <= MAX_NAME_LENGTH
        && has_only_inner(text, NAME_PUNCTUATION)
        && text == text.to_ascii_lowercase();
    is_valid.then_some(text).ok_or_else(|| {
        format!("{text:?} is not a name: use a-z and 0-9, with dashes or dots between them")
    })
}

/// Checks a namespace that is given in a flag, where it must not be empty.
pub fn namespace(text: &str) -> Result<&str, String> {
    match object_name(text)? {
        "" => Err("name a namespace".into()),
        name => Ok(name),
    }
}

/// Whether a command's argument could be a name to look up. Unlike [`object_name`], it allows
/// punctuation at either end, because such a name is simply not found.
pub fn looks_like_a_name(text: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&text.len()) && has_only(text, NAME_PUNCTUATION)
}

/// Whether `text` is a label key, with or without a prefix such as `example.com/`.
pub fn is_label_key(text: &str) -> bool {
    text.splitn(2, '/').all(|part| !part.is_empty() && has_only(part, LABEL_PUNCTUATION))
}

/// Checks a label's value, which may be empty.
pub fn label_value(text: &str) -> Result<&str, String> {
    has_only_inner(text, LABEL_PUNCTUATION).then_some(text).ok_or_else(|| {
        format!("{text:?} is not a label value: use A-Z, a-z and 0-9, with -, _ or . between them")
    })
}

/// Whether `text` has only ASCII letters, digits and the given punctuation.
fn has_only(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// This is like [`has_only`], but it refuses punctuation at either end.
fn has_only_inner(text: &str, punctuation: &str) -> bool {
    has_only(text, punctuation) && text.trim_matches(|c| punctuation.contains(c)) == text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_check_accepts_only_its_own_syntax() {
        let too_long = "a".repeat(MAX_NAME_LENGTH + 1);
        for (text, accepted_by) in [
            ("web-1.a", "name namespace lookup key value"),
            ("", "name value"),
            ("Web", "lookup key value"),
            ("-web", "lookup key"),
            ("a_b", "key value"),
            (&too_long, "key value"),
            ("example.com/rack", "key"),
            ("a/", ""),
            ("a/b/c", ""),
            ("a b", ""),
        ] {
            let checks = [
                ("name", object_name(text).is_ok()),
                ("namespace", namespace(text).is_ok()),
                ("lookup", looks_like_a_name(text)),
                ("key", is_label_key(text)),
                ("value", label_value(text).is_ok()),
            ];
            let passed = checks.into_iter().filter_map(|(check, is_ok)| is_ok.then_some(check));
            assert_eq!(Vec::from_iter(passed).join(" "), accepted_by, "{text:?}");
        }
    }
}
