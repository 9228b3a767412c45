//! What can be wrong with a plan, and where.

use thiserror::Error;

/// Why a set of schedules does not carry out its collective.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("rank {rank}, {position}: {violation}")]
pub struct Flaw {
    /// The rank at which it shows, which may be downstream of the cause.
    pub rank: usize,
    /// Where in that rank's schedule.
    pub position: Position,
    /// What is wrong there.
    pub violation: Violation,
}

/// A point in one rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Position {
    /// The schedule as a whole.
    #[strum(to_string = "schedule")]
    Schedule,
    /// The send of this index.
    #[strum(to_string = "send {0}")]
    Send(usize),
    /// The write of this index.
    #[strum(to_string = "write {0}")]
    Write(usize),
    /// This chunk of the output, once all steps have run.
    #[strum(to_string = "result chunk {0}")]
    Result(usize),
}

/// A broken rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message says what it means")]
pub enum Violation {
    #[error("declares the wrong buffers")]
    WrongBuffers,
    #[error("uses a peer, chunk or scratch memory that the schedule does not declare")]
    Undeclared,
    #[error("writes to the input or outside the output")]
    ForbiddenWrite,
    #[error("is a copy that the engine cannot make")]
    ForbiddenCopy,
    #[error("pairs chunks that do not correspond")]
    ChunksDiffer,
    #[error("is never received by rank {0}")]
    NeverReceived(usize),
    #[error("is never sent by rank {0}")]
    NeverSent(usize),
    #[error("is numbered differently by rank {0}")]
    Misnumbered(usize),
    #[error("depends on a step that does not exist, or trails one over other chunks")]
    BadDependency,
    #[error("may run before or after write {0}, which changes what it sends")]
    Race(usize),
    #[error("changes lent memory that the receiver may not have read yet")]
    ChangesLoan,
    #[error("waits forever")]
    Deadlock,
    #[error("reads memory that holds nothing")]
    Uninitialized,
    #[error("treats an unfinished value as final")]
    Unfinished,
    #[error("treats a final value as unfinished")]
    AlreadyFinished,
    #[error("rounds a wide partial result before it is finished")]
    RoundedEarly,
    #[error("passes a contribution through the codec more than {0} times")]
    RoundedTooOften(u32),
    #[error("is coded at one end and not at the other, or is a coded message of final values")]
    CodingDiffers,
    #[error("finishes {actual} contributions as {claimed}")]
    WrongCount { actual: u32, claimed: u32 },
    #[error("does not premultiply each contribution exactly as often as the operator asks")]
    WrongScaling,
    #[error("counts the contribution of rank {contributor} {times} times")]
    Miscounted { contributor: usize, times: u32 },
    #[error("holds data from the wrong rank or chunk")]
    WrongData,
    #[error("has another reduction tree than rank 0")]
    TreesDiffer,
    #[error("does not have the reduction tree of the reproducible mode")]
    NotReproducible,
    #[error("can leave the barrier before rank {0} has entered")]
    LeavesEarly(usize),
}

impl Violation {
    pub(super) fn at(self, rank: usize, position: Position) -> Flaw {
        Flaw { rank, position, violation: self }
    }
}

/// Fails with `violation` unless the rule `holds`.
pub(super) fn require(holds: bool, violation: Violation) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(violation) }
}
