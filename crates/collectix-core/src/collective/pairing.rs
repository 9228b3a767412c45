//! Keeps a call from pairing with another step of the program on the other ranks.
//!
//! Ranks pair collectives by number, and a refused call takes no number. So a rank that ignores a refusal and goes on
//! would add its step 3 to the others' step 2. The source line tells what the program did:
//!
//! | the next call comes from | it is | [`Skip`] |
//! | --- | --- | --- |
//! | the line that was refused | the loop's next step | `Sure` |
//! | another line | a correction, or the next step | `Maybe` |
//!
//! Every frame carries its sender's [`Skip`]. If all ranks refused the call, they all skip a step and still agree.
//! In strict mode every refusal skips a step, and the signature also covers the source line.

use std::collections::VecDeque;

use crate::call::{Call, Origin};
use crate::fault::{CallReport, RefusedCall};
use crate::frame::Header;

/// For how many calls the refusal before them is remembered, to name it in a mismatch.
const NOTE_LIMIT: usize = 64;

/// Whether a call stands for a later step of the program than its number says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    No,
    /// Pairs with either of the others.
    Maybe,
    Sure,
}

impl Skip {
    #[inline]
    pub fn of(header: &Header) -> Self {
        match header.flags & (Header::SKIPS | Header::MAY_SKIP) {
            0 => Self::No,
            Header::MAY_SKIP => Self::Maybe,
            _ => Self::Sure,
        }
    }

    #[inline]
    pub fn flags(self) -> u8 {
        match self {
            Self::No => 0,
            Self::Maybe => Header::MAY_SKIP,
            Self::Sure => Header::SKIPS,
        }
    }

    /// What holds for two calls together, unless they are of different steps. A rank sends the result from then on,
    /// so that a `Maybe` cannot relay data between a `No` and a `Sure`.
    #[inline]
    pub fn merge(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Maybe, known) | (known, Self::Maybe) => Some(known),
            _ => (self == other).then_some(self),
        }
    }
}

/// The calls that one source line has had refused.
struct RefusedLine {
    origin: Origin,
    count: u32,
    first_error: String,
}

/// What a group knows of its refused calls, and whether it is strict.
#[derive(Default)]
pub struct Pairing {
    pub is_strict: bool,
    /// The refusals since the last call that was queued.
    refused: Vec<RefusedLine>,
    /// Recent calls that followed a refusal, by number, oldest first.
    notes: VecDeque<(u32, RefusedCall)>,
}

impl Pairing {
    /// Whether the next call pairs by its number and its arguments alone.
    #[inline]
    pub fn is_plain(&self) -> bool {
        !self.is_strict && self.refused.is_empty()
    }

    pub fn refuse(&mut self, origin: Origin, error: String) {
        match self.refused.iter_mut().find(|line| line.origin.line() == origin.line()) {
            Some(line) => line.count = line.count.saturating_add(1),
            None => self.refused.push(RefusedLine { origin, count: 1, first_error: error }),
        }
    }

    /// The next call as the other ranks must see it.
    pub fn mark(&self, call: &Call, origin: Origin) -> (Call, Skip) {
        let (mut call, steps) = (call.clone(), self.last_refusal(Some(origin)).map(|refused| refused.steps));
        if self.is_strict {
            // Hosts may keep the same program in different folders.
            let (path, line) = origin.line();
            let name = path.rsplit(['/', '\\']).next().unwrap_or(path);
            call = call.agreeing_on(name.bytes().map(u64::from).chain([line.into()]));
        }
        match steps {
            None => (call, Skip::No),
            Some(0) => (call, Skip::Maybe),
            Some(1) => (call, Skip::Sure),
            // A flag cannot count, so the signature does.
            Some(steps) => (call.agreeing_on(std::iter::once(steps.into())), Skip::Sure),
        }
    }

    /// Notes that the next call has been queued under this number.
    pub fn accept(&mut self, seq: u32, origin: Origin) {
        let Some(refused) = self.last_refusal(Some(origin)) else { return };
        if self.notes.len() == NOTE_LIMIT {
            self.notes.pop_front();
        }
        self.notes.push_back((seq, refused));
        self.refused.clear();
    }

    /// Adds what is known here to the report of the call with this number.
    pub fn annotate(&self, seq: u32, report: CallReport) -> CallReport {
        let refused = self.notes.iter().rfind(|(noted, _)| *noted == seq).map(|(_, refused)| refused.clone());
        CallReport { refused, is_strict: self.is_strict, ..report }
    }

    /// Describes the refusals since the last call, for a call from `next`, or for one that has yet to be made.
    pub fn last_refusal(&self, next: Option<Origin>) -> Option<RefusedCall> {
        let is_skipped = |line: &&RefusedLine| {
            self.is_strict || next.is_some_and(|next| next.line() == line.origin.line())
        };
        let skipped = || self.refused.iter().filter(is_skipped);
        let RefusedLine { origin, first_error, .. } = skipped().next().or(self.refused.last())?;
        Some(RefusedCall {
            text: format!("its call at {origin} was refused: {first_error}"),
            steps: skipped().fold(0, |steps, line| line.count.saturating_add(steps)),
        })
    }
}
