//! Signals, by number and by name.

use std::ffi::c_int;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal(pub(super) c_int);

impl Signal {
    pub(crate) const INTERRUPT: Self = Self(libc::SIGINT);
    pub(crate) const TERMINATE: Self = Self(libc::SIGTERM);
    pub(crate) const KILL: Self = Self(libc::SIGKILL);
    pub(super) const HANG_UP: Self = Self(libc::SIGHUP);
    pub(super) const CONTINUE: Self = Self(libc::SIGCONT);

    /// The signal that ended a process, if one did.
    pub(crate) fn that_caused(status: ExitStatus) -> Option<Self> {
        status.signal().map(Self)
    }

    /// Whether a process may die of this merely because it lost a peer.
    pub(crate) fn can_be_a_reaction(self) -> bool {
        matches!(self.0, libc::SIGABRT | libc::SIGPIPE)
    }

    /// What a shell would report for a process that died of this.
    pub(crate) fn exit_code(self) -> u8 {
        128 | self.0 as u8
    }

    pub(super) fn to_rustix(self) -> Option<rustix::process::Signal> {
        rustix::process::Signal::from_named_raw(self.0)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        macro_rules! name {
            ($($name:ident)*) => {
                match self.0 {
                    $(libc::$name => f.write_str(stringify!($name)),)*
                    number => write!(f, "signal {number}"),
                }
            };
        }
        name!(
            SIGABRT SIGALRM SIGBUS SIGFPE SIGHUP SIGILL SIGINT SIGKILL SIGPIPE SIGQUIT SIGSEGV SIGSYS
            SIGTERM SIGTRAP SIGUSR1 SIGUSR2 SIGXCPU SIGXFSZ
        )
    }
}
