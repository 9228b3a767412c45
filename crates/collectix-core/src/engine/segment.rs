//! The three things that can be done with a segment: send it, take it in from a link, or transform it
//! in memory. Each does as much as it can up to a limit, and returns how many elements that was.

use super::memory::{Site, Space, elements};
use super::planner::Program;
use super::wire::Port;
use crate::copy::{copy, stream};
use crate::dtype::DType;
use crate::dtype::sanitize_bools;
use crate::frame::{GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::plan::{Place, Region, Send, Write};
use crate::reduce::{Form, Operand, OperatorPanic, Own, Reducer, Target};
use crate::signature::Signature;

/// A local step works in pieces of this size, so that a send can trail it through the cache.
const LOCAL_SEGMENT_BYTES: usize = 64 << 10;

/// Where a write stands in memory. One with no operand has its target for both.
#[derive(Clone, Copy)]
pub(super) struct Sites {
    pub operand: Site,
    pub target: Site,
}

/// A frame that fits the step that is to take it.
pub(super) struct Incoming<'a> {
    pub arrival: &'a Arrival,
    form: Form,
    pub unit: usize,
}

impl Program {
    #[inline(always)]
    pub fn sites(&self, write: &Write, round: usize, offset: usize) -> Sites {
        let target = self.geometry.site(write.target(), round, offset);
        let operand = write.operand().filter(|&operand| operand != write.target());
        Sites {
            operand: operand.map_or(target, |operand| self.geometry.site(operand, round, offset)),
            target,
        }
    }

    /// The signature in the frames that carry a region.
    #[inline]
    pub fn signature_for(&self, region: &Region) -> Signature {
        let mut signature = self.signature;
        if self.has_private_lengths {
            let origin = |chunk| self.geometry.rounds.origin(chunk) as u64;
            signature.count = origin(region.chunks.end) - origin(region.chunks.start);
        }
        signature
    }

    #[inline]
    pub fn header(&self, group: GroupId, seq: u32, send: &Send, site: Site) -> Header {
        let flags = if site.form() == Form::Partial { Header::PARTIAL } else { 0 };
        Header {
            step: send.to.step,
            flags,
            ..Header::new(Kind::Data, group, seq, self.signature_for(&send.from))
        }
    }

    /// Checks that a frame of the right call is of this step, is whole elements in a form that the step
    /// takes, and is no more than it lacks.
    #[inline(always)]
    pub fn admit<'a>(
        &self,
        arrival: &'a Arrival,
        write: &Write,
        step: u16,
        lacking: usize,
    ) -> Option<Incoming<'a>> {
        let (form, unit) = match (arrival.header.flags & Header::PARTIAL, write) {
            (0, _) => (Form::Element, self.geometry.element_size),
            (_, Write::Recv { .. }) => return None,
            _ => (Form::Partial, self.geometry.partial_size),
        };
        let fits = arrival.remaining & (unit - 1) == 0 && elements(arrival.remaining, unit) <= lacking;
        (fits && arrival.header.step == step).then_some(Incoming { arrival, form, unit })
    }

    #[inline(always)]
    pub fn receive<L: Link + ?Sized>(
        &self,
        port: &mut Port<L>,
        space: &mut Space,
        (write, sites): (&Write, &Sites),
        Incoming { arrival, form, unit }: Incoming,
        limit: usize,
    ) -> Result<Option<usize>, OperatorPanic> {
        if let Write::Recv { .. } = write {
            let target = space.write(sites.target, limit.min(elements(arrival.remaining, unit)));
            let landed = if self.streams_into(sites) && port.is_in_memory() {
                stream(target, &port.payload()[..target.len()]);
                port.consume(arrival, target.len()).then_some(target.len())
            } else {
                port.land(arrival, target, unit)
            };
            if self.dtype == DType::Bool {
                sanitize_bools(&mut target[..landed.unwrap_or(0)]);
            }
            return Ok(landed.map(|bytes| elements(bytes, unit)));
        }

        let payload = port.payload();
        let (own, bytes) =
            space.read_and_write(sites.operand, sites.target, limit.min(elements(payload.len(), unit)));
        let done = elements(bytes.len(), sites.target.unit);
        let incoming = Operand { bytes: &payload[..done * unit], form };
        match *write {
            Write::RecvReduce { incoming_first, finish, .. } => {
                self.reducer().combine(
                    self.target(bytes, finish),
                    operand(own, sites),
                    incoming,
                    incoming_first,
                )?;
            }
            _ => self.reducer().convert(Target::Partial(bytes), Own::At(incoming)),
        }
        Ok(port.consume(arrival, done * unit).then_some(done))
    }

    #[inline(never)]
    pub fn transform(
        &self,
        space: &mut Space,
        write: &Write,
        sites: &Sites,
        limit: usize,
    ) -> Result<usize, OperatorPanic> {
        let limit = limit.min(elements(LOCAL_SEGMENT_BYTES, sites.operand.unit));
        let (source, bytes) = space.read_and_write(sites.operand, sites.target, limit);
        let done = elements(bytes.len(), sites.target.unit);
        match *write {
            Write::Copy { .. } if self.streams_into(sites) => {
                source.into_iter().for_each(|source| stream(bytes, source))
            }
            Write::Copy { .. } => source.into_iter().for_each(|source| copy(bytes, source)),
            Write::Premultiply { .. } if self.replicas > 1 => {
                self.reducer().convert(Target::Partial(bytes), operand(source, sites));
                self.fold_replicas(space, sites, done)?;
            }
            Write::Premultiply { .. } => self.reducer().premultiply(bytes, source),
            Write::Finish { contributions, .. } => {
                self.reducer().convert(self.target(bytes, Some(contributions)), operand(source, sites))
            }
            _ => self.reducer().convert(Target::Partial(bytes), operand(source, sites)),
        }
        Ok(done)
    }

    #[inline]
    fn streams_into(&self, sites: &Sites) -> bool {
        self.streams_output && sites.target.place == Place::Output
    }

    /// The length of each of a rank's replicas.
    pub fn replica_bytes(&self) -> usize {
        self.signature.count as usize * self.geometry.element_size
    }

    /// A tile is contiguous, so each replica has the `len` elements in one piece.
    fn fold_replicas(&self, space: &mut Space, sites: &Sites, len: usize) -> Result<(), OperatorPanic> {
        (1..self.replicas).try_for_each(|replica| {
            let site = sites.operand.in_replica(replica * self.replica_bytes());
            let (source, bytes) = space.read_and_write(site, sites.target, len);
            let incoming = Operand { bytes: source.unwrap_or_default(), form: Form::Element };
            self.reducer().combine(Target::Partial(bytes), Own::InTarget, incoming, false)
        })
    }

    #[inline]
    fn target<'a>(&self, bytes: &'a mut [u8], finish: Option<u32>) -> Target<'a> {
        match finish {
            Some(ranks) => Target::Finished { bytes, contributions: ranks * self.replicas as u32 },
            None => Target::Partial(bytes),
        }
    }

    #[inline]
    fn reducer(&self) -> &Reducer {
        self.reducer.as_ref().expect("a reducing collective has an operator")
    }
}

/// `header` makes the header once there is room.
#[inline(always)]
pub(super) fn send<L: Link + ?Sized>(
    port: &mut Port<L>,
    space: &mut Space,
    site: Site,
    limit: usize,
    header: impl FnOnce() -> Header,
) -> Option<usize> {
    let ready = space.read(site, limit);
    let segment = &ready[..port.room(ready.len())?];
    port.send(header(), segment);
    Some(elements(segment.len(), site.unit))
}

#[inline]
fn operand<'a>(source: Option<&'a [u8]>, sites: &Sites) -> Own<'a> {
    source.map_or(Own::InTarget, |bytes| Own::At(Operand { bytes, form: sites.operand.form() }))
}
