//! The one transport of all the ranks that live in this process. It drives each rank's [`Connections`].

use actix::{Actor, AsyncContext, Context, Handler, Recipient, WeakRecipient};
use collectix_core::connection::{Action, Attempt, Connections, Ending};

use super::TransportRequest;
use crate::transport::TransportEvent;
use crate::transport::local::{self, LocalPacket};

pub(crate) struct LocalTransport {
    schedulers: Vec<WeakRecipient<TransportEvent>>,
    /// An incoming dial is the dialler's attempt, and an open connection is the event that announces it.
    connections: Vec<Connections<Attempt, TransportEvent>>,
}

impl LocalTransport {
    pub fn new(schedulers: Vec<WeakRecipient<TransportEvent>>) -> Self {
        Self { connections: (0..schedulers.len()).map(Connections::new).collect(), schedulers }
    }

    /// Nothing, once the rank has ended.
    fn scheduler(&self, rank: usize) -> Option<Recipient<TransportEvent>> {
        self.schedulers[rank].upgrade().filter(Recipient::connected)
    }

    fn tell(&self, rank: usize, event: TransportEvent) {
        if let Some(scheduler) = self.scheduler(rank) {
            scheduler.do_send(event);
        }
    }

    /// Carries out a rank's actions, and the actions that those cause in its peers.
    fn run_actions(&mut self, rank: usize, context: &mut Context<Self>) {
        while let Some(action) = self.connections[rank].poll_action() {
            match action {
                Action::Dial { peer, attempt, intent } => {
                    self.connections[peer].handle_hello(rank, intent, attempt);
                    self.run_actions(peer, context);
                }
                Action::Accept { peer, attempt, incoming } => {
                    let [dialler_end, acceptor_end] = self.make_link(peer, rank, context);
                    self.connections[rank].handle_handshake(peer, attempt, acceptor_end);
                    self.connections[peer].handle_handshake(rank, incoming, dialler_end);
                    self.run_actions(peer, context);
                }
                Action::Reject { peer, rejection, incoming } => {
                    self.connections[peer].handle_handshake(rank, incoming, Err(Ending::Rejected(rejection)));
                    self.run_actions(peer, context);
                }
                Action::SetTimer { .. } | Action::Resume { .. } | Action::ReportDialFailure { .. } => {
                    unreachable!("within a process, no handshake is crossed and no connection breaks")
                }
                Action::Send { peer, message } => {
                    self.connections[peer].handle_message(rank, message);
                    self.run_actions(peer, context);
                }
                Action::Open { link, .. } => self.tell(rank, link),
                Action::Deliver { peer, message } => {
                    self.tell(rank, TransportEvent::Received { peer, message })
                }
                Action::Disconnect { peer, reason } => {
                    self.tell(rank, TransportEvent::Disconnected { peer, reason });
                }
            }
        }
    }

    /// The dialler's end and the acceptor's.
    fn make_link(
        &self,
        dialler: usize,
        acceptor: usize,
        context: &Context<Self>,
    ) -> [Result<TransportEvent, Ending>; 2] {
        let (Some(first), Some(second)) = (self.scheduler(dialler), self.scheduler(acceptor)) else {
            return [Err(Ending::Goodbye), Err(Ending::Goodbye)];
        };
        local::pair(
            [(dialler, first), (acceptor, second)],
            self.schedulers.len(),
            &context.address().recipient(),
        )
        .map(Ok)
    }
}

impl Actor for LocalTransport {
    type Context = Context<Self>;
}

impl Handler<TransportRequest> for LocalTransport {
    type Result = ();

    fn handle(&mut self, request: TransportRequest, context: &mut Context<Self>) {
        if let TransportRequest::Dial { from, to } = request {
            self.connections[from].connect(to);
            self.run_actions(from, context);
        }
    }
}

impl Handler<LocalPacket> for LocalTransport {
    type Result = ();

    fn handle(&mut self, LocalPacket { from, to, message }: LocalPacket, context: &mut Context<Self>) {
        match message {
            Some(message) => self.connections[to].handle_message(from, message),
            None => self.connections[to].handle_ending(from, Ending::Goodbye),
        }
        self.run_actions(to, context);
    }
}
