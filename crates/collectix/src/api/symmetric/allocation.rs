//! Making a symmetric buffer, in two stages: the ranks exchange the names of their memory, and then whether
//! each could map all the others'.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::Call;
use collectix_core::engine::Success;
use collectix_core::fault::name_ranks;
use collectix_core::layout::Layout;
use collectix_core::operation::Buffers;
use collectix_core::rma::Exposed;
use collectix_core::signature::Method;
use serde::{Deserialize, Serialize};

use super::{Segment, Shared, Symmetric};
use crate::api::Group;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::host::{self, MemoryName};
use crate::progress::OwnedBuffers;
use crate::{DType, Element, Work, codec};
use collectix_core::operation::{self, Step};

const CARD_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
enum Card {
    Shared(MemoryName),
    Private,
    NoMemory,
}

/// What a rank says in the second stage.
const HAS_MAPPED_SOME: u8 = 0;
const HAS_MAPPED_ALL: u8 = 1;
const HAS_LOST_REACH: u8 = 2;

/// What a rank asks for.
pub(super) struct Wish<'a> {
    /// These three are what the ranks compare.
    pub name: &'a str,
    pub dtype: DType,
    pub len: usize,
    pub bytes: usize,
    /// How many bytes [`Allocation::set_annex`] will add for every other rank to read.
    pub annex_bytes: usize,
}

pub(super) struct Allocation {
    has_begun: bool,
    shared: Shared,
    call: Call,
    extent: usize,
    /// Keeps this rank's memory open to the others.
    _name: Option<host::NamedMemory>,
    lack: Option<String>,
    own: Vec<u8>,
    all: Vec<u8>,
    /// Each with its annex, from the second stage on.
    cards: Vec<u8>,
}

impl Group {
    /// Makes a [`Symmetric`] buffer of `len` zeros on every member. This is a collective.
    ///
    /// The ranks must agree on the type, the length and the name. The name catches those that make two
    /// buffers of one size in different orders.
    #[track_caller]
    pub fn symmetric<T: Element + Pod>(&self, name: &str, len: usize) -> Work<Symmetric<T>> {
        if let Err(error) = self.member.rank.check_process() {
            return Work::ready(Err(error));
        }
        let wish =
            Wish { name, dtype: T::DTYPE, len, bytes: len.saturating_mul(size_of::<T>()), annex_bytes: 0 };
        let allocation = self.begin_allocation(wish);
        self.automatic().start(Ok(allocation.call()), allocation, Allocation::finish)
    }

    pub(super) fn begin_allocation(&self, Wish { name, dtype, len, bytes, annex_bytes }: Wish) -> Allocation {
        let extent = Segment::extent(bytes).ok();
        let share = |extent| {
            let memory = host::create_memory(extent).ok()?;
            Some((Segment::mapped(host::open_memory(&memory.name(), extent).ok()?), memory))
        };
        // One that has no memory still takes part, so that all get the error.
        let room = extent.unwrap_or_else(|| Segment::extent(0).expect("a heading is small"));
        let (segment, card, _name) = match extent.filter(|_| !self.neighbours().is_empty()).and_then(share) {
            Some((segment, memory)) => (segment, Card::Shared(memory.name()), Some(memory)),
            None => (Segment::private(room), extent.map_or(Card::NoMemory, |_| Card::Private), None),
        };

        let (member, segment) = (&self.member, Arc::new(segment));
        let number = member.ledger.lock().next_window();
        // Now, because a peer may be done, and access it, before this rank has collected the result.
        let has_strangers = self.neighbours().len() + 1 < self.size();
        member.rank.with_engine(|engine| {
            engine.expose(member.roster.id, number, Some(Exposed::Host(segment.clone())));
            if has_strangers {
                engine.serve(member.roster.id);
            }
        });
        let mut segments = vec![None; self.size()];
        segments[self.rank()] = Some(segment);
        let shared =
            Shared { group: self.automatic(), name: name.into(), number, segments, is_all_mapped: false };

        let mut own = codec::encode(&card);
        own.resize(CARD_BYTES + annex_bytes, 0);
        let call =
            Call::new(AllGather, DType::U8, Layout::Even(own.len())).named(Method::Symmetric).with_stages();
        let call = call
            .describing(dtype, None, len)
            .agreeing_on(name.bytes().map(u64::from).chain([annex_bytes as u64]));
        Allocation {
            has_begun: false,
            shared,
            call,
            extent: room,
            _name,
            lack: None,
            all: vec![0; own.len() * self.size()],
            own,
            cards: Vec::new(),
        }
    }

    /// The other members that may be able to map this one's memory.
    fn neighbours(&self) -> Vec<usize> {
        let topology = &self.member.roster.topology;
        let mut ranks = topology.hosts()[topology.host_of(self.rank())].clone();
        ranks.retain(|&rank| rank != self.rank() && self.member.rank.runtime().can_share_memory());
        ranks
    }
}

impl Allocation {
    pub fn own(&self) -> &Arc<Segment> {
        self.shared.own()
    }

    /// The call to submit.
    pub fn call(&self) -> Call {
        self.call.clone()
    }

    /// Sets this rank's annex, or the reason why it has no memory. This must come before the first step.
    pub fn set_annex(&mut self, annex: Result<&[u8], String>) {
        match annex {
            Ok(annex) => self.own[CARD_BYTES..].copy_from_slice(annex),
            Err(why) => {
                let card = codec::encode(&Card::NoMemory);
                self.own[..card.len()].copy_from_slice(&card);
                self.lack = Some(why);
            }
        }
    }

    /// After the last step: by rank, the segment and the annex of each other rank whose memory is mapped here.
    pub fn mapped_peers(&self) -> impl Iterator<Item = Option<(&Arc<Segment>, &[u8])>> {
        let cards = self.cards.chunks(self.cards.len() / self.all.len()).enumerate();
        cards.map(|(rank, card)| {
            let segment = self.shared.segments[rank].as_ref().filter(|_| rank != self.shared.group.rank())?;
            Some((segment, &card[CARD_BYTES..]))
        })
    }

    pub fn finish<T>(self, result: Result<Success>) -> Result<Symmetric<T>> {
        let Self { mut shared, call, lack, all, cards, .. } = self;
        result?;
        let (member, cards) = (&shared.group.member, cards.chunks(cards.len() / all.len()));
        let lacking = cards.enumerate().filter(|(_, card)| matches!(decode(card), Some(Card::NoMemory)));
        let lacking: Vec<_> = lacking.map(|(rank, _)| member.roster.peer(rank)).collect();
        if !lacking.is_empty() {
            let detail = lack.map(|why| format!(" ({why})")).unwrap_or_default();
            let why = format!("{}: {} had no memory for it{detail}", call.signature(), name_ranks(&lacking));
            return Err(Error::new(ErrorKind::System, why).blaming(lacking));
        }
        if let Some(rank) = all.iter().position(|&report| report == HAS_LOST_REACH) {
            let peer = member.roster.peer(rank);
            let why = format!(
                "{}: rank {peer} could not map every copy on its host, which may be out of file descriptors",
                call.signature()
            );
            return Err(Error::new(ErrorKind::System, why).blaming(vec![peer]));
        }
        shared.is_all_mapped = all.iter().all(|&report| report == HAS_MAPPED_ALL);
        if !shared.is_all_mapped {
            member.rank.with_engine(|engine| engine.serve(member.roster.id));
        }
        Ok(Symmetric { shared: Arc::new(shared), element: PhantomData })
    }
}

fn decode(mut card: &[u8]) -> Option<Card> {
    codec::decode(&mut card).ok()
}

impl Buffers for Allocation {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.own[input_at.unwrap_or(0)..], &mut self.all[output_at.unwrap_or(0)..])
    }
}

impl Allocation {
    fn next_stage(&mut self) -> Option<Call> {
        if !self.cards.is_empty() {
            return None;
        }
        self.cards = std::mem::take(&mut self.all);
        let Shared { group, segments, .. } = &mut self.shared;
        let has_memory = !matches!(decode(&self.own), Some(Card::NoMemory));
        let (mut ledger, mut has_lost_reach) = (group.member.ledger.lock(), false);
        for rank in group.neighbours().into_iter().filter(|_| has_memory) {
            segments[rank] = match decode(&self.cards[rank * self.own.len()..]) {
                Some(Card::NoMemory) => continue,
                Some(Card::Shared(name)) if ledger.is_mapped.get(&rank) != Some(&false) => {
                    host::open_memory(&name, self.extent).ok().map(|map| Arc::new(Segment::mapped(map)))
                }
                _ => None,
            };
            let is_mapped = segments[rank].is_some();
            has_lost_reach |= *ledger.is_mapped.entry(rank).or_insert(is_mapped) != is_mapped;
        }
        let report = match segments.iter().all(Option::is_some) {
            true => HAS_MAPPED_ALL,
            false if has_lost_reach => HAS_LOST_REACH,
            false => HAS_MAPPED_SOME,
        };
        (self.own, self.all) = (vec![report], vec![0; group.size()]);
        Some(Call::new(AllGather, DType::U8, Layout::Even(1)).named(Method::Symmetric))
    }
}

impl OwnedBuffers for Allocation {
    fn stages(&mut self) -> Option<&mut dyn operation::Stages> {
        Some(self)
    }
}

impl operation::Stages for Allocation {
    fn step(&mut self) -> Step {
        if std::mem::replace(&mut self.has_begun, true) {
            self.next_stage().map_or(Step::Done, Step::Run)
        } else {
            Step::Begin
        }
    }
}
