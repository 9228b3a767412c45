//! The happens-before check on the memory that queued work touches.
//!
//! Work comes after other work through stream order, an event, or the host. It comes after it through the host if
//! any thread had seen that work end, by a synchronize or a query, before the new work was queued. So work is checked
//! when it is queued, and how fast the device runs plays no part.
//!
//! Work behind a flag wait is the exception. The host may still queue a copy, see it end, and only then raise the
//! flag, which puts that copy first. Such work is checked once its flags are raised.

mod clock;
mod shadow;

use std::sync::Arc;

pub use self::clock::{Clock, Stamp};
pub use self::shadow::{Access, Shadow};
use self::shadow::{Accessor, Race};
use crate::error::broken;
use crate::gpu::Gpu;
use crate::work::{Flag, StreamOp};

#[derive(Default)]
pub struct RaceDetector {
    serial: u64,
    /// The work that the host has seen end. Other clocks leave it out, which keeps them short.
    host: Clock,
    /// The flag waits whose flags were not raised when last read.
    gates: Vec<(Stamp, Arc<Flag>)>,
    /// The work behind those waits, in the order in which it was queued.
    held: Vec<Unchecked>,
}

struct Unchecked {
    accessor: Accessor,
    clock: Clock,
    accesses: Vec<Access>,
}

impl RaceDetector {
    /// Checks work that is being queued `after` other work, and returns the clock of its end.
    pub fn queue<'a>(
        &mut self,
        work: &StreamOp,
        gpu: &'static Gpu,
        stream: usize,
        after: impl Iterator<Item = &'a Clock>,
    ) -> Clock {
        self.open_gates();
        self.serial += 1;
        let (stamp, mut clock) = (Stamp { stream, serial: self.serial }, Clock::default());
        clock.extend(
            after.flat_map(Clock::stamps).filter(|&earlier| !self.host.covers(earlier)).chain([stamp]),
        );
        if let StreamOp::WaitValue(flag) = work {
            self.gates.push((stamp, flag.clone()));
        }
        let accesses = work.accesses();
        if !accesses.is_empty() {
            let accessor = Accessor { name: work.name(), gpu, stamp };
            self.check_or_hold(Unchecked { accessor, clock: clock.clone(), accesses });
        }
        clock
    }

    /// Notes that the host has seen the end of the work with this clock.
    pub fn host_saw(&mut self, clock: &Clock) {
        // What the host learns after it has raised a flag must not count for the work behind that flag.
        self.open_gates();
        self.host.extend(clock.stamps());
    }

    /// Notes that a wait for `flag` is over. On a failed device that happens without the flag being raised.
    pub fn end_wait(&mut self, flag: &Arc<Flag>) {
        self.open_gates_if(|gate| Arc::ptr_eq(gate, flag));
    }

    fn open_gates(&mut self) {
        self.open_gates_if(|flag| flag.is_raised());
    }

    fn open_gates_if(&mut self, is_open: impl Fn(&Arc<Flag>) -> bool) {
        if self.gates.extract_if(.., |(_, flag)| is_open(flag)).count() > 0 {
            std::mem::take(&mut self.held).into_iter().for_each(|work| self.check_or_hold(work));
        }
    }

    fn check_or_hold(&mut self, work: Unchecked) {
        if self.gates.iter().any(|&(gate, _)| work.clock.covers(gate)) {
            return self.held.push(work);
        }
        let is_before = |stamp| work.clock.covers(stamp) || self.host.covers(stamp);
        let accesses = work.accesses.iter().filter(|access| !access.addresses.is_empty());
        accesses.filter_map(|access| access.apply(work.accessor, is_before)).for_each(report);
    }
}

/// Aborts, unless a test has asked for the races of either side's device to be recorded.
fn report(race: Race) {
    for (accessor, _) in race.sides {
        if let Some(races) = &mut *accessor.gpu.races.lock() {
            return races.push(race.to_string());
        }
    }
    broken(&race.to_string())
}
