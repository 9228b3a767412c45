//! The links between ranks. Each direction is a pipe of frames, with a bounded buffer as a socket has.

use std::collections::VecDeque;

use collectix::driver::{Link, Wake};
use collectix_core::connection::Attempt;
use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::{Arrival, filler, is_filler};

use super::events::Event;
use super::fabric::{Passage, Slowdown, stretch};
use super::{RunId, World};
use crate::network::Path;
use crate::time::Time;
use crate::trace::Span;

/// Pipes are made in pairs, so the lowest bit is the direction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PipeId(u32);

impl PipeId {
    /// The first pipe of the pair, which stands for the connection.
    pub(super) fn connection(self) -> Self {
        Self(self.0 & !1)
    }
}

#[derive(Default)]
pub(super) struct Pipe {
    from: u32,
    to: u32,
    /// The frames that have arrived, then those in flight, then those that wait to leave.
    frames: VecDeque<Frame>,
    arrived: u32,
    in_flight: u32,
    /// The bytes that have been sent and not consumed.
    buffered: u32,
    /// How many bytes of the first waiting frame have been sent.
    sent: u32,
    /// When the next packet may start.
    free_at: Time,
    is_transmit_scheduled: bool,
    is_reader_waiting: bool,
    is_writer_waiting: bool,
    /// The reader's attempt, until its handshake has ended.
    pub opening: Option<Attempt>,
    /// Whether the control connection beside it carries nothing more from the writer.
    pub is_control_closed: bool,
}

struct Frame {
    header: Header,
    /// Absent in a call that is only timed.
    payload: Option<Box<[u8]>>,
}

impl Pipe {
    pub fn ends(&self) -> (usize, usize) {
        (self.from as usize, self.to as usize)
    }

    fn transmitted(&self) -> usize {
        (self.arrived + self.in_flight) as usize
    }

    /// Takes up to `most` bytes for a packet, and returns how many it has. A short frame has a packet to itself. The end
    /// of a long frame shares one with the start of the next frame, and so arrives later if the link is busy.
    fn take_packet(&mut self, most: usize) -> usize {
        let (is_shared, mut bytes) = (self.sent > 0, 0);
        while let Some(frame) = self.frames.get(self.transmitted()) {
            let rest = frame.size() - self.sent as usize;
            if rest > most - bytes {
                self.sent += (most - bytes) as u32;
                return most;
            }
            (bytes, self.sent, self.in_flight) = (bytes + rest, 0, self.in_flight + 1);
            if !is_shared {
                break;
            }
        }
        bytes
    }
}

impl Frame {
    fn size(&self) -> usize {
        Header::SIZE + self.header.len as usize
    }
}

impl World {
    /// Makes a pipe each way, and returns the one that leads from `from`.
    pub(super) fn add_pipes(&mut self, from: usize, to: usize) -> PipeId {
        let first = PipeId(u32::try_from(self.pipes.len()).expect("memory runs out before numbers do"));
        self.pipes.extend([(from, to), (to, from)].map(|(from, to)| Pipe {
            from: from as u32,
            to: to as u32,
            ..Pipe::default()
        }));
        first
    }

    pub(super) fn pipe(&mut self, id: PipeId) -> &mut Pipe {
        &mut self.pipes[id.0 as usize]
    }

    /// The pipe in the other direction. A rank's pipe to itself is its own reverse.
    pub(super) fn reverse(&mut self, id: PipeId) -> PipeId {
        let (from, to) = self.pipe(id).ends();
        PipeId(id.0 ^ u32::from(from != to))
    }

    /// How long a frame or a packet travels once it has left its sender.
    pub(super) fn delay(&mut self, (from, to): (usize, usize), path: &Path) -> Time {
        let usual = path.latency.saturating_add(self.events.random_below(path.jitter));
        stretch(usual, self.faults.link_slowdown(from, to))
    }

    fn room(&mut self, id: PipeId, wanted: usize) -> Option<usize> {
        let Pipe { from, to, buffered, .. } = *self.pipe(id);
        let (from, to) = self.ranks_of((from as usize, to as usize));
        let tier = self.fabric.network.tier(from, to);
        let bytes = wanted.min(tier.segment());
        (buffered as usize + Header::SIZE + bytes <= tier.buffer).then_some(bytes)
    }

    fn send(&mut self, id: PipeId, frame: Frame) {
        self.messages += 1;
        let pipe = self.pipe(id);
        pipe.buffered += frame.size() as u32;
        if pipe.frames.is_empty() {
            pipe.frames.reserve_exact(1);
        }
        pipe.frames.push_back(frame);
        if !pipe.is_transmit_scheduled {
            self.transmit(id);
        }
    }

    /// Starts the next packet if its time has come, and schedules the one after it.
    pub(super) fn transmit(&mut self, id: PipeId) {
        let (now, pipe) = (self.now(), self.pipe(id));
        if pipe.transmitted() < pipe.frames.len() && pipe.free_at <= now {
            let (in_flight, nodes @ (sender, _)) = (pipe.in_flight, pipe.ends());
            let ends @ (from, to) = self.ranks_of(nodes);
            let path = self.fabric.network.path(from, to);
            let bytes = self.pipe(id).take_packet(path.tier.packet);
            let slowdown =
                Slowdown { sender: self.nodes[sender].slowdown, link: self.faults.link_slowdown(from, to) };
            let Passage { next, passed } = self.fabric.carry(ends, &path, bytes, now, slowdown);
            let end = passed.saturating_add(self.delay(ends, &path));
            self.busy_until = self.busy_until.max(end);
            for _ in in_flight..self.pipe(id).in_flight {
                self.events.schedule(end, Event::Arrive(id));
            }
            self.trace.record(|| {
                let detail = format!("{bytes} bytes to rank {to}");
                Span { rank: sender, name: "frame".into(), detail, start: now, end }
            });
            self.pipe(id).free_at = next;
        }
        let pipe = self.pipe(id);
        pipe.is_transmit_scheduled = pipe.transmitted() < pipe.frames.len();
        if let Pipe { is_transmit_scheduled: true, free_at, .. } = *pipe {
            self.events.schedule(free_at, Event::Transmit(id));
        }
    }

    /// Jitter may reorder these events, but not the frames.
    pub(super) fn arrive(&mut self, id: PipeId) {
        let (now, pipe) = (self.now(), self.pipe(id));

        let (Header { len, seq, .. }, (from, to)) = (pipe.frames[pipe.arrived as usize].header, pipe.ends());
        (pipe.arrived, pipe.in_flight) = (pipe.arrived + 1, pipe.in_flight - 1);
        if std::mem::take(&mut pipe.is_reader_waiting) {
            self.wake_scheduler(to);
        }
        self.trace.digest([now, from as u64, to as u64, u64::from(seq) << 32 | u64::from(len)]);
    }

    pub(super) fn discard_unsent(&mut self, id: PipeId) {
        let pipe = self.pipe(id);
        pipe.frames.truncate(pipe.transmitted());
        pipe.sent = 0;
    }

    fn receive(&mut self, id: PipeId) -> Option<Frame> {
        let pipe = self.pipe(id);
        pipe.arrived = pipe.arrived.checked_sub(1)?;
        let frame = pipe.frames.pop_front();
        if pipe.frames.is_empty() {
            // Most of a large run's pipes are empty at any moment.
            pipe.frames = VecDeque::new();
        }
        frame
    }

    fn release(&mut self, id: PipeId, frame: &Frame) {
        let pipe = self.pipe(id);
        pipe.buffered -= frame.size() as u32;
        if std::mem::take(&mut pipe.is_writer_waiting) {
            let (from, _) = pipe.ends();
            self.wake_scheduler(from);
        }
    }
}

/// One rank's end of a pair of pipes.
pub(super) struct PipeLink {
    run: RunId,
    outgoing: PipeId,
    incoming: PipeId,
    /// The frame that is being read, and how much of its payload has been. It is boxed because most links have none.
    head: Option<Box<(Frame, usize)>>,
}

impl PipeLink {
    pub fn new(run: RunId, outgoing: PipeId, incoming: PipeId) -> Self {
        Self { run, outgoing, incoming, head: None }
    }
}

impl collectix_core::link::Link for PipeLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.run.with(|world| world.room(self.outgoing, wanted))?
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        let frame = Frame { header: *header, payload: (!is_filler(payload)).then(|| payload.into()) };
        self.run.with(|world| world.send(self.outgoing, frame));
    }

    fn flush(&mut self) -> usize {
        0
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if self.head.is_none() {
            self.head = self
                .run
                .with(|world| world.receive(self.incoming))
                .flatten()
                .map(|frame| Box::new((frame, 0)));
        }
        let arrival = |(Frame { header, .. }, taken): &(Frame, usize)| Arrival {
            header: *header,
            remaining: header.len as usize - taken,
        };
        Ok(self.head.as_deref().map(arrival))
    }

    fn payload(&mut self) -> &[u8] {
        match self.head.as_deref() {
            Some((Frame { payload: Some(payload), .. }, taken)) => &payload[*taken..],
            Some((Frame { header, .. }, taken)) => filler(header.len as usize - taken),
            None => &[],
        }
    }

    fn consume(&mut self, bytes: usize) {
        let is_spent = |head: &mut Box<(Frame, usize)>| {
            let (frame, taken) = &mut **head;
            *taken += bytes;
            *taken == frame.header.len as usize
        };
        if let Some(head) = self.head.take_if(is_spent) {
            self.run.with(|world| world.release(self.incoming, &head.0));
        }
    }

    fn is_settled(&mut self) -> bool {
        let is_settled = |pipe: &Pipe| pipe.arrived as usize == pipe.frames.len();
        self.run
            .with(|world| world.is_broken(self.incoming) || is_settled(world.pipe(self.incoming)))
            .unwrap_or(true)
    }
}

impl Link for PipeLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        self.run.with(|world| match for_room {
            true => world.pipe(self.outgoing).is_writer_waiting = true,
            false => world.pipe(self.incoming).is_reader_waiting = true,
        });
        Wake::Doorbell
    }
}
