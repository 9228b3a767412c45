//! The steps of a compressed call that pass through its codec.
//!
//! Such a step moves a *batch* of whole blocks at a time, so the codec works on one batch while the link carries the
//! last. A link may cut a frame anywhere, so a block that has partly left or partly arrived waits here.

use bytemuck::{cast_slice, cast_slice_mut};

use super::planner::Program;
use super::segment::WriteStep;
use super::workspace::{Workspace, elements};
use crate::codec::{BLOCK, Codec};
use crate::critical;
use crate::dtype::DType;
use crate::frame::Header;
use crate::link::{Arrival, Link, filler};
use crate::mux::Channel;
use crate::plan::{Region, Write};
use crate::reduce::simd::{map, zip};
use crate::reduce::{Form, OpKind, Operand, Own, Target};

/// The values of a batch, and those of a *piece* of it, which stays in the first-level cache between two kernels.
const BATCH: usize = 32 << 10;
const PIECE: usize = 1 << 10;

/// Where a step stands in its region, and how many more elements the other lane allows it.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub program: &'a Program,
    pub region: &'a Region,
    pub round: usize,
    pub offset: usize,
    pub limit: usize,
    /// At most how many ranks' values are summed in what the step receives.
    pub terms: usize,
}

impl Span<'_> {
    fn codec(&self) -> Codec {
        self.program.codec.expect("only a compressed call has coded steps")
    }

    /// What finite values of a narrow type can add up to. If a rounding went past that, their average would overflow.
    fn greatest_sum(&self) -> Option<f32> {
        let greatest = match self.program.dtype {
            DType::F16 => half::f16::MAX.to_f32(),
            DType::BF16 => half::bf16::MAX.to_f32(),
            _ => return None,
        };
        let is_scaled = self.program.signature.op_kind() == Some(OpKind::PreMulSum);
        (!is_scaled).then_some(greatest * (self.terms * self.program.replicas) as f32)
    }

    fn lacking(&self) -> usize {
        self.program.layout.rounds.len(self.round, &self.region.chunks) - self.offset
    }

    /// The length of the next batch: whole blocks, or the rest of the step. `None` if no block is allowed yet.
    fn batch(&self) -> Option<usize> {
        let (lacking, most) = (self.lacking(), self.limit.min(BATCH));
        if lacking <= most { Some(lacking) } else { Some(most / BLOCK * BLOCK).filter(|&len| len > 0) }
    }

    /// Cuts the next `len` elements into pieces, and gives the length of each.
    fn pieces(self, len: usize) -> impl Iterator<Item = (Self, usize)> {
        (0..len)
            .step_by(PIECE)
            .map(move |at| (Self { offset: self.offset + at, ..self }, PIECE.min(len - at)))
    }
}

/// The methods are those of a [`DataPath`](super::segment::DataPath). A call that is only being timed has no `memory`.
#[derive(Default)]
pub struct Coder {
    /// The codes of the batch that is being sent, how many of them have yet to leave, and how many values they hold.
    outgoing: Vec<u8>,
    unsent: usize,
    outgoing_len: usize,
    /// The first `received` bytes are the beginning of a block.
    incoming: Vec<u8>,
    received: usize,
    piece: Piece,
}

impl Coder {
    #[inline(never)]
    pub fn send<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        mut memory: Option<Workspace>,
        span: Span,
        header: impl FnOnce() -> Header,
    ) -> Option<usize> {
        let codec = span.codec();
        if self.unsent == 0 {
            // An empty batch leaves nothing to remember. If it were encoded while it cannot leave, every pass would
            // count as progress, and the call would never time out.
            channel.room(0)?;
            self.outgoing_len = span.batch()?;
            self.unsent = codec.encoded_bytes(self.outgoing_len);
            if let Some(memory) = &mut memory {
                self.outgoing.resize(self.unsent, 0);
                let codes = self.outgoing.chunks_mut(codec.encoded_bytes(PIECE));
                for ((span, len), codes) in span.pieces(self.outgoing_len).zip(codes) {
                    codec.encode(codes, self.piece.load(memory, span, len));
                    self.piece.report_errors(memory, span, len, codes);
                }
            }
            channel.add_work(self.outgoing_len * span.program.layout.partial_size);
        }
        let room = channel.room(self.unsent)?;
        let payload = match memory {
            Some(_) => &self.outgoing[self.outgoing.len() - self.unsent..][..room],
            None => filler(room),
        };
        channel.send(header(), payload);
        self.unsent -= room;
        Some(if self.unsent == 0 { self.outgoing_len } else { 0 })
    }

    /// Whether a frame holds no more than its step lacks.
    pub fn has_room(&self, arrival: &Arrival, span: Span) -> bool {
        arrival.remaining + self.received <= span.codec().encoded_bytes(span.lacking())
    }

    #[inline(never)]
    pub fn receive<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        mut memory: Option<Workspace>,
        (write, span): (&Write, Span),
        arrival: &Arrival,
    ) -> Option<usize> {
        let (codec, batch, payload) = (span.codec(), span.batch()?, channel.payload());
        let taken = payload.len().min(codec.encoded_bytes(batch) - self.received);
        if memory.is_some() {
            self.incoming.truncate(self.received);
            self.incoming.extend_from_slice(&payload[..taken]);
        }
        channel.consume(arrival, taken).then_some(())?;

        let blocks = (self.received + taken) / codec.block_bytes();
        let (done, bytes) = (batch.min(blocks * BLOCK), blocks * codec.block_bytes());
        if let Some(memory) = &mut memory {
            let codes = self.incoming[..bytes].chunks(codec.encoded_bytes(PIECE));
            for ((span, len), codes) in span.pieces(done).zip(codes) {
                self.piece.store(memory, (write, span), len, codes);
            }
            self.incoming.drain(..bytes);
        }
        self.received = self.received + taken - bytes;
        channel.add_work(done * span.program.layout.partial_size);
        Some(done)
    }

    /// Does a batch of a [`Write::Round`].
    pub fn round(&mut self, memory: Option<Workspace>, (write, span): (&Write, Span)) -> Option<usize> {
        let (codec, batch) = (span.codec(), span.batch()?);
        if let Some(memory) = &mut { memory } {
            for (span, len) in span.pieces(batch) {
                self.incoming.resize(codec.encoded_bytes(len), 0);
                codec.encode(&mut self.incoming, self.piece.load(memory, span, len));
                self.piece.store(memory, (write, span), len, &self.incoming);
            }
        }
        Some(batch)
    }
}

/// Carries a piece between the call's memory, which may be scattered and of any float type, and the codec's `f32`.
#[derive(Default)]
struct Piece {
    values: Vec<f32>,
    /// The partial results of a call on `f64`.
    doubles: Vec<u8>,
}

impl Piece {
    /// Reads `len` elements as partial results, and pads them to whole blocks.
    fn load(&mut self, memory: &mut Workspace, span: Span, len: usize) -> &[f32] {
        let Span { program, region, round, offset, .. } = span;
        let unit = program.layout.partial_size;
        self.values.resize(len.next_multiple_of(BLOCK), 0.0);
        let (values, padding) = self.values.split_at_mut(len);
        padding.fill(0.0);
        let partials = match program.dtype {
            DType::F64 => resized(&mut self.doubles, len * unit),
            _ => cast_slice_mut(values),
        };
        let mut done = 0;
        while done < len {
            let slice = program.layout.slice(region, round, offset + done);
            let source = Operand { bytes: memory.read(slice, len - done), form: slice.form() };
            let count = progress(elements(source.bytes.len(), slice.unit));
            let target = Target::Partial(&mut partials[done * unit..][..count * unit]);
            program.reducer().convert(target, Own::At(source));
            done += count;
        }
        if program.dtype == DType::F64 {
            map(cast_slice_mut(values), &self.doubles, |value: f64| value as f32);
        }
        critical::charge(len * unit);
        &self.values
    }

    /// Tells a caller who asks what rounding has taken from the values that were loaded last.
    fn report_errors(&mut self, memory: &mut Workspace, span: Span, len: usize, codes: &[u8]) {
        let at = span.program.layout.rounds.extent(span.round, &span.region.chunks, span.offset).in_vector;
        let Some(errors) = memory.buffers.rounding_errors() else { return };
        let (mut rounded, bytes) = ([0.0; PIECE], len * size_of::<f32>());
        span.codec().decode(&mut rounded[..self.values.len()], codes);
        let error = |value: f32, rounded: f32| if value.is_finite() { value - rounded } else { 0.0 };
        let errors = &mut errors[at * size_of::<f32>()..][..bytes];
        zip(errors, cast_slice(&self.values[..len]), cast_slice(&rounded[..len]), error);
    }

    /// Decodes `len` elements, and does with them what `write` does with partial results from a peer.
    fn store(&mut self, memory: &mut Workspace, (write, span): (&Write, Span), len: usize, codes: &[u8]) {
        let Span { program, round, offset, .. } = span;
        let unit = program.layout.partial_size;
        self.values.resize(len.next_multiple_of(BLOCK), 0.0);
        span.codec().decode(&mut self.values, codes);
        if let Some(greatest) = span.greatest_sum() {
            let clamp = |value: f32| if value.is_finite() { value.clamp(-greatest, greatest) } else { value };
            self.values.iter_mut().for_each(|value| *value = clamp(*value));
        }
        let mut partials = cast_slice(&self.values[..len]);
        if program.dtype == DType::F64 {
            map(resized(&mut self.doubles, len * unit), partials, |value: f32| f64::from(value));
            partials = &self.doubles;
        }
        let mut done = 0;
        while done < len {
            let step = WriteStep { program, write, slices: &program.slices(write, round, offset + done) };
            let incoming = Operand { bytes: &partials[done * unit..], form: Form::Partial };
            let count = memory.absorb(step, incoming, unit, len - done);
            done += progress(count.unwrap_or_else(|_| unreachable!("only a user's operator can fail")));
        }
    }
}

fn resized(bytes: &mut Vec<u8>, len: usize) -> &mut [u8] {
    bytes.resize(len, 0);
    bytes
}

/// A user's buffer that shrinks during its call must not make the engine loop for ever.
fn progress(elements: usize) -> usize {
    assert!(elements > 0, "a buffer has become shorter during its call");
    elements
}
