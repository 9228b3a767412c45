//! The handles of a rank's metrics. Each is looked up once, on first use.

use collectix_core::recorder::Record;
use metrics::{Counter, Histogram, counter, histogram};
use rustc_hash::FxHashMap;

pub(crate) struct Meters {
    rank: usize,
    /// By the code of the method.
    calls: Vec<Option<CallMeters>>,
    queue_depth: Histogram,
    /// By peer, unless they are disabled.
    waits: Option<FxHashMap<usize, Counter>>,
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
        Self { rank, calls: Vec::new(), queue_depth, waits: Some(FxHashMap::default()) }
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

    pub fn disable_waits(&mut self) {
        self.waits = None;
    }

    pub fn waited(&mut self, peer: usize, time_ns: u64) {
        let Some(waits) = &mut self.waits else { return };
        let new = || counter!("collectix_wait_nanoseconds_total", "rank" => self.rank.to_string(), "peer" => peer.to_string());
        waits.entry(peer).or_insert_with(new).increment(time_ns);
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

/// The counters of the payload bytes that one link carries.
pub(crate) struct LinkMeters {
    pub kind: &'static str,
    pub sent: Counter,
    pub received: Counter,
}

impl LinkMeters {
    /// Logs that a link of this kind has opened, and looks up its counters.
    pub fn open(kind: &'static str, rank: usize, peer: usize) -> Self {
        tracing::debug!(target: "collectix", rank, peer, link = kind, "link opened");
        let count = |direction| {
            let (rank, peer) = (rank.to_string(), peer.to_string());
            counter!("collectix_link_bytes_total", "rank" => rank, "peer" => peer, "link" => kind, "direction" => direction)
        };
        Self { kind, sent: count("sent"), received: count("received") }
    }
}
