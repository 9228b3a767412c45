//! Works out all that follows from a call's arguments, once for each shape of call.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pipeline;
use super::workspace::{BufferLayout, Slice, WriteSlices};
use crate::algorithm::Collective::{AllGather, AllReduce, AllToAll, Barrier, ReduceScatter};
use crate::algorithm::{Algorithm, Collective, Problem};
use crate::call::{Call, Options};
use crate::codec::Codec;
use crate::cost;
use crate::dtype::DType;
use crate::frame::Header;
use crate::layout::Layout;
use crate::plan::{Arithmetic, LaneStep, Message, Schedule};
use crate::reduce::{OpKind, Reducer, Unsupported};
use crate::roster::Roster;
use crate::signature::Signature;

/// A cache that grows to this is emptied, so that ever-changing lengths cannot grow it further.
const CACHE_LIMIT: usize = 1024;

/// An output this long would not stay in the cache, and would push the links' memory out of it.
const UNCACHED_BYTES: usize = 8 << 20;

/// A call that lends ends with a wait for an acknowledgement, which costs more than copying a shorter call does.
const MIN_LENDING_BYTES: usize = 128 << 10;

/// A program takes the fast path if it has at most this many steps, each of at most this many bytes.
const INLINE_STEPS: usize = 32;
const INLINE_STEP_BYTES: usize = 16 << 10;

/// Why a call cannot be run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error(transparent)]
    Operator(#[from] Unsupported),
    #[error("the {forced} algorithm cannot run it{}; those that can are {}",
        if *.reproducible { " reproducibly" } else { "" },
        .suitable.iter().map(Algorithm::to_string).collect::<Vec<_>>().join(", "))]
    Algorithm { forced: Algorithm, reproducible: bool, suitable: Vec<Algorithm> },
    #[error("{0}; make this call on a group that is not compressed")]
    Codec(&'static str),
}

/// A call that is ready to run on any memory.
pub struct Program {
    /// With the algorithm filled in.
    pub signature: Signature,
    pub collective: Collective,
    pub dtype: DType,
    pub reducer: Option<Reducer>,
    pub codec: Option<Codec>,
    /// Only the two ends of each message know its length.
    pub has_private_lengths: bool,
    pub is_reproducible: bool,
    /// The call can end on no rank before all ranks have begun it.
    pub synchronises: bool,
    /// How many contributions each rank makes.
    pub replicas: usize,
    /// Copies into the output go past the cache.
    pub streams_output: bool,
    pub suits_pipeline: bool,
    /// Peers may read its payloads in place, if the memory and the schedule allow that.
    pub may_lend: bool,
    pub schedule: Arc<Schedule>,
    pub layout: BufferLayout,
    /// Present if the call can take the fast path.
    pub inline_steps: Option<Box<[InlineStep]>>,
}

/// A step of the fast path, which is done in one piece. Peers are world ranks.
pub enum InlineStep {
    Send { peer: usize, slice: Slice, header: Header },
    Receive { from: Message, slices: WriteSlices },
    Transform { slices: WriteSlices },
}

#[derive(Default)]
pub struct Planner {
    programs: FxHashMap<CallKey, Arc<Program>>,
    /// The last call. A loop makes the same call again and again, and finds it here without hashing.
    last: Option<(CallKey, Arc<Program>)>,
    /// Calls that differ only in length share a schedule.
    schedules: FxHashMap<ShapeKey, Arc<Schedule>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CallKey(Signature, usize, Collective, DType, Option<Algorithm>, [bool; 2]);

impl CallKey {
    /// `None` if the signature does not describe the whole call. It has only a hash of uneven lengths, and lacks
    /// an operator's factor or function.
    #[inline(always)]
    fn of(call: &Call, options: &Options) -> Option<Self> {
        let (&(Layout::Flat(len) | Layout::Even(len)), None) = (&call.layout, &call.parameterised_op) else {
            return None;
        };
        Some(Self(
            call.signature,
            len,
            call.collective,
            call.dtype,
            options.algorithm,
            [options.reproducible, call.is_part_in_place],
        ))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct ShapeKey(Collective, Algorithm, usize, Arithmetic, [bool; 3]);

impl Planner {
    /// The program of a call that has been planned before.
    #[inline(always)]
    pub fn recall(&mut self, call: &Call, options: &Options) -> Option<&Arc<Program>> {
        let key = CallKey::of(call, options)?;
        if self.last.as_ref().is_none_or(|(last, _)| *last != key) {
            self.last = Some((key, Arc::clone(self.programs.get(&key)?)));
        }
        self.last.as_ref().map(|(_, program)| program)
    }

    /// `on_new` is given each schedule when it is first made.
    #[inline]
    pub fn plan(
        &mut self,
        roster: &Roster,
        call: &Call,
        options: &Options,
        on_new: impl FnOnce(&Schedule),
    ) -> Result<Arc<Program>, Box<Refusal>> {
        if let Some(program) = self.recall(call, options) {
            return Ok(Arc::clone(program));
        }
        let mut program = self.plan_anew(roster, call, options, on_new)?;
        let Some(key) = CallKey::of(call, options) else { return Ok(Arc::new(program)) };
        program.inline_steps = if call.has_stages { None } else { inline_steps(&program, roster) };
        Ok(Arc::clone(make_room(&mut self.programs).entry(key).or_insert(Arc::new(program))))
    }

    #[inline(never)]
    fn plan_anew(
        &mut self,
        roster: &Roster,
        call: &Call,
        &Options { algorithm, reproducible, .. }: &Options,
        on_new: impl FnOnce(&Schedule),
    ) -> Result<Program, Box<Refusal>> {
        let (replicas, codec) = (usize::from(call.replicas), call.codec());
        codec.map_or(Ok(()), |_| check_compressible(call, reproducible))?;
        let reducer = call
            .op()
            .map(|op| Reducer::new(call.dtype, op, roster.size() * replicas))
            .transpose()
            .map_err(Refusal::from)?;
        let arithmetic = reducer.map_or_else(Arithmetic::default, |reducer| Arithmetic {
            widened: reducer.is_widened(),
            // The premultiplying step is also where a rank's replicas are folded together.
            premultiplied: reducer.premultiplies() || replicas > 1,
            compressed: codec.is_some(),
        });
        let (collective, root, uneven) =
            (call.collective, call.root(), matches!(call.layout, Layout::Uneven(_)));
        let (topology, is_part_in_place) = (&*roster.topology, call.is_part_in_place);
        let problem =
            Problem { collective, topology, root, arithmetic, uneven, reproducible, is_part_in_place };
        let algorithm = match algorithm {
            None => {
                cost::choose(&problem, shared_length(call, roster.size()).saturating_mul(call.dtype.size()))
            }
            Some(forced) if problem.algorithms().any(|algorithm| algorithm == forced) => forced,
            Some(forced) => {
                return Err(Refusal::Algorithm {
                    forced,
                    reproducible,
                    suitable: problem.algorithms().collect(),
                }
                .into());
            }
        };
        let key = ShapeKey(collective, algorithm, root, arithmetic, [uneven, reproducible, is_part_in_place]);
        let schedule = make_room(&mut self.schedules).entry(key).or_insert_with(|| {
            let schedule = problem.plan(algorithm, roster.rank);
            on_new(&schedule);
            Arc::new(schedule)
        });
        let partial_size = reducer.map_or(call.dtype.size(), |reducer| reducer.partial_size());
        let layout =
            BufferLayout::new(call, partial_size, schedule, roster.topology.round_bytes() / replicas);
        let output = &schedule.buffers.output;
        let output_len = match call.layout {
            Layout::Flat(len) => len,
            _ => layout.rounds.origin(output.end) - layout.rounds.origin(output.start),
        };
        let leaves_ring = topology.is_reordered()
            && problem.follows_ring(algorithm)
                != Problem { reproducible: false, ..problem }.follows_ring(algorithm);
        Ok(Program {
            signature: match call.signature.algorithm {
                Signature::VOTE => call.signature,
                _ if leaves_ring => {
                    Signature { algorithm: algorithm as u8 | Signature::IN_RANK_ORDER, ..call.signature }
                }
                _ => Signature { algorithm: algorithm as u8, ..call.signature },
            },
            collective,
            dtype: call.dtype,
            reducer,
            codec,
            has_private_lengths: call.has_private_lengths(),
            is_reproducible: reproducible,
            synchronises: matches!(collective, AllGather | AllReduce | AllToAll | Barrier | ReduceScatter),
            replicas,
            streams_output: output_len >= UNCACHED_BYTES / call.dtype.size() && !schedule.reads_output(),
            suits_pipeline: codec.is_none() && pipeline::suits(schedule, &layout, call.bytes(roster.size())),
            // A user's operator must not see memory that a failed peer may have begun to change.
            may_lend: call.bytes(roster.size()) >= MIN_LENDING_BYTES
                && call.signature.op != OpKind::Custom as u8,
            layout,
            schedule: Arc::clone(schedule),
            inline_steps: None,
        })
    }
}

fn check_compressible(call: &Call, is_reproducible: bool) -> Result<(), Refusal> {
    Err(Refusal::Codec(match (call.dtype, call.signature.op_kind()) {
        _ if is_reproducible => {
            "a codec's rounding depends on the length and the links, so it is not reproducible"
        }
        (DType::F16 | DType::BF16 | DType::F32 | DType::F64, op) => match op {
            Some(OpKind::Sum | OpKind::Avg | OpKind::PreMulSum) => return Ok(()),
            _ => "only a sum or an average can be compressed",
        },
        _ => "only f16, bf16, f32 and f64 can be compressed",
    }))
}

/// Lays out a program for the fast path, if it is short and each region is contiguous.
fn inline_steps(program: &Program, roster: &Roster) -> Option<Box<[InlineStep]>> {
    let (sends, writes, layout) = (&program.schedule.sends, &program.schedule.writes, &program.layout);
    if sends.len() + writes.len() > INLINE_STEPS || !layout.rounds.is_contiguous() || program.codec.is_some()
    {
        return None;
    }
    let is_short = |slice: &Slice| slice.len * slice.unit <= INLINE_STEP_BYTES;
    let lay_out = |step| match step {
        LaneStep::Send(index) => {
            let (send, _) = &sends[index];
            let slice = Some(layout.slice(&send.from, 0, 0)).filter(is_short)?;
            let header = program.header(roster.id, 0, send, slice);
            Some(InlineStep::Send { peer: roster.peer(send.to.peer), slice, header })
        }
        LaneStep::Write(index) => {
            let (write, _) = &writes[index];
            let slices = Some(program.slices(write, 0, 0)).filter(|slices| is_short(&slices.target))?;
            Some(match write.message() {
                Some(from) => {
                    InlineStep::Receive { from: Message { peer: roster.peer(from.peer), ..from }, slices }
                }
                None => InlineStep::Transform { slices },
            })
        }
    };
    program.schedule.in_sequence().map(lay_out).collect()
}

/// The length of the vector, so far as all ranks know it.
fn shared_length(call: &Call, ranks: usize) -> usize {
    if call.has_private_lengths() { 0 } else { call.layout.elements(ranks) }
}

fn make_room<K, V>(cache: &mut FxHashMap<K, V>) -> &mut FxHashMap<K, V> {
    if cache.len() >= CACHE_LIMIT {
        cache.clear();
    }
    cache
}
