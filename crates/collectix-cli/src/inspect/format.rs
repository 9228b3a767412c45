//! Wording that the parts of the report share, and that keeps it short for any number of ranks.

use std::fmt::{self, Display};
use std::time::Duration;

/// The most items that a list shows. The rest are counted.
pub const LIMIT: usize = 8;

/// `a, b, c and 7 more`.
pub fn abridged(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(LIMIT).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Writes each item on a line of its own, after `prefix`.
pub fn write_abridged(
    f: &mut fmt::Formatter<'_>,
    prefix: &str,
    items: impl IntoIterator<Item: Display>,
) -> fmt::Result {
    let mut items = items.into_iter();
    items.by_ref().take(LIMIT).try_for_each(|item| writeln!(f, "{prefix}{item}"))?;
    match items.count() {
        0 => Ok(()),
        more => writeln!(f, "{prefix}and {more} more like these"),
    }
}

/// `1 call` or `2 calls`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `1.5ms`.
pub fn time(ns: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(ns))
}
