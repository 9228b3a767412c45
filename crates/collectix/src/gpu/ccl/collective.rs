//! One collective's steps through the vendor's library: making the group's communicator if it has none, and the launch.
//!
//! A rank whose buffers are all on the communicator's device launches the call on them. Any other rank *joins* the call
//! if some rank has launched it: it stages the whole call as one tile, and launches on that pinned memory.

use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;
use collectix_core::algorithm::Collective::AllGather;
use collectix_core::call::{Call, Vendor};
use collectix_core::layout::Layout;
use collectix_core::operation::{Buffers, OffloadStep, Tile, Tiles};
use collectix_core::plain::{Footprint, Plain};
use collectix_core::roster::Roster;
use collectix_device::ccl::{CclKind, CclOperation};
use collectix_device::{Device, Event};

use super::communicator::{CommInfo, Describe, Open, find_conflict};
use super::kernel::Kernel;
use crate::DType;
use crate::gpu::launcher::{Launch, Launcher};
use crate::gpu::order::Turn;
use crate::gpu::staging::Stager;
use crate::gpu::tracker::DeviceTracker;
use crate::gpu::{Extents, GroupCall, GroupDevices};

pub(crate) struct CclCollective {
    devices: GroupDevices,
    roster: Arc<Roster>,
    tracker: Arc<DeviceTracker>,
    operation: CclOperation,
    whole: WholeCall,
    is_required: bool,
    /// Present if all the buffers are on one device.
    direct: Option<Direct>,
    phase: Phase,
}

struct Direct {
    kind: CclKind,
    device: Device,
    /// Taken by the launch.
    kernel: Option<Kernel>,
    after: Vec<Arc<Event>>,
}

enum Phase {
    Unlaunched,
    /// The launcher is filling in this member's information.
    Describing(Arc<OnceLock<Option<CommInfo>>>),
    Exchanging {
        own: CommInfo,
        all: Vec<CommInfo>,
    },
    Launched,
    /// The library has been given the call's bounce buffer.
    Joined,
}

/// All of a call's bytes as one tile.
struct WholeCall {
    footprint: Footprint,
    dtype: DType,
}

impl CclCollective {
    /// Returns `None` unless the library may come to run this call. `device` has all of its buffers, if any does.
    pub(in crate::gpu) fn new(
        &GroupCall { options, roster, devices, .. }: &GroupCall,
        plain: &Plain,
        device: Option<(&Device, &Stager)>,
        tracker: &Arc<DeviceTracker>,
    ) -> Option<Box<Self>> {
        let is_required = options.vendor == Vendor::Required;
        let is_wanted = is_required || options.vendor == Vendor::Auto && roster.size() > 1;
        let needs_our_arithmetic = plain.is_compressed || options.reproducible && plain.op.is_some();
        if !is_wanted || options.algorithm.is_some() || needs_our_arithmetic {
            return None;
        }
        let (operation, footprint) = (CclOperation::new(plain)?, plain.footprint());
        let direct = device.and_then(|(device, stager)| {
            let kind =
                CclKind::of(device).filter(|kind| is_required || kind.is_available() != Some(false))?;
            let kernel = Some(Kernel::on_device(operation.clone(), &stager.extents, footprint));
            Some(Direct { kind, device: device.clone(), kernel, after: stager.wait_events.clone() })
        });
        direct.iter().for_each(|direct| devices.expect_communicator(&direct.device));
        if CclKind::of(&devices.communicator_device()?)?.is_available() == Some(false) && direct.is_none() {
            return None;
        }
        let (devices, roster, tracker) = (devices.clone(), Arc::clone(roster), Arc::clone(tracker));
        let whole = WholeCall { footprint, dtype: plain.dtype };
        let this = Self {
            devices,
            roster,
            tracker,
            operation,
            whole,
            is_required,
            direct,
            phase: Phase::Unlaunched,
        };
        if let Some(kind) = this.direct.as_ref().map(|direct| direct.kind).filter(|_| this.is_loading()) {
            let runtime = Arc::clone(&this.tracker.gpu.runtime);
            this.tracker.gpu.runtime.spawn_blocking(Box::new(move || {
                let _ = kind.library();
                runtime.wake_scheduler();
            }));
        }
        Some(Box::new(this))
    }

    /// The device on which the call needs a turn.
    pub fn device(&self) -> Option<Device> {
        self.devices.communicator_device()
    }

    /// Whether it is still unknown if there is a library. The call must send no frame until then, so that the group's
    /// choice does not depend on timing.
    pub fn is_loading(&self) -> bool {
        self.direct.as_ref().is_some_and(|direct| direct.kind.is_available().is_none())
    }

    /// Does what [`Offload::is_in_reach`](collectix_core::operation::Offload::is_in_reach) describes.
    pub fn is_in_reach(&self) -> Result<Option<bool>, String> {
        let Some(Direct { kind, device, .. }) = &self.direct else { return Ok(Some(false)) };
        match (self.devices.communicator(), kind.is_available()) {
            (Some(communicator), _) => Ok(Some(communicator.device() == device)),
            (None, Some(false)) if self.is_required => {
                kind.library().map(|_| None).map_err(|why| why.to_string())
            }
            (None, is_available) => Ok(is_available),
        }
    }

    pub fn is_launched(&self) -> bool {
        matches!(self.phase, Phase::Launched)
    }

    /// Launches the call on its own buffers, if they are on the communicator's device. Returns whether it is launched.
    pub(in crate::gpu) fn launch(&mut self, turn: Option<&Arc<Turn>>) -> bool {
        if let (Some(direct), Some(communicator), Some(turn)) =
            (&mut self.direct, self.devices.communicator(), turn)
            && let Some(kernel) = direct.kernel.take_if(|_| *communicator.device() == direct.device)
        {
            let launch =
                Launch { turn: Arc::clone(turn), after: std::mem::take(&mut direct.after), ends_call: true };
            communicator.send(&self.tracker, Some(launch), kernel);
            self.phase = Phase::Launched;
        }
        self.is_launched()
    }

    /// Takes the next step towards the group's communicator, or returns it once it is being opened.
    pub(in crate::gpu) fn open(&mut self) -> Result<Result<Launcher, OffloadStep>, String> {
        if let Some(communicator) = self.devices.communicator() {
            return Ok(Ok(communicator));
        }
        let Direct { kind, device, .. } = self.direct.as_ref().expect("this rank voted that it could");
        let (launcher, rank) = (self.devices.launcher(device), self.roster.rank);
        Ok(Err(match &self.phase {
            Phase::Describing(_) if !self.tracker.is_idle()? => OffloadStep::Working,
            Phase::Describing(info) => {
                let own = info.get().copied().flatten().expect("the library was loaded before the vote");
                self.phase = Phase::Exchanging { own, all: vec![CommInfo::zeroed(); self.roster.size()] };
                OffloadStep::Exchange(Call::new(AllGather, DType::U8, Layout::Even(size_of::<CommInfo>())))
            }
            Phase::Exchanging { all, .. } => match find_conflict(all, |rank| self.roster.peer(rank)) {
                Some(why) if self.is_required => {
                    return Err(format!("the vendor's library is required, but {why}"));
                }
                Some(_) => {
                    self.devices.decline_communicator();
                    OffloadStep::Declined
                }
                None => {
                    launcher.send(&self.tracker, None, Open::new(*kind, all, rank));
                    self.devices.set_communicator(launcher.clone());
                    return Ok(Ok(launcher));
                }
            },
            _ => {
                let info = Arc::default();
                launcher.send(
                    &self.tracker,
                    None,
                    Describe { kind: *kind, is_first: rank == 0, info: Arc::clone(&info) },
                );
                self.phase = Phase::Describing(info);
                OffloadStep::Working
            }
        }))
    }

    /// Carries on a call that other ranks have launched, through pinned memory. `host` has the buffers that are not on a
    /// device.
    pub(in crate::gpu) fn join(
        &mut self,
        communicator: &Launcher,
        turn: Option<&Arc<Turn>>,
        stager: &mut Option<Stager>,
        host: Option<&mut dyn Buffers>,
    ) -> Result<OffloadStep, String> {
        let new = || Stager::new(Extents::default(), communicator.device().clone(), &self.tracker);
        let (stager, has_joined) = (stager.get_or_insert_with(new), matches!(self.phase, Phase::Joined));
        let staged = stager.stage(host, &self.whole, usize::from(has_joined))?;
        if let Some(bounce) = (staged.ready > 0 && !has_joined).then(|| stager.lend_first_tile()).flatten() {
            let kernel = Kernel::on_host(self.operation.clone(), bounce, self.whole.footprint.input);
            let launch =
                turn.map(|turn| Launch { turn: Arc::clone(turn), after: Vec::new(), ends_call: false });
            communicator.send(&self.tracker, launch, kernel);
            self.phase = Phase::Joined;
        }
        Ok(match (staged.is_complete, staged.moved) {
            (true, _) => OffloadStep::Done,
            (false, true) => OffloadStep::Copied,
            (false, false) if self.tracker.has_started() && !self.tracker.is_idle()? => OffloadStep::Running,
            (false, false) => OffloadStep::Working,
        })
    }

    /// Aborts the group's communicator, because the group has failed.
    pub fn abort(&self) {
        self.devices.communicator().iter().for_each(Launcher::abort);
    }
}

impl Buffers for CclCollective {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let Phase::Exchanging { own, all } = &mut self.phase else { return (&[], &mut []) };
        (
            &bytemuck::bytes_of(own)[input_at.unwrap_or(0)..],
            &mut bytemuck::cast_slice_mut(all)[output_at.unwrap_or(0)..],
        )
    }
}

impl Tiles for WholeCall {
    fn count(&self) -> usize {
        1
    }

    fn tile(&self, _: usize) -> Tile {
        let Footprint { input, output, reads_output, writes_output } = self.footprint;
        let [input, output] = [input, output].map(|len| Vec::from_iter((len > 0).then_some(0..len)));
        Tile {
            input,
            output,
            reads_output,
            writes_output,
            is_replicated: false,
            holds_bools: self.dtype == DType::Bool,
        }
    }
}
