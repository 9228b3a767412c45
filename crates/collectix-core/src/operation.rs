//! What the engine holds for a call, from its submission until it is reported as finished.
//!
//! Every operation has [`Buffers`]. Three optional parts add behaviour, and each has a trait of its own:
//! [`Stages`] for a call of several steps, [`Staging`] for device memory, and [`Offload`] for a vendor's library.

use crate::call::Call;
use crate::engine::{Offload, Staged, Tiles};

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
