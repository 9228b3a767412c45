//! The errors and hangs that a test has asked of one device.

use parking_lot::{Condvar, Mutex};

use crate::error::{HipError, Outcome};

/// What an injected fault does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// A call returns this error and does nothing. A copy stops halfway, and leaves the device failing.
    Fail(HipError),
    /// The call or the copy stands still until the device is released.
    Hang,
}

/// In place of a function's name, the middle of a copy.
pub(crate) const COPY: &str = "copy";

#[derive(Default)]
pub(crate) struct Faults {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    armed: Vec<Armed>,
    sticky: Option<HipError>,
    releases: u64,
    hanging: usize,
}

struct Armed {
    site: String,
    countdown: usize,
    effect: Effect,
}

impl Faults {
    pub fn arm(&self, site: &str, nth: usize, effect: Effect) {
        self.state.lock().armed.push(Armed { site: site.to_owned(), countdown: nth, effect });
    }

    /// Counts a visit to `site` and suffers what is due there. Says whether that was a hang.
    pub fn pass(&self, site: &str) -> Outcome<bool> {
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
                self.released.wait_while(&mut state, |state| state.releases == releases);
                Ok(true)
            }
        }
    }

    pub fn stick(&self, error: HipError) {
        self.state.lock().sticky.get_or_insert(error);
    }

    pub fn health(&self) -> Outcome {
        self.state.lock().sticky.map_or(Ok(()), Err)
    }

    pub fn hanging(&self) -> usize {
        self.state.lock().hanging
    }

    /// Ends every hang, and forgets every fault, struck or not.
    pub fn release(&self) {
        let mut state = self.state.lock();
        *state = State { releases: state.releases + 1, ..State::default() };
        self.released.notify_all();
    }
}
