//! The network under the ranks' connections: how long a handshake or a control message takes, and how one fails.
//!
//! Each rank's real [`Connections`] makes every decision, as it does under the Transport actor. A handshake is
//! two messages here: the dialler's hello, and the acceptor's reply.

use std::sync::Arc;

use collectix::driver::{ControlChannel, TransportEvent};
use collectix_core::connection::{self, Action, Attempt, Ending, Intent, Rejection};
use collectix_core::control::ControlMessage;

use super::events::Event;
use super::pipes::{PipeId, PipeLink};
use super::{RunId, Step, World};
use crate::fault::BreakKind;
use crate::time::{Time, nanos};

pub(super) type Connections = connection::Connections<Incoming, Established>;

/// What a handshake yields.
pub(super) struct Established {
    /// The pipe on which its rank sends.
    outgoing: PipeId,
    /// The handshake replaces a broken connection, and the other end has already switched.
    heals: bool,
}

/// A dial that has no route fails within this many nanoseconds.
const NO_ROUTE_DELAY: Time = 300_000_000;
/// A reset takes at least this long to be noticed, so that ranks which redial on it let the clock advance.
const RESET_DELAY: Time = 1_000_000;

/// A hello that has arrived.
pub(super) struct Incoming {
    /// The dialler's attempt.
    attempt: Attempt,
    reply_delay: Time,
    /// Whether the connection is reset before the reply arrives.
    is_reset: bool,
}

/// How a dial ends. Unlike an [`Ending`], it is small enough for an [`Event`].
#[derive(Clone, Copy)]
pub enum HandshakeOutcome {
    Resumed,
    NoRoute,
    Refused,
    Reset,
    Rejected(Rejection),
}

/// What arrives on an open control connection.
pub(super) enum Packet {
    Message(ControlMessage),
    Doorbell,
    End(Ending),
}

/// # Handshakes
impl World {
    pub(super) fn connect(&mut self, rank: usize, world_rank: usize) {
        let peer =
            self.node_known_to(rank, world_rank).expect("a rank dials only those that it has heard of");
        self.nodes[rank].connections.connect(peer);
        self.run_actions(rank);
    }

    /// Opens a connection in no time, as one that start-up has left behind.
    pub(super) fn connect_at_once(&mut self, dialler: usize, acceptor: usize) {
        let connections = &mut self.nodes[dialler].connections;
        connections.connect(acceptor);
        if let Some(Action::Dial { attempt, .. }) = connections.poll_action() {
            let incoming = Incoming { attempt, reply_delay: 0, is_reset: false };
            self.nodes[acceptor].connections.handle_hello(dialler, Intent::Open, incoming);
            self.run_actions(acceptor);
        }
    }

    pub(super) fn receive_hello(
        &mut self,
        (dialler, acceptor): (usize, usize),
        attempt: Attempt,
        intent: Intent,
    ) -> Option<Step> {
        let reply_delay = self.half_handshake(acceptor, dialler);
        let is_reset = self.nodes[dialler].is_offline
            || self.faults.resets_handshakes(self.ranks_of((dialler, acceptor)));
        let failure = if self.nodes[acceptor].is_offline {
            HandshakeOutcome::Refused
        } else if let Some(rejection) = self.doubt(dialler, acceptor) {
            HandshakeOutcome::Rejected(rejection)
        } else if self.nodes[acceptor].has_left && self.pipe_between(acceptor, dialler).is_none() {
            HandshakeOutcome::Rejected(Rejection::Left)
        } else if is_reset && self.events.random_below(2) == 0 {
            // The reset has overtaken the hello, so only the dialler knows of it.
            HandshakeOutcome::Reset
        } else {
            let incoming = Incoming { attempt, reply_delay, is_reset };
            self.nodes[acceptor].connections.handle_hello(dialler, intent, incoming);
            return self.run_actions(acceptor);
        };
        self.reply((acceptor, dialler), attempt, failure, reply_delay);
        None
    }

    pub(super) fn receive_reply(
        &mut self,
        (peer, rank): (usize, usize),
        attempt: Attempt,
        outcome: HandshakeOutcome,
    ) -> Option<Step> {
        let (outgoing, stats) = (self.pipe_between(rank, peer), &mut self.connection_stats);
        let count = |count: &mut u64, ending| {
            *count += 1;
            Err(ending)
        };
        let outcome = match outcome {
            _ if self.nodes[rank].is_offline => return None,
            HandshakeOutcome::Resumed => Ok(Established { outgoing: outgoing?, heals: true }),
            HandshakeOutcome::NoRoute => {
                count(&mut stats.unrouted, Ending::Failed("no route to host".to_owned()))
            }
            HandshakeOutcome::Refused => count(&mut stats.refused, Ending::Refused),
            HandshakeOutcome::Reset => count(&mut stats.reset_handshakes, Ending::HungUp),
            HandshakeOutcome::Rejected(crossed @ Rejection::Crossed) => {
                count(&mut stats.crossed, Ending::Rejected(crossed))
            }
            HandshakeOutcome::Rejected(rejection) => Err(Ending::Rejected(rejection)),
        };
        self.nodes[rank].connections.handle_handshake(peer, attempt, outcome);
        self.run_actions(rank)
    }

    pub(super) fn redial(&mut self, rank: usize, peer: usize, attempt: Attempt) {
        if !self.nodes[rank].is_offline {
            self.nodes[rank].connections.handle_timeout(peer, attempt);
            self.run_actions(rank);
        }
    }

    /// Carries out a rank's actions. One input gives the rank's scheduler at most one event, which is returned.
    pub(super) fn run_actions(&mut self, rank: usize) -> Option<Step> {
        let mut event = None;
        let name =
            |world: &Self, peer| world.world_rank_known_to(rank, peer).expect("strangers are turned away");
        while let Some(action) = self.nodes[rank].connections.poll_action() {
            match action {
                Action::Dial { peer, attempt, .. } if peer == rank => {
                    let pipe = self.add_pipes(rank, rank);
                    self.finish_handshake(pipe, attempt, 0);
                }
                Action::Dial { peer, attempt, .. } if !self.faults.has_route(self.ranks_of((rank, peer))) => {
                    let delay = self.events.random_below(NO_ROUTE_DELAY);
                    self.reply((peer, rank), attempt, HandshakeOutcome::NoRoute, delay);
                }
                Action::Dial { peer, attempt, intent } => {
                    let delay = self.half_handshake(rank, peer);
                    self.events.schedule_in(
                        delay,
                        Event::Hello { from: rank as u32, to: peer as u32, attempt, intent },
                    );
                }
                Action::Accept { peer, attempt, incoming } => self.accept((peer, rank), attempt, &incoming),
                Action::Reject { peer, rejection, incoming: Incoming { attempt, reply_delay, is_reset } } => {
                    let outcome = if is_reset {
                        HandshakeOutcome::Reset
                    } else {
                        HandshakeOutcome::Rejected(rejection)
                    };
                    self.reply((rank, peer), attempt, outcome, reply_delay);
                }
                Action::SetTimer { peer, attempt, delay } => {
                    let redial = Event::Redial { rank: rank as u32, peer: peer as u32, attempt };
                    self.events.schedule_in(nanos(delay), redial);
                }
                Action::Send { peer, message } => {
                    let pipe = self.pipe_between(rank, peer).expect("an open connection has a pipe");
                    self.send_packet(pipe, Packet::Message(message));
                }
                Action::Resume { link, .. } => _ = self.take_connection(&link),
                Action::ReportDialFailure { peer, why } => {
                    event = Some(TransportEvent::DialFailed { peer: name(self, peer), why })
                }
                Action::Open { peer, link } => {
                    let outgoing = self.take_connection(&link);
                    let link = Box::new(PipeLink::new(self.run, outgoing, self.reverse(outgoing)));
                    let control = Arc::new(PipeChannel(self.run, outgoing));
                    event = Some(TransportEvent::Connected { peer: name(self, peer), link, control });
                }
                Action::Deliver { peer, message } => {
                    event = Some(TransportEvent::Received { peer: name(self, peer), message })
                }
                Action::Disconnect { peer, reason } => {
                    event = Some(TransportEvent::Disconnected { peer: name(self, peer), reason })
                }
            }
        }
        event.map(|event| Step::Deliver(rank, event))
    }

    fn accept(&mut self, (dialler, acceptor): (usize, usize), attempt: Attempt, incoming: &Incoming) {
        let outgoing = match self.pipe_between(acceptor, dialler) {
            Some(outgoing) => outgoing,
            None if incoming.is_reset => {
                let outgoing = self.add_pipes(acceptor, dialler);
                let reverse = self.reverse(outgoing);
                self.nodes[acceptor].outgoing.push((dialler as u32, outgoing));
                self.nodes[dialler].outgoing.push((acceptor as u32, reverse));
                outgoing
            }
            None => {
                let from_dialler = self.add_pipes(dialler, acceptor);
                let to_dialler = self.reverse(from_dialler);
                self.finish_handshake(from_dialler, attempt, 0);
                return self.finish_handshake(to_dialler, incoming.attempt, incoming.reply_delay);
            }
        };
        // The acceptor uses the new connection at once, but nothing passes until the dialler has the reply.
        self.mark_broken(outgoing);
        self.nodes[acceptor].connections.handle_handshake(
            dialler,
            attempt,
            Ok(Established { outgoing, heals: false }),
        );
        let outcome = if incoming.is_reset { HandshakeOutcome::Reset } else { HandshakeOutcome::Resumed };
        self.reply((acceptor, dialler), incoming.attempt, outcome, incoming.reply_delay);
        if incoming.is_reset {
            let (from_dialler, delay) = (self.reverse(outgoing), self.half_handshake(dialler, acceptor));
            self.events.schedule_in(delay.max(RESET_DELAY), Event::Break(from_dialler, BreakKind::Reset));
        }
    }

    fn take_connection(&mut self, &Established { outgoing, heals }: &Established) -> PipeId {
        if heals {
            self.heal(outgoing);
        }
        outgoing
    }

    /// Has the handshake of the pipe's reader succeed after a delay.
    fn finish_handshake(&mut self, id: PipeId, attempt: Attempt, delay: Time) {
        let (from, to) = self.pipe(id).ends();
        self.pipe(id).opening = Some(attempt);
        self.nodes[from].outgoing.push((to as u32, id));
        self.events.schedule_in(delay, Event::Packet(id));
    }

    /// Has the dial of rank `to` end after a delay.
    fn reply(
        &mut self,
        (from, to): (usize, usize),
        attempt: Attempt,
        outcome: HandshakeOutcome,
        delay: Time,
    ) {
        self.events.schedule_in(delay, Event::Reply { from: from as u32, to: to as u32, attempt, outcome });
    }

    pub(super) fn half_handshake(&mut self, from: usize, to: usize) -> Time {
        let (from, to) = self.ranks_of((from, to));
        let path = self.fabric.network.path(from, to);
        match path.tier.connect {
            0 => 0,
            connect => (connect / 2).saturating_add(self.delay((from, to), &path)),
        }
    }
}

/// # Open connections
impl World {
    /// Hands the oldest packet beside a pipe to its reader. The end of the reader's handshake comes before any.
    pub(super) fn receive_packet(&mut self, id: PipeId) -> Option<Step> {
        let ((peer, rank), outgoing) = (self.pipe(id).ends(), self.reverse(id));
        let opening = self.pipe(id).opening.take();
        let packet = if opening.is_some() { None } else { Some(self.take_packet(id)?) };
        self.trace.digest([self.now(), peer as u64, rank as u64]);
        let node = Some(&mut self.nodes[rank]).filter(|node| !node.is_offline)?;
        match packet {
            None => {
                node.connections.handle_handshake(peer, opening?, Ok(Established { outgoing, heals: false }))
            }
            Some(Packet::Message(message)) => node.connections.handle_message(peer, message),
            Some(Packet::End(ending)) => node.connections.handle_ending(peer, ending),
            Some(Packet::Doorbell) => return Some(Step::Deliver(rank, TransportEvent::Wake)),
        }
        self.run_actions(rank)
    }

    /// Closes a rank's connections, and its listener.
    pub(super) fn hang_up(&mut self, rank: usize) {
        self.nodes[rank].is_offline = true;
        for (_, pipe) in std::mem::take(&mut self.nodes[rank].outgoing) {
            self.close_control(pipe, Ending::Finished);
        }
    }

    /// The two pipes of the connection between two ranks, if both ends are open.
    pub(super) fn open_pipes(&mut self, [one, other]: [usize; 2]) -> Option<[PipeId; 2]> {
        let pipes = [
            self.pipe_between(one, other).filter(|&pipe| one != other && !self.is_broken(pipe))?,
            self.pipe_between(other, one)?,
        ];
        pipes
            .iter()
            .all(|&id| self.pipe(id).opening.is_none() && !self.pipe(id).is_control_closed)
            .then_some(pipes)
    }

    fn pipe_between(&self, from: usize, to: usize) -> Option<PipeId> {
        self.nodes[from].outgoing.iter().find(|&&(peer, _)| peer as usize == to).map(|&(_, pipe)| pipe)
    }

    /// Packets are small and have a connection of their own, so they never queue behind frames.
    fn send_packet(&mut self, id: PipeId, packet: Packet) {
        let (ends @ (_, to), is_closed) = (self.pipe(id).ends(), self.pipe(id).is_control_closed);
        if !is_closed && !self.nodes[to].is_offline {
            self.packets.entry(id).or_default().push_back(packet);
            let ranks @ (from, to) = self.ranks_of(ends);
            let delay = self.delay(ranks, &self.fabric.network.path(from, to));
            self.events.schedule_in(delay.max(1), Event::Packet(id));
        }
    }

    fn take_packet(&mut self, id: PipeId) -> Option<Packet> {
        let packets = self.packets.get_mut(&id)?;
        let packet = packets.pop_front();
        if packets.is_empty() {
            self.packets.remove(&id);
        }
        packet
    }

    fn close_control(&mut self, id: PipeId, ending: Ending) {
        self.send_packet(id, Packet::End(ending));
        self.pipe(id).is_control_closed = true;
    }
}

/// The control channel beside an outgoing pipe.
struct PipeChannel(RunId, PipeId);

impl ControlChannel for PipeChannel {
    fn send(&self, message: ControlMessage) {
        self.0.with(|world| world.send_packet(self.1, Packet::Message(message)));
    }

    fn ring_doorbell(&self) {
        self.0.with(|world| world.send_packet(self.1, Packet::Doorbell));
    }

    fn say_goodbye(&self) {
        self.0.with(|world| world.close_control(self.1, Ending::Goodbye));
    }
}
