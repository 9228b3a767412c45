//! Opens the rails of a striped data connection, in the background.
//!
//! The rank that has dialled the data connection dials its rails too. The stream works without them, so a rail that
//! cannot be opened is only tried again. In particular, a refusal there is no evidence that the peer has gone.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use metrics::{Counter, counter};
use tokio::time::sleep;

use super::auth::Patience;
use super::control::{Packet, Session};
use super::dialler::Dialler;
use super::resumable::{RailId, ResumableStream};
use crate::net::RailRoute;
use crate::telemetry::announce;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Which failed dial of a rail is logged. One or two may fail only because the peer is exiting.
const LOGGED_FAILURE: u32 = 3;
/// A connection that lasts this long after its rails were dialled had nothing wrong with them.
const SOUND_LIFE: Duration = Duration::from_secs(30);
const LONGEST_HOLD_OFF: Duration = Duration::from_secs(60);

/// How long a new connection goes without rails.
///
/// A rail may pass its handshake and then lose all long packets. It would break every connection that it joins. So the
/// wait doubles each time that a connection has to be replaced soon after the last.
#[derive(Default)]
pub(crate) struct HoldOff {
    delay: Duration,
    last_replacement: Option<Instant>,
}

impl HoldOff {
    pub fn note_replacement(&mut self, now: Instant) {
        let is_soon =
            self.last_replacement.replace(now).is_some_and(|last| now - last < self.delay + SOUND_LIFE);
        self.delay =
            if is_soon { (2 * self.delay).clamp(FIRST_PAUSE, LONGEST_HOLD_OFF) } else { Duration::ZERO };
    }

    pub fn delay(&self) -> Duration {
        self.delay
    }
}

/// The counter of the bytes that a rank sends on its rails to one address of a peer.
pub(crate) fn rail_counter(rank: usize, peer: usize, address: IpAddr) -> Counter {
    let (rank, peer, address) = (rank.to_string(), peer.to_string(), address.to_canonical().to_string());
    counter!("collectix_rail_bytes_total", "rank" => rank, "peer" => peer, "address" => address)
}

/// The dials of one striped connection's rails.
pub(crate) struct RailDials {
    dialler: Rc<Dialler>,
    session: Arc<Session>,
    striping: u64,
    next_number: Cell<u32>,
}

impl RailDials {
    pub fn new(dialler: Rc<Dialler>, session: Arc<Session>, striping: u64) -> Self {
        Self { dialler, session, striping, next_number: Cell::new(0) }
    }

    /// Ends when every rail is open, or when the connection has been replaced.
    pub async fn run(self, delay: Duration) {
        let Some(data) = self.session.data.as_deref() else { return };
        sleep(delay).await;
        join_all(self.dialler.rail_routes().into_iter().map(|route| self.keep_dialling(data, route))).await;
    }

    async fn keep_dialling(&self, data: &ResumableStream, route: RailRoute) {
        let ((rank, peer), patience) = (self.dialler.ranks(), Patience::default());
        let (mut failures, mut pause) = (0_u32, FIRST_PAUSE);
        while data.lock().is_striped_as(self.striping) {
            let number = self.next_number.replace(self.next_number.get() + 1);
            let id = RailId { striping: self.striping, number };
            match self.dialler.open_rail(id, route, &patience).await {
                Ok(connection) => {
                    let mut data = data.lock();
                    data.add_rail(id, connection, rail_counter(rank, peer, route.target.ip()));
                    data.open_rail(id);
                    drop(data);
                    if failures >= LOGGED_FAILURE {
                        tracing::info!(target: "collectix", rank, peer, address = %route.target, "a rail is open again");
                    }
                    return self.session.send_packet(&Packet::RailOpen(id));
                }
                Err(cause) => {
                    failures = failures.saturating_add(1);
                    if failures == LOGGED_FAILURE {
                        let address = route.target;
                        let text = format!("cannot open a rail to rank {peer} at {address}: {cause}");
                        announce(rank, &format!("{text}; going on without it, and dialling again"));
                    }
                }
            }
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_are_held_off_ever_longer_until_a_connection_lasts() {
        let (mut hold_off, mut now) = (HoldOff::default(), Instant::now());
        let mut replace_after = |life: u64| {
            now += hold_off.delay() + Duration::from_secs(life);
            hold_off.note_replacement(now);
            hold_off.delay().as_millis()
        };
        assert_eq!([10; 4].map(&mut replace_after), [0, 50, 100, 200]);
        assert_eq!([10; 20].map(&mut replace_after)[19], 60_000);
        assert_eq!(replace_after(31), 0);
    }
}
