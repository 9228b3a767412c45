//! What a Transport keeps for one peer, from the first dial until the peer has gone.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix_core::connection::Ending;
use futures::FutureExt;
use metrics::counter;

use super::tasks::{OwnedTask, Tasks};
use crate::transport::Link;
use crate::transport::connector::LinkSettings;
use crate::transport::control::Session;
use crate::transport::dialler::Dialler;
use crate::transport::handshake::{Established, Incoming, LinkMessage, Purpose};
use crate::transport::rails::{HoldOff, RailDials, rail_counter};

/// Which failed dial in a row is logged. One or two may fail only because the peer is exiting.
const LOGGED_FAILURE: u32 = 3;

#[derive(Default)]
pub(super) struct Peer {
    pub dialler: Option<Rc<Dialler>>,
    pub dial: Option<OwnedTask>,
    /// The address that the peer's first dial came from.
    pub source: Option<IpAddr>,
    session: Option<Arc<Session>>,
    pub session_task: Option<OwnedTask>,
    /// This rank's answer to the dial that opened the session.
    answer: Option<LinkMessage>,
    /// The first sign that the current connection has broken.
    cause: Option<Ending>,
    failed_dials: u32,
    /// Since when every dial has failed.
    unreachable_since: Option<Instant>,
    pub has_said_goodbye: bool,
    /// Names the data connection whose rails are yet to be dialled.
    striping: Option<u64>,
    rail_dials: Option<OwnedTask>,
    hold_off: HoldOff,
}

impl Peer {
    pub fn session(&self) -> Option<&Arc<Session>> {
        self.session.as_ref()
    }

    /// Answers a dial for a control connection, and gives up this rank's own.
    pub fn accept(&mut self, incoming: Incoming, links: &LinkSettings) -> Result<Established, Ending> {
        self.dial = None;
        let Some(session) = &self.session else {
            // Dropping the dialler frees the links that it has offered.
            (self.source, self.dialler) = (incoming.source(), None);
            return incoming.open(links);
        };
        let control = incoming.resume(&session.control, self.answer.as_ref())?;
        session.data.iter().for_each(|data| data.lock().expect_replacement());
        Ok(Established { control, data: None, link: None })
    }

    /// Answers a dial for a data connection or a rail.
    pub fn attach_data(&self, incoming: Incoming, rank: usize, peer: usize) {
        let Some(data) = self.session.as_ref().and_then(|session| session.data.as_ref()) else { return };
        let rail = if let Purpose::Rail(id) = incoming.purpose { Some(id) } else { None };
        let source = incoming.source();
        let Ok(connection) = incoming.resume(data, None) else { return };
        match (rail, source) {
            (None, _) => data.attach(connection),
            (Some(id), Some(source)) => {
                data.lock().add_rail(id, connection, rail_counter(rank, peer, source))
            }
            (Some(_), None) => {}
        }
    }

    /// Starts dialling rails, if this rank has just dialled a data connection that is to have some.
    pub fn dial_rails(&mut self, tasks: &mut Tasks) {
        if let (Some(striping), Some(dialler), Some(session)) =
            (self.striping.take(), &self.dialler, &self.session)
        {
            let dials = RailDials::new(Rc::clone(dialler), Arc::clone(session), striping);
            self.rail_dials = Some(tasks.spawn_owned(dials.run(self.hold_off.delay()).map(|()| None)));
        }
    }

    /// Starts the session and its link.
    pub fn open(
        &mut self,
        Established { control, data, link }: Established,
        checksums: Option<bool>,
        rank: usize,
        peer: usize,
    ) -> (Arc<Session>, Box<dyn Link>) {
        let mut chosen = link.expect("the first handshake chooses a link");
        self.answer = chosen.answer.take();
        let (session, link) = chosen.connect(checksums, rank, peer);
        self.session = Some(Arc::clone(&session));
        self.attach(Established { control, data, link: None });
        (session, link)
    }

    /// Carries the session on over new connections.
    pub fn resume(&mut self, established: Established, rank: usize, peer: usize) {
        let cause = self.cause.take();
        let kind = match cause {
            Some(Ending::Damaged) => "damage",
            Some(Ending::Silent) => "silence",
            Some(_) => "break",
            None => "peer",
        };
        let cause = cause.map_or_else(|| "the peer asked for it".to_owned(), |cause| cause.to_string());
        tracing::warn!(target: "collectix", rank, peer, cause, "connection replaced");
        counter!("collectix_reconnections_total", "rank" => rank.to_string(), "peer" => peer.to_string(), "cause" => kind)
            .increment(1);
        self.hold_off.note_replacement(Instant::now());
        self.attach(established);
    }

    pub fn note_break(&mut self, ending: &Ending) {
        self.cause.get_or_insert_with(|| ending.clone());
    }

    pub fn note_failed_dial(&mut self, cause: &Ending, rank: usize, peer: usize) {
        self.failed_dials = self.failed_dials.saturating_add(1);
        if self.failed_dials == LOGGED_FAILURE {
            tracing::warn!(target: "collectix", rank, peer, %cause, "cannot reach a peer, and will keep dialling");
        }
    }

    /// Notes that a dial has failed, and returns for how long all have.
    pub fn note_unreachable(&mut self) -> Duration {
        self.unreachable_since.get_or_insert_with(Instant::now).elapsed()
    }

    fn attach(&mut self, Established { control, data, .. }: Established) {
        let session = self.session.as_ref().expect("a session is opened before it gets connections");
        (self.striping, self.rail_dials) = (data.as_ref().and_then(|data| data.striping), None);
        session.control.attach(control);
        session.data.iter().zip(data).for_each(|(stream, connection)| stream.attach(connection));
        (self.failed_dials, self.unreachable_since) = (0, None);
    }
}
