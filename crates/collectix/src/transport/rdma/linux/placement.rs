//! Lets the peer write one payload straight into a call's buffer, and takes that back at once if need be.
//!
//! A write that has been granted cannot be called off without waiting for the driver or for the peer. So the buffer is
//! given new pages instead. The adapter has pinned the old ones, and a late write goes to those, where nobody sees it.
//! Only whole pages can be replaced, so only the whole pages of a target are granted: its *middle*.

use std::ops::Range;
use std::sync::Arc;

use collectix_core::link::Placement;
use parking_lot::Mutex;

use super::cache::{Found, Registration, page_size};
use super::notice::Grant;
use crate::platform::verbs::RemoteMemory;

/// The link and the call have one each. Whichever is dropped first ends all use of the target.
struct Lease(Arc<Shared>);

struct Shared {
    /// The addresses of the whole target.
    target: Range<usize>,
    /// The granted bytes, within the target and within the registration.
    middle: Range<usize>,
    pages: Range<usize>,
    state: Mutex<State>,
}

enum State {
    /// The peer may write at any time.
    Open(Arc<Registration>),
    /// The peer has answered the grant, and the call still has its buffer.
    Closed(Arc<Registration>),
    /// A call may keep this for long, so it pins nothing.
    Ended,
}

/// The link's side of a placement.
pub(super) struct Window {
    lease: Lease,
    pub grant: Grant,
    /// The grant must stay valid until it has been answered, or a late write would break the queue pair.
    _registration: Arc<Registration>,
}

impl Window {
    /// There is none for a target that has no whole page.
    pub fn open(Found { registration, offset }: Found, target: &mut [u8]) -> Option<(Self, Placement)> {
        let (page, end) = (page_size(), offset + target.len());
        let pages =
            Some(offset.next_multiple_of(page)..end - end % page).filter(|pages| !pages.is_empty())?;
        let (middle, start) = (pages.start - offset..pages.end - offset, target.as_ptr().addr());
        let RemoteMemory { address, key } = registration.memory.at(pages.start);
        let grant = Grant { address, key, offset: middle.start as u32, len: middle.len() as u32 };
        let state = Mutex::new(State::Open(Arc::clone(&registration)));
        let shared = Arc::new(Shared { target: start..start + target.len(), middle, pages, state });
        Some((
            Self { lease: Lease(Arc::clone(&shared)), grant, _registration: registration },
            Box::new(Lease(shared)),
        ))
    }

    /// Notes that the peer will write nothing more here.
    pub fn close(&self) {
        let mut state = self.lease.0.state.lock();
        if let State::Open(registration) = &*state {
            *state = State::Closed(Arc::clone(registration));
        }
    }

    /// The part of `target` that the peer has written, if this is a window on it and has not ended.
    pub fn middle_of(&self, target: &[u8]) -> Option<Range<usize>> {
        let Shared { target: granted, middle, state, .. } = &*self.lease.0;
        let is_same = target.as_ptr().addr() == granted.start && target.len() >= granted.len();
        (is_same && matches!(*state.lock(), State::Closed(_))).then(|| middle.clone())
    }

    /// Copies what the peer has written to its place in the payload, unless the window has ended.
    pub fn copy_back(&self, payload: &mut [u8]) {
        let Shared { middle, pages, state, .. } = &*self.lease.0;
        if let State::Closed(registration) = &*state.lock() {
            registration.read(pages.start, &mut payload[middle.clone()]);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let State::Open(registration) = std::mem::replace(&mut *self.0.state.lock(), State::Ended) {
            registration.take_back(self.0.pages.clone());
        }
    }
}
