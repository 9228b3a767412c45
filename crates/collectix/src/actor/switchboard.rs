//! The transport of ranks that all live in this process. One serves them all.

use std::sync::Arc;

use actix::{Actor, Addr, Context, Handler, WeakAddr};
use collectix_core::control::ControlMessage;
use collectix_core::fault::DisconnectReason;
use rustc_hash::FxHashSet;

use super::Dial;
use super::scheduler::Scheduler;
use crate::transport::ring::{Region, RingLink, Shape, Side};
use crate::transport::{ControlChannel, Metered, TransportEvent};

pub(crate) struct Switchboard {
    schedulers: Vec<WeakAddr<Scheduler>>,
    linked: FxHashSet<(usize, usize)>,
}

impl Switchboard {
    pub fn new(schedulers: Vec<WeakAddr<Scheduler>>) -> Self {
        Self { schedulers, linked: FxHashSet::default() }
    }

    fn scheduler(&self, rank: usize) -> Option<Addr<Scheduler>> {
        self.schedulers[rank].upgrade().filter(Addr::connected)
    }
}

impl Actor for Switchboard {
    type Context = Context<Self>;
}

impl Handler<Dial> for Switchboard {
    type Result = ();

    fn handle(&mut self, Dial { from, to }: Dial, _: &mut Context<Self>) {
        let Some(dialler) = self.scheduler(from).filter(|_| self.linked.insert((from.min(to), from.max(to))))
        else {
            return;
        };
        let Some(acceptor) = self.scheduler(to) else {
            return dialler
                .do_send(TransportEvent::Disconnected { peer: to, reason: DisconnectReason::Left });
        };
        let shape = Shape::among(self.schedulers.len());
        let region = Region::private(shape.bytes());
        // OpBuffers until both ends are sent, or the first could end, and say so, before the second has its link.
        let to_dialler = Arc::new(LocalLine { from: to, to: dialler.clone() });
        let to_acceptor = Arc::new(LocalLine { from, to: acceptor.clone() });
        acceptor.do_send(linked(region.clone(), shape, Side::Acceptor, &to_dialler, from));
        dialler.do_send(linked(region, shape, Side::Dialler, &to_acceptor, to));
    }
}

/// The link of a rank to itself, for the mail that it sends itself.
pub(crate) fn loopback(rank: usize, scheduler: Addr<Scheduler>) -> TransportEvent {
    let shape = Shape::among(usize::MAX / 4);
    linked(
        Region::private(shape.bytes()),
        shape,
        Side::Both,
        &Arc::new(LocalLine { from: rank, to: scheduler }),
        rank,
    )
}

fn linked(region: Region, shape: Shape, side: Side, line: &Arc<LocalLine>, peer: usize) -> TransportEvent {
    let (rank, line): (_, Arc<dyn ControlChannel>) = (line.from, Arc::clone(line) as _);
    let link = Metered::boxed(RingLink::new(region, shape, side, Arc::clone(&line)), "local", rank, peer);
    TransportEvent::Connected { peer, link, control: line }
}

struct LocalLine {
    from: usize,
    to: Addr<Scheduler>,
}

impl ControlChannel for LocalLine {
    fn send(&self, notice: ControlMessage) {
        self.to.do_send(TransportEvent::Received { peer: self.from, message: notice });
    }

    fn ring_doorbell(&self) {
        self.to.do_send(TransportEvent::Wake);
    }

    /// Dropping says it, which covers a link that its rank ended too soon to receive.
    fn say_goodbye(&self) {}
}

impl Drop for LocalLine {
    fn drop(&mut self) {
        self.to.do_send(TransportEvent::Disconnected { peer: self.from, reason: DisconnectReason::Left });
    }
}
