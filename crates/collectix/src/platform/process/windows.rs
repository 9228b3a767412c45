//! Windows: a tree is its root process alone, and the only way to stop it is to kill it.

use std::process::ExitStatus;
use std::{fmt, future, io};

use tokio::process::{Child, Command};

/// `SO_REUSEADDR` would let any program take the port over, so listeners do not set it.
pub(crate) const CAN_SHARE_PORT: bool = false;

pub(crate) struct Guardian;

impl Guardian {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<Tree> {
        Ok(Tree { root: command.kill_on_drop(true).spawn()? })
    }
}

pub(crate) struct Tree {
    pub(crate) root: Child,
}

impl Tree {
    pub(crate) fn signal(&mut self, _: Signal) {
        // It may well have ended already.
        let _ = self.root.start_kill();
    }
}

/// Catches nothing: the console itself sends Ctrl-C to every process attached to it.
pub(crate) struct Interrupts;

impl Interrupts {
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) async fn next(&mut self) -> Signal {
        future::pending().await
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal(u8);

impl Signal {
    pub(crate) const INTERRUPT: Self = Self(2);
    pub(crate) const KILL: Self = Self(9);
    pub(crate) const TERMINATE: Self = Self(15);

    /// Every process ends with an exit code, even a killed one.
    pub(crate) fn that_caused(_: ExitStatus) -> Option<Self> {
        None
    }

    pub(crate) fn can_be_a_reaction(self) -> bool {
        false
    }

    pub(crate) fn exit_code(self) -> u8 {
        128 | self.0
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "signal {}", self.0)
    }
}
