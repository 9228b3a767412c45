//! The registrations of the buffers that payloads are placed in.
//!
//! An adapter writes to the pages that were pinned, whatever lies at their address by then. So an entry is never found
//! by address. Only [listed](lendable) memory is registered, and an entry belongs to one allocation's serial number,
//! which no later allocation has. The rest of the heap is not registered, since nothing tells when it is freed.
//!
//! A registration is made on a second mapping of the allocation, which it owns. So it is safe to use and to drop
//! whatever has become of the caller's buffer.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::buffer::lendable::{self, Listing, MAX_LISTED};
use crate::platform::host;
use crate::platform::verbs::RemoteMemory;
use crate::runtime::threads::transport_thread;
use crate::runtime::worker;

/// Freed buffers stay pinned for at most this long.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How often each listed allocation has had pages replaced. That outdates its entries in every rank's cache.
static REPLACEMENTS: [AtomicU32; MAX_LISTED] = [const { AtomicU32::new(0) }; MAX_LISTED];

/// What the adapter gives for a mapping.
pub(super) struct Pinned {
    pub memory: RemoteMemory,
    /// Dropping it blocks until the adapter has let go of the pages.
    pub region: Box<dyn Send>,
}

type Pin = dyn Fn(Arc<MmapRaw>) -> io::Result<Pinned> + Send + Sync;

pub(super) struct Cache {
    /// In bytes.
    limit: usize,
    pin: Box<Pin>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used comes last.
    entries: Vec<Arc<Entry>>,
    is_being_swept: bool,
}

struct Entry {
    listing: Listing,
    /// The allocation's count of replacements, from before its pages were pinned.
    replacements: u32,
    /// Empty until the worker has made it, and for good if the adapter has refused.
    registration: OnceLock<Arc<Registration>>,
}

impl Entry {
    fn is_current(&self) -> bool {
        let Listing { index, serial, .. } = self.listing;
        lendable::is_listed(index, serial) && REPLACEMENTS[index].load(SeqCst) == self.replacements
    }
}

/// A registration, and where some bytes start in it.
pub(super) struct Found {
    pub registration: Arc<Registration>,
    pub offset: usize,
}

impl Cache {
    pub fn new(
        limit: usize,
        pin: impl Fn(Arc<MmapRaw>) -> io::Result<Pinned> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { limit, pin: Box::new(pin), state: Mutex::default() })
    }

    /// The registration that has these bytes. If there could be one and is not, the worker makes it for next time.
    pub fn find(self: &Arc<Self>, bytes: &[u8]) -> Option<Found> {
        let listing = lendable::find(bytes).filter(|listing| listing.addresses.len() <= self.limit)?;
        let offset = bytes.as_ptr().addr() - listing.addresses.start;
        let mut state = self.state.lock();
        let is_same = |entry: &Arc<Entry>| {
            (entry.listing.index, entry.listing.serial) == (listing.index, listing.serial)
                && entry.is_current()
        };
        let Some(index) = state.entries.iter().rposition(is_same) else {
            self.insert(&mut state, listing);
            return None;
        };
        state.entries[index..].rotate_left(1);
        Some(Found { registration: Arc::clone(state.entries.last()?.registration.get()?), offset })
    }

    fn insert(self: &Arc<Self>, state: &mut State, listing: Listing) {
        let (replacements, registration) = (REPLACEMENTS[listing.index].load(SeqCst), OnceLock::new());
        let entry = Arc::new(Entry { listing, replacements, registration });
        state.entries.retain(|entry| entry.is_current());
        state.entries.push(Arc::clone(&entry));
        let mut bytes: usize = state.entries.iter().map(|entry| entry.listing.addresses.len()).sum();
        while bytes > self.limit {
            bytes -= state.entries.remove(0).listing.addresses.len();
        }

        let (cache, starts_sweeping) =
            (Arc::clone(self), !std::mem::replace(&mut state.is_being_swept, true));
        worker::spawn(move || {
            if starts_sweeping && let Ok(thread) = transport_thread() {
                thread.spawn(sweep(Arc::downgrade(&cache)));
            }
            match cache.register(&entry.listing) {
                Ok(registration) => _ = entry.registration.set(Arc::new(registration)),
                Err(error) if entry.is_current() => {
                    tracing::warn!(target: "collectix", %error, "cannot register a buffer, so its payloads are copied");
                }
                Err(_) => {}
            }
        });
    }

    fn register(&self, listing: &Listing) -> io::Result<Registration> {
        let mapping = Arc::new(host::open_memory(&listing.name, listing.addresses.len())?);
        let Pinned { memory, region } = (self.pin)(Arc::clone(&mapping))?;
        Ok(Registration { memory, mapping, region: Mutex::new(Some(region)), index: listing.index })
    }
}

/// Drops the entries of freed buffers, for as long as the cache has any entry.
async fn sweep(cache: Weak<Cache>) {
    let has_entries = |cache: Arc<Cache>| {
        let mut state = cache.state.lock();
        state.entries.retain(|entry| entry.is_current());
        state.is_being_swept = !state.entries.is_empty();
        state.is_being_swept
    };
    while cache.upgrade().is_some_and(has_entries) {
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

pub(super) struct Registration {
    pub memory: RemoteMemory,
    mapping: Arc<MmapRaw>,
    region: Mutex<Option<Box<dyn Send>>>,
    /// Of its allocation's listing.
    index: usize,
}

impl Registration {
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        let source = self.locate(offset..offset + target.len());
        // SAFETY: the bytes lie in this mapping, which `target` is no part of. Their call has not returned them yet.
        unsafe { source.copy_to_nonoverlapping(target.as_mut_ptr(), target.len()) };
    }

    /// Puts some whole pages out of the adapter's reach. They then hold anything.
    pub fn take_back(&self, pages: Range<usize>) {
        if !self.replace(pages) {
            // The kernel keeps pages that are locked, or are part of a huge page. Waiting for the driver is the only
            // way left. A late write then breaks its queue pair.
            drop(self.region.lock().take());
        }
        REPLACEMENTS[self.index].fetch_add(1, SeqCst);
    }

    /// Removes pages from the allocation, so that the next access gets new ones. Returns whether all have gone.
    fn replace(&self, pages: Range<usize>) -> bool {
        let (start, len) = (self.locate(pages.clone()).cast(), pages.len());
        let mut residence = vec![1; len.div_ceil(page_size())];
        // SAFETY: the pages lie in this mapping, and the call that has them has let them be overwritten. `residence` has
        // a byte for each.
        let has_succeeded = unsafe {
            libc::madvise(start, len, libc::MADV_REMOVE) == 0
                && libc::mincore(start, len, residence.as_mut_ptr()) == 0
        };
        has_succeeded && residence.iter().all(|page| page & 1 == 0)
    }

    fn locate(&self, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.end <= self.mapping.len(), "{bytes:?} lies outside the registration");
        self.mapping.as_mut_ptr().wrapping_add(bytes.start)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        worker::dispose(self.region.get_mut().take());
    }
}

pub(super) fn page_size() -> usize {
    // SAFETY: it takes any name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
