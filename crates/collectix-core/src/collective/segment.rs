//! The three things that can be done with a segment: send it, receive it, or transform it in memory.

use super::planner::Program;
use super::workspace::{Slice, Workspace, WriteSlices, elements};
use crate::copy::{copy, stream};
use crate::critical;
use crate::dtype::{DType, sanitize_bools};
use crate::frame::{GroupId, Header, Kind};
use crate::link::{Arrival, Link, MAX_LOAN_BYTES, MIN_LOAN_BYTES};
use crate::mux::Channel;
use crate::plan::{Place, Region, Send, Write};
use crate::reduce::{Form, Operand, OperatorPanic, Own, Reducer, Target};
use crate::signature::Signature;

/// A local step works in pieces of this size, so that a send can trail it through the cache.
const LOCAL_SEGMENT_BYTES: usize = 64 << 10;

/// Moves the bytes of a call. Each method does as much as it can up to `limit` elements, and returns how many it
/// did. `None` means that it waits for the link.
pub trait DataPath {
    /// `header` makes the header once there is room.
    fn send<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        slice: Slice,
        limit: usize,
        header: impl FnOnce() -> Header,
    ) -> Option<usize>;

    /// The next bytes of a slice, if the peer can read them where they lie.
    fn lendable<L: Link + ?Sized>(&mut self, _: &mut Channel<L>, _: Slice, _limit: usize) -> Option<&[u8]> {
        None
    }

    fn receive<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        step: WriteStep,
        incoming: Incoming,
        limit: usize,
    ) -> Result<Option<usize>, OperatorPanic>;

    fn transform(&mut self, step: WriteStep, limit: usize) -> Result<usize, OperatorPanic>;

    /// The call's memory, for the steps that pass through a [codec](super::coder).
    fn memory(&mut self) -> Option<Workspace<'_>> {
        None
    }
}

/// A step of a program's writing lane, and how far it has come.
#[derive(Clone, Copy)]
pub struct WriteStep<'a> {
    pub program: &'a Program,
    pub write: &'a Write,
    pub slices: &'a WriteSlices,
}

/// A frame that fits the step that is to take it.
pub struct Incoming<'a> {
    pub arrival: &'a Arrival,
    form: Form,
    pub unit: usize,
}

impl Program {
    #[inline(always)]
    pub fn slices(&self, write: &Write, round: usize, offset: usize) -> WriteSlices {
        let target = self.layout.slice(write.target(), round, offset);
        let operand = write.operand().filter(|&operand| operand != write.target());
        WriteSlices {
            operand: operand.map_or(target, |operand| self.layout.slice(operand, round, offset)),
            target,
        }
    }

    /// The signature in the frames that carry a region.
    #[inline]
    pub fn signature_for(&self, region: &Region) -> Signature {
        let mut signature = self.signature;
        if self.has_private_lengths {
            let origin = |chunk| self.layout.rounds.origin(chunk) as u64;
            signature.count = origin(region.chunks.end) - origin(region.chunks.start);
        }
        signature
    }

    #[inline]
    pub fn header(&self, group: GroupId, seq: u32, send: &Send, slice: Slice) -> Header {
        let flags = if slice.form() == Form::Partial { Header::PARTIAL } else { 0 };
        Header {
            step: send.to.step,
            flags,
            ..Header::new(Kind::Data, group, seq, self.signature_for(&send.from))
        }
    }

    /// Checks a frame of the right call. It must belong to this step, hold whole elements in a form that the step
    /// takes, and hold no more than the `lacking` elements.
    #[inline(always)]
    pub fn admit<'a>(
        &self,
        arrival: &'a Arrival,
        write: &Write,
        step: u16,
        lacking: usize,
    ) -> Option<Incoming<'a>> {
        let (form, unit) = match (arrival.header.flags & Header::PARTIAL, write) {
            (0, _) => (Form::Element, self.layout.element_size),
            (_, Write::Recv { .. }) => return None,
            _ => (Form::Partial, self.layout.partial_size),
        };
        let fits = arrival.remaining & (unit - 1) == 0 && elements(arrival.remaining, unit) <= lacking;
        (fits && arrival.header.step == step).then_some(Incoming { arrival, form, unit })
    }

    /// The length of each of a rank's replicas.
    pub fn replica_bytes(&self) -> usize {
        self.signature.count as usize * self.layout.element_size
    }

    #[inline]
    fn streams_into(&self, slices: &WriteSlices) -> bool {
        self.streams_output && slices.target.place == Place::Output
    }

    #[inline]
    fn target<'a>(&self, bytes: &'a mut [u8], finish: Option<u32>) -> Target<'a> {
        match finish {
            Some(ranks) => Target::Finished { bytes, contributions: ranks * self.replicas as u32 },
            None => Target::Partial(bytes),
        }
    }

    #[inline]
    pub fn reducer(&self) -> &Reducer {
        self.reducer.as_ref().expect("a reducing collective has an operator")
    }
}

impl Workspace<'_> {
    /// Reduces up to `limit` elements of `incoming`, each `unit` bytes long, into the step's target. A step that does not
    /// reduce stores them as partial results. Returns how many elements were taken.
    #[inline(always)]
    pub fn absorb(
        &mut self,
        WriteStep { program, write, slices }: WriteStep,
        incoming: Operand,
        unit: usize,
        limit: usize,
    ) -> Result<usize, OperatorPanic> {
        let limit = limit.min(elements(incoming.bytes.len(), unit));
        let (own, bytes) = self.read_and_write(slices.operand, slices.target, limit);
        let done = elements(bytes.len(), slices.target.unit);
        let incoming = Operand { bytes: &incoming.bytes[..done * unit], ..incoming };
        match *write {
            Write::RecvReduce { incoming_first, finish, .. } => {
                let target = program.target(bytes, finish);
                program.reducer().combine(target, operand(own, slices), incoming, incoming_first)?;
            }
            _ => program.reducer().convert(Target::Partial(bytes), Own::At(incoming)),
        }
        critical::charge(done * unit);
        Ok(done)
    }
}

impl DataPath for Workspace<'_> {
    #[inline(always)]
    fn send<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        slice: Slice,
        limit: usize,
        header: impl FnOnce() -> Header,
    ) -> Option<usize> {
        let ready = self.read(slice, limit);
        let segment = &ready[..channel.room(ready.len())?];
        channel.send(header(), segment);
        critical::charge(segment.len());
        Some(elements(segment.len(), slice.unit))
    }

    #[inline]
    fn lendable<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        slice: Slice,
        limit: usize,
    ) -> Option<&[u8]> {
        let payload = self.read(slice, limit.min(elements(MAX_LOAN_BYTES, slice.unit)));
        (payload.len() >= MIN_LOAN_BYTES && channel.can_lend(payload)).then_some(payload)
    }

    #[inline(always)]
    fn receive<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        WriteStep { program, write, slices }: WriteStep,
        Incoming { arrival, form, unit }: Incoming,
        limit: usize,
    ) -> Result<Option<usize>, OperatorPanic> {
        if let Write::Recv { .. } = write {
            let target = self.write(slices.target, limit.min(elements(arrival.remaining, unit)));
            let landed = if program.streams_into(slices) && channel.is_in_memory() {
                stream(target, &channel.payload()[..target.len()]);
                critical::charge(target.len());
                channel.consume(arrival, target.len()).then_some(target.len())
            } else {
                // A `bool` must not be left unchecked while the call waits.
                if program.dtype != DType::Bool
                    && let Some(placement) = channel.offer_target(target)
                {
                    channel.keep(placement);
                }
                channel.land(arrival, target, unit)
            };
            if program.dtype == DType::Bool {
                // A revoked loan lands nothing, and yet has been copied.
                let written = landed.unwrap_or(target.len());
                sanitize_bools(&mut target[..written]);
            }
            return Ok(landed.map(|bytes| elements(bytes, unit)));
        }

        let incoming = Operand { bytes: channel.payload(), form };
        let done = self.absorb(WriteStep { program, write, slices }, incoming, unit, limit)?;
        Ok(channel.consume(arrival, done * unit).then_some(done))
    }

    fn memory(&mut self) -> Option<Workspace<'_>> {
        Some(Workspace { buffers: self.buffers, scratch: self.scratch })
    }

    #[inline(never)]
    fn transform(&mut self, step: WriteStep, limit: usize) -> Result<usize, OperatorPanic> {
        let WriteStep { program, write, slices } = step;
        let limit = limit.min(elements(LOCAL_SEGMENT_BYTES, slices.operand.unit));
        let (source, bytes) = self.read_and_write(slices.operand, slices.target, limit);
        let done = elements(bytes.len(), slices.target.unit);
        critical::charge(bytes.len());
        match *write {
            Write::Copy { .. } if program.streams_into(slices) => {
                source.into_iter().for_each(|source| stream(bytes, source))
            }
            Write::Copy { .. } => source.into_iter().for_each(|source| copy(bytes, source)),
            Write::Premultiply { .. } if program.replicas > 1 => {
                program.reducer().convert(Target::Partial(bytes), operand(source, slices));
                fold_replicas(self, step, done)?;
            }
            Write::Premultiply { .. } => program.reducer().premultiply(bytes, source),
            Write::Finish { contributions, .. } => {
                program.reducer().convert(program.target(bytes, Some(contributions)), operand(source, slices))
            }
            _ => program.reducer().convert(Target::Partial(bytes), operand(source, slices)),
        }
        Ok(done)
    }
}

/// Reduces `len` elements of each further replica into the target. A tile is contiguous, so each replica has them
/// in one piece.
fn fold_replicas(workspace: &mut Workspace, step: WriteStep, len: usize) -> Result<(), OperatorPanic> {
    let WriteStep { program, slices, .. } = step;
    (1..program.replicas).try_for_each(|replica| {
        let slice = slices.operand.in_replica(replica * program.replica_bytes());
        let (source, bytes) = workspace.read_and_write(slice, slices.target, len);
        let incoming = Operand { bytes: source.unwrap_or_default(), form: Form::Element };
        critical::charge(incoming.bytes.len());
        program.reducer().combine(Target::Partial(bytes), Own::InTarget, incoming, false)
    })
}

#[inline]
fn operand<'a>(source: Option<&'a [u8]>, slices: &WriteSlices) -> Own<'a> {
    source.map_or(Own::InTarget, |bytes| Own::At(Operand { bytes, form: slices.operand.form() }))
}
