//! Runs one schedule: two cursors, one for each lane, that advance a segment at a time.
//!
//! The sender chooses segment sizes to suit its link. The receiver takes whatever has arrived, and
//! reduces it straight out of the link. Nothing here allocates.

use super::memory::{Memory, Site, Space, elements, sanitize_bools};
use super::planner::Program;
use super::wire::{Port, Wire};
use crate::dtype::DType;
use crate::frame::{Corrupt, Header, Kind};
use crate::link::{Arrival, Link};
use crate::plan::{Dependency, Region, Send, Write};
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

/// A position in a lane.
#[derive(Clone, Copy, Default)]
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

    /// Returns what the burst is charged.
    #[inline]
    fn advance(&mut self, done: usize, region: &Region, steps: usize, program: &Program) -> usize {
        self.offset += done;
        if self.offset == program.geometry.rounds.len(self.round, &region.chunks) {
            (self.step, self.offset) = (self.step + 1, 0);
            if self.step == steps {
                (self.round, self.step) = (self.round + 1, 0);
            }
        }
        done * program.geometry.element_size + STEP_COST
    }

    /// An empty step still runs in the first round, where its frame carries the signature.
    #[inline]
    fn skips(&self, region: &Region, program: &Program) -> bool {
        self.round > 0 && program.geometry.rounds.len(self.round, &region.chunks) == 0
    }

    #[inline]
    fn site(&self, region: &Region, program: &Program) -> Site {
        program.geometry.site(region, self.round, self.offset)
    }

    /// Whether a step is still to be run, in this round or the next.
    fn will_run(&self, step: usize, region: &Region, program: &Program) -> bool {
        let then = Self { round: self.round + usize::from(step < self.step), step, offset: 0 };
        then.round < program.geometry.rounds.count() && !then.skips(region, program)
    }
}

/// All that a run works with but does not own.
pub(super) struct Context<'a, L: ?Sized, M> {
    pub roster: &'a Roster,
    pub seq: u32,
    pub program: &'a Program,
    pub space: Space<'a, M>,
    pub wire: &'a mut Wire<L>,
}

#[derive(Default)]
pub(super) struct Run {
    sending: Cursor,
    writing: Cursor,
}

impl Run {
    #[inline]
    pub fn is_finished(&self, program: &Program) -> bool {
        self.sending.round.min(self.writing.round) == program.geometry.rounds.count()
    }

    /// Gives each lane one burst. Returns whether either moved.
    #[inline]
    pub fn advance<L: Link + ?Sized, M: Memory>(
        &mut self,
        cx: &mut Context<L, M>,
    ) -> Result<bool, Box<Halt>> {
        let program = cx.program;
        let (rounds, sends, writes) =
            (program.geometry.rounds.count(), &program.schedule.sends, &program.schedule.writes);
        let (mut sent, mut written) = (0, 0);
        while sent < BURST_BYTES && self.sending.round < rounds {
            let Some((send, dependency)) = sends.get(self.sending.step) else {
                self.sending.round = rounds;
                break;
            };
            let done = match self.sending.skips(&send.from, program) {
                true => Some(0),
                false => self
                    .sending
                    .allowance(*dependency, &self.writing)
                    .and_then(|limit| self.send(cx, send, limit)),
            };
            let Some(done) = done else { break };
            sent += self.sending.advance(done, &send.from, sends.len(), program);
        }
        cx.wire.flush();
        while written < BURST_BYTES && self.writing.round < rounds {
            let Some((write, dependency)) = writes.get(self.writing.step) else {
                self.writing.round = rounds;
                break;
            };
            let done = match self.writing.skips(write.target(), program) {
                true => Some(0),
                false => self.write(cx, write, *dependency)?,
            };
            let Some(done) = done else { break };
            written += self.writing.advance(done, write.target(), writes.len(), program);
        }
        Ok(sent + written > 0)
    }

    /// Whether anything is left to send to a rank.
    pub fn will_send_to(&self, program: &Program, rank: usize) -> bool {
        let mut steps = program.schedule.sends.iter().enumerate();
        steps
            .any(|(step, (send, _))| send.to.peer == rank && self.sending.will_run(step, &send.from, program))
    }

    /// Whether anything is left to receive from a rank.
    pub fn will_receive_from(&self, program: &Program, rank: usize) -> bool {
        program.schedule.writes.iter().enumerate().any(|(step, (write, _))| {
            write.message().is_some_and(|from| from.peer == rank)
                && self.writing.will_run(step, write.target(), program)
        })
    }

    /// Sends one segment of at most `limit` elements, and returns its length.
    #[inline]
    fn send<L: Link + ?Sized, M: Memory>(
        &self,
        cx: &mut Context<L, M>,
        send: &Send,
        limit: usize,
    ) -> Option<usize> {
        let site = self.sending.site(&send.from, cx.program);
        let ready = cx.space.read(site, limit);
        let mut port = cx.wire.port(cx.roster.id, cx.roster.peer(send.to.peer));
        let segment = &ready[..port.room(ready.len())?];
        let mut header = Header::new(Kind::Data, cx.roster.id, cx.seq, signature(cx.program, &send.from));
        header.step = send.to.step;
        header.flags = if site.form() == Form::Partial { Header::PARTIAL } else { 0 };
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
    ) -> Result<Option<usize>, Box<Halt>> {
        let program = cx.program;
        let allowance = || {
            let is_scratch_free =
                self.sending.round + 2 > self.writing.round || program.geometry.scratch_bytes == 0;
            self.writing.allowance(dependency, &self.sending).filter(|_| is_scratch_free)
        };
        let Some(message) = write.message() else {
            return Ok(allowance().map(|limit| self.write_locally(&mut cx.space, program, write, limit)));
        };

        // Looking comes before the allowance, because it clears other groups' frames out of the link.
        let peer = cx.roster.peer(message.peer);
        let mut port = cx.wire.port(cx.roster.id, peer);
        let Some(arrival) = port.peek() else { return Ok(None) };
        let ours = signature(program, write.target());
        if arrival.header.seq != cx.seq || arrival.header.signature != ours {
            return Err(Box::new(Halt::Disagreement { peer, theirs: arrival.header, ours }));
        }
        let Some(incoming) =
            self.admit(&arrival, program, write).filter(|_| arrival.header.step == message.step)
        else {
            port.distrust(Corrupt("a frame that the plan has no place for"));
            return Ok(None);
        };
        let Some(limit) = allowance() else { return Ok(None) };
        self.receive(&mut port, &mut cx.space, program, write, incoming, limit)
            .map_err(|panic| Box::new(Halt::Panic(panic)))
    }

    /// Checks that a frame is whole elements, of a form that the step takes, and no more than it lacks.
    #[inline]
    fn admit<'a>(
        &self,
        arrival: &'a Arrival,
        Program { geometry, .. }: &Program,
        write: &Write,
    ) -> Option<Incoming<'a>> {
        let (form, unit) = match (arrival.header.flags & Header::PARTIAL, write) {
            (0, _) => (Form::Element, geometry.element_size),
            (_, Write::Recv { .. }) => return None,
            _ => (Form::Partial, geometry.partial_size),
        };
        let lacking = geometry.rounds.len(self.writing.round, &write.target().chunks) - self.writing.offset;
        let fits = arrival.remaining & (unit - 1) == 0 && elements(arrival.remaining, unit) <= lacking;
        fits.then_some(Incoming { arrival, form, unit })
    }

    #[inline]
    fn receive<L: Link + ?Sized, M: Memory>(
        &self,
        port: &mut Port<L>,
        space: &mut Space<M>,
        program: &Program,
        write: &Write,
        Incoming { arrival, form, unit }: Incoming,
        limit: usize,
    ) -> Result<Option<usize>, OperatorPanic> {
        let into = self.writing.site(write.target(), program);
        if let Write::Recv { .. } = write {
            let target = space.write(into, limit.min(elements(arrival.remaining, unit)));
            let landed = port.land(arrival, target, unit);
            if program.dtype == DType::Bool {
                sanitize_bools(&mut target[..landed.unwrap_or(0)]);
            }
            return Ok(landed.map(|bytes| elements(bytes, unit)));
        }

        let payload = port.payload();
        let limit = limit.min(elements(payload.len(), unit));
        let incoming = |len: usize| Operand { bytes: &payload[..len * unit], form };
        let done = if let Write::RecvReduce { own, into: region, incoming_first, finish, .. } = write {
            let own = if own.place == region.place { into } else { self.writing.site(own, program) };
            let (source, bytes) = space.read_and_write(own, into, limit);
            let len = elements(bytes.len(), into.unit);
            reducer(program).combine(
                target(bytes, *finish),
                operand(source, own),
                incoming(len),
                *incoming_first,
            )?;
            len
        } else {
            let bytes = space.write(into, limit);
            let len = elements(bytes.len(), into.unit);
            reducer(program).convert(Target::Partial(bytes), Own::At(incoming(len)));
            len
        };
        Ok(port.consume(arrival, done * unit).then_some(done))
    }

    #[inline(never)]
    fn write_locally<M: Memory>(
        &self,
        space: &mut Space<M>,
        program: &Program,
        write: &Write,
        limit: usize,
    ) -> usize {
        let from = self
            .writing
            .site(write.operand().expect("a step that receives nothing reads something"), program);
        let into = self.writing.site(write.target(), program);
        let (source, bytes) =
            space.read_and_write(from, into, limit.min(elements(LOCAL_SEGMENT_BYTES, from.unit)));
        let done = elements(bytes.len(), into.unit);
        match write {
            Write::Copy { .. } => source.into_iter().for_each(|source| bytes.copy_from_slice(source)),
            Write::Premultiply { .. } => reducer(program).premultiply(bytes, source),
            Write::Finish { contributions, .. } => {
                reducer(program).convert(target(bytes, Some(*contributions)), operand(source, from));
            }
            _ => reducer(program).convert(Target::Partial(bytes), operand(source, from)),
        }
        done
    }
}

/// A frame that has passed its checks.
struct Incoming<'a> {
    arrival: &'a Arrival,
    form: Form,
    unit: usize,
}

/// The signature in the frames of a message.
#[inline]
fn signature(program: &Program, region: &Region) -> Signature {
    let mut signature = program.signature;
    if program.has_private_lengths {
        let origin = |chunk| program.geometry.rounds.origin(chunk) as u64;
        signature.count = origin(region.chunks.end) - origin(region.chunks.start);
    }
    signature
}

#[inline]
fn reducer(program: &Program) -> &Reducer {
    program.reducer.as_ref().expect("a reducing collective has an operator")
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
