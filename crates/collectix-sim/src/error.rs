//! Why a simulation has no report.

use std::fmt;

use crate::Strike;

/// A simulation that could not start, or that did not reach its end.
///
/// The error of a call is not one of these. It goes to the rank that made the call.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The number of ranks, the network or a fault makes no sense.
    Settings,
    /// With no fault to blame, every unfinished rank waits for something that cannot happen.
    Deadlock,
    /// A rank was still running at the [time limit](crate::Simulation::time_limit).
    TimeLimit,
    /// A rank's program panicked.
    Panic,
    /// The operating system refused a file or a stack.
    System,
    /// A rank depends on something that the simulator cannot control, such as another thread or a socket.
    Uncontrolled,
}

impl Error {
    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that panicked, or those that were stuck.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), ranks: Vec::new() }
    }

    pub(crate) fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, message)
    }

    pub(crate) fn blaming(self, ranks: Vec<usize>) -> Self {
        Self { ranks, ..self }
    }

    /// Lists the faults that have struck.
    pub(crate) fn after(self, faults: &[Strike]) -> Self {
        let lines: String = faults.iter().map(|strike| format!("\n  fault {strike}")).collect();
        Self { message: self.message + &lines, ..self }
    }

    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, because this is what `unwrap` and a test that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
