//! Prints each finding as it is made, so that a check that hangs or crashes is the one after the last line.

use std::fmt::Display;
use std::io::{self, Write};

use crate::Outcome;
use crate::text::printable;

const NAME_WIDTH: usize = 23;

#[derive(Default)]
pub struct Report {
    has_begun: bool,
    failed: Vec<String>,
}

impl Report {
    pub fn section(&mut self, title: &str) -> io::Result<()> {
        let gap = if std::mem::replace(&mut self.has_begun, true) { "\n" } else { "" };
        writeln!(io::stdout(), "{gap}{title}")
    }

    pub fn fact(&mut self, name: &str, value: impl Display) -> io::Result<()> {
        let value = value.to_string().replace('\n', &format!("\n  {:NAME_WIDTH$} ", ""));
        writeln!(io::stdout(), "{}", printable(&format!("  {name:NAME_WIDTH$} {value}")))
    }

    /// A finding that fails the command if it is an error.
    pub fn check(&mut self, name: &str, outcome: Outcome<impl Display>) -> io::Result<()> {
        match outcome {
            Ok(value) => self.fact(name, value),
            Err(why) => {
                self.failed.push(name.to_owned());
                self.fact(name, format_args!("FAILED: {why}"))
            }
        }
    }

    pub fn conclude(self) -> Outcome {
        if self.failed.is_empty() {
            Ok(())
        } else {
            Err(format!("failed: {}", self.failed.join(", ")).into())
        }
    }
}
