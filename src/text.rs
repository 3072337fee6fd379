//! Pieces of messages.

use serde::{Deserialize, Deserializer};
use std::time::Duration;

/// A list in a message shows this many items, and counts the rest.
const LISTED: usize = 16;

/// "a", "a and b", "a, b and c", or "a, b, … and 7 more".
pub(crate) fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(LISTED);
    let mut shown: Vec<_> = items.take(LISTED).collect();
    let last = if more > 0 {
        Some(format!("{more} more"))
    } else {
        shown.pop()
    };
    match (shown.is_empty(), last.unwrap_or_default()) {
        (true, last) => last,
        (false, last) => format!("{} and {last}", shown.join(", ")),
    }
}

/// Each as `rank N`, so that a search of the logs for one rank finds it.
pub(crate) fn ranks(ranks: &[usize]) -> String {
    list(ranks.iter().map(|rank| format!("rank {rank}")))
}

pub(crate) fn seconds(time: Duration) -> String {
    format!("{} s", (time.as_secs_f64() * 10.0).round() / 10.0)
}

/// `text` with its control characters escaped, so that a peer's words can neither steer a terminal
/// nor forge a line of a log.
pub(crate) fn printable(text: String) -> String {
    if !text.contains(is_control) {
        return text;
    }
    let escape = |c: char| match is_control(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

/// Also those that separate lines, or turn the direction of what follows.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Reads a peer's text as [`printable`].
pub(crate) fn read_printable<'de, D: Deserializer<'de>, T: From<String>>(
    from: D,
) -> Result<T, D::Error> {
    String::deserialize(from).map(|text| printable(text).into())
}
