//! Reads a value back from the name that it prints as.

use std::fmt::Display;

/// Text that names no value of the type that it was parsed as. The message lists those that there are.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {text:?}: expected one of {known}")]
pub struct UnknownName {
    kind: &'static str,
    text: String,
    known: String,
}

/// The one of `all` that prints as `text`, in either case and with any space around it.
pub fn parse<T: Copy + Display>(kind: &'static str, all: &[T], text: &str) -> Result<T, UnknownName> {
    let names = || all.iter().map(T::to_string);
    match names().position(|name| name.eq_ignore_ascii_case(text.trim())) {
        Some(index) => Ok(all[index]),
        None => {
            Err(UnknownName { kind, text: text.to_owned(), known: names().collect::<Vec<_>>().join(", ") })
        }
    }
}
