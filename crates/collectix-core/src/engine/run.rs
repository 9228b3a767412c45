//! Runs one schedule: two cursors, one for each lane, that advance a segment at a time.
//!
//! The sender chooses segment sizes to suit its link. The receiver takes whatever has arrived, and
//! reduces it straight out of the link. Nothing here allocates.

use super::memory::{Geometry, Memory, Site, Space, elements, sanitize_bools};
use super::wire::{Port, Wire};
use crate::call::Call;
use crate::dtype::DType;
use crate::frame::{Corrupt, Header, Kind};
use crate::link::{Arrival, Link};
use crate::plan::{Dependency, Message, Region, Schedule, Send, Write};
use crate::reduce::{Form, Operand, OperatorPanic, Own, Reducer, Target};
use crate::roster::Roster;
use crate::signature::Signature;

/// A lane yields after moving this much, to the other lane and to other groups.
const BURST_BYTES: usize = 16 << 10;
/// What a step is charged against the burst beyond its bytes.
const STEP_COST: usize = 256;
/// A local step works in pieces of this size, so that a send can trail it through the cache.
const LOCAL_SEGMENT_BYTES: usize = 64 << 10;

/// Why a run cannot go on.
pub(super) enum Halt {
    /// The peer sent a frame of another call than the expected one.
    Disagreement { peer: usize, theirs: Header, ours: Signature },
    /// The user's operator panicked.
    Panic(OperatorPanic),
}

/// A position in a lane. Cursors compare in the order that a lane passes them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    round: usize,
    step: usize,
    /// Elements of the step that are done.
    offset: usize,
}

impl Cursor {
    /// How many more elements may be done, given where the other lane is.
    #[inline]
    fn allowance(&self, dependency: Dependency, other: &Self) -> Option<usize> {
        let (Dependency::After(step) | Dependency::Trailing(step)) = dependency else {
            return Some(usize::MAX);
        };
        if (other.round, other.step) > (self.round, step) {
            return Some(usize::MAX);
        }
        let alongside =
            matches!(dependency, Dependency::Trailing(_)) && (other.round, other.step) == (self.round, step);
        (alongside && other.offset > self.offset).then(|| other.offset - self.offset)
    }

    #[inline]
    fn advance(&mut self, done: usize, step_len: usize, steps: usize) {
        self.offset += done;
        if self.offset == step_len {
            (self.step, self.offset) = (self.step + 1, 0);
            if self.step == steps {
                (self.round, self.step) = (self.round + 1, 0);
            }
        }
    }
}

/// All that a run works with but does not own.
pub(super) struct Context<'a, L: ?Sized, M> {
    pub roster: &'a Roster,
    pub seq: u32,
    pub call: &'a Call,
    pub schedule: &'a Schedule,
    pub space: Space<'a, M>,
    pub wire: &'a mut Wire<L>,
}

pub(super) struct Run {
    geometry: Geometry,
    sending: Cursor,
    writing: Cursor,
}

impl Run {
    #[inline]
    pub fn new(call: &Call, schedule: &Schedule, round_bytes: usize) -> Self {
        let geometry = Geometry::new(call, schedule, round_bytes);
        let start =
            |idle| Cursor { round: if idle { geometry.rounds.count() } else { 0 }, ..Cursor::default() };
        Self {
            sending: start(schedule.sends.is_empty()),
            writing: start(schedule.writes.is_empty()),
            geometry,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.geometry.scratch_bytes()
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        self.sending.round.min(self.writing.round) == self.geometry.rounds.count()
    }

    /// Gives each lane one burst. Returns whether either moved.
    #[inline]
    pub fn advance<L: Link + ?Sized, M: Memory>(&mut self, cx: &mut Context<L, M>) -> Result<bool, Halt> {
        let (rounds, schedule) = (self.geometry.rounds.count(), cx.schedule);
        let (mut sent, mut written) = (0, 0);
        while sent < BURST_BYTES && self.sending.round < rounds {
            let (send, dependency) = &schedule.sends[self.sending.step];
            let len = self.geometry.rounds.len(self.sending.round, &send.from.chunks);
            let Some(done) = self.send(cx, send, *dependency, len) else { break };
            self.sending.advance(done, len, schedule.sends.len());
            sent += done * self.geometry.element_size + STEP_COST;
        }
        cx.wire.flush();
        while written < BURST_BYTES && self.writing.round < rounds {
            let (write, dependency) = &schedule.writes[self.writing.step];
            let len = self.geometry.rounds.len(self.writing.round, &write.target().chunks);
            let Some(done) = self.write(cx, write, *dependency, len)? else { break };
            self.writing.advance(done, len, schedule.writes.len());
            written += done * self.geometry.element_size + STEP_COST;
        }
        Ok(sent + written > 0)
    }

    /// Whether anything is left to send to a rank.
    pub fn will_send_to(&self, schedule: &Schedule, rank: usize) -> bool {
        let mut steps = schedule.sends.iter().enumerate();
        steps.any(|(step, (send, _))| send.to.peer == rank && self.is_ahead(&self.sending, step, &send.from))
    }

    /// Whether anything is left to receive from a rank.
    pub fn will_receive_from(&self, schedule: &Schedule, rank: usize) -> bool {
        schedule.writes.iter().enumerate().any(|(step, (write, _))| {
            write.message().is_some_and(|from| from.peer == rank)
                && self.is_ahead(&self.writing, step, write.target())
        })
    }

    fn is_ahead(&self, cursor: &Cursor, step: usize, region: &Region) -> bool {
        let round = cursor.round + usize::from(step < cursor.step);
        round < self.geometry.rounds.count()
            && !is_void(round, self.geometry.rounds.len(round, &region.chunks))
    }

    /// Sends one segment, and returns its length in elements.
    #[inline]
    fn send<L: Link + ?Sized, M: Memory>(
        &self,
        cx: &mut Context<L, M>,
        send: &Send,
        dependency: Dependency,
        len: usize,
    ) -> Option<usize> {
        let Cursor { round, offset, .. } = self.sending;
        if is_void(round, len) {
            return Some(0);
        }
        let allowance = self.sending.allowance(dependency, &self.writing)?;
        let site = self.geometry.site(&send.from, round, offset);
        let mut header = Header::new(Kind::Data, cx.roster.id, cx.seq, self.signature(cx.call, &send.from));
        header.step = send.to.step;
        header.flags = if site.form() == Form::Partial { Header::PARTIAL } else { 0 };
        let ready = cx.space.read(site, allowance);
        let mut port = cx.wire.port(cx.roster.id, cx.roster.peer(send.to.peer));
        let segment = &ready[..port.room(ready.len())?];
        port.send(header, segment);
        Some(elements(segment.len(), site.unit))
    }

    /// Does one piece of a write, and returns its length in elements.
    #[inline]
    fn write<L: Link + ?Sized, M: Memory>(
        &self,
        cx: &mut Context<L, M>,
        write: &Write,
        dependency: Dependency,
        len: usize,
    ) -> Result<Option<usize>, Halt> {
        let round = self.writing.round;
        if is_void(round, len) {
            return Ok(Some(0));
        }
        let scratch_is_free = self.sending.round + 2 > round || self.geometry.scratch_bytes() == 0;
        let allowance = self.writing.allowance(dependency, &self.sending).filter(|_| scratch_is_free);
        let Some(message) = write.message() else {
            return Ok(allowance.map(|allowance| self.write_locally(cx, write, allowance)));
        };

        // Looking comes before the allowance, because it clears other groups' frames out of the link.
        let peer = cx.roster.peer(message.peer);
        let mut port = cx.wire.port(cx.roster.id, peer);
        let Some(arrival) = port.peek() else { return Ok(None) };
        let ours = self.signature(cx.call, write.target());
        if arrival.header.seq != cx.seq || arrival.header.signature != ours {
            return Err(Halt::Disagreement { peer, theirs: arrival.header, ours });
        }
        let incoming = match self.check(&arrival, write, message, len - self.writing.offset) {
            Ok(incoming) => incoming,
            Err(corrupt) => {
                port.distrust(corrupt);
                return Ok(None);
            }
        };
        let Some(allowance) = allowance else { return Ok(None) };
        self.receive(&mut port, &mut cx.space, cx.call, write, incoming, allowance).map_err(Halt::Panic)
    }

    #[inline]
    fn check(
        &self,
        arrival: &Arrival,
        write: &Write,
        message: Message,
        left: usize,
    ) -> Result<Incoming, Corrupt> {
        let (form, unit) = match arrival.header.flags & Header::PARTIAL {
            0 => (Form::Element, self.geometry.element_size),
            _ => (Form::Partial, self.geometry.partial_size),
        };
        let fits = arrival.remaining & (unit - 1) == 0 && elements(arrival.remaining, unit) <= left;
        let is_final = matches!(write, Write::Recv { .. });
        if arrival.header.step == message.step && fits && !(is_final && form == Form::Partial) {
            Ok(Incoming { arrival: *arrival, form, unit })
        } else {
            Err(Corrupt("a frame that the plan has no place for"))
        }
    }

    #[inline]
    fn receive<L: Link + ?Sized, M: Memory>(
        &self,
        port: &mut Port<L>,
        space: &mut Space<M>,
        call: &Call,
        write: &Write,
        Incoming { arrival, form, unit }: Incoming,
        allowance: usize,
    ) -> Result<Option<usize>, OperatorPanic> {
        let into = self.site(write.target());
        if let Write::Recv { .. } = write {
            let target = space.write(into, allowance.min(elements(arrival.remaining, unit)));
            let landed = port.land(&arrival, target, unit);
            if call.dtype == DType::Bool {
                sanitize_bools(&mut target[..landed.unwrap_or(0)]);
            }
            return Ok(landed.map(|bytes| elements(bytes, unit)));
        }

        let payload = port.payload();
        let limit = allowance.min(elements(payload.len(), unit));
        let incoming = |len: usize| Operand { bytes: &payload[..len * unit], form };
        let done = if let Write::RecvReduce { own, incoming_first, finish, .. } = write {
            let own = self.site(own);
            let (source, bytes) = space.read_and_write(own, into, limit);
            let len = elements(bytes.len(), into.unit);
            reducer(call).combine(
                target(bytes, *finish),
                operand(source, own),
                incoming(len),
                *incoming_first,
            )?;
            len
        } else {
            let bytes = space.write(into, limit);
            let len = elements(bytes.len(), into.unit);
            reducer(call).convert(Target::Partial(bytes), Own::At(incoming(len)));
            len
        };
        Ok(port.consume(&arrival, done * unit).then_some(done))
    }

    fn write_locally<L: ?Sized, M: Memory>(
        &self,
        cx: &mut Context<L, M>,
        write: &Write,
        allowance: usize,
    ) -> usize {
        let from = self.site(write.operand().expect("a step that receives nothing reads something"));
        let into = self.site(write.target());
        let limit = allowance.min(elements(LOCAL_SEGMENT_BYTES, from.unit));
        let (source, bytes) = cx.space.read_and_write(from, into, limit);
        let done = elements(bytes.len(), into.unit);
        match write {
            Write::Copy { .. } => source.into_iter().for_each(|source| bytes.copy_from_slice(source)),
            Write::Premultiply { .. } => reducer(cx.call).premultiply(bytes, source),
            Write::Finish { contributions, .. } => {
                reducer(cx.call).convert(target(bytes, Some(*contributions)), operand(source, from));
            }
            _ => reducer(cx.call).convert(Target::Partial(bytes), operand(source, from)),
        }
        done
    }

    #[inline]
    fn site(&self, region: &Region) -> Site {
        self.geometry.site(region, self.writing.round, self.writing.offset)
    }

    /// The signature in the frames of a message.
    #[inline]
    fn signature(&self, call: &Call, region: &Region) -> Signature {
        let mut signature = call.signature;
        if call.has_private_lengths() {
            let origin = |chunk| self.geometry.rounds.origin(chunk) as u64;
            signature.count = origin(region.chunks.end) - origin(region.chunks.start);
        }
        signature
    }
}

/// A frame that has passed its checks.
struct Incoming {
    arrival: Arrival,
    form: Form,
    unit: usize,
}

/// An empty step still runs in the first round, where its frame carries the signature.
#[inline]
fn is_void(round: usize, len: usize) -> bool {
    len == 0 && round > 0
}

#[inline]
fn reducer(call: &Call) -> &Reducer {
    call.reducer.as_ref().expect("a reducing collective has an operator")
}

#[inline]
fn target(bytes: &mut [u8], finish: Option<u32>) -> Target<'_> {
    match finish {
        Some(contributions) => Target::Finished { bytes, contributions },
        None => Target::Partial(bytes),
    }
}

#[inline]
fn operand(source: Option<&[u8]>, site: Site) -> Own<'_> {
    source.map_or(Own::InTarget, |bytes| Own::At(Operand { bytes, form: site.form() }))
}
