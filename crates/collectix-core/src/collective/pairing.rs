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
//! Every frame carries its sender's [`Skip`], which counts the refusals since its last call. If all ranks have refused
//! equally many, they agree whichever lines they go on from.
//! In strict mode every refusal skips a step, and the signature also covers the source line.

use std::collections::VecDeque;

use super::precedes;
use crate::call::{Call, Origin};
use crate::fault::{CallReport, RefusedCall};
use crate::frame::Header;
use crate::refused_lines::RefusedLines;

/// The refusal before a call is remembered while that call is pending, and while it is among this many.
const NOTE_LIMIT: usize = 64;

/// A frame that has a skip flag keeps the number of steps above this bit of its signature's count.
const STEPS_SHIFT: u32 = 48;

/// How many steps of the program lie between a call and the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    No,
    /// Any number up to this, or none.
    Maybe(u16),
    Sure(u16),
}

impl Skip {
    /// The flags of a frame's header that carry its skip.
    pub const FLAGS: u8 = Header::SKIPS | Header::MAY_SKIP;

    /// A frame's skip, and its header with the signature as it was before [`Self::write`].
    #[inline]
    pub fn read(mut header: Header) -> (Self, Header) {
        let steps = (header.signature.count >> STEPS_SHIFT) as u16;
        let skip = match header.flags & Self::FLAGS {
            0 => return (Self::No, header),
            Header::MAY_SKIP => Self::Maybe(steps),
            _ => Self::Sure(steps),
        };
        header.signature.count &= (1 << STEPS_SHIFT) - 1;
        (skip, header)
    }

    #[inline]
    pub fn write(self, mut header: Header) -> Header {
        let (flag, steps) = match self {
            Self::No => return header,
            Self::Maybe(steps) => (Header::MAY_SKIP, steps),
            Self::Sure(steps) => (Header::SKIPS, steps),
        };
        header.flags |= flag;
        header.signature.count |= u64::from(steps) << STEPS_SHIFT;
        header
    }

    /// What holds for two calls together, unless they are of different steps. A rank sends the result from then on,
    /// so that a `Maybe` cannot relay data between a `No` and a `Sure`.
    #[inline]
    pub fn merge(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::No, Self::No | Self::Maybe(_)) | (Self::Maybe(_), Self::No) => Some(Self::No),
            (Self::Maybe(one), Self::Maybe(other)) => Some(Self::Maybe(one.min(other))),
            (Self::Maybe(most), Self::Sure(steps)) | (Self::Sure(steps), Self::Maybe(most)) => {
                (steps <= most).then_some(Self::Sure(steps))
            }
            _ => (self == other).then_some(self),
        }
    }
}

/// What a group knows of its refused calls, and whether it is strict.
#[derive(Default)]
pub struct Pairing {
    pub is_strict: bool,
    /// The refusals since the last call that was queued.
    refused: RefusedLines,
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
        self.refused.add(origin, &error);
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
        match (steps, u16::try_from(self.refused.count())) {
            (None, _) => (call, Skip::No),
            (Some(0), most) => (call, Skip::Maybe(most.unwrap_or(u16::MAX))),
            (Some(_), Ok(steps)) => (call, Skip::Sure(steps)),
            // A frame cannot count so far, so the digest does.
            (Some(steps), Err(_)) => (call.agreeing_on(std::iter::once(steps.into())), Skip::Sure(u16::MAX)),
        }
    }

    /// Notes that the next call has been queued under this number, while the call numbered `running` runs.
    pub fn accept(&mut self, seq: u32, origin: Origin, running: u32) {
        let Some(refused) = self.last_refusal(Some(origin)) else { return };
        while self.notes.len() >= NOTE_LIMIT && precedes(self.notes[0].0, running) {
            self.notes.pop_front();
        }
        self.notes.push_back((seq, refused));
        self.refused = RefusedLines::default();
    }

    /// Adds what is known here to the report of the call with this number.
    pub fn annotate(&self, seq: u32, report: CallReport) -> CallReport {
        let refused = self.notes.iter().rfind(|(noted, _)| *noted == seq).map(|(_, refused)| refused.clone());
        CallReport { refused, is_strict: self.is_strict, ..report }
    }

    /// Describes the refusals since the last call, for a call from `next`, or for one that has yet to be made.
    pub fn last_refusal(&self, next: Option<Origin>) -> Option<RefusedCall> {
        self.refused.describe(next, self.is_strict)
    }
}
