//! The network under the ranks' connections: how long a handshake or a control message takes, and how one fails.
//!
//! Each rank's real [`Connections`] makes every decision, as it does under the Transport actor. A handshake is
//! two messages here: the dialler's hello, and the acceptor's reply.

use std::collections::VecDeque;
use std::sync::Arc;

use collectix::driver::{ControlChannel, TransportEvent};
use collectix_core::connection::{self, Action, Attempt, Ending, Rejection};
use collectix_core::control::ControlMessage;

use super::events::Event;
use super::pipes::{PipeId, PipeLink};
use super::{RunId, Step, World};
use crate::time::{Time, nanos};

/// An open connection is the pipe on which its rank sends.
pub(super) type Connections = connection::Connections<Incoming, PipeId>;

/// A hello that has arrived.
pub(super) struct Incoming {
    /// The dialler's attempt.
    attempt: Attempt,
    reply_delay: Time,
    /// Whether the connection is reset before either end has opened it.
    is_reset: bool,
}

/// How a handshake fails. Unlike an [`Ending`], it is small enough for an [`Event`].
#[derive(Clone, Copy)]
pub enum HandshakeFailure {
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
    pub(super) fn connect(&mut self, rank: usize, peer: usize) {
        self.nodes[rank].connections.connect(peer);
        self.run_actions(rank);
    }

    /// Opens a connection in no time, as one that start-up has left behind.
    pub(super) fn connect_at_once(&mut self, dialler: usize, acceptor: usize) {
        let connections = &mut self.nodes[dialler].connections;
        connections.connect(acceptor);
        if let Some(Action::Dial { attempt, .. }) = connections.poll_action() {
            let incoming = Incoming { attempt, reply_delay: 0, is_reset: false };
            self.nodes[acceptor].connections.handle_hello(dialler, incoming);
            self.run_actions(acceptor);
        }
    }

    pub(super) fn receive_hello(&mut self, dialler: usize, acceptor: usize, attempt: Attempt) {
        let reply_delay = self.half_handshake(acceptor, dialler);
        let is_reset = self.nodes[dialler].is_offline || self.faults.resets_handshakes(dialler, acceptor);
        if self.nodes[acceptor].is_offline {
            self.fail_handshake((acceptor, dialler), attempt, HandshakeFailure::Refused, reply_delay);
        } else if is_reset && self.events.random_below(2) == 0 {
            // The reset has overtaken the hello, so only the dialler knows of it.
            self.fail_handshake((acceptor, dialler), attempt, HandshakeFailure::Reset, reply_delay);
        } else {
            self.nodes[acceptor]
                .connections
                .handle_hello(dialler, Incoming { attempt, reply_delay, is_reset });
            self.run_actions(acceptor);
        }
    }

    pub(super) fn receive_failure(
        &mut self,
        (peer, rank): (usize, usize),
        attempt: Attempt,
        failure: HandshakeFailure,
    ) -> Option<Step> {
        let stats = &mut self.connection_stats;
        let (count, ending) = match failure {
            _ if self.nodes[rank].is_offline => return None,
            HandshakeFailure::Refused => (&mut stats.refused, Ending::Refused),
            HandshakeFailure::Reset => (&mut stats.reset_handshakes, Ending::HungUp),
            HandshakeFailure::Rejected(rejection) => (&mut stats.crossed, Ending::Rejected(rejection)),
        };
        *count += u64::from(ending != Ending::Rejected(Rejection::Closed));
        self.nodes[rank].connections.handle_handshake(peer, attempt, Err(ending));
        self.run_actions(rank)
    }

    pub(super) fn redial(&mut self, rank: usize, peer: usize, attempt: Attempt) {
        if !self.nodes[rank].is_offline {
            self.nodes[rank].connections.handle_timeout(peer, attempt);
            self.run_actions(rank);
        }
    }

    /// Carries out a rank's actions. One input gives the rank's scheduler at most one event, which is returned.
    fn run_actions(&mut self, rank: usize) -> Option<Step> {
        let mut event = None;
        while let Some(action) = self.nodes[rank].connections.poll_action() {
            match action {
                Action::Dial { peer, attempt } if peer == rank => {
                    let pipe = self.add_pipes(rank, rank);
                    self.finish_handshake(pipe, attempt, 0);
                }
                Action::Dial { peer, attempt } => {
                    let delay = self.half_handshake(rank, peer);
                    self.events
                        .schedule_in(delay, Event::Hello { from: rank as u32, to: peer as u32, attempt });
                }
                Action::Accept { peer, attempt, incoming } if incoming.is_reset => {
                    let delay = self.half_handshake(peer, rank);
                    self.fail_handshake((peer, rank), attempt, HandshakeFailure::Reset, delay);
                    self.fail_handshake(
                        (rank, peer),
                        incoming.attempt,
                        HandshakeFailure::Reset,
                        incoming.reply_delay,
                    );
                }
                Action::Accept { peer, attempt, incoming } => {
                    let from_dialler = self.add_pipes(peer, rank);
                    let to_dialler = self.reverse(from_dialler);
                    self.finish_handshake(from_dialler, attempt, 0);
                    self.finish_handshake(to_dialler, incoming.attempt, incoming.reply_delay);
                }
                Action::Reject { peer, rejection, incoming: Incoming { attempt, reply_delay, is_reset } } => {
                    let failure = if is_reset {
                        HandshakeFailure::Reset
                    } else {
                        HandshakeFailure::Rejected(rejection)
                    };
                    self.fail_handshake((rank, peer), attempt, failure, reply_delay);
                }
                Action::SetTimer { peer, attempt, delay } => {
                    let redial = Event::Redial { rank: rank as u32, peer: peer as u32, attempt };
                    self.events.schedule_in(nanos(delay), redial);
                }
                Action::Send { peer, message } => {
                    let pipe = self.pipe_between(rank, peer).expect("an open connection has a pipe");
                    self.send_packet(pipe, Packet::Message(message));
                }
                Action::Open { peer, link: outgoing } => {
                    let link = Box::new(PipeLink::new(self.run, outgoing, self.reverse(outgoing)));
                    let control = Arc::new(PipeChannel(self.run, outgoing));
                    event = Some(TransportEvent::Connected { peer, link, control });
                }
                Action::Deliver { peer, message } => event = Some(TransportEvent::Received { peer, message }),
                Action::Disconnect { peer, reason } => {
                    event = Some(TransportEvent::Disconnected { peer, reason })
                }
            }
        }
        event.map(|event| Step::Deliver(rank, event))
    }

    /// Has the handshake of the pipe's reader succeed after a delay.
    fn finish_handshake(&mut self, id: PipeId, attempt: Attempt, delay: Time) {
        let (from, to) = self.pipe(id).ends();
        self.pipe(id).opening = Some(attempt);
        self.nodes[from].outgoing.push((to as u32, id));
        self.events.schedule_in(delay, Event::Packet(id));
    }

    /// Has the handshake of rank `to` fail after a delay.
    fn fail_handshake(
        &mut self,
        (from, to): (usize, usize),
        attempt: Attempt,
        failure: HandshakeFailure,
        delay: Time,
    ) {
        self.events.schedule_in(
            delay,
            Event::HandshakeFailed { from: from as u32, to: to as u32, attempt, failure },
        );
    }

    fn half_handshake(&mut self, from: usize, to: usize) -> Time {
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
            None => node.connections.handle_handshake(peer, opening?, Ok(outgoing)),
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
            self.close_control(pipe, Ending::HungUp);
        }
    }

    /// The two pipes of the connection between two ranks, if both ends are open.
    pub(super) fn open_pipes(&mut self, [one, other]: [usize; 2]) -> Option<[PipeId; 2]> {
        let pipes = [self.pipe_between(one, other)?, self.pipe_between(other, one)?];
        pipes
            .iter()
            .all(|&id| self.pipe(id).opening.is_none() && !self.pipe(id).is_control_closed)
            .then_some(pipes)
    }

    /// Loses the packets that are on their way beside a pipe, and gives its reader an error after a delay.
    pub(super) fn break_control(&mut self, id: PipeId, delay: Time) {
        let error = Packet::End(Ending::Failed("its control connection timed out".to_owned()));
        self.packets.insert(id, VecDeque::from([error]));
        self.pipe(id).is_control_closed = true;
        self.events.schedule_in(delay, Event::Packet(id));
    }

    fn pipe_between(&self, from: usize, to: usize) -> Option<PipeId> {
        self.nodes[from].outgoing.iter().find(|&&(peer, _)| peer as usize == to).map(|&(_, pipe)| pipe)
    }

    /// Packets are small and have a connection of their own, so they never queue behind frames.
    fn send_packet(&mut self, id: PipeId, packet: Packet) {
        let (ends @ (from, to), is_closed) = (self.pipe(id).ends(), self.pipe(id).is_control_closed);
        if !is_closed && !self.nodes[to].is_offline {
            self.packets.entry(id).or_default().push_back(packet);
            let delay = self.delay(ends, &self.fabric.network.path(from, to));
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
