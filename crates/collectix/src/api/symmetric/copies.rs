//! The ranks' copies of a symmetric buffer in device memory: how they are made, and how long each lives.
//!
//! Device memory must not be freed while another process has it open. So each copy has a word of symmetric host
//! memory, in which those processes count themselves. The owner frees its copy once that count is zero.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, OnceLock, Weak};

use bytemuck::{Pod, Zeroable};
use collectix_core::operation::{Buffers, Staged, Stages, Staging, Step, Tiles};
use collectix_core::rma::{Change, Exposed, StagedAccess, StagedWindow, StridedSpan, Update, Window};
use collectix_device::runtime::IpcHandle;
use parking_lot::Mutex;

use super::allocation::{Allocation, BufferSpec};
use super::{Segment, Symmetric};
use crate::api::Group;
use crate::device::{Device, DeviceBuffer};
use crate::gpu::{DeviceCall, Extent, Extents, GpuContext, Stride};
use crate::runtime::Runtime;
use crate::runtime::job::Job;
use crate::runtime::worker::dispose_when;
use crate::{DType, Work};

/// This process's copies by their tokens, because a process cannot open its own IPC handles.
static IN_PROCESS: Mutex<Vec<(u64, Weak<DeviceBuffer<u8>>)>> = Mutex::new(Vec::new());

/// By rank, the other ranks' copies that this rank's device can reach.
type PeerCopies = Vec<Option<DeviceBuffer<u8>>>;

pub(super) struct DeviceCopies {
    pub own: Arc<OwnCopy>,
    /// Each rank's count of the processes that have its copy open.
    pub importers: Symmetric<u64>,
    peers: PeerCopies,
    registration: WindowRegistration,
}

/// This rank's copy.
pub(super) struct OwnCopy {
    /// Set by the worker, before any peer learns that the copy exists.
    buffer: OnceLock<Arc<DeviceBuffer<u8>>>,
    /// Stands in for `buffer` until then.
    empty: DeviceBuffer<u8>,
    importers: Arc<Segment>,
}

impl DeviceCopies {
    #[track_caller]
    pub fn allocate<R: 'static>(
        group: &Group,
        device: &Device,
        name: &str,
        (dtype, len): (DType, usize),
        finish: fn(Self) -> R,
    ) -> Work<R> {
        if let Err(error) = group.member.rank.check_process() {
            return Work::ready(Err(error));
        }
        let spec =
            BufferSpec { name, dtype, len, bytes: size_of::<u64>(), extra_bytes: size_of::<IpcInfo>() };
        let (host, runtime) = (group.begin_allocation(spec), Arc::clone(group.member.rank.runtime()));
        let empty = DeviceBuffer::zeroed(device, 0).expect("an empty buffer needs no device");
        let own = Arc::new(OwnCopy { buffer: OnceLock::new(), empty, importers: host.own().clone() });
        // The window is numbered now, in the order of the calls, so that every rank gives it the same number.
        let registration = WindowRegistration::new(group, Arc::clone(&own));

        let (copy, bytes) = (Arc::clone(&own), len.saturating_mul(dtype.size()));
        let phase = AllocationPhase::Allocating(Job::spawn(&runtime, move || copy.allocate(bytes)));
        let (call, allocation) =
            (host.call(), DeviceAllocation { host, own, runtime, phase, peers: Vec::new() });
        group.automatic().start(
            Ok(call),
            allocation,
            move |DeviceAllocation { host, own, peers, .. }, result| {
                Ok(finish(Self { own, importers: host.finish(result)?, peers, registration }))
            },
        )
    }

    /// The number by which peers name this buffer in their accesses.
    pub fn window(&self) -> u64 {
        self.registration.number
    }

    pub fn group(&self) -> &Group {
        self.importers.group()
    }

    /// A rank's copy, if this rank's device can reach it directly.
    pub fn reachable(&self, rank: usize) -> Option<&DeviceBuffer<u8>> {
        if rank == self.group().rank() { Some(self.own.buffer()) } else { self.peers.get(rank)?.as_ref() }
    }
}

impl Drop for DeviceCopies {
    fn drop(&mut self) {
        if self.group().member.rank.check_process().is_err() {
            // A forked child does not have the mapping that dropping the copy writes to.
            std::mem::forget(Arc::clone(&self.own));
        }
    }
}

/// The steps of [`Group::symmetric_on`]: those of a host allocation, with the worker's driver calls before and after.
struct DeviceAllocation {
    host: Allocation,
    own: Arc<OwnCopy>,
    runtime: Arc<dyn Runtime>,
    phase: AllocationPhase,
    peers: PeerCopies,
}

enum AllocationPhase {
    Allocating(Job<Result<IpcInfo, String>>),
    Exchanging,
    Importing(Job<PeerCopies>),
}

impl Stages for DeviceAllocation {
    fn step(&mut self) -> Step {
        const WAITING: Step = Step::Waiting { on_device: true };
        match &mut self.phase {
            AllocationPhase::Allocating(job) => {
                let Some(info) = job.try_take() else { return WAITING };
                self.host.set_extra(info.as_ref().map(bytemuck::bytes_of).map_err(String::clone));
                self.phase = AllocationPhase::Exchanging;
                self.host.step()
            }
            AllocationPhase::Exchanging => match self.host.step() {
                Step::Done => self.start_imports().map_or(Step::Done, |job| {
                    self.phase = AllocationPhase::Importing(job);
                    WAITING
                }),
                step => step,
            },
            AllocationPhase::Importing(job) => {
                let Some(peers) = job.try_take() else { return WAITING };
                self.peers = peers;
                Step::Done
            }
        }
    }
}

impl DeviceAllocation {
    /// Has the worker open the copies of the other ranks on this host, if there are any.
    fn start_imports(&self) -> Option<Job<PeerCopies>> {
        let own = Arc::clone(self.own.buffer.get()?);
        let peers = Vec::from_iter(self.host.mapped_peers().map(|peer| {
            peer.map(|(importers, extra)| {
                (Arc::clone(importers), bytemuck::pod_read_unaligned::<IpcInfo>(extra))
            })
        }));
        peers.iter().flatten().next()?;
        let open =
            move |peer: Option<(_, IpcInfo)>| peer.and_then(|(importers, info)| info.open(&own, importers));
        Some(Job::spawn(&self.runtime, || peers.into_iter().map(open).collect()))
    }
}

impl Buffers for DeviceAllocation {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.host.view(input_at, output_at)
    }
}

impl OwnCopy {
    pub fn buffer(&self) -> &DeviceBuffer<u8> {
        self.buffer.get().map_or(&self.empty, Arc::as_ref)
    }

    /// Allocates, zeroes and exports the copy. This waits for the device.
    fn allocate(&self, bytes: usize) -> Result<IpcInfo, String> {
        let buffer = DeviceBuffer::zeroed(self.empty.device(), bytes).map_err(|error| error.to_string())?;
        Ok(IpcInfo::export(self.buffer.get_or_init(|| Arc::new(buffer))))
    }
}

impl Drop for OwnCopy {
    fn drop(&mut self) {
        self.importers.mark_freed();
        let importers = Arc::clone(&self.importers);
        let is_unused = move || importers.load(0) == 0;
        if !is_unused() {
            dispose_when(is_unused, self.buffer.take());
        }
    }
}

/// What another rank of this host needs to open a copy.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IpcInfo {
    /// The copy's key in `IN_PROCESS`.
    token: u64,
    /// All zeros if the driver cannot share the copy.
    handle: IpcHandle,
}

impl IpcInfo {
    fn export(buffer: &Arc<DeviceBuffer<u8>>) -> Self {
        // Without a token no other rank can open the copy, and all reach it through the engine.
        let Ok(token) = getrandom::u64() else { return Self::zeroed() };
        let mut in_process = IN_PROCESS.lock();
        in_process.retain(|(_, buffer)| buffer.strong_count() > 0);
        in_process.push((token, Arc::downgrade(buffer)));
        drop(in_process);
        // SAFETY: the buffer is a whole allocation.
        Self { token, handle: unsafe { buffer.export() }.unwrap_or([0; _]) }
    }

    /// Opens the copy for the device of `own`. `importers` is the count that belongs to the copy.
    fn open(&self, own: &DeviceBuffer<u8>, importers: Arc<Segment>) -> Option<DeviceBuffer<u8>> {
        let guard = ImportGuard::new(importers)?;
        let in_process = IN_PROCESS
            .lock()
            .iter()
            .find(|(token, _)| *token == self.token)
            .map(|(_, buffer)| buffer.upgrade());
        // SAFETY: the ranks have agreed on the length, the guard keeps the memory allocated, and a symmetric buffer's
        // bytes are only ever copied.
        unsafe {
            match in_process {
                Some(buffer) => buffer?.seen_from(own.device()),
                None if self.handle == [0; _] => None,
                None => DeviceBuffer::import(own.device(), &self.handle, own.len(), guard),
            }
        }
    }
}

/// Counts this process among a copy's importers.
struct ImportGuard(Arc<Segment>);

impl ImportGuard {
    /// Returns `None` if the owner has dropped its copy. Both sides write before they read, so either the owner sees
    /// the count or this sees the owner's mark.
    fn new(importers: Arc<Segment>) -> Option<Self> {
        let guard = Self(importers);
        guard.add(1);
        fence(SeqCst);
        (!guard.0.is_freed()).then_some(guard)
    }

    fn add(&self, count: i64) {
        let change = Change::Add as u32;
        self.0.update(&Update { operand: count as u64, width: 8, change, ..Update::default() });
    }
}

impl Drop for ImportGuard {
    fn drop(&mut self) {
        self.add(-1);
    }
}

/// Lets peers reach this rank's copy through the engine, until it is dropped.
struct WindowRegistration {
    group: Group,
    number: u64,
}

impl WindowRegistration {
    fn new(group: &Group, copy: Arc<OwnCopy>) -> Self {
        let (member, number) = (&group.member, group.member.rma.lock().next_window());
        let window = Exposed::Staged(Arc::new(DeviceWindow { copy, gpu: member.rank.gpu().clone() }));
        member.rank.with_engine(|engine| {
            engine.expose(member.roster.id, number, Some(window));
            engine.serve(member.roster.id);
        });
        Self { group: group.clone(), number }
    }
}

impl Drop for WindowRegistration {
    fn drop(&mut self) {
        let member = &self.group.member;
        member.rank.with_engine(|engine| engine.expose(member.roster.id, self.number, None));
    }
}

struct DeviceWindow {
    copy: Arc<OwnCopy>,
    gpu: GpuContext,
}

impl StagedWindow for DeviceWindow {
    fn bytes(&self) -> usize {
        self.copy.buffer().len()
    }

    fn open(&self, span: &StridedSpan, is_read: bool) -> Box<dyn StagedAccess> {
        let mut extents = Extents::default();
        *(if is_read { &mut extents.input } else { &mut extents.output }) = locate(self.copy.buffer(), span);
        Box::new(PeerAccess { call: DeviceCall::for_peer(&self.gpu, extents), copy: Arc::clone(&self.copy) })
    }
}

/// A peer's put or get, which is staged through pinned memory.
struct PeerAccess {
    call: DeviceCall,
    copy: Arc<OwnCopy>,
}

impl Buffers for PeerAccess {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.call.tiles().expect("a peer's access is staged").view(input_at, output_at)
    }
}

impl Staging for PeerAccess {
    fn stage(&mut self, tiles: &dyn Tiles, done: usize) -> Result<Staged, String> {
        self.call.stage(None, tiles, done)
    }
}

impl Drop for PeerAccess {
    fn drop(&mut self) {
        self.call.release(Arc::clone(&self.copy));
    }
}

/// Where a span lies on the device. It must fit in `copy`.
pub(super) fn locate(copy: &DeviceBuffer<u8>, span: &StridedSpan) -> Vec<Extent> {
    let [at, block, step, len] = [span.at, span.block, span.stride, span.len].map(|number| number as usize);
    vec![Extent {
        bytes: 0..len,
        device: copy.device().clone(),
        address: copy.as_ptr().expose_provenance() + at,
        allocated: len,
        stride: (block < len && block < step).then_some(Stride { block, step }),
    }]
}
