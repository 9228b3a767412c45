//! The steps of a plan, with every operand resolved to the memory that holds it.

use super::Chunks;

/// Memory that can hold chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
// As wide as a word, so that structs around it have no padding. Copying padded structs stalls the processor.
#[repr(usize)]
pub enum Place {
    /// The caller's read-only buffer.
    Input,
    /// The caller's writable buffer.
    Output,
    /// Scratch memory for partial results, in the accumulator's type.
    Sums,
    /// Scratch memory for final values that only pass through this rank.
    Transit,
}

impl Place {
    /// The given chunks of this place.
    pub fn at(self, chunks: Chunks) -> Region {
        Region { place: self, chunks }
    }
}

/// Consecutive chunks in one place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where they lie.
    pub place: Place,
    /// Which they are.
    pub chunks: Chunks,
}

impl Region {
    /// Whether the two share any memory.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.place == other.place
            && self.chunks.start < other.chunks.end
            && other.chunks.start < self.chunks.end
    }
}

/// Identifies a message among those of one plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The other end, as a rank of the group.
    pub peer: usize,
    /// How many earlier messages of the plan have the same sender and receiver. The count wraps.
    pub step: u16,
    /// It holds a contribution or a partial result that the call's codec has rounded.
    pub is_coded: bool,
    /// Set if the sender may hold it back until a message for the sender has begun to arrive. The receiver's plan
    /// leaves this out.
    pub exchange: Option<Exchange>,
}

/// A step of an algorithm in which every rank both sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// Whom the rank receives from.
    pub kind: ExchangeKind,
    /// The message that it receives, as an index among all the messages that its plan receives.
    pub counterpart: u16,
}

/// Whom a rank receives from in an [`Exchange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeKind {
    /// The rank that it sends to.
    Swap,
    /// The rank at the same distance around a ring as its receiver, in the other direction, as in a circular shift.
    Shift,
}

impl Message {
    /// The `step` is filled in when the schedule is made.
    pub(super) fn with(peer: usize) -> Self {
        Self { peer, step: 0, is_coded: false, exchange: None }
    }

    pub(super) fn coded(peer: usize) -> Self {
        Self { is_coded: true, ..Self::with(peer) }
    }
}

/// A step that reads this rank's memory and changes none of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Send {
    /// The message.
    pub to: Message,
    /// Its content.
    pub from: Region,
}

/// A step that changes this rank's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Write {
    /// Lands a message of final values.
    Recv { from: Message, into: Region },
    /// Lands a contribution or partial result as a partial result.
    RecvPartial { from: Message, into: Region },
    /// Reduces a message with `own`. With `finish`, the result is final over that many contributions.
    RecvReduce { from: Message, own: Region, into: Region, incoming_first: bool, finish: Option<u32> },
    /// Copies elements.
    Copy { from: Region, into: Region },
    /// Turns a contribution into a partial result.
    Widen { from: Region, into: Region },
    /// Turns a contribution into a partial result, scaled by this rank's factor.
    Premultiply { from: Region, into: Region },
    /// Rounds a partial result where it lies, as a coded message of it would be rounded.
    Round { region: Region },
    /// Turns a partial result into a final one.
    Finish { from: Region, into: Region, contributions: u32 },
}

impl Write {
    /// The region that the step writes.
    #[inline]
    pub fn target(&self) -> &Region {
        match self {
            Self::Recv { into, .. }
            | Self::RecvPartial { into, .. }
            | Self::RecvReduce { into, .. }
            | Self::Copy { into, .. }
            | Self::Widen { into, .. }
            | Self::Premultiply { into, .. }
            | Self::Round { region: into }
            | Self::Finish { into, .. } => into,
        }
    }

    /// The region of this rank that the step reads, if any.
    #[inline]
    pub fn operand(&self) -> Option<&Region> {
        match self {
            Self::Recv { .. } | Self::RecvPartial { .. } => None,
            Self::RecvReduce { own: from, .. }
            | Self::Copy { from, .. }
            | Self::Widen { from, .. }
            | Self::Premultiply { from, .. }
            | Self::Round { region: from }
            | Self::Finish { from, .. } => Some(from),
        }
    }

    /// The message that the step receives, if any.
    #[inline]
    pub fn message(&self) -> Option<Message> {
        match self {
            Self::Recv { from, .. } | Self::RecvPartial { from, .. } | Self::RecvReduce { from, .. } => {
                Some(*from)
            }
            _ => None,
        }
    }

    pub(super) fn message_mut(&mut self) -> Option<&mut Message> {
        match self {
            Self::Recv { from, .. } | Self::RecvPartial { from, .. } | Self::RecvReduce { from, .. } => {
                Some(from)
            }
            _ => None,
        }
    }
}

/// A step of either kind, in the order that the algorithm wrote them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PlanStep {
    /// Reads memory.
    Send(Send),
    /// Changes memory.
    Write(Write),
}
