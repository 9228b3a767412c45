//! What the engine holds for a call, from its submission until it is reported as finished.
//!
//! Every operation has [`Buffers`]. Three optional parts add behaviour, and each has a trait of its own:
//! [`Stages`] for a call of several steps, [`Staging`] for device memory, and [`Offload`] for a vendor's library.

use std::ops::Range;

use crate::call::Call;
use crate::dtype::NoMemory;

/// The input and the output of a call, as bytes.
pub trait Buffers {
    /// The input and the output from the given byte offsets on, each as far as it is contiguous.
    /// A side that is not asked for may be empty. Each slice holds whole elements.
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]);
}

/// A call's buffers, and the optional parts that it has.
pub trait Operation {
    /// The buffers, or `None` if the call is only being timed and moves no bytes.
    fn buffers(&mut self) -> Option<&mut dyn Buffers>;

    /// The steps of a collective that was submitted [with stages](Call::with_stages).
    fn stages(&mut self) -> Option<&mut dyn Stages> {
        None
    }

    /// Present if the buffers show only the tiles that have been staged in host memory.
    fn staging(&mut self) -> Option<&mut dyn Staging> {
        None
    }

    /// Present if a vendor's library could run the call in the engine's place.
    fn offload(&mut self) -> Option<&mut dyn Offload> {
        None
    }

    /// Tells the optional parts that the call has failed. Returns whether the buffers are out of use. If the
    /// call is reported while this is false, a device may still touch them, so the caller must not get them back.
    fn cancel(&mut self) -> bool {
        true
    }
}

/// A collective that alternates between local work and communication, all under one call number. For example,
/// ranks exchange the lengths of their values before they exchange the values.
pub trait Stages {
    /// Does a bounded piece of local work, and says what comes next. The engine first asks when the call reaches
    /// the front of its group's queue, and asks again whenever a collective of the call has ended.
    fn step(&mut self) -> Step;
}

/// What a call of several [`Stages`] does next.
pub enum Step {
    /// Run the collective that was submitted. This comes once, and before any [`Step::Run`].
    Begin,
    /// Run this further collective.
    Run(Call),
    /// The step copied or reduced this many bytes, at most about [`Step::MAX_BYTES`], and more work remains.
    Worked(usize),
    /// Another thread is working for the call, and will wake the Scheduler when it has finished.
    Waiting {
        /// Whether that thread waits for a device. Only then does the wait count against the call's timeout.
        on_device: bool,
    },
    /// This rank cannot allocate what the call needs, which fails the group.
    NoMemory(NoMemory),
    /// The call has ended.
    Done,
}

impl Step {
    /// How much one step may copy or reduce.
    pub const MAX_BYTES: usize = 256 << 10;
}

/// Brings memory that the engine cannot reach into host memory, a tile at a time.
pub trait Staging {
    /// Says that the first `done` tiles can go back to the device, and that the tiles after them are wanted.
    /// The Scheduler is woken whenever a copy ends. An error is the device's.
    fn stage(&mut self, tiles: &dyn Tiles, done: usize) -> Result<Staged, String>;
}

/// The bytes of the caller's buffers that one round of a plan touches, in ascending order.
///
/// While a round runs, later tiles are on their way from the device and earlier ones on their way back. So copies
/// overlap the network with no help from any algorithm.
#[derive(Debug, Default)]
pub struct Tile {
    /// The ranges of the input, which are only read.
    pub input: Vec<Range<usize>>,
    /// The ranges of the output, which are read, written or both.
    pub output: Vec<Range<usize>>,
    /// Whether the output's old content is needed.
    pub reads_output: bool,
    /// Whether the output's new content must go back to the device.
    pub writes_output: bool,
    /// The input ranges are replicas of the output, further on in the output's buffers. Each replica gets the
    /// new content too.
    pub is_replicated: bool,
    /// The elements are `bool`s, which the input must show as 0 or 1.
    pub holds_bools: bool,
}

/// The tiles of one call.
pub trait Tiles {
    /// How many tiles there are.
    fn count(&self) -> usize;
    /// The tile with this index.
    fn tile(&self, index: usize) -> Tile;
}

/// How far the staging of a call has come.
#[derive(Clone, Copy, Debug)]
pub struct Staged {
    /// The tiles below this index are in host memory, or have been.
    pub ready: usize,
    /// Every tile is back on the device.
    pub is_complete: bool,
    /// A copy has ended since [`Staging::stage`] was last called.
    pub moved: bool,
}

impl Staged {
    /// The state of memory that needs no staging.
    pub const IN_REACH: Self = Self { ready: usize::MAX, is_complete: true, moved: false };
}

/// A vendor's library that could run a call in the engine's place. It wakes the Scheduler whenever it has news.
/// An error is the device's. The buffers are those of an [`OffloadStep::Exchange`].
pub trait Offload: Buffers {
    /// Whether the library can run the call, or `None` until the device work before the call has ended.
    fn vote(&mut self) -> Result<Option<bool>, String>;
    /// Carries the call on. Every rank has voted that its library can run it.
    fn proceed(&mut self) -> Result<OffloadStep, String>;
}

/// How far an [`Offload`] has come. Every rank takes the same steps.
pub enum OffloadStep {
    /// The library needs the engine to run this collective first.
    Exchange(Call),
    /// The library is busy.
    Working,
    /// The library has run the call.
    Done,
    /// The library has done its share, and the engine must run the call as well.
    Assisted,
    /// The engine must run this call, and every later one.
    Declined,
}
