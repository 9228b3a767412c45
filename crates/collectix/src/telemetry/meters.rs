//! The handles of a rank's metrics. Each is looked up once, on first use.

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::Arrival;
use collectix_core::recorder::Record;
use metrics::{Counter, Histogram, counter, histogram};
use rustc_hash::FxHashMap;

use crate::transport::{Link, Wake};

pub(crate) struct Meters {
    rank: usize,
    /// By the code of the method.
    calls: Vec<Option<CallMeters>>,
    queue_depth: Histogram,
    waits: FxHashMap<usize, Counter>,
}

#[derive(Clone)]
struct CallMeters {
    succeeded: Counter,
    failed: Counter,
    seconds: Histogram,
}

impl Meters {
    pub fn new(rank: usize) -> Self {
        let queue_depth = histogram!("collectix_queue_depth", "rank" => rank.to_string());
        Self { rank, calls: Vec::new(), queue_depth, waits: FxHashMap::default() }
    }

    /// `depth` counts the call itself.
    #[inline]
    pub fn call_made(&self, depth: usize) {
        self.queue_depth.record(depth as u32);
    }

    #[inline]
    pub fn call_ended(&mut self, record: &Record, has_succeeded: bool, time_ns: u64) {
        let code = usize::from(record.signature.method);
        if self.calls.len() <= code {
            self.calls.resize(code + 1, None);
        }
        let meters = self.calls[code].get_or_insert_with(|| CallMeters::new(self.rank, record));
        if has_succeeded { &meters.succeeded } else { &meters.failed }.increment(1);
        meters.seconds.record(time_ns.cast_signed() as f64 * 1e-9);
    }

    pub fn waited(&mut self, peer: usize, time_ns: u64) {
        let new = || counter!("collectix_wait_nanoseconds_total", "rank" => self.rank.to_string(), "peer" => peer.to_string());
        self.waits.entry(peer).or_insert_with(new).increment(time_ns);
    }
}

impl CallMeters {
    #[cold]
    fn new(rank: usize, record: &Record) -> Self {
        let call = record.signature.method().map(|method| method.to_string()).unwrap_or_default();
        let count = |outcome| counter!("collectix_calls_total", "rank" => rank.to_string(), "call" => call.clone(), "outcome" => outcome);
        let (succeeded, failed) = (count("ok"), count("error"));
        Self {
            succeeded,
            failed,
            seconds: histogram!("collectix_call_seconds", "rank" => rank.to_string(), "call" => call),
        }
    }
}

/// A link that counts its payload bytes.
pub(crate) struct Metered<L> {
    link: L,
    sent: Counter,
    received: Counter,
}

impl<L: Link + 'static> Metered<L> {
    pub fn boxed(link: L, kind: &'static str, rank: usize, peer: usize) -> Box<dyn Link> {
        tracing::debug!(target: "collectix", rank, peer, link = kind, "link opened");
        let count = |direction| {
            let (rank, peer) = (rank.to_string(), peer.to_string());
            counter!("collectix_link_bytes_total", "rank" => rank, "peer" => peer, "link" => kind, "direction" => direction)
        };
        Box::new(Self { link, sent: count("sent"), received: count("received") })
    }
}

impl<L: Link> collectix_core::link::Link for Metered<L> {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.link.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.link.send(header, payload);
        self.sent.increment(payload.len() as u64);
    }

    fn flush(&mut self) -> usize {
        self.link.flush()
    }

    fn is_in_memory(&self) -> bool {
        self.link.is_in_memory()
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        self.link.peek()
    }

    fn payload(&mut self) -> &[u8] {
        self.link.payload()
    }

    fn consume(&mut self, bytes: usize) {
        self.link.consume(bytes);
        self.received.increment(bytes as u64);
    }

    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        let landed = self.link.land(target, unit);
        self.received.increment(landed as u64);
        landed
    }

    fn is_settled(&mut self) -> bool {
        self.link.is_settled()
    }
}

impl<L: Link> Link for Metered<L> {
    fn watch(&mut self, for_room: bool) -> Wake<'_> {
        self.link.watch(for_room)
    }
}
