//! What the engine holds for a call, from its submission until it is reported as finished.
//!
//! Every operation has [`Buffers`]. Optional parts add behaviour, and each has a trait of its own: [`Stages`] for a
//! call of several steps, [`Staging`] for device memory, and [`Offload`] and [`TransferOffload`] for a vendor's library.

use std::ops::Range;
use std::sync::Arc;

use crate::call::Call;
use crate::dtype::NoMemory;

/// The input and the output of a call, as bytes.
pub trait Buffers {
    /// The input and the output from the given byte offsets on, each as far as it is contiguous.
    /// A side that is not asked for may be empty. Each slice holds whole elements.
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]);

    /// One `f32` for each element of a compressed call's whole vector, if the caller wants to know what rounding loses.
    /// Wherever this rank rounds a value, the engine stores the value less its rounding. It leaves the rest alone.
    fn rounding_errors(&mut self) -> Option<&mut [u8]> {
        None
    }
}

/// A call's buffers, and the optional parts that it has.
pub trait Operation {
    /// The buffers, or `None` if the call is only being timed and moves no bytes.
    fn buffers(&mut self) -> Option<&mut dyn Buffers>;

    /// Makes the output of a receive [of any length](crate::signature::Signature::ANY_LENGTH) this long. Returns whether
    /// there was memory for it.
    fn reserve(&mut self, _bytes: usize) -> bool {
        false
    }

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

    /// Present if a vendor's library could carry this send or receive.
    fn transfer_offload(&mut self) -> Option<&mut dyn TransferOffload> {
        None
    }

    /// Lets a collective be queued on its device before its turn in the engine. Every earlier call of the group is
    /// queued there already, or has no need to be. Returns whether that is now true of this one too. If not, later calls
    /// are queued only once it has ended.
    ///
    /// The vendor's library may be given the call only if `may_offload`.
    #[inline]
    fn queue_early(&mut self, _tiles: &Arc<impl Tiles + Send + Sync + 'static>, _may_offload: bool) -> bool {
        true
    }

    /// Starts to fetch this collective's first tile, unless the `running` call before it may change those bytes.
    fn prefetch(&mut self, _tiles: &dyn Tiles, _running: &Self) {}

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
    /// The state of a call that has no tile yet.
    pub const PENDING: Self = Self { ready: 0, is_complete: false, moved: false };
}

/// A vendor's library that could run a collective in the engine's place. It wakes the Scheduler whenever it has news.
/// An error is the device's.
pub trait Offload {
    /// Whether this rank's buffers are where the library can use them, or `None` while the library is being loaded.
    fn is_in_reach(&mut self) -> Result<Option<bool>, String>;
    /// Carries the call on. The ranks have voted that the library runs it.
    fn proceed(&mut self) -> Result<OffloadStep, String>;
    /// Gives up the call's place in its device's order, because the engine runs it.
    fn decline(&mut self);
    /// The buffers of an [`OffloadStep::Exchange`].
    fn exchange(&mut self) -> &mut dyn Buffers;
}

/// How far an [`Offload`] has come.
pub enum OffloadStep {
    /// The library needs the engine to run this collective first. Every rank asks for it.
    Exchange(Call),
    /// The host has copied some bytes for the library, and has more to copy.
    Copied,
    /// The device is busy, and has not come to the library's kernel.
    Working,
    /// The device is in the library's kernel.
    Running,
    /// The library has run the call.
    Done,
    /// The engine must run this call, and every later one. Every rank finds the same.
    Declined,
}

/// A vendor's library that could carry a send or a receive which has been matched. Each method is called again and
/// again until it has an answer, and the Scheduler is woken whenever it may have one. An error is the device's.
pub trait TransferOffload {
    /// Waits for the device work before the call. Then says what the peer must know to form a communicator.
    fn introduce(&mut self, peer: usize) -> Result<Attempt<Vec<u8>>, String>;
    /// Forms the communicator with the peer, if there is none yet.
    fn connect(&mut self, introduction: &[u8]) -> Result<Attempt, String>;
    /// Takes the next place in the device's order of launches.
    fn reserve(&mut self) -> Attempt;
    /// Has the library carry so many bytes. Returns whether it has.
    fn carry(&mut self, bytes: usize) -> Result<bool, String>;
    /// Gives up a reservation, because the engine is going to carry the bytes.
    fn decline(&mut self);
}

/// The outcome of a step of a [`TransferOffload`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt<T = ()> {
    /// There is no answer yet.
    Pending,
    /// The engine must carry the bytes.
    Refused,
    /// The step has succeeded.
    Done(T),
}
