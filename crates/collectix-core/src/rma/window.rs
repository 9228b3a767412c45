//! A rank's symmetric memory, as the engine reaches it.

use std::sync::Arc;

use super::{StridedSpan, Update};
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
    /// Asks the next peer that writes the window directly to wake this rank.
    fn announce_sleep(&self);
}

/// A window in device memory, which the engine reaches only through staging.
pub trait StagedWindow: Send + Sync {
    /// Its length.
    fn bytes(&self) -> usize;
    /// Starts staging the blocks of a span, which must fit. They appear end to end, as the input if `is_read` and
    /// otherwise as the output.
    fn open(&self, span: &StridedSpan, is_read: bool) -> Box<dyn StagedAccess>;
}

/// The bytes of one access to a [`StagedWindow`], on their way through host memory.
pub trait StagedAccess: Buffers + Staging + Send {}

impl<A: Buffers + Staging + Send> StagedAccess for A {}

/// A window that peers can name by its number.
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

/// The index and value of the first of these 64-bit words that passes the comparison.
#[inline]
pub fn find_signal(
    window: &(impl Window + ?Sized),
    indices: &[usize],
    compare: Compare,
) -> Option<(usize, u64)> {
    indices.iter().map(|&index| (index, window.load(index * 8))).find(|&(_, value)| compare.holds_for(value))
}
