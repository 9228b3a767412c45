//! The ranks' copies of a symmetric buffer in device memory, and how long each lives.
//!
//! Memory may not be freed while another process has it open. So each copy has a word of symmetric host memory, in
//! which those processes count themselves, and its owner frees it once that is zero.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use collectix_core::operation::{Buffers, Staged, Staging, Tiles};
use collectix_core::rma::{Change, Exposed, StagedAccess, StagedWindow, StridedSpan, Update, Window};
use collectix_device::runtime::IpcHandle;
use parking_lot::Mutex;

use super::allocation::Wish;
use super::{Segment, Symmetric};
use crate::api::Group;
use crate::device::{Device, DeviceBuffer};
use crate::gpu::staging::{Extent, Extents, Stager};
use crate::runtime::worker::{dispose, dispose_when};
use crate::{DType, Work};

/// This process's copies by their tokens, since a process cannot open its own handles.
static LOCAL: Mutex<Vec<(u64, Weak<DeviceBuffer<u8>>)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Annex {
    token: u64,
    /// Zeros if there is none.
    handle: IpcHandle,
}

pub(super) struct Copies {
    pub own: Arc<Own>,
    pub importers: Symmetric<u64>,
    /// By rank, the others' that this device reaches.
    others: Vec<Option<DeviceBuffer<u8>>>,
    exposure: Exposure,
}

/// This rank's copy. It may be dropped under the rank's lock.
pub(super) struct Own {
    buffer: Arc<DeviceBuffer<u8>>,
    importers: Arc<Segment>,
}

impl Copies {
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
        let buffer = DeviceBuffer::zeroed(device, len.saturating_mul(dtype.size())).map(Arc::new);
        let annex = buffer.as_ref().map_or(Annex::zeroed(), Annex::of);
        let lack = buffer.as_ref().err().map(ToString::to_string);
        let allocation = group.begin_allocation(Wish {
            name,
            dtype,
            len,
            bytes: 8,
            annex: bytemuck::bytes_of(&annex),
            lack,
        });
        let own = buffer.ok().map(|buffer| Arc::new(Own { buffer, importers: allocation.own().clone() }));
        // Even with no memory, or this rank's later numbers would differ from the others'.
        let (member, number) = (&group.member, group.member.ledger.lock().next_window());
        let exposure = own.clone().map(|own| Exposure::new(group, number, own));
        member.rank.with_engine(|engine| engine.serve(member.roster.id));
        allocation.start(move |importers: Symmetric<u64>, annexes| {
            let (own, exposure) = own.zip(exposure).expect("every rank has its memory");
            let Symmetric { shared, .. } = &importers;
            let open = |(rank, annex): (usize, &[u8])| {
                let segment = shared.segments[rank].as_ref().filter(|_| rank != shared.group.rank())?;
                bytemuck::pod_read_unaligned::<Annex>(annex).open(&own.buffer, segment)
            };
            let others = annexes.enumerate().map(open).collect();
            finish(Self { own, importers, others, exposure })
        })
    }

    pub fn window(&self) -> u64 {
        self.exposure.number
    }

    pub fn group(&self) -> &Group {
        self.importers.group()
    }

    pub fn within_reach(&self, rank: usize) -> Option<&DeviceBuffer<u8>> {
        if rank == self.group().rank() { Some(&self.own.buffer) } else { self.others.get(rank)?.as_ref() }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let others = std::mem::take(&mut self.others);
        match self.group().member.rank.check_process() {
            Ok(()) => dispose(others),
            // A forked child has neither the device nor the mappings.
            Err(_) => std::mem::forget((others, self.own.clone())),
        }
    }
}

impl Own {
    pub fn buffer(&self) -> &DeviceBuffer<u8> {
        &self.buffer
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        self.importers.mark_freed();
        let importers = self.importers.clone();
        dispose_when(move || importers.load(0) == 0, self.buffer.clone());
    }
}

impl Annex {
    fn of(buffer: &Arc<DeviceBuffer<u8>>) -> Self {
        // With no token, a copy is out of every other rank's reach.
        let Ok(token) = getrandom::u64() else { return Self::zeroed() };
        let mut local = LOCAL.lock();
        local.retain(|(_, buffer)| buffer.strong_count() > 0);
        local.push((token, Arc::downgrade(buffer)));
        drop(local);
        // SAFETY: it was allocated whole.
        Self { token, handle: unsafe { buffer.export() }.unwrap_or([0; _]) }
    }

    fn open(&self, own: &DeviceBuffer<u8>, importers: &Arc<Segment>) -> Option<DeviceBuffer<u8>> {
        let lease = Lease::take(importers)?;
        let local =
            LOCAL.lock().iter().find(|(token, _)| *token == self.token).map(|(_, buffer)| buffer.upgrade());
        // SAFETY: the ranks have agreed on the length, the lease keeps the memory allocated, and a symmetric buffer's
        // bytes are only ever copied.
        unsafe {
            match local {
                Some(buffer) => buffer?.seen_from(own.device()),
                None if self.handle == [0; _] => None,
                None => DeviceBuffer::import(own.device(), &self.handle, own.len(), lease),
            }
        }
    }
}

/// Counts this process among a copy's importers.
struct Lease(Arc<Segment>);

impl Lease {
    /// Either the owner sees the count, or this sees that it has let go.
    fn take(importers: &Arc<Segment>) -> Option<Self> {
        let lease = Self(importers.clone());
        lease.add(1);
        fence(SeqCst);
        (!importers.is_freed()).then_some(lease)
    }

    fn add(&self, count: i64) {
        self.0.update(&Update {
            operand: count as u64,
            width: 8,
            change: Change::Add as u32,
            ..Update::default()
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.add(-1);
    }
}

/// Lets peers reach this rank's copy through the engine.
struct Exposure {
    group: Group,
    number: u64,
}

impl Exposure {
    fn new(group: &Group, number: u64, own: Arc<Own>) -> Self {
        let member = &group.member;
        let window = Exposed::Staged(Arc::new(Served(own, member.rank.server())));
        member.rank.with_engine(|engine| engine.expose(member.roster.id, number, Some(window)));
        Self { group: group.clone(), number }
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        let member = &self.group.member;
        member.rank.with_engine(|engine| engine.expose(member.roster.id, self.number, None));
    }
}

struct Served<F>(Arc<Own>, F);

impl<F: Fn(Extents) -> Box<Stager> + Send + Sync> StagedWindow for Served<F> {
    fn bytes(&self) -> usize {
        self.0.buffer.len()
    }

    fn open(&self, span: &StridedSpan, is_read: bool) -> Box<dyn StagedAccess> {
        let mut extents = Extents::default();
        *(if is_read { &mut extents.input } else { &mut extents.output }) = blocks(&self.0.buffer, span);
        Box::new(Visit(self.1(extents), self.0.clone()))
    }
}

/// A peer's access, on its way through pinned memory.
struct Visit(Box<Stager>, Arc<Own>);

impl Buffers for Visit {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.0.view(input_at, output_at)
    }
}

impl Staging for Visit {
    fn stage(&mut self, tiles: &dyn Tiles, done: usize) -> Result<Staged, String> {
        self.0.stage(None, tiles, done)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if !self.0.desk().cancel() {
            self.0.desk().adopt(self.1.clone());
        }
    }
}

/// Where a span that fits lies in a copy. An empty one has an empty extent.
pub(super) fn blocks(copy: &DeviceBuffer<u8>, span: &StridedSpan) -> Vec<Extent> {
    let extent = |at: usize, bytes: std::ops::Range<usize>| Extent {
        device: copy.device().clone(),
        address: copy.as_ptr().expose_provenance() + at,
        allocated: bytes.len(),
        bytes,
    };
    let mut extents = Vec::new();
    span.for_each_block(|at, bytes| extents.push(extent(at, bytes)));
    if extents.is_empty() { vec![extent(0, 0..0)] } else { extents }
}
