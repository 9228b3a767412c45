//! A finished plan, split into the two lanes that the engine runs side by side.
//!
//! Each lane runs in order, so a step's dependencies come down to one position in the other lane.
//! Only sends and writes can conflict across lanes: a send reads, and only a write changes memory.

use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::{BufferMap, Chunks, Message, Place, PlanStep, Region, Send, Write};

/// How far the other lane must have come before a step may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependency {
    /// The step may run at once.
    None,
    /// The other lane's step of this index must be complete.
    After(usize),
    /// The other lane's step of this index covers the same chunks, so this one may follow it
    /// element by element. That is what pipelines a ring or a tree.
    Trailing(usize),
}

impl Dependency {
    /// How many steps of the other lane come first, counting one that is only trailed.
    pub fn steps(self) -> usize {
        match self {
            Self::None => 0,
            Self::After(step) | Self::Trailing(step) => step + 1,
        }
    }
}

/// A step, by its index in its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneStep {
    /// A step of the lane that reads.
    Send(usize),
    /// A step of the lane that writes.
    Write(usize),
}

/// One rank's plan, ready to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How the caller's buffers map onto the vector.
    pub buffers: BufferMap,
    /// The lane that reads.
    pub sends: Vec<(Send, Dependency)>,
    /// The lane that writes.
    pub writes: Vec<(Write, Dependency)>,
    /// Every rank that a step talks to, in ascending order.
    pub peers: Vec<usize>,
    /// Whether any step writes [`Place::Sums`].
    pub uses_sums: bool,
    /// Whether any step writes [`Place::Transit`].
    pub uses_transit: bool,
}

impl Schedule {
    /// Whether any step reads the caller's writable buffer.
    pub fn reads_output(&self) -> bool {
        let sent = self.sends.iter().map(|(send, _)| &send.from);
        let operands = self.writes.iter().filter_map(|(write, _)| write.operand());
        sent.chain(operands).any(|region| region.place == Place::Output)
    }

    /// If a send is half of an exchange, the index of the write that receives the other half.
    pub fn counterpart(&self, Send { to, .. }: &Send) -> Option<usize> {
        let mut receives = (0..self.writes.len()).filter(|&step| self.writes[step].0.message().is_some());
        receives.nth(to.exchange?.counterpart.into())
    }

    /// Both lanes as one sequence that satisfies every dependency. Each send comes as early as it may.
    pub fn in_sequence(&self) -> impl Iterator<Item = LaneStep> {
        let (mut sent, mut written) = (0, 0);
        std::iter::from_fn(move || {
            if self.sends.get(sent).is_some_and(|(_, dependency)| dependency.steps() <= written) {
                sent += 1;
                return Some(LaneStep::Send(sent - 1));
            }
            written += 1;
            (written <= self.writes.len()).then_some(LaneStep::Write(written - 1))
        })
    }

    /// Derives lanes and dependencies from steps in program order.
    pub fn new(buffers: BufferMap, steps: Vec<PlanStep>) -> Self {
        let (mut sends, mut writes) = (Vec::new(), Vec::new());
        let (mut reading, mut writing) = (Lane::default(), Lane::default());
        for step in steps {
            match step {
                PlanStep::Send(mut send) => {
                    reading.number(&mut send.to);
                    reading.touch(&send.from);
                    let dependency = writing.conflict_with(&send.from);
                    sends.push((send, dependency));
                }
                PlanStep::Write(mut write) => {
                    if let Some(message) = write.message_mut() {
                        writing.number(message);
                    }
                    writing.touch(write.target());
                    let dependency = reading.conflict_with(write.target());
                    writes.push((write, dependency));
                }
            }
        }
        let mut peers: Vec<usize> = reading.messages.keys().chain(writing.messages.keys()).copied().collect();
        peers.sort_unstable();
        peers.dedup();
        // Schedules are cached for as long as their group lasts.
        sends.shrink_to_fit();
        writes.shrink_to_fit();
        let uses = |place| writing.last_step.contains_key(&place);
        Self {
            buffers,
            sends,
            writes,
            peers,
            uses_sums: uses(Place::Sums),
            uses_transit: uses(Place::Transit),
        }
    }
}

/// What the steps of one lane have done so far.
#[derive(Default)]
struct Lane {
    /// The chunks of each step.
    steps: Vec<Chunks>,
    last_step: FxHashMap<Place, RangeMap<usize, usize>>,
    messages: FxHashMap<usize, u16>,
}

impl Lane {
    fn number(&mut self, message: &mut Message) {
        let count = self.messages.entry(message.peer).or_default();
        message.step = *count;
        *count = count.wrapping_add(1);
    }

    fn touch(&mut self, region: &Region) {
        self.last_step.entry(region.place).or_default().insert(region.chunks.clone(), self.steps.len());
        self.steps.push(region.chunks.clone());
    }

    fn conflict_with(&self, region: &Region) -> Dependency {
        let touched = self.last_step.get(&region.place);
        match touched.and_then(|steps| steps.overlapping(&region.chunks).map(|(_, &step)| step).max()) {
            None => Dependency::None,
            Some(step) if self.steps[step] == region.chunks => Dependency::Trailing(step),
            Some(step) => Dependency::After(step),
        }
    }
}
