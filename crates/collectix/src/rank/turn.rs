//! One turn of the scheduler at the engine.

use std::net::TcpStream;
use std::time::Duration;

use collectix_core::fault::Departure;
use tokio::io::Interest;

use super::guard::Guard;
use super::spin::{Spun, spin};
use super::state::State;
use super::{Engine, Rank};
use crate::link::Wake;
use crate::platform::fork;

/// What the scheduler does next.
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Turn {
    /// Nothing, until it is told.
    Idle,
    /// Another turn, after the other actors of its thread.
    Busy,
    /// Another turn when a socket is ready, a bell rings or the time is up.
    Sleep { sockets: Vec<(TcpStream, Interest)>, at_most: Duration },
    /// Stop: the last group has ended.
    Ended,
}

impl Turn {
    /// How soon the scheduler takes over from a caller that has walked away.
    pub const POLL: Duration = Duration::from_millis(1);
}

impl Rank {
    pub fn take_turn(&self) -> Turn {
        let mut state = self.lock();
        state.is_summoned = false;
        let mut turn = if state.engine.is_idle() { Turn::Idle } else { drive(&mut state) };
        if state.take_leave_if_deserted() {
            turn = Turn::Ended;
        }
        state.is_polling = std::mem::take(&mut state.was_visited);
        if state.is_polling {
            match &mut turn {
                Turn::Idle => turn = Turn::Sleep { sockets: Vec::new(), at_most: Turn::POLL },
                Turn::Sleep { at_most, .. } => *at_most = Turn::POLL.min(*at_most),
                Turn::Busy | Turn::Ended => {}
            }
        }
        let litter = std::mem::take(&mut state.litter);
        drop(state);
        drop(litter);
        turn
    }
}

fn drive(state: &mut Guard) -> Turn {
    state.read_clock();
    let limits = state.patience.of_scheduler(|| !state.is_awaited && state.engine.waits_on_buffered_links());
    let spun = spin(state, limits, |state| state.engine.is_idle() || state.drivers > 0);
    state.read_clock();
    let at_most = state.shielded(Engine::tick);
    state.publish();
    if state.engine.is_idle() {
        return Turn::Idle;
    }
    match spun {
        // A caller is driving, and will say when it stops.
        Spun::Reached => Turn::Sleep { sockets: Vec::new(), at_most },
        Spun::OutOfTime => Turn::Busy,
        Spun::Stalled => state.watch_links(at_most),
    }
}

impl State {
    fn watch_links(&mut self, mut at_most: Duration) -> Turn {
        if self.pass() {
            return Turn::Busy;
        }
        let mut waits: Vec<_> = self.engine.waits().iter().map(|wait| (wait.peer, wait.for_room)).collect();
        waits.sort_unstable();
        waits.dedup();
        let (mut sockets, mut is_news) = (Vec::new(), false);
        for (peer, for_room) in waits {
            match self.engine.link(peer).map(|link| link.watch(for_room)) {
                Some(Wake::Socket(socket)) => match socket.try_clone() {
                    Ok(socket) => {
                        fork::withhold(&socket);
                        sockets.push((socket, if for_room { Interest::WRITABLE } else { Interest::READABLE }))
                    }
                    Err(_) => at_most = Turn::POLL,
                },
                Some(Wake::Never) => {
                    is_news |=
                        self.engine.lose(peer, Departure::Unreachable("its connection broke".to_owned()))
                }
                Some(Wake::Bell) | None => {}
            }
        }
        self.engine.announce_sleep();
        // What came just before the links were watched rings no bell.
        if self.pass() || is_news { Turn::Busy } else { Turn::Sleep { sockets, at_most } }
    }
}
