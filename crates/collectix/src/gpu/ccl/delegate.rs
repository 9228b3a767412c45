//! One call's way through the vendor's library: the vote, the group's communicator if it has none yet, and the work.

use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::{Call, Options, Vendor};
use collectix_core::layout::Layout;
use collectix_core::operation::{Buffers, Offload, OffloadStep};
use collectix_core::roster::Roster;
use collectix_device::ccl::{Id, Kind, Operation};

use super::operator::{Instruction, Order};
use super::{Accord, Seat};
use crate::DType;
use crate::gpu::staging::{Desk, Duty, Extent, Stager};

/// What a member tells the others before they make a communicator.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    /// A hash of its host's name and its device's place there.
    pub device: u64,
    pub edition: [u32; 4],
    /// Only the first member's counts.
    pub id: Id,
}

/// What the library is asked for.
pub(crate) enum Commission {
    Run(Operation),
    /// A communicator for the group that a split makes.
    Split {
        color: i32,
        key: i32,
        child: Arc<Accord>,
    },
}

pub(crate) struct Delegate {
    accord: Arc<Accord>,
    roster: Arc<Roster>,
    desk: Arc<Desk>,
    is_required: bool,
    commission: Commission,
    /// Where it would run. A split runs wherever the group's communicator is.
    seat: Option<Seat>,
    /// Has the desk wait for the work that the call follows.
    gates: Option<Box<dyn FnOnce() + Send>>,
    stage: Stage,
}

enum Stage {
    Voting,
    Introducing(Arc<OnceLock<Card>>),
    Exchanging(Card, Vec<Card>),
    Opening,
    Working,
}

impl Delegate {
    /// For a call on device buffers, if this rank could leave it to the library.
    pub fn of_call(
        accord: impl FnOnce() -> Arc<Accord>,
        roster: &Arc<Roster>,
        (call, options): (&Call, &Options),
        stager: &Stager,
    ) -> Option<Box<Self>> {
        let is_required = options.vendor == Vendor::Required;
        let is_wanted = is_required || options.vendor == Vendor::Auto && roster.size() > 1;
        let plain = call.plain().filter(|plain| {
            is_wanted && options.algorithm.is_none() && !(options.reproducible && plain.op.is_some())
        })?;
        let (extents, desk) = (stager.extents(), stager.desk());
        let [device] = extents.devices().try_into().ok()?;
        let (input, output) = (|bytes| whole(&extents.input, bytes), |bytes| whole(&extents.output, bytes));
        let operation = Operation::new(plain, (roster.rank, roster.size()), input, output)?;
        let library = Kind::of(&device)?.library();
        let library = library.map_err(|why| is_required.then(|| desk.fail(why.to_string()))).ok()?;
        let mut delegate = Self::new(accord(), roster, Arc::clone(desk), Commission::Run(operation));
        delegate.is_required = is_required;
        delegate.seat = Some(Seat::new(library, device));
        delegate.gates = Some(Box::new(stager.gatekeeper()));
        Some(delegate)
    }

    pub fn new(
        accord: Arc<Accord>,
        roster: &Arc<Roster>,
        desk: Arc<Desk>,
        commission: Commission,
    ) -> Box<Self> {
        let (roster, stage) = (Arc::clone(roster), Stage::Voting);
        Box::new(Self {
            accord,
            roster,
            desk,
            is_required: false,
            commission,
            seat: None,
            gates: None,
            stage,
        })
    }

    /// The group has failed.
    pub fn abort(&self) {
        self.accord.end(Instruction::Abort);
    }

    fn instruct(&mut self, instruction: Instruction, next: Stage) -> OffloadStep {
        let seat = self.accord.seat().or_else(|| self.seat.clone()).expect("it has voted for");
        Order { seat, instruction, duty: Some(Duty::begin(&self.desk)) }.send();
        self.stage = next;
        OffloadStep::Working
    }

    fn work(&mut self) -> OffloadStep {
        let instruction = match &self.commission {
            Commission::Run(operation) => Instruction::Run(operation.clone()),
            &Commission::Split { color, key, ref child } => {
                let parent = self.accord.seat().expect("it has voted for");
                let seat = Seat::new(parent.library, parent.device);
                child.assign(seat.clone());
                Instruction::Split { color, key, child: seat.key }
            }
        };
        self.instruct(instruction, Stage::Working)
    }

    /// Why these members can have no communicator.
    fn obstacle(&self, cards: &[Card]) -> Option<String> {
        let name = |rank| format!("rank {}", self.roster.peer(rank));
        if let Some(rank) = cards.iter().position(|card| card.edition != cards[0].edition) {
            return Some(format!("{} and {} have different libraries", name(0), name(rank)));
        }
        let mut ranks = Vec::from_iter(0..cards.len());
        ranks.sort_by_key(|&rank| cards[rank].device);
        let pair = ranks.windows(2).find(|pair| cards[pair[0]].device == cards[pair[1]].device)?;
        Some(format!("{} and {} share a device", name(pair[0]), name(pair[1])))
    }
}

/// The address of the first so many bytes, if they lie together.
fn whole(extents: &[Extent], bytes: usize) -> Option<usize> {
    let first = extents.first()?;
    (first.bytes.start == 0 && first.bytes.end.min(first.allocated) >= bytes).then_some(first.address)
}

impl Offload for Delegate {
    fn vote(&mut self) -> Result<Option<bool>, String> {
        let is_able = match (self.accord.seat(), &self.seat) {
            (Some(open), Some(wanted)) => open.device == wanted.device,
            (open, wanted) => open.is_some() || wanted.is_some(),
        };
        self.gates.take().into_iter().for_each(|await_gates| await_gates());
        Ok(self.desk.is_clear()?.then_some(is_able))
    }

    fn proceed(&mut self) -> Result<OffloadStep, String> {
        if !self.desk.is_clear()? {
            return Ok(OffloadStep::Working);
        }
        let (rank, size) = (self.roster.rank, self.roster.size());
        Ok(match &self.stage {
            Stage::Voting if self.accord.has_communicator() => self.work(),
            Stage::Voting => {
                let card = Arc::new(OnceLock::new());
                self.instruct(
                    Instruction::Introduce { card: card.clone(), is_first: rank == 0 },
                    Stage::Introducing(card),
                )
            }
            Stage::Introducing(card) => {
                self.stage =
                    Stage::Exchanging(*card.get().expect("it has ended"), vec![Card::zeroed(); size]);
                OffloadStep::Exchange(Call::new(AllGather, DType::U8, Layout::Even(size_of::<Card>())))
            }
            Stage::Exchanging(_, cards) => match self.obstacle(cards) {
                Some(why) if self.is_required => {
                    return Err(format!("the vendor's library is required, but {why}"));
                }
                Some(_) => OffloadStep::Declined,
                None => {
                    let id = cards[0].id;
                    self.accord.assign(self.seat.clone().expect("a split needs a communicator"));
                    self.instruct(Instruction::Open { id, rank, size }, Stage::Opening)
                }
            },
            Stage::Opening => self.work(),
            Stage::Working if matches!(self.commission, Commission::Run(_)) => OffloadStep::Done,
            Stage::Working => OffloadStep::Assisted,
        })
    }
}

impl Buffers for Delegate {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let Stage::Exchanging(own, all) = &mut self.stage else { return (&[], &mut []) };
        (
            &bytemuck::bytes_of(own)[input_at.unwrap_or(0)..],
            &mut bytemuck::cast_slice_mut(all)[output_at.unwrap_or(0)..],
        )
    }
}
