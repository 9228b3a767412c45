//! What a rank shows of itself: metrics, spans, the flight record, and a recording of its calls.

pub(crate) mod flight;
mod meters;
mod recording;

use std::io::Write;

use collectix_core::signature::Signature;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

pub(crate) use self::flight::{DumpDir, FlightLog};
pub(crate) use self::meters::{LinkMeters, Meters};
pub use self::recording::RecordedCall;
pub(crate) use self::recording::Recording;

/// A span from a call to its end, if anyone is listening. It is boxed to keep calls small when nobody is.
#[inline(always)]
pub(crate) fn call_span(rank: usize, group: &str, call: impl FnOnce() -> Signature) -> Option<Box<Span>> {
    #[inline(never)]
    fn open(rank: usize, group: &str, call: Signature) -> Option<Box<Span>> {
        let span = tracing::debug_span!(target: "collectix", "call", rank, group, %call);
        (!span.is_disabled()).then(|| Box::new(span))
    }
    if LevelFilter::current() >= Level::DEBUG { open(rank, group, call()) } else { None }
}

/// Logs a warning that the user must not miss. A program that has set no `tracing` subscriber gets it on stderr.
pub fn announce(rank: impl Into<Option<usize>>, text: &str) {
    let rank = rank.into();
    if tracing::dispatcher::has_been_set() {
        tracing::warn!(target: "collectix", rank, "{text}");
    } else {
        let rank = rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        // One write keeps the ranks' lines apart, and `eprintln!` would panic if stderr were closed.
        let _ = std::io::stderr().write_all(format!("collectix: {rank}{text}\n").as_bytes());
    }
}
