//! One call's steps through the vendor's library: the vote, making the group's communicator if it has none, and the
//! work itself.

use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::{Call, Vendor};
use collectix_core::layout::Layout;
use collectix_core::operation::{Buffers, Offload, OffloadStep};
use collectix_core::roster::Roster;
use collectix_device::Event;
use collectix_device::ccl::{CclKind, CclOperation, CommUniqueId};

use super::{CommCommand, CommHandle, CommId, CommRequest, CommSplit};
use crate::DType;
use crate::gpu::staging::{CopyRequest, Stager};
use crate::gpu::tracker::{DeviceTracker, InFlightGuard};
use crate::gpu::{Extent, GroupCall};

/// What each member tells the others before they make a communicator.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CommInfo {
    /// A hash of the host's name and the device's bus address.
    pub device: u64,
    /// The library's vendor and version.
    pub fingerprint: [u32; 4],
    /// The communicator's unique id. Only the first member's is used.
    pub id: CommUniqueId,
}

pub(in crate::gpu) struct CclCall {
    comm: CommHandle,
    roster: Arc<Roster>,
    tracker: Arc<DeviceTracker>,
    work: CclWork,
    /// The events that mark the user's work, until the Stream actor has been asked to wait for them.
    wait_events: Vec<Arc<Event>>,
    phase: CclPhase,
}

enum CclWork {
    /// A collective. `new_comm` is what it runs on if the group has no communicator yet.
    Run {
        operation: CclOperation,
        new_comm: CommId,
        is_required: bool,
    },
    Split(CommSplit),
}

enum CclPhase {
    Voting,
    /// The Stream actor is filling in this member's information.
    Describing(Arc<OnceLock<CommInfo>>),
    Exchanging {
        own: CommInfo,
        all: Vec<CommInfo>,
    },
    Opening,
    Working,
}

impl CclCall {
    /// Returns `None` unless the library has this collective, and the options allow it to run it.
    pub fn run(collective: GroupCall, stager: &Stager, tracker: &Arc<DeviceTracker>) -> Option<Self> {
        let (GroupCall { call, options, roster, .. }, extents) = (&collective, &stager.extents);
        let is_required = options.vendor == Vendor::Required;
        let is_wanted = is_required || options.vendor == Vendor::Auto && roster.size() > 1;
        let plain = call.plain().filter(|plain| {
            is_wanted && options.algorithm.is_none() && !(options.reproducible && plain.op.is_some())
        })?;
        let [device] = extents.devices().try_into().ok()?;
        let (input, output) = (|len| address(&extents.input, len), |len| address(&extents.output, len));
        let operation = CclOperation::new(plain, (roster.rank, roster.size()), input, output)?;
        let new_comm = CommId::new(CclKind::of(&device)?, device);
        let needs_load = new_comm.kind.is_available().is_none_or(|is_available| is_required && !is_available);

        let work = CclWork::Run { operation, new_comm: new_comm.clone(), is_required };
        let this = Self { wait_events: stager.wait_events.clone(), ..Self::new(collective, work, tracker) };
        if needs_load {
            // The call's first tile and its vote both wait for later requests to the same actor. So the call sends no
            // frame until it is known whether there is a library, and the group's choice does not depend on timing.
            this.send(new_comm, CommCommand::Load { is_required });
        }
        Some(this)
    }

    pub fn split(collective: GroupCall, split: CommSplit, tracker: &Arc<DeviceTracker>) -> Self {
        Self::new(collective, CclWork::Split(split), tracker)
    }

    fn new(GroupCall { roster, comm, .. }: GroupCall, work: CclWork, tracker: &Arc<DeviceTracker>) -> Self {
        Self {
            comm: comm.clone(),
            roster: Arc::clone(roster),
            tracker: Arc::clone(tracker),
            work,
            wait_events: Vec::new(),
            phase: CclPhase::Voting,
        }
    }

    /// Whether loading the library has failed.
    pub fn lacks_library(&self) -> bool {
        self.new_comm().is_some_and(|id| id.kind.is_available() == Some(false))
    }

    /// Aborts the group's communicator, because the group has failed.
    pub fn abort(&self) {
        self.comm.abort();
    }

    fn new_comm(&self) -> Option<&CommId> {
        if let CclWork::Run { new_comm, .. } = &self.work { Some(new_comm) } else { None }
    }

    fn send(&self, id: CommId, command: CommCommand) {
        let guard = Some(InFlightGuard::new(&self.tracker));
        self.tracker.gpu.runtime.send_comm(CommRequest { id, command, guard });
    }

    /// Sends a command, and enters the phase that waits for it.
    fn enter(&mut self, phase: CclPhase, id: CommId, command: CommCommand) -> OffloadStep {
        self.send(id, command);
        self.phase = phase;
        OffloadStep::Working
    }

    fn start_work(&mut self, id: CommId) -> OffloadStep {
        let command = match &self.work {
            CclWork::Run { operation, .. } => CommCommand::Run(operation.clone()),
            &CclWork::Split(CommSplit { color, key, ref child }) => {
                let child_id = CommId::new(id.kind, id.device.clone());
                child.assign(child_id.clone(), &self.tracker.gpu.runtime);
                CommCommand::Split { color, key, child: child_id.key }
            }
        };
        self.enter(CclPhase::Working, id, command)
    }

    /// The reason why these members cannot form a communicator, if there is one.
    fn find_conflict(&self, members: &[CommInfo]) -> Option<String> {
        let name = |rank| format!("rank {}", self.roster.peer(rank));
        if let Some(rank) = members.iter().position(|member| member.fingerprint != members[0].fingerprint) {
            return Some(format!("{} and {} have different libraries", name(0), name(rank)));
        }
        let mut ranks = Vec::from_iter(0..members.len());
        ranks.sort_by_key(|&rank| members[rank].device);
        let pair = ranks.windows(2).find(|pair| members[pair[0]].device == members[pair[1]].device)?;
        Some(format!("{} and {} share a device", name(pair[0]), name(pair[1])))
    }
}

/// The device address of the first `len` bytes, if they are contiguous.
fn address(extents: &[Extent], len: usize) -> Option<usize> {
    let first = extents.first().filter(|first| first.stride.is_none())?;
    (first.bytes.start == 0 && first.bytes.end.min(first.allocated) >= len).then_some(first.address)
}

impl Offload for CclCall {
    fn vote(&mut self) -> Result<Option<bool>, String> {
        let (open, wanted) = (self.comm.id(), self.new_comm().cloned());
        if let Some(wanted) = wanted.as_ref().filter(|_| !self.wait_events.is_empty()) {
            CopyRequest::after(&self.tracker, &wanted.device, std::mem::take(&mut self.wait_events)).send();
        }
        if !self.tracker.is_idle()? {
            return Ok(None);
        }
        Ok(Some(match (open, wanted) {
            (Some(open), Some(wanted)) => open.device == wanted.device,
            (None, Some(_)) => !self.lacks_library(),
            (open, None) => open.is_some(),
        }))
    }

    fn proceed(&mut self) -> Result<OffloadStep, String> {
        if !self.tracker.is_idle()? {
            return Ok(OffloadStep::Working);
        }
        let (open, rank, size) = (self.comm.id(), self.roster.rank, self.roster.size());
        let id = open.clone().or_else(|| self.new_comm().cloned()).expect("this rank voted that it could");
        Ok(match &self.phase {
            CclPhase::Voting if open.is_none() => {
                let info = Arc::new(OnceLock::new());
                let command = CommCommand::Describe { info: Arc::clone(&info), is_first: rank == 0 };
                self.enter(CclPhase::Describing(info), id, command)
            }
            CclPhase::Describing(info) => {
                let own = *info.get().expect("the request has ended");
                self.phase = CclPhase::Exchanging { own, all: vec![CommInfo::zeroed(); size] };
                OffloadStep::Exchange(Call::new(AllGather, DType::U8, Layout::Even(size_of::<CommInfo>())))
            }
            CclPhase::Exchanging { all, .. } => match self.find_conflict(all) {
                Some(why) if matches!(self.work, CclWork::Run { is_required: true, .. }) => {
                    return Err(format!("the vendor's library is required, but {why}"));
                }
                Some(_) => OffloadStep::Declined,
                None => {
                    let command = CommCommand::Open { unique_id: all[0].id, rank, size };
                    self.comm.assign(id.clone(), &self.tracker.gpu.runtime);
                    self.enter(CclPhase::Opening, id, command)
                }
            },
            CclPhase::Voting | CclPhase::Opening => self.start_work(id),
            CclPhase::Working if matches!(self.work, CclWork::Run { .. }) => OffloadStep::Done,
            CclPhase::Working => OffloadStep::Assisted,
        })
    }
}

impl Buffers for CclCall {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let CclPhase::Exchanging { own, all } = &mut self.phase else { return (&[], &mut []) };
        (
            &bytemuck::bytes_of(own)[input_at.unwrap_or(0)..],
            &mut bytemuck::cast_slice_mut(all)[output_at.unwrap_or(0)..],
        )
    }
}
