//! The clock, the events to come, and the run's only source of chance.

use std::cmp::Reverse;
use std::collections::VecDeque;

use fastrand::Rng;
use radix_heap::RadixHeapMap;

use super::pipes::PipeId;
use crate::time::{NEVER, Time};

/// Numbers are narrow, because a large run has millions of these booked.
#[derive(Clone, Copy)]
pub enum Event {
    /// A rank's program runs.
    Poll(u32),
    /// A rank's scheduler runs.
    NextWake(u32),
    /// A scheduler's sleep may be over.
    Alarm(u32),
    /// A computation may be over.
    Timer(u32),
    /// A rank's copier runs.
    Copy(u32),
    /// A request for a link arrives.
    Dial {
        from: u32,
        to: u32,
    },
    /// The news arrives that `from` takes no calls.
    Refusal {
        from: u32,
        to: u32,
    },
    /// A line's oldest post arrives.
    Post(PipeId),
    /// A pipe's next frame sets out.
    Launch(PipeId),
    /// A pipe's oldest frame in flight arrives.
    Arrive(PipeId),
    Strike(u32),
    Heal(u32),
}

pub struct Agenda {
    now: Time,
    /// What was booked for the present. It goes first, in order.
    present: VecDeque<Event>,
    /// Simultaneous events are ordered by lot. Unlike a binary heap, this reads its memory in order.
    future: RadixHeapMap<(Reverse<Time>, u16), Event>,
    chance: Rng,
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        Self { now: 0, present: VecDeque::new(), future: RadixHeapMap::new(), chance: Rng::with_seed(seed) }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn is_empty(&self) -> bool {
        self.present.is_empty() && self.future.is_empty()
    }

    pub fn book(&mut self, at: Time, event: Event) {
        if at <= self.now {
            self.present.push_back(event);
        } else if at != NEVER {
            self.future.push((Reverse(at), self.chance.u16(..)), event);
        }
    }

    pub fn book_in(&mut self, delay: Time, event: Event) {
        self.book(self.now.saturating_add(delay), event);
    }

    /// Moves the clock to the next event. If that is after `limit`, nothing more may be booked.
    pub fn next(&mut self, limit: Time) -> Option<Event> {
        self.present.pop_front().or_else(|| {
            self.future.constrain();
            self.future.top().filter(|&(Reverse(at), _)| at <= limit)?;
            let ((Reverse(at), _), event) = self.future.pop()?;
            self.now = at;
            Some(event)
        })
    }

    /// A time below `bound`, or zero.
    pub fn draw(&mut self, bound: Time) -> Time {
        if bound == 0 { 0 } else { self.chance.u64(..bound) }
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.chance.shuffle(items);
    }
}
