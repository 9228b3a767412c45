//! Finds out whether a failed dial or accept is this process's own fault.

use std::time::{Duration, Instant};

use crate::net;

/// A shortage is reported to the engine at most this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// A shortage that lasts is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct ShortageWatch {
    reported_at: Option<Instant>,
    logged_at: Option<Instant>,
}

impl ShortageWatch {
    /// What the process has run out of, if anything, unless that has just been reported.
    pub fn check(&mut self, rank: usize) -> Option<String> {
        let is_due = |last: Option<Instant>, interval| last.is_none_or(|last| last.elapsed() >= interval);
        let what = is_due(self.reported_at, REPORT_INTERVAL).then(net::shortage)??;
        self.reported_at = Some(Instant::now());
        if is_due(self.logged_at, LOG_INTERVAL) {
            self.logged_at = self.reported_at;
            tracing::warn!(target: "collectix", rank, what, "cannot open connections");
        }
        Some(what)
    }
}
