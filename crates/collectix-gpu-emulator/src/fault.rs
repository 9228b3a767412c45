//! The errors and hangs that a test has asked of one device.

use parking_lot::{Condvar, Mutex};

use crate::error::{HipError, HipResult, require};
use crate::machine::machine;

/// What an injected fault does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// A call returns this error and does nothing. A copy stops halfway, and leaves the device failing.
    Fail(HipError),
    /// The call or the copy stands still until the device is released.
    Hang,
}

/// The fault site for the middle of a copy. Other sites are named after functions.
pub(crate) const COPY: &str = "copy";
/// The fault site for the start of a kernel that fills or adds.
pub(crate) const KERNEL: &str = "kernel";

#[derive(Default)]
pub(crate) struct Faults {
    state: Mutex<FaultState>,
    released: Condvar,
}

#[derive(Default)]
struct FaultState {
    armed: Vec<PendingFault>,
    sticky: Option<HipError>,
    releases: u64,
    hanging: usize,
}

struct PendingFault {
    site: String,
    countdown: usize,
    effect: Effect,
}

impl Faults {
    pub fn arm(&self, site: &str, nth: usize, effect: Effect) {
        self.state.lock().armed.push(PendingFault { site: site.to_owned(), countdown: nth, effect });
    }

    /// Counts a visit to `site`, and applies any fault that is due there. Returns whether that was a hang.
    pub fn pass(&self, site: &str) -> HipResult<bool> {
        self.pass_unless(site, || false)
    }

    /// As [`pass`](Self::pass), but a hang also ends once `is_cancelled`, which is asked at each [`wake`](Self::wake).
    pub fn pass_unless(&self, site: &str, is_cancelled: impl Fn() -> bool) -> HipResult<bool> {
        let mut state = self.state.lock();
        let due = state.armed.extract_if(.., |armed| {
            armed.countdown -= usize::from(armed.site == site);
            armed.countdown == 0
        });
        match due.last().map(|armed| armed.effect) {
            None => Ok(false),
            Some(Effect::Fail(error)) => Err(error),
            Some(Effect::Hang) => {
                let releases = state.releases;
                state.hanging += 1;
                self.released.wait_while(&mut state, |state| state.releases == releases && !is_cancelled());
                state.hanging -= usize::from(state.releases == releases);
                Ok(true)
            }
        }
    }

    pub fn wake(&self) {
        let _state = self.state.lock();
        self.released.notify_all();
    }

    /// Makes the device fail, after a fault in a copy or a kernel.
    pub fn stick(&self, error: HipError) {
        require(!machine().config.aborts_on_fault, "HIP ends the process when a queue raises an exception");
        self.state.lock().sticky.get_or_insert(error);
    }

    pub fn health(&self) -> HipResult {
        self.state.lock().sticky.map_or(Ok(()), Err)
    }

    pub fn hanging(&self) -> usize {
        self.state.lock().hanging
    }

    /// Ends every hang, and forgets every fault, whether or not it has fired.
    pub fn release(&self) {
        let mut state = self.state.lock();
        *state = FaultState { releases: state.releases + 1, ..FaultState::default() };
        self.released.notify_all();
    }
}
