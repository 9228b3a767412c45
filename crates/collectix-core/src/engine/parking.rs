//! Sets aside the groups that wait only for links, so that a pass costs the same however many of them there are.
//!
//! A pass polls each link once on behalf of all its parked groups. A group is unparked when a frame or a credit of its
//! own turns up, or when the link has room and it is that group's turn. Invariants:
//!
//! - A group is parked only straight after a visit that changed nothing, so its list of waits is complete.
//! - While any group is parked, the mux notes whose frames turn up, whichever channel reads the link.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::frame::GroupId;
use crate::link::Link;
use crate::mux::{LinkWait, Mux, SHARED};

/// Visiting this many groups costs less than parking them, so no group is parked until more are active.
pub(super) const FEW_GROUPS: usize = 4;
/// How many groups a link that has room unparks in one pass.
const WRITERS_PER_PASS: usize = 32;

#[derive(Default)]
pub(super) struct Parked {
    /// Each with its ticket, and what it waits for.
    groups: FxHashMap<GroupId, (u64, SmallVec<[LinkWait; 2]>)>,
    /// Only the links that some group waits for.
    links: BTreeMap<usize, Waiters>,
    next_ticket: u64,
}

#[derive(Default)]
struct Waiters {
    /// How many waits there are for something to read.
    readers: usize,
    /// The groups that wait for room, by ticket.
    writers: BTreeMap<u64, GroupId>,
}

impl Parked {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = GroupId> {
        self.groups.keys().copied()
    }

    pub fn insert<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>, id: GroupId, waits: &[LinkWait]) {
        self.next_ticket += 1;
        for wait in waits {
            let waiters = self.links.entry(wait.peer).or_default();
            match wait.for_room {
                true => _ = waiters.writers.insert(self.next_ticket, id),
                false => waiters.readers += 1,
            }
        }
        self.groups.insert(id, (self.next_ticket, waits.into()));
        mux.note_arrivals(true);
    }

    /// Returns whether the group was parked.
    pub fn remove<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>, id: GroupId) -> bool {
        let Some((ticket, waits)) = self.groups.remove(&id) else { return false };
        for wait in waits {
            let Some(waiters) = self.links.get_mut(&wait.peer) else { continue };
            match wait.for_room {
                true => _ = waiters.writers.remove(&ticket),
                false => waiters.readers -= 1,
            }
            if waiters.readers == 0 && waiters.writers.is_empty() {
                self.links.remove(&wait.peer);
            }
        }
        mux.note_arrivals(!self.is_empty());
        true
    }

    /// Polls the links, and unparks the groups that may now move. The mux lists the links that stay blocked.
    #[inline(never)]
    pub fn poll<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>) -> Vec<GroupId> {
        let mut ready = Vec::new();
        for (&peer, Waiters { readers, writers }) in &self.links {
            let mut channel = mux.channel(SHARED, peer);
            if *readers > 0 {
                channel.read_for_others();
            }
            if !writers.is_empty() && channel.room_in_link(0).is_some() {
                ready.extend(writers.values().take(WRITERS_PER_PASS));
            }
        }
        ready.extend(mux.poll_arrivals());
        ready.retain(|&id| self.remove(mux, id));
        ready
    }
}
