//! One turn of the scheduler at the engine.

use std::time::Duration;

use collectix_core::fault::DisconnectReason;
use futures::future::BoxFuture;

use super::guard::Guard;
use super::spin::{Spun, spin};
use super::state::State;
use super::{Engine, Rank};
use crate::transport::Wake;

/// What the scheduler does next.
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum NextWake {
    /// Nothing, until it is told.
    Idle,
    /// Another turn, after the other actors of its thread.
    Busy,
    /// Another turn when a link is ready, a doorbell rings or the time is up.
    Sleep { links: Vec<BoxFuture<'static, ()>>, at_most: Duration },
    /// Stop: the last group has ended.
    Ended,
}

impl NextWake {
    /// How soon the scheduler takes over from a caller that has walked away.
    pub const POLL: Duration = Duration::from_millis(1);
}

impl Rank {
    pub fn take_turn(&self) -> NextWake {
        let mut state = self.lock();
        state.is_summoned = false;
        let mut turn = if state.engine.is_idle() { NextWake::Idle } else { drive(&mut state) };
        if state.take_leave_if_deserted() {
            turn = NextWake::Ended;
        }
        state.is_polling = std::mem::take(&mut state.was_visited);
        if state.is_polling {
            match &mut turn {
                NextWake::Idle => turn = NextWake::Sleep { links: Vec::new(), at_most: NextWake::POLL },
                NextWake::Sleep { at_most, .. } => *at_most = NextWake::POLL.min(*at_most),
                NextWake::Busy | NextWake::Ended => {}
            }
        }
        let litter = std::mem::take(&mut state.litter);
        drop(state);
        drop(litter);
        turn
    }
}

fn drive(state: &mut Guard) -> NextWake {
    state.read_clock();
    let limits = state.patience.of_scheduler(|| !state.is_awaited && state.engine.waits_on_buffered_links());
    let spun = spin(state, limits, |state| state.engine.is_idle() || state.drivers > 0);
    state.read_clock();
    let at_most = state.shielded(Engine::handle_timeout);
    state.publish();
    if state.engine.is_idle() {
        return NextWake::Idle;
    }
    match spun {
        // A caller is driving, and will say when it stops.
        Spun::Reached => NextWake::Sleep { links: Vec::new(), at_most },
        Spun::OutOfTime => NextWake::Busy,
        Spun::Stalled => state.watch_links(at_most),
    }
}

impl State {
    fn watch_links(&mut self, at_most: Duration) -> NextWake {
        if self.pass() {
            return NextWake::Busy;
        }
        let mut waits: Vec<_> = self.engine.waits().iter().map(|wait| (wait.peer, wait.for_room)).collect();
        waits.sort_unstable();
        waits.dedup();
        let (mut links, mut is_news) = (Vec::new(), false);
        for (peer, for_room) in waits {
            match self.engine.link(peer).map(|link| link.watch(for_room)) {
                Some(Wake::Ready(ready)) => links.push(ready),
                Some(Wake::Broken) => {
                    is_news |= self.engine.handle_disconnect(
                        peer,
                        DisconnectReason::Unreachable("its connection broke".to_owned()),
                    )
                }
                Some(Wake::Doorbell) | None => {}
            }
        }
        self.engine.announce_sleep();
        // What came just before the links were watched rings no bell.
        if self.pass() || is_news { NextWake::Busy } else { NextWake::Sleep { links, at_most } }
    }
}
