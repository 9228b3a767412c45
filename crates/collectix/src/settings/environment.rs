//! Reads variables, forgiving untidy values and naming bad ones.

use std::env::{self, VarError};
use std::fmt::Display;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};

pub(super) struct Environment<'a>(pub &'a dyn Fn(&str) -> Result<String, VarError>);

pub(super) const PROCESS: Environment = Environment(&|name| env::var(name));

impl Environment<'_> {
    /// Space around a value is ignored, and an empty one is unset.
    pub fn text(&self, name: &str) -> Option<String> {
        let text = match self.0(name) {
            Ok(text) => text,
            Err(VarError::NotUnicode(text)) => text.to_string_lossy().into_owned(),
            Err(VarError::NotPresent) => return None,
        };
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.or(None, name, "a whole number", parse)
    }

    /// The builder's value, or else the variable's.
    pub fn or<T>(
        &self,
        set: Option<T>,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let read =
            |text: String| parse(&text).ok_or_else(|| invalid(format!("{name}={text} is not {expected}")));
        set.map(Ok).or_else(|| self.text(name).map(read)).transpose()
    }
}

pub(super) fn parse<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub(super) fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::Settings, why.to_string())
}
