//! What one rank can do to another's symmetric memory, in the form in which it travels.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Window;

/// Equal blocks at equal distances within a window. Every field counts bytes.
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
    /// Whether the span consists of whole blocks that do not overlap, and fits a window of this length.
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
    /// Whether this is a known change of an aligned word, within a window of this length.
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
    /// The change that follows the put or get.
    pub update: Update,
    /// One of the constants below.
    pub reply: u64,
}

impl Access {
    /// The span is written, and nothing comes back.
    pub const SILENT: u64 = 0;
    /// The span is read, and comes back.
    pub const SPAN: u64 = 1;
    /// The updated word's old value comes back.
    pub const WORD: u64 = 2;
    /// An empty reply says that all earlier accesses have been made.
    pub const RECEIPT: u64 = 3;

    /// How many bytes of content follow this description to the target.
    pub fn content(&self) -> usize {
        if self.reply == Self::SILENT { self.span.len as usize } else { 0 }
    }
}
