//! Tells the user whom a join has been waiting for, once it has waited for long.
//!
//! The store's thread may be blocked at that moment. So it looks who is absent a little earlier, and leaves a note.

use std::sync::Arc;
use std::time::Duration;

use collectix_core::call::Origin;
use collectix_core::fault::name_ranks;
use parking_lot::Mutex;

use super::store_source::StoreSource;
use crate::deadline::Deadline;
use crate::telemetry::announce;

/// How long before the warning the look is taken, at most.
const LOOK_AHEAD: Duration = Duration::from_secs(1);

/// Clones share their state.
#[derive(Clone)]
pub(crate) struct LongJoin {
    /// A newcomer has none yet.
    rank: Option<usize>,
    pub(super) size: usize,
    warn_after: Option<Duration>,
    state: Arc<Mutex<State>>,
}

struct State {
    look_at: Option<Deadline>,
    /// What the join waits for, as far as is known.
    awaited: String,
}

impl LongJoin {
    pub fn new((rank, size): (usize, usize), source: &StoreSource, warn_after: Option<Duration>) -> Self {
        let look_at = warn_after.map(|time| Deadline::after(time - LOOK_AHEAD.min(time / 4)));
        let awaited = match source.master() {
            Some(_) => format!("rank 0 has not answered at {source}"),
            None => format!("{source} has not answered"),
        };
        Self { rank: Some(rank), size, warn_after, state: Arc::new(Mutex::new(State { look_at, awaited })) }
    }

    pub(super) fn of_newcomer(awaited: String, warn_after: Option<Duration>) -> Self {
        Self {
            rank: None,
            size: 0,
            warn_after,
            state: Arc::new(Mutex::new(State { look_at: None, awaited })),
        }
    }

    pub(super) fn note(&self, awaited: String) {
        *self.state.lock() = State { look_at: None, awaited };
    }

    pub(super) fn awaited(&self) -> String {
        self.state.lock().awaited.clone()
    }

    /// How long it is until the store's thread should look who is absent, unless it has done so or need not.
    pub(super) fn until_look(&self) -> Option<Duration> {
        self.state.lock().look_at.map(Deadline::left)
    }

    pub(super) fn note_absent(&self, ranks: &[usize]) {
        let (names, size) = (name_ranks(ranks), self.size);
        let awaited = match ranks.len() {
            0 => format!("all {size} ranks have arrived, and it waits for their connections"),
            1 => format!("{names} of {size} has not arrived"),
            _ => format!("{names} of {size} have not arrived"),
        };
        self.note(awaited);
    }

    /// Runs `joining`, and warns meanwhile if it takes too long.
    pub async fn watch<T>(&self, origin: Origin, joining: impl Future<Output = T>) -> T {
        let mut joining = std::pin::pin!(joining);
        if let Some(time) = self.warn_after {
            if let Ok(joined) = tokio::time::timeout(time, &mut joining).await {
                return joined;
            }
            let call = if self.rank.is_some() { "init" } else { "join_running" };
            announce(self.rank, &format!("{call} at {origin} has waited {time:?}: {}", self.awaited()));
        }
        joining.await
    }
}
