//! The one error type.

use std::any::Any;
use std::fmt;
use std::path::Path;

use collectix_core::engine::Failure;
use collectix_core::fault::Fault;
use collectix_core::recorder::Record;
use parking_lot::Mutex;

/// The result of anything that can fail here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, who is to blame, and the buffer of the call that failed.
///
/// Ranks in errors are ranks of the world, also on a subgroup, because those identify a process.
///
/// ```
/// use collectix::{ErrorKind, ReduceOp};
///
/// let groups = collectix::local(2)?;
/// let short = groups[0].all_reduce(vec![1.0_f32; 1000], ReduceOp::Sum);
/// let long = groups[1].all_reduce(vec![1.0_f32; 1001], ReduceOp::Sum);
///
/// let mut error = short.wait().unwrap_err();
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0, 1][..]));
/// assert_eq!(error.take_buffer::<Vec<f32>>().map(|buffer| buffer.len()), Some(1000));
/// # assert!(long.wait().is_err());
/// # Ok::<(), collectix::Error>(())
/// ```
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
    /// The engine has failed only this call, and not its group.
    is_alone: bool,
    /// Behind a lock only so that errors are `Sync` whatever the buffer.
    buffer: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The kinds of [`Error`].
///
/// `Mismatch`, `PeerLost`, `Timeout`, `Aborted`, `Panic` and `Device` fail the whole group, on every rank and for
/// every later call. So does `System`, if a rank has no memory for a collective. The exception is a message on an
/// [isolated](crate::Group::isolated) clone, which fails alone with `PeerLost` or `Timeout`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused. Nothing was sent, and the group has not failed.
    InvalidArgument,
    /// A variable or a builder's setting is missing or makes no sense.
    Settings,
    /// The ranks could not all be brought together.
    Join,
    /// Two ranks made different calls.
    Mismatch,
    /// A rank that was needed has died, left or cannot be reached.
    PeerLost,
    /// A call made no progress for the whole of its timeout.
    Timeout,
    /// A rank called [`Group::abort`](crate::Group::abort).
    Aborted,
    /// A user's operator or buffer, or the library itself, panicked on some rank.
    Panic,
    /// A GPU's runtime reported an error on some rank.
    Device,
    /// The other members have gone on without this rank, or it reaches too few of them to go on.
    Excluded,
    /// The group belongs to the process that this one was forked from.
    Forked,
    /// What the ranks exchanged is too large, or is not of the type asked for. The group is unharmed.
    InvalidData,
    /// The operating system refused a thread, a socket, a file or memory.
    System,
    /// A send or a receive was [cancelled](crate::Work::cancel), and has had no effect. The group is unharmed.
    Cancelled,
}

impl Error {
    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The world ranks at fault, in ascending order. For a mismatch, two that disagree.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// Takes back what was moved into the failed call: a buffer, or a pair of input and output. `B`
    /// must be its exact type. Whatever the call could write may hold a partial result. There is nothing to
    /// take if a device has hung with a copy under way.
    pub fn take_buffer<B: 'static>(&mut self) -> Option<B> {
        let buffer = self.0.buffer.get_mut().take_if(|buffer| buffer.is::<B>())?;
        buffer.downcast().ok().map(|buffer| *buffer)
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            ranks: Vec::new(),
            is_alone: false,
            buffer: Mutex::new(None),
        }))
    }

    #[cold]
    pub(crate) fn invalid(call: impl fmt::Display, why: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, format!("{call}: {why}"))
    }

    #[cold]
    pub(crate) fn from_failure(record: &Record, failure: &Failure, flight_record: Option<&Path>) -> Self {
        let (Record { seq, signature, .. }, Failure { group, fault, is_alone, .. }) = (record, failure);
        let kind = match **fault {
            Fault::Mismatch { .. } => ErrorKind::Mismatch,
            Fault::Lost { .. } => ErrorKind::PeerLost,
            Fault::Timeout { .. } | Fault::NoSender { .. } => ErrorKind::Timeout,
            Fault::Aborted { .. } => ErrorKind::Aborted,
            Fault::Device { .. } => ErrorKind::Device,
            Fault::NoMemory { .. } => ErrorKind::System,
            Fault::Panic { .. } => ErrorKind::Panic,
            Fault::LeftOut { .. } | Fault::NoQuorum { .. } => ErrorKind::Excluded,
            Fault::Cancelled => ErrorKind::Cancelled,
            Fault::Declined { .. } => ErrorKind::InvalidData,
        };
        let (method, flight_record) = (signature.name(), flight_record.filter(|_| !is_alone));
        let number = seq.map(|seq| format!(" #{seq}")).unwrap_or_default();
        let earlier = match **fault {
            Fault::Mismatch { seq: Some(at), .. } if *seq != Some(at) => format!("at call #{at}, "),
            _ => String::new(),
        };
        let more =
            flight_record.map(|file| format!("\n  flight record: {}", file.display())).unwrap_or_default();
        let mut error =
            Self::new(kind, format!("{method}{number} on group \"{group}\": {earlier}{fault}{more}"));
        error.0.is_alone = *is_alone;
        error.blaming(fault.culprits())
    }

    /// Whether the group of the call that failed can still be used.
    pub(crate) fn spares_group(&self) -> bool {
        self.0.is_alone || self.kind() == ErrorKind::InvalidData
    }

    /// The same error, without the buffer.
    pub(crate) fn duplicate(&self) -> Self {
        Self::new(self.kind(), &self.0.message).blaming(self.0.ranks.clone())
    }

    pub(crate) fn blaming(mut self, mut ranks: Vec<usize>) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        self.0.ranks = ranks;
        self
    }

    #[cold]
    pub(crate) fn returning(mut self, buffer: impl Any + Send) -> Self {
        *self.0.buffer.get_mut() = Some(Box::new(buffer));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Readable, because this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}
