//! The syntax of Kubernetes names and labels.

pub fn is_label_key(text: &str) -> bool {
    let is_word = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.splitn(2, '/').all(is_word)
}
