//! Making a symmetric buffer, in two stages: the ranks exchange the names of their memory, and then whether
//! each could map all the others'.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::Call;
use collectix_core::engine::Memory;
use collectix_core::layout::Layout;
use collectix_core::signature::Method;
use serde::{Deserialize, Serialize};

use super::{Segment, Shared, Symmetric};
use crate::error::{Error, ErrorKind};
use crate::group::Group;
use crate::group::memory::Cargo;
use crate::platform::host::{self, MemoryName};
use crate::staging::Extents;
use crate::{DType, Element, Work, codec};

const CARD_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
enum Card {
    Shared(MemoryName),
    Private,
    NoMemory,
}

struct Allocation {
    shared: Shared,
    extent: usize,
    /// Keeps this rank's memory open to the others.
    _name: Option<host::NamedMemory>,
    own: Vec<u8>,
    all: Vec<u8>,
    /// Known from the second stage on.
    lacking: Option<Vec<usize>>,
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
        let call = self.draft(AllGather).named(Method::Symmetric).call(DType::U8, Layout::Even(CARD_BYTES));
        let call = call.map(|call| {
            call.describing(T::DTYPE, None, len).agreeing_on(name.bytes().map(u64::from)).with_stages()
        });
        let allocation = Allocation::new(self, name, len.saturating_mul(size_of::<T>()));
        self.automatic().start(
            call,
            allocation,
            move |Allocation { mut shared, all, lacking, .. }, result| {
                result?;
                if let Some(ranks @ [first, ..]) = lacking.as_deref() {
                    let why = format!("symmetric: rank {first} has no memory for {len} × {}", T::DTYPE);
                    return Err(Error::new(ErrorKind::System, why).blaming(ranks.to_vec()));
                }
                shared.is_all_mapped = all.iter().all(|&has_mapped_all| has_mapped_all == 1);
                if !shared.is_all_mapped {
                    let member = &shared.group.member;
                    member.rank.with_engine(|engine| engine.serve(member.roster.id));
                }
                Ok(Symmetric { shared: Arc::new(shared), element: PhantomData })
            },
        )
    }

    /// The other members that may be able to map this one's memory.
    fn neighbours(&self) -> Vec<usize> {
        let topology = &self.member.roster.topology;
        let mut ranks = topology.hosts()[topology.host_of(self.rank())].clone();
        ranks.retain(|&rank| rank != self.rank() && self.member.rank.host().can_share_memory());
        ranks
    }
}

impl Allocation {
    fn new(group: &Group, name: &str, bytes: usize) -> Self {
        let extent = Segment::extent(bytes).ok();
        let share = |extent| {
            let memory = host::create_memory(extent).ok()?;
            Some((Segment::mapped(host::open_memory(&memory.name(), extent).ok()?), memory))
        };
        // One that has no memory still takes part, so that all get the error.
        let room = extent.unwrap_or_else(|| Segment::extent(0).expect("a heading is small"));
        let (segment, card, _name) = match extent.filter(|_| !group.neighbours().is_empty()).and_then(share) {
            Some((segment, memory)) => (segment, Card::Shared(memory.name()), Some(memory)),
            None => (Segment::private(room), extent.map_or(Card::NoMemory, |_| Card::Private), None),
        };

        let (member, segment) = (&group.member, Arc::new(segment));
        let number = member.ledger.lock().next_window();
        // Now, because a peer may be done, and access it, before this rank has collected the result.
        member.rank.with_engine(|engine| engine.expose(member.roster.id, number, Some(segment.clone())));
        let mut segments = vec![None; group.size()];
        segments[group.rank()] = Some(segment);

        let mut own = codec::encode(&card);
        own.resize(CARD_BYTES, 0);
        let shared =
            Shared { group: group.automatic(), name: name.into(), number, segments, is_all_mapped: false };
        Self { shared, extent: room, _name, own, all: vec![0; CARD_BYTES * group.size()], lacking: None }
    }
}

impl Memory for Allocation {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.own[input_at.unwrap_or(0)..], &mut self.all[output_at.unwrap_or(0)..])
    }

    fn next_stage(&mut self) -> Option<Call> {
        if self.lacking.is_some() {
            return None;
        }
        let Shared { group, segments, .. } = &mut self.shared;
        let card = |rank: usize| codec::decode(&mut &self.all[rank * CARD_BYTES..][..CARD_BYTES]);
        for rank in group.neighbours() {
            if let Ok(Card::Shared(name)) = card(rank) {
                segments[rank] =
                    host::open_memory(&name, self.extent).ok().map(|map| Arc::new(Segment::mapped(map)));
            }
        }
        let lacking = (0..group.size()).filter(|&rank| matches!(card(rank), Ok(Card::NoMemory)));
        self.lacking = Some(lacking.filter_map(|rank| group.world_rank(rank)).collect());
        (self.own, self.all) = (vec![segments.iter().all(Option::is_some).into()], vec![0; group.size()]);
        Some(Call::new(AllGather, DType::U8, Layout::Even(1)).named(Method::Symmetric))
    }
}

impl Cargo for Allocation {
    fn extents(&mut self) -> Extents {
        Extents::default()
    }
}
