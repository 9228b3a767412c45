//! What point-to-point and one-sided calls have in common: a pending transfer, and the count of those pending.

pub mod negotiation;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::negotiation::Negotiation;
use crate::call::Options;
use crate::critical;
use crate::dtype::{DType, sanitize_bools};
use crate::fault::Fault;
use crate::finished::{Finished, Success};
use crate::frame::{GroupId, Header, Kind};
use crate::leniency::Leniency;
use crate::link::{Arrival, Link, Placement, copy_units, filler};
use crate::mux::Channel;
use crate::operation::{Operation, Staging, Tile, Tiles};
use crate::recorder::Record;
use crate::signature::{Method, Signature};

/// A transfer in device memory is staged in tiles of this size.
const TILE_BYTES: usize = 1 << 20;

/// Finds a pending transfer again. The order of the fields is that of the matching queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId {
    pub(crate) group: GroupId,
    pub(crate) tag: u32,
    pub(crate) peer: Option<usize>,
    pub(crate) serial: u64,
    pub(crate) offer: Option<u32>,
}

/// A send, a receive, a one-sided access, a wait for a signal, or a watch for its group's failure. Its buffer is contiguous.
pub struct Transfer<O> {
    pub record: Record,
    /// Its place among all the transfers of this rank, in the order in which they were called.
    pub serial: u64,
    /// For a send, its number among those to its peer.
    pub offer: Option<u32>,
    pub timeout: Duration,
    /// As in its [`Options`].
    pub is_patient: bool,
    pub is_isolated: bool,
    pub leniency: Leniency,
    /// The latest that it has given its peer. However the transfer ends, this is dropped before the buffer is returned.
    pub placement: Option<Placement>,
    pub operation: O,
    /// A send has found its receive, or a receive its send.
    pub is_matched: bool,
    /// It is a receive whose result nobody wants.
    pub is_abandoned: bool,
    /// It is an abandoned receive whose buffer does not suit its message. It reads the message and keeps nothing.
    pub is_discarding: bool,
    /// What it fails with, alone, once its last frame has left the process.
    pub fault: Option<Box<Fault>>,
    pub is_staged: bool,
    /// The first tick after its last progress.
    pub stalled_since: Option<Duration>,
    /// It was last held up by its own device.
    pub awaits_device: bool,
    pub device_error: Option<String>,
    /// Present while the two ends try to have the vendor's library carry the bytes.
    pub negotiation: Option<Box<Negotiation>>,
    pub bytes: usize,
    pub done: usize,
    /// Where its last frame lies in the link. The last frame of a receive is its acceptance.
    pub mark: u64,
}

impl<O: Operation> Transfer<O> {
    pub fn new(record: Record, options: &Options, mut operation: O) -> Self {
        Self {
            record,
            serial: 0,
            offer: None,
            timeout: options.timeout,
            is_patient: options.is_patient,
            is_isolated: options.is_isolated && (record.signature.is_message() || is_watch(&record)),
            leniency: Leniency::default(),
            placement: None,
            is_staged: operation.staging().is_some(),
            operation,
            is_matched: false,
            is_abandoned: false,
            is_discarding: false,
            fault: None,
            stalled_since: None,
            awaits_device: false,
            device_error: None,
            negotiation: None,
            bytes: record.signature.bytes(),
            done: 0,
            mark: 0,
        }
    }

    pub fn id(&self) -> TransferId {
        // A signature has the tag in place of its root.
        let Record { group, signature, .. } = self.record;
        TransferId { group, tag: signature.root, peer: self.peer(), serial: self.serial, offer: self.offer }
    }

    /// The other end. A wait for a signal has none, nor has a receive from any rank until it is matched.
    pub fn peer(&self) -> Option<usize> {
        self.record.peer.map(|peer| peer as usize)
    }

    /// Whether it has been matched or has moved bytes since the last tick. An offer alone does not count.
    pub fn has_advanced(&self) -> bool {
        self.stalled_since.is_none() && if self.is_message() { self.is_matched } else { self.done > 0 }
    }

    fn is_message(&self) -> bool {
        self.record.signature.is_message()
    }

    /// Makes an abandoned receive drop its message instead of storing it.
    pub fn discard(&mut self) {
        self.operation.cancel();
        (self.is_discarding, self.is_staged) = (true, false);
    }

    /// As [`TransferTiles::ready_bytes`], for host memory too.
    pub fn ready_bytes(&mut self) -> Option<usize> {
        let moves_bytes = !self.is_discarding && self.fault.is_none();
        let Some(staging) = self.operation.staging().filter(|_| moves_bytes) else {
            return Some(self.bytes - self.done);
        };
        let is_input = matches!(self.record.signature.method(), Some(Method::Send | Method::Put));
        let ready = TransferTiles { bytes: self.bytes, is_input }.ready_bytes(staging, self.done);
        let ready = ready.map_err(|error| self.device_error = Some(error)).ok()?;
        self.awaits_device = ready.is_none();
        ready
    }

    /// Sends the next `len` bytes, which must be ready.
    pub fn send<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, kind: Kind, id: u32, len: usize) {
        let may_offload = kind == Kind::Offer && self.operation.transfer_offload().is_some();
        let header = Header::new(kind, self.record.group, id, self.record.signature);
        let header = Header { flags: if may_offload { Header::ASSENTS } else { 0 }, ..header };
        let content = match self.operation.buffers() {
            Some(buffers) => {
                critical::charge(len);
                &buffers.view(Some(self.done), None).0[..len]
            }
            None => filler(len),
        };
        self.mark = channel.send(header, content);
        (self.done, self.stalled_since) = (self.done + len, None);
    }

    /// Takes content that came with an offer, before this receive was matched.
    pub fn receive_eager(&mut self, eager: &[u8]) {
        self.fill(eager.len(), |target, len| {
            Some(target.map_or(len, |target| {
                critical::charge(len);
                copy_units(eager, target, 1)
            }))
        });
    }

    /// Takes what has arrived of a frame, and returns whether that was any progress.
    pub fn receive<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, arrival: &Arrival) -> bool {
        // A `bool` must not be left unchecked while the call waits.
        let (may_place, mut placement) = (self.record.signature.dtype != DType::Bool as u8, None);
        let land = |target: Option<&mut [u8]>, len: usize| match target {
            Some(target) => {
                placement = may_place.then(|| channel.offer_target(target)).flatten();
                channel.land(arrival, target, 1)
            }
            None => Some(len.min(channel.payload().len())).filter(|&len| channel.consume(arrival, len)),
        };
        let moved = self.fill(arrival.remaining, land).is_some();
        if placement.is_some() {
            self.placement = placement;
        }
        moved
    }

    /// Has `land` write up to `limit` bytes. It is given their place, if the call has buffers, and their number.
    /// It returns how many it wrote, if that was any progress.
    fn fill(
        &mut self,
        limit: usize,
        land: impl FnOnce(Option<&mut [u8]>, usize) -> Option<usize>,
    ) -> Option<usize> {
        let len = if limit == 0 { 0 } else { limit.min(self.ready_bytes()?) };
        let buffers = self.operation.buffers().filter(|_| !self.is_discarding);
        let mut target = buffers.map(|buffers| &mut buffers.view(None, Some(self.done)).1[..len]);
        let landed = land(target.as_deref_mut(), len)?;
        if let Some(target) = target.filter(|_| self.record.signature.dtype == DType::Bool as u8) {
            sanitize_bools(&mut target[..landed]);
        }
        self.done += landed;
        // An empty frame must not put the deadline off.
        self.stalled_since.take_if(|_| landed > 0);
        Some(landed)
    }
}

/// Whether a call only waits for its group to fail. It reads no link.
pub fn is_watch(record: &Record) -> bool {
    record.signature.method() == Some(Method::Failed)
}

/// Whether a call is meant to stand for as long as its program runs, as a watch and the receive of an inbox are.
pub fn is_standing(record: &Record) -> bool {
    is_watch(record) || record.signature.is_message_with(Signature::INBOX)
}

/// The tiles of a contiguous buffer on a device.
pub struct TransferTiles {
    pub bytes: usize,
    /// Whether the buffer is read, rather than written.
    pub is_input: bool,
}

impl TransferTiles {
    /// How many bytes after the first `done` lie contiguously in host memory, or `None` while the device is awaited.
    /// Zero means that all bytes are done, and back on the device.
    pub fn ready_bytes(&self, staging: &mut dyn Staging, done: usize) -> Result<Option<usize>, String> {
        let left = self.bytes - done;
        let tile = if left == 0 { self.count() } else { done / TILE_BYTES };
        let staged = staging.stage(self, tile)?;
        let is_ready = if left == 0 { staged.is_complete } else { staged.ready > tile };
        Ok(is_ready.then_some(left.min(TILE_BYTES - done % TILE_BYTES)))
    }
}

impl Tiles for TransferTiles {
    fn count(&self) -> usize {
        self.bytes.div_ceil(TILE_BYTES)
    }

    fn tile(&self, index: usize) -> Tile {
        let ranges =
            Vec::from_iter(std::iter::once(index * TILE_BYTES..self.bytes.min((index + 1) * TILE_BYTES)));
        match self.is_input {
            true => Tile { input: ranges, ..Tile::default() },
            false => Tile { output: ranges, writes_output: true, ..Tile::default() },
        }
    }
}

pub enum TransferEvent<O> {
    Finished(Finished<O>),
    /// A transfer has failed, and its group has not.
    FailedAlone(Record, O, Fault),
    GroupFailed(GroupId, Fault),
}

/// Which transfers have advanced since the last tick. Those that are queued behind them have not stalled.
#[derive(Default)]
pub struct Advances {
    /// The lowest serial that has advanced with each peer, and under `None` the lowest of all.
    oldest: FxHashMap<Option<usize>, u64>,
}

impl Advances {
    pub fn note<O: Operation>(&mut self, transfer: &Transfer<O>) {
        for key in [transfer.peer(), None] {
            let oldest = self.oldest.entry(key).or_insert(transfer.serial);
            *oldest = transfer.serial.min(*oldest);
        }
    }

    /// Whether a transfer may only be waiting for its turn.
    ///
    /// One that has yet to find its other end waits only behind older ones. Otherwise a message that nobody will
    /// ever receive would be kept alive by all later traffic. Any other shares its link with younger ones too.
    pub fn explain_wait_of<O: Operation>(&self, transfer: &Transfer<O>) -> bool {
        let needs_only_link = transfer.peer().is_some() && (transfer.is_matched || !transfer.is_message());
        let oldest = self.oldest.get(&transfer.peer()).filter(|_| !transfer.awaits_device);
        oldest.is_some_and(|&oldest| needs_only_link || oldest < transfer.serial)
    }
}

/// Counts the pending transfers by the link that they need, and collects what becomes of them.
pub struct Tracker<O> {
    /// How many reasons there are to read each peer's link. `None` counts the reasons to read every link.
    pub readers: FxHashMap<Option<usize>, usize>,
    /// The transfers that have finished since the last tick.
    pub advances: Advances,
    pub events: Vec<TransferEvent<O>>,
}

impl<O: Operation> Tracker<O> {
    pub fn new() -> Self {
        Self { readers: FxHashMap::default(), advances: Advances::default(), events: Vec::new() }
    }

    pub fn add_reader(&mut self, peer: Option<usize>) {
        *self.readers.entry(peer).or_default() += 1;
    }

    pub fn remove_reader(&mut self, peer: Option<usize>) {
        let count = self.readers.entry(peer).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.readers.remove(&peer);
        }
    }

    pub fn finish(&mut self, transfer: Transfer<O>, success: Success) {
        self.advances.note(&transfer);
        self.report(transfer, success);
    }

    /// Ends a transfer that has moved nothing, and whose result nobody wants.
    pub fn cancel(&mut self, mut transfer: Transfer<O>) {
        transfer.operation.cancel();
        self.report(transfer, Success::Cancelled);
    }

    pub fn fail_alone(&mut self, transfer: Transfer<O>, fault: Fault) {
        self.remove(&transfer);
        self.events.push(TransferEvent::FailedAlone(transfer.record, transfer.operation, fault));
    }

    /// Stops counting a transfer.
    pub fn remove(&mut self, transfer: &Transfer<O>) {
        if !is_watch(&transfer.record) {
            self.remove_reader(transfer.peer());
        }
    }

    fn report(&mut self, transfer: Transfer<O>, success: Success) {
        self.remove(&transfer);
        let Transfer { record, operation, .. } = transfer;
        self.events.push(TransferEvent::Finished(Finished { record, operation, result: Ok(success) }));
    }

    pub fn fail(&mut self, group: GroupId, fault: Fault) {
        self.events.push(TransferEvent::GroupFailed(group, fault));
    }
}

/// Removes the wanted items from a queue, and keeps the order of both.
pub fn extract<T>(queue: &mut VecDeque<T>, wanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
    let (extracted, kept) = queue.drain(..).partition(wanted);
    *queue = kept;
    extracted
}
