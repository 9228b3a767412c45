//! What the transports would do: open links, carry notices, answer probes and report closed connections.

use std::collections::VecDeque;
use std::sync::Arc;

use collectix::driver::{ControlChannel, TransportEvent as News};
use collectix_core::control::ControlMessage;
use collectix_core::fault::DisconnectReason;
use rustc_hash::{FxHashMap, FxHashSet};

use super::agenda::Event;
use super::pipes::{PipeId, PipeLink};
use super::{Run, Step, World};
use crate::time::Time;

#[derive(Default)]
pub(super) struct Lines {
    /// The pairs of ranks that have had a link, lower first.
    linked: FxHashSet<(u32, u32)>,
    /// What is on its way along the line beside each pipe.
    posts: FxHashMap<PipeId, VecDeque<News>>,
}

impl World {
    pub(super) fn dial(&mut self, from: usize, to: usize) {
        if !self.is_linked(from, to) {
            let delay = self.handshake(from, to);
            self.agenda.book_in(delay, Event::Dial { from: from as u32, to: to as u32 });
        }
    }

    pub(super) fn answer(&mut self, dialler: usize, acceptor: usize) {
        if self.is_linked(dialler, acceptor) || self.nodes[dialler].is_offline {
            return;
        }
        let delay = self.handshake(acceptor, dialler);
        if self.nodes[acceptor].is_offline {
            self.agenda.book_in(delay, Event::Refusal { from: acceptor as u32, to: dialler as u32 });
        } else {
            self.connect(dialler, acceptor, delay);
        }
    }

    pub(super) fn refuse(&mut self, acceptor: usize, dialler: usize) -> Option<Step> {
        self.tell(dialler, News::Disconnected { peer: acceptor, reason: DisconnectReason::Vanished })
    }

    /// Gives the acceptor its end of a new link now, and the dialler its own after a delay.
    pub(super) fn connect(&mut self, dialler: usize, acceptor: usize, delay: Time) {
        self.lines.linked.insert(pair(dialler, acceptor));
        let out = self.lay_pipes(dialler, acceptor);
        self.nodes[dialler].outgoing.push(out);
        self.agenda.book_in(0, Event::Post(out));
        if dialler != acceptor {
            let back = self.reverse(out);
            self.nodes[acceptor].outgoing.push(back);
            self.agenda.book_in(delay, Event::Post(back));
        }
    }

    /// Closes a rank's connections, and its listener.
    pub(super) fn hang_up(&mut self, rank: usize) {
        self.nodes[rank].is_offline = true;
        for pipe in std::mem::take(&mut self.nodes[rank].outgoing) {
            self.close(pipe, DisconnectReason::Died);
        }
    }

    /// Hands over a line's oldest post. The first is the link itself.
    pub(super) fn deliver(&mut self, id: PipeId) -> Option<Step> {
        let ((peer, rank), back) = (self.pipe(id).ends(), self.reverse(id));
        let news = if std::mem::replace(&mut self.pipe(id).is_attached, true) {
            let posts = self.lines.posts.get_mut(&id)?;
            let news = posts.pop_front()?;
            if posts.is_empty() {
                self.lines.posts.remove(&id);
            }
            news
        } else {
            let (link, line) = (PipeLink::new(self.run, back, id), PipeLine(self.run, back));
            News::Connected { peer, link: Box::new(link), control: Arc::new(line) }
        };
        if let News::Received { message: ControlMessage::Probe { .. }, .. } = news {
            self.post(back, |peer| News::Received { peer, message: ControlMessage::Heartbeat });
        }
        self.trace.digest([self.now(), peer as u64, rank as u64]);
        self.tell(rank, news)
    }

    fn tell(&mut self, rank: usize, news: News) -> Option<Step> {
        (!self.nodes[rank].is_offline).then_some(Step::Hear(rank, news))
    }

    /// `news` is given the sender. Notices are small and have a connection of their own, so they never queue.
    fn post(&mut self, id: PipeId, news: impl FnOnce(usize) -> News) {
        let (ends @ (from, to), is_closed) = (self.pipe(id).ends(), self.pipe(id).is_closed);
        if !is_closed && !self.nodes[to].is_offline {
            self.lines.posts.entry(id).or_default().push_back(news(from));
            let delay = self.delay(ends, &self.fabric.network.path(from, to));
            self.agenda.book_in(delay.max(1), Event::Post(id));
        }
    }

    fn close(&mut self, id: PipeId, how: DisconnectReason) {
        self.post(id, |peer| News::Disconnected { peer, reason: how });
        self.pipe(id).is_closed = true;
    }

    fn is_linked(&self, one: usize, other: usize) -> bool {
        self.lines.linked.contains(&pair(one, other))
    }

    /// Half of the time that a link takes to open.
    fn handshake(&mut self, from: usize, to: usize) -> Time {
        let path = self.fabric.network.path(from, to);
        match path.tier.connect {
            0 => 0,
            connect => (connect / 2).saturating_add(self.delay((from, to), &path)),
        }
    }
}

fn pair(one: usize, other: usize) -> (u32, u32) {
    (one.min(other) as u32, one.max(other) as u32)
}

/// The line beside an outgoing pipe.
struct PipeLine(Run, PipeId);

impl ControlChannel for PipeLine {
    fn send(&self, message: ControlMessage) {
        self.0.with(|world| world.post(self.1, |peer| News::Received { peer, message }));
    }

    fn ring_doorbell(&self) {
        self.0.with(|world| world.post(self.1, |_| News::Wake));
    }

    fn say_goodbye(&self) {
        self.0.with(|world| world.close(self.1, DisconnectReason::Left));
    }
}
