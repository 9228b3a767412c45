//! Gives a runtime's tasks one bounded turn, and finds out whether any has run.
//!
//! Tokio does not tell that. So its scheduler is set to run one task in each round, and is given an empty task as a
//! *probe*. Its queue is first in, first out, so a probe that runs in the very next round has found the queue empty.

use std::task::Poll;

use tokio::runtime::{Builder, Runtime};

/// Tasks that have not come to rest after this many rounds go on a little later, so that virtual time passes.
const MAX_ROUNDS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// No task had anything to do.
    Idle,
    /// Some tasks have run, and all are waiting again.
    Worked,
    Busy,
}

pub fn configure(builder: &mut Builder) -> &mut Builder {
    builder.event_interval(1).global_queue_interval(1)
}

/// The thread must not be running any other runtime.
pub fn take_turn(runtime: &Runtime) -> Turn {
    runtime.block_on(async {
        // Timers fire at the end of a round, so only the second empty probe in a row shows that nothing is due.
        let (mut rounds, mut probes, mut empty_probes) = (0, 0, 0);
        while empty_probes < 2 {
            if rounds >= MAX_ROUNDS {
                return Turn::Busy;
            }
            let (probe, rounds_before) = (tokio::spawn(async {}), rounds);
            while !probe.is_finished() {
                yield_once().await;
                rounds += 1;
            }
            probes += 1;
            empty_probes = if rounds == rounds_before + 1 { empty_probes + 1 } else { 0 };
        }
        if rounds == probes { Turn::Idle } else { Turn::Worked }
    })
}

/// Lets the executor run something else. Unlike tokio's `yield_now`, it wakes itself at once, on any executor.
pub async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
