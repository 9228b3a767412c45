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
use collectix_core::link::MIN_LOAN_BYTES;
use collectix_core::operation::{Buffers, Stages, Step};
use collectix_core::rma::Exposed;
use collectix_core::signature::Method;
use serde::{Deserialize, Serialize};

use super::{Segment, Shared, Symmetric};
use crate::api::Group;
use crate::buffer::lendable::LendableMemory;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::host::{self, MemoryName};
use crate::runtime::job::Job;
use crate::{DType, Element, Work, codec};

const OFFER_BYTES: usize = 32;

/// What a rank says of its memory in the first exchange.
#[derive(Serialize, Deserialize)]
enum MemoryOffer {
    Shared(MemoryName),
    Private,
    NoMemory,
}

/// What a rank says in the second exchange.
const HAS_MAPPED_SOME: u8 = 0;
const HAS_MAPPED_ALL: u8 = 1;
const HAS_LOST_REACH: u8 = 2;

/// The buffer that a rank asks for.
pub(super) struct BufferSpec<'a> {
    /// The ranks compare the name, the type and the length.
    pub name: &'a str,
    pub dtype: DType,
    pub len: usize,
    pub bytes: usize,
    /// How many bytes [`Allocation::set_extra`] will add for every other rank to read.
    pub extra_bytes: usize,
}

pub(super) struct Allocation {
    stage: Stage,
    shared: Shared,
    call: Call,
    extent: usize,
    /// Keeps this rank's memory open to the others, unless it is lendable and so stays open anyway.
    _handle: Option<host::MemoryHandle>,
    /// Why this rank has no memory, if a reason is known.
    failure_reason: Option<String>,
    /// The input and the output of the exchange that is running.
    own: Vec<u8>,
    all: Vec<u8>,
    /// Every rank's offer, each followed by its extra. It is filled by the first exchange.
    offers: Vec<u8>,
}

enum Stage {
    Start,
    ExchangingOffers,
    /// The worker opens the memory of these ranks. One that it cannot open has no segment.
    Mapping(Job<Vec<(usize, Option<Segment>)>>),
    ExchangingReports,
}

impl Group {
    /// Makes a [`Symmetric`] buffer of `len` zeros on every member. This is a collective.
    ///
    /// The ranks must agree on the type, the length and the name. The name catches those that make two
    /// buffers of one size in different orders.
    #[doc = cancel_safety!(subgroup)]
    #[track_caller]
    pub fn symmetric<T: Element + Pod>(&self, name: &str, len: usize) -> Work<Symmetric<T>> {
        if let Err(error) = self.member.rank.check_process() {
            return Work::ready(Err(error));
        }
        let spec = BufferSpec {
            name,
            dtype: T::DTYPE,
            len,
            bytes: len.saturating_mul(size_of::<T>()),
            extra_bytes: 0,
        };
        let allocation = self.begin_allocation(spec);
        self.automatic().start(Ok(allocation.call()), allocation, Allocation::finish)
    }

    pub(super) fn begin_allocation(
        &self,
        BufferSpec { name, dtype, len, bytes, extra_bytes }: BufferSpec,
    ) -> Allocation {
        let extent = Segment::extent(bytes).ok();
        let may_share = extent.filter(|_| !self.neighbours().is_empty());
        let lendable =
            may_share.filter(|_| bytes >= MIN_LOAN_BYTES).and_then(|it| LendableMemory::new(it).ok());
        let share = |extent| {
            let (name, handle) = match &lendable {
                Some(memory) => (memory.name(), None),
                None => host::create_memory(extent).map(|(_, name, handle)| (name, Some(handle))).ok()?,
            };
            let segment = Segment::mapped(host::open_memory(&name, extent).ok()?);
            Some((segment, MemoryOffer::Shared(name), handle))
        };
        // A rank that has no memory still takes part, so that every rank gets the error.
        let room = extent.unwrap_or_else(|| Segment::extent(0).expect("a header is small"));
        let offer = if extent.is_some() { MemoryOffer::Private } else { MemoryOffer::NoMemory };
        let shared = may_share.and_then(share);
        let lendable = lendable.filter(|_| shared.is_some()).map(Arc::new);
        let (segment, offer, _handle) = shared.unwrap_or_else(|| (Segment::private(room), offer, None));

        let (member, segment) = (&self.member, Arc::new(segment));
        let number = member.rma.lock().next_window();
        // The buffer is exposed now, because a peer may finish and access it before this rank has taken its result.
        let has_remote_peers = self.neighbours().len() + 1 < self.size();
        member.rank.with_engine(|engine| {
            engine.expose(member.roster.id, number, Some(Exposed::Host(segment.clone())));
            if has_remote_peers {
                engine.serve(member.roster.id);
            }
        });
        let mut segments = vec![None; self.size()];
        segments[self.rank()] = Some(segment);
        let shared = Shared {
            group: self.automatic(),
            name: name.into(),
            number,
            segments,
            lendable,
            is_all_mapped: false,
        };

        let mut own = codec::encode(&offer);
        own.resize(OFFER_BYTES + extra_bytes, 0);
        let call =
            Call::new(AllGather, DType::U8, Layout::Even(own.len())).named(Method::Symmetric).with_stages();
        let call = call
            .describing(dtype, None, len)
            .agreeing_on(name.bytes().map(u64::from).chain([extra_bytes as u64]));
        Allocation {
            stage: Stage::Start,
            shared,
            call,
            extent: room,
            _handle,
            failure_reason: None,
            all: vec![0; own.len() * self.size()],
            own,
            offers: Vec::new(),
        }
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

    /// Sets this rank's extra, or the reason why it has no memory. This must come before the first step.
    pub fn set_extra(&mut self, extra: Result<&[u8], String>) {
        match extra {
            Ok(extra) => self.own[OFFER_BYTES..].copy_from_slice(extra),
            Err(why) => {
                let offer = codec::encode(&MemoryOffer::NoMemory);
                self.own[..offer.len()].copy_from_slice(&offer);
                self.failure_reason = Some(why);
            }
        }
    }

    /// After the last step: by rank, the segment and the extra of each other rank whose memory is mapped here.
    pub fn mapped_peers(&self) -> impl Iterator<Item = Option<(&Arc<Segment>, &[u8])>> {
        let offers = self.offers.chunks(self.offers.len() / self.all.len()).enumerate();
        offers.map(|(rank, offer)| {
            let segment = self.shared.segments[rank].as_ref().filter(|_| rank != self.shared.group.rank())?;
            Some((segment, &offer[OFFER_BYTES..]))
        })
    }

    pub fn finish<T>(self, result: Result<Success>) -> Result<Symmetric<T>> {
        let Self { mut shared, call, failure_reason, all, offers, .. } = self;
        result?;
        let (member, offers) = (&shared.group.member, offers.chunks(offers.len() / all.len()));
        let lacking =
            offers.enumerate().filter(|(_, offer)| matches!(decode(offer), Some(MemoryOffer::NoMemory)));
        let lacking: Vec<_> = lacking.map(|(rank, _)| member.roster.peer(rank)).collect();
        if !lacking.is_empty() {
            let detail = failure_reason.map(|why| format!(" ({why})")).unwrap_or_default();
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

fn decode(mut offer: &[u8]) -> Option<MemoryOffer> {
    codec::decode(&mut offer).ok()
}

impl Buffers for Allocation {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.own[input_at.unwrap_or(0)..], &mut self.all[output_at.unwrap_or(0)..])
    }
}

impl Allocation {
    fn start_mapping(&self) -> Job<Vec<(usize, Option<Segment>)>> {
        let (group, extent) = (&self.shared.group, self.extent);
        let has_memory = !matches!(decode(&self.own), Some(MemoryOffer::NoMemory));
        let is_mapped = &group.member.rma.lock().is_mapped;
        let name_of = |rank: usize| match decode(&self.offers[rank * self.own.len()..]) {
            Some(MemoryOffer::NoMemory) => None,
            Some(MemoryOffer::Shared(name)) if is_mapped.get(&rank) != Some(&false) => {
                Some((rank, Some(name)))
            }
            _ => Some((rank, None)),
        };
        let names: Vec<_> =
            group.neighbours().into_iter().filter(|_| has_memory).filter_map(name_of).collect();
        if names.is_empty() {
            return Job::ready(Vec::new());
        }
        let open =
            move |name: Option<MemoryName>| host::open_memory(&name?, extent).ok().map(Segment::mapped);
        Job::spawn(group.member.rank.runtime(), move || {
            names.into_iter().map(|(rank, name)| (rank, open(name))).collect()
        })
    }

    /// Keeps the segments that have been mapped, and returns what to report of them.
    fn adopt(&mut self, mapped: Vec<(usize, Option<Segment>)>) -> u8 {
        let (mut rma, mut has_lost_reach) = (self.shared.group.member.rma.lock(), false);
        for (rank, segment) in mapped {
            has_lost_reach |= *rma.is_mapped.entry(rank).or_insert(segment.is_some()) != segment.is_some();
            self.shared.segments[rank] = segment.map(Arc::new);
        }
        match self.shared.segments.iter().all(Option::is_some) {
            true => HAS_MAPPED_ALL,
            false if has_lost_reach => HAS_LOST_REACH,
            false => HAS_MAPPED_SOME,
        }
    }
}

impl Stages for Allocation {
    fn step(&mut self) -> Step {
        match &mut self.stage {
            Stage::Start => {
                self.stage = Stage::ExchangingOffers;
                Step::Begin
            }
            Stage::ExchangingOffers => {
                self.offers = std::mem::take(&mut self.all);
                self.stage = Stage::Mapping(self.start_mapping());
                self.step()
            }
            Stage::Mapping(job) => {
                let Some(mapped) = job.try_take() else { return Step::Waiting { on_device: false } };
                (self.own, self.all) = (vec![self.adopt(mapped)], vec![0; self.shared.group.size()]);
                self.stage = Stage::ExchangingReports;
                Step::Run(Call::new(AllGather, DType::U8, Layout::Even(1)).named(Method::Symmetric))
            }
            Stage::ExchangingReports => Step::Done,
        }
    }
}
