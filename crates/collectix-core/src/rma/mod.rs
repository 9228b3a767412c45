//! What one rank can do to another's symmetric memory, in the form in which it travels.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::operation::{Buffers, Staging};

/// A rank's copy of a symmetric buffer. Others may write it at any time, so it is never lent as a slice.
/// Offsets count bytes, and a method panics on one that is out of bounds.
pub trait Window: Send + Sync {
    /// Its length.
    fn bytes(&self) -> usize;
    /// Copies into it.
    fn write(&self, at: usize, source: &[u8]);
    /// Copies out of it.
    fn read(&self, at: usize, target: &mut [u8]);
    /// Changes a word atomically, and returns what it was.
    fn update(&self, update: &Update) -> u64;
    /// Reads an aligned 64-bit word atomically.
    fn load(&self, at: usize) -> u64;
    /// Asks whoever next writes it directly to wake its rank.
    fn announce_sleep(&self);
}

/// The same in memory that the engine cannot reach.
pub trait StagedWindow: Send + Sync {
    /// Its length.
    fn bytes(&self) -> usize;
    /// The blocks of a span that fits, end to end: as an input if they are to be read, and else as an output.
    fn open(&self, span: &StridedSpan, is_read: bool) -> Box<dyn StagedAccess>;
}

/// The bytes of one access to a [`StagedWindow`], on their way through host memory.
pub trait StagedAccess: Buffers + Staging + Send {}

impl<A: Buffers + Staging + Send> StagedAccess for A {}

/// What peers can reach by its number.
#[derive(Clone)]
pub enum Exposed {
    /// In host memory.
    Host(Arc<dyn Window>),
    /// On a device.
    Staged(Arc<dyn StagedWindow>),
}

impl Exposed {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Host(window) => window.bytes(),
            Self::Staged(window) => window.bytes(),
        }
    }
}

/// Equal blocks at equal distances, in bytes.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StridedSpan {
    /// Where the first begins.
    pub at: u64,
    /// The length of each.
    pub block: u64,
    /// From the start of one to that of the next.
    pub stride: u64,
    /// The length of all together.
    pub len: u64,
}

impl StridedSpan {
    /// Whether it is of whole blocks, which lie apart and within so many bytes.
    #[inline]
    pub fn fits(&self, bytes: usize) -> bool {
        let end = || match self.len {
            0 => Some(self.at),
            len if len == self.block => self.at.checked_add(len),
            len => {
                let blocks = len.checked_div(self.block).filter(|blocks| blocks * self.block == len)?;
                (blocks - 1).checked_mul(self.stride)?.checked_add(self.block)?.checked_add(self.at)
            }
        };
        self.block <= self.stride && end().is_some_and(|end| end <= bytes as u64)
    }

    /// Writes `source`, which follows the first `done` bytes. The span must fit the window.
    #[inline]
    pub fn write(&self, window: &(impl Window + ?Sized), done: usize, source: &[u8]) {
        self.walk(done, source.len(), |at, piece| window.write(at, &source[piece]));
    }

    /// Reads what follows the first `done` bytes. The span must fit the window.
    #[inline]
    pub fn read(&self, window: &(impl Window + ?Sized), done: usize, target: &mut [u8]) {
        self.walk(done, target.len(), |at, piece| window.read(at, &mut target[piece]));
    }

    #[inline]
    fn walk(&self, done: usize, len: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        let [at, block, stride] = [self.at, self.block, self.stride].map(|number| number as usize);
        if self.len == self.block {
            return visit(at + done, 0..len);
        }
        let mut start = 0;
        while start < len {
            let (index, within) = ((done + start) / block, (done + start) % block);
            let end = len.min(start + block - within);
            visit(at + index * stride + within, start..end);
            start = end;
        }
    }
}

/// What an [`Update`] does with its operand. The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Change {
    Swap = 1,
    Add,
    And,
    Or,
    Xor,
    CompareSwap,
}

/// An atomic change of one word.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    /// Which of the group's buffers.
    pub window: u64,
    /// In bytes.
    pub at: u64,
    /// The other operand.
    pub operand: u64,
    /// For [`Change::CompareSwap`].
    pub expected: u64,
    /// 4 or 8 bytes, or zero for no update at all.
    pub width: u32,
    /// A [`Change`].
    pub change: u32,
}

impl Update {
    /// Whether it is a known change of an aligned word within so many bytes.
    #[inline]
    pub fn fits(&self, bytes: usize) -> bool {
        let width = u64::from(self.width);
        matches!(width, 4 | 8)
            && self.at.is_multiple_of(width)
            && self.at.checked_add(width).is_some_and(|end| end <= bytes as u64)
            && Change::from_repr(self.change).is_some()
    }
}

/// A put or a get of a span, and then an update. Either may be empty.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Access {
    /// Which of the group's buffers the span is in.
    pub window: u64,
    /// What is put or got.
    pub span: StridedSpan,
    /// What follows.
    pub update: Update,
    /// One of the constants below.
    pub reply: u64,
}

impl Access {
    /// The span is written, and nothing comes back.
    pub const SILENT: u64 = 0;
    /// The span is read, and comes back.
    pub const SPAN: u64 = 1;
    /// The word as it was comes back.
    pub const WORD: u64 = 2;
    /// Only the news comes back that all earlier accesses have been made.
    pub const RECEIPT: u64 = 3;

    /// How many bytes follow it to the target.
    pub fn content(&self) -> usize {
        if self.reply == Self::SILENT { self.span.len as usize } else { 0 }
    }
}

/// What a signal is waited for to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// `==`
    Equal(u64),
    /// `!=`
    NotEqual(u64),
    /// `>`
    Greater(u64),
    /// `>=`
    AtLeast(u64),
    /// `<`
    Less(u64),
    /// `<=`
    AtMost(u64),
}

impl Compare {
    #[inline]
    fn holds_for(self, signal: u64) -> bool {
        match self {
            Self::Equal(value) => signal == value,
            Self::NotEqual(value) => signal != value,
            Self::Greater(value) => signal > value,
            Self::AtLeast(value) => signal >= value,
            Self::Less(value) => signal < value,
            Self::AtMost(value) => signal <= value,
        }
    }
}

/// The first of these 64-bit words that compares so, with its value.
#[inline]
pub fn find_signal(
    window: &(impl Window + ?Sized),
    indices: &[usize],
    compare: Compare,
) -> Option<(usize, u64)> {
    indices.iter().map(|&index| (index, window.load(index * 8))).find(|&(_, value)| compare.holds_for(value))
}

/// A one-sided call that the engine sees through.
#[derive(Clone)]
pub enum RmaOp {
    /// An access to another rank.
    Access(Access),
    /// A wait for one of this rank's own words.
    WaitUntil(Arc<dyn Window>, Arc<[usize]>, Compare),
}
