//! Checks the ring's protocol under every interleaving that loom can find.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;
use collectix_core::frame::Header;
use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU32, fence};

use super::region::{Region, RingMemory};
use super::ring::{Ring, RingLayout, Side};

const LAYOUT: RingLayout = RingLayout { slots: 4, data: 256, segment: 128, notices: 0 };
const LINE: usize = 64;

/// Real bytes, with loom's atomics for the words and loom's race detection on each line.
#[derive(Clone)]
struct Modelled {
    bytes: Region,
    /// The protocol uses only the first two words of a line.
    words: Arc<[[AtomicU32; 2]]>,
    lines: Arc<[UnsafeCell<()>]>,
    /// Replaces every ordering by this, to show that the model notices.
    weakened: bool,
    fenced: bool,
}

impl Modelled {
    fn new(weakened: bool, fenced: bool) -> Self {
        let lines = 0..LAYOUT.bytes() / LINE;
        let words = lines.clone().map(|_| [AtomicU32::new(0), AtomicU32::new(0)]).collect();
        let lines = lines.map(|_| UnsafeCell::new(())).collect();
        Self { bytes: Region::private(LAYOUT.bytes()), words, lines, weakened, fenced }
    }

    fn word(&self, at: usize) -> &AtomicU32 {
        &self.words[at / LINE][at % LINE / 4]
    }

    fn order(&self, order: Ordering) -> Ordering {
        if self.weakened { Ordering::Relaxed } else { order }
    }

    fn lines(&self, at: usize, len: usize) -> &[UnsafeCell<()>] {
        &self.lines[at / LINE..(at + len).div_ceil(LINE)]
    }
}

impl RingMemory for Modelled {
    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn load(&self, at: usize, order: Ordering) -> u32 {
        self.word(at).load(self.order(order))
    }

    fn store(&self, at: usize, value: u32, order: Ordering) {
        self.word(at).store(value, self.order(order));
    }

    fn fetch_or(&self, at: usize, bits: u32) {
        self.word(at).fetch_or(bits, Ordering::Relaxed);
    }

    fn take(&self, at: usize) -> u32 {
        self.word(at).swap(0, Ordering::Relaxed)
    }

    fn fence(&self) {
        if self.fenced {
            fence(Ordering::SeqCst);
        }
    }

    unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        self.lines(range.start, range.len()).iter().for_each(|line| line.with(|_| ()));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.bytes.read(range) }
    }

    unsafe fn write(&self, at: usize, bytes: &[u8]) {
        self.lines(at, bytes.len()).iter().for_each(|line| line.with_mut(|_| ()));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.bytes.write(at, bytes) }
    }
}

struct End {
    ring: Ring<Modelled>,
    bell: Arc<Notify>,
    peer_bell: Arc<Notify>,
}

impl End {
    /// Sleeps as a scheduler does until `attempt` succeeds. A lost wake-up shows as a deadlock.
    fn until<T>(&mut self, for_room: bool, attempt: impl Fn(&mut Ring<Modelled>) -> Option<T>) -> T {
        loop {
            if let Some(found) = attempt(&mut self.ring) {
                return found;
            }
            self.ring.announce_sleep(for_room);
            if let Some(found) = attempt(&mut self.ring) {
                return found;
            }
            self.bell.wait();
        }
    }

    fn flush(&mut self) {
        if self.ring.must_wake_peer() {
            self.peer_bell.notify();
        }
    }
}

fn stream(lengths: &'static [usize], weakened: bool, fenced: bool) {
    let mut model = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` raises this.
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let memory = Modelled::new(weakened, fenced);
        let bells = [Arc::new(Notify::new()), Arc::new(Notify::new())];
        let end = |side, me: usize| End {
            ring: Ring::new(memory.clone(), LAYOUT, side),
            bell: Arc::clone(&bells[me]),
            peer_bell: Arc::clone(&bells[1 - me]),
        };
        let (mut writer, mut reader) = (end(Side::Dialler, 0), end(Side::Acceptor, 1));
        let writing = loom::thread::spawn(move || {
            for (seq, &len) in (1..).zip(lengths) {
                assert_eq!(writer.until(true, |ring| ring.room(len)), len);
                writer.ring.send(&Header { seq, len: len as u32, ..Header::zeroed() }, &vec![seq as u8; len]);
                writer.flush();
            }
        });
        for (seq, &len) in (1..).zip(lengths) {
            let arrival = reader.until(false, |ring| ring.peek().unwrap());
            assert_eq!((arrival.header.seq, reader.ring.payload()), (seq, &vec![seq as u8; len][..]));
            reader.ring.consume(len);
            reader.flush();
        }
        writing.join().unwrap();
    });
}

#[test]
fn slots_are_reused_without_a_race_or_a_lost_wake_up() {
    stream(&[16, 0, 5, 1, 16], false, true);
}

#[test]
fn data_is_reused_without_a_race_or_a_lost_wake_up() {
    stream(&[64, 128, 40, 128], false, true);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_missing_orderings() {
    stream(&[16], true, true);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_notices_missing_fences() {
    stream(&[16], false, false);
}

#[test]
fn a_length_beyond_the_ring_is_corruption() {
    let region = Region::private(LAYOUT.bytes());
    let mut writer = Ring::new(region.clone(), LAYOUT, Side::Dialler);
    writer.send(&Header { len: 257, ..Header::zeroed() }, &[]);
    assert!(Ring::new(region, LAYOUT, Side::Acceptor).peek().is_err());
}
