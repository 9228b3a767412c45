//! The times by which a driver looks after its connections.

use std::time::Duration;

/// A connection is silent once it has not moved for this many checks in a row. Checks are counted, and not time,
/// so that a rank which was itself stopped does not blame the connection.
pub const SILENT_CHECKS: u32 = 2;

/// The time between two checks for silence, for a rank whose calls have this timeout.
pub fn check_interval(timeout: Duration) -> Duration {
    (timeout / 8).clamp(Duration::from_millis(250), Duration::from_secs(1))
}

/// How long a rank that has ended waits for its peers to confirm its last frames.
pub fn linger_limit(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(30))
}
