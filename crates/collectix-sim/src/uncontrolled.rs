//! Names what a program has done that the simulator cannot control.

use collectix_core::fault::name_ranks;

use crate::{Error, ErrorKind};

pub const TOO_LARGE: &str = "uses tokio's tasks or timers, which work in a simulation of up to 1,024 ranks";
pub const BLOCKS_IN_TASK: &str =
    "blocks on a call within a tokio task, where the call must be awaited instead";
pub const OWN_RUNTIME: &str =
    "runs a tokio runtime of its own; give the simulator the async function that `#[tokio::main]` wraps";

/// `what` continues a sentence whose subject is the rank.
pub fn error(rank: usize, what: &str) -> Error {
    let message = format!("the simulator cannot control rank {rank}, which {what}");
    Error::new(ErrorKind::Uncontrolled, message).blaming(vec![rank])
}

/// For ranks that wait, and have no call pending and no timer set.
pub fn waiting(ranks: &[usize]) -> Error {
    let message = format!(
        "nothing in the simulation will wake {}: the wait is for a channel, a lock or a future that is no call and no \
         timer of tokio's. If another thread, a socket or a real timer is meant to end it, the simulator cannot control that.",
        name_ranks(ranks)
    );
    Error::new(ErrorKind::Uncontrolled, message).blaming(ranks.to_vec())
}

/// Recognises the panics with which tokio refuses what a simulated rank's runtime lacks.
pub fn behind_panic(text: &str, is_too_large: bool) -> Option<&'static str> {
    if text.contains("IO is disabled") || text.contains("no signal driver") {
        Some("uses tokio's sockets, signals or child processes")
    } else if text.contains("Cannot start a runtime from within a runtime") {
        Some(OWN_RUNTIME)
    } else {
        (is_too_large && text.contains("timers are disabled")).then_some(TOO_LARGE)
    }
}

/// For two runs of one seed that first differ as `difference` says.
pub fn divergence(seed: u64, difference: &str) -> Error {
    let message = format!(
        "seed {seed} does not replay: {difference}\n  The program depends on something that the simulator cannot control. \
         Look for `tokio::select!` without `biased;`, the order of a `HashMap`, the real clock, a random generator other than \
         `collectix_sim::random`, another thread, or state that the first run has left behind."
    );
    Error::new(ErrorKind::Uncontrolled, message)
}
