//! The clock, the events to come, and the source of the world's randomness.

use std::cmp::Reverse;
use std::collections::VecDeque;

use collectix_core::connection::{Attempt, Intent};
use fastrand::Rng;
use radix_heap::RadixHeapMap;

use super::connections::HandshakeOutcome;
use super::pipes::PipeId;
use crate::fault::BreakKind;
use crate::time::{NEVER, Time};

/// After how many events the queue frees the room that it is not using.
const SHRINK_EVERY: u64 = 1 << 18;

/// Ranks and keys are 32 bits wide, because a large run has millions of events scheduled.
#[derive(Clone, Copy)]
pub enum Event {
    /// A rank's program runs.
    Poll(u32),
    /// A rank's tokio runtime may need a turn.
    Tick(u32),
    /// A rank's scheduler runs.
    Turn(u32),
    /// A scheduler's sleep may be over.
    WakeTime(u32),
    /// A computation may be over.
    Computation(u32),
    /// A rank's copier runs.
    Copy(u32),
    /// A dialler's hello arrives.
    Hello {
        from: u32,
        to: u32,
        attempt: Attempt,
        intent: Intent,
    },
    /// Rank `to` learns how its dial has ended, unless it has opened a new link at the first attempt.
    Reply {
        from: u32,
        to: u32,
        attempt: Attempt,
        outcome: HandshakeOutcome,
    },
    /// A rank's wait before it dials again is over.
    Redial {
        rank: u32,
        peer: u32,
        attempt: Attempt,
    },
    /// The oldest control packet beside a pipe arrives.
    Packet(PipeId),
    /// A pipe's reader learns that its connection has broken.
    Break(PipeId, BreakKind),
    /// A rank that has ended stops waiting for its broken connections.
    LingerEnd(u32),
    /// A pipe's next frame starts to leave its sender.
    Transmit(PipeId),
    /// A pipe's oldest frame in flight arrives.
    Arrive(PipeId),
    /// A newcomer applies to some processes.
    Apply(u32),
    /// An application arrives, or the news that it has ended.
    Application {
        from: u32,
        to: u32,
    },
    /// A newcomer learns that it has been admitted.
    Verdict {
        from: u32,
        to: u32,
    },
    FaultStart(u32),
    FaultEnd(u32),
}

pub struct EventQueue {
    now: Time,
    /// The events scheduled for the current time. They go first, in order.
    present: VecDeque<Event>,
    /// Simultaneous events are ordered at random. Unlike a binary heap, this reads its memory in order.
    future: RadixHeapMap<(Reverse<Time>, u16), Event>,
    pops: u64,
    rng: Rng,
}

impl EventQueue {
    pub fn new(seed: u64) -> Self {
        Self {
            now: 0,
            present: VecDeque::new(),
            future: RadixHeapMap::new(),
            pops: 0,
            rng: Rng::with_seed(seed),
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty() && self.future.is_empty()
    }

    pub fn schedule(&mut self, at: Time, event: Event) {
        if at <= self.now {
            self.present.push_back(event);
        } else if at != NEVER {
            self.future.push((Reverse(at), self.rng.u16(..)), event);
        }
    }

    pub fn schedule_in(&mut self, delay: Time, event: Event) {
        self.schedule(self.now.saturating_add(delay), event);
    }

    pub fn clear(&mut self) {
        self.future.clear();
    }

    /// Moves the clock to the next event. If that is after `limit`, the queue must be cleared before it is used again.
    pub fn next(&mut self, limit: Time) -> Option<Event> {
        self.present.pop_front().or_else(|| {
            self.free_spare_room();
            self.future.constrain();
            self.future.top().filter(|&(Reverse(at), _)| at <= limit)?;
            let ((Reverse(at), _), event) = self.future.pop()?;
            self.now = at;
            Some(event)
        })
    }

    /// The start of a large run schedules many times more events than any later moment, and the heap's buckets take
    /// turns at being the full one.
    fn free_spare_room(&mut self) {
        self.pops += 1;
        if self.pops % SHRINK_EVERY == 1 {
            self.present.shrink_to_fit();
            self.future.shrink_to_fit();
        }
    }

    /// A random number below `bound`, or zero if that is zero.
    pub fn random_below(&mut self, bound: Time) -> Time {
        if bound == 0 { 0 } else { self.rng.u64(..bound) }
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.rng.shuffle(items);
    }
}
