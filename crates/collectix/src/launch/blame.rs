//! Picks the failure that set off the others.
//!
//! That is normally the first failure to be seen. There is one exception. The system closes a killed process's sockets before it
//! announces the death, so a peer can notice, complain and exit in between.

use std::time::{Duration, Instant};

use super::failure::Cause;
use crate::platform::process::Signal;

/// How much later than a peer's exit the death that caused it may be reported. The launcher waits much longer
/// before it sends signals of its own, so a rank that the launcher kills is never blamed.
const REPORT_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct FirstFailure(Option<(Cause, Instant)>);

impl FirstFailure {
    pub(super) fn record(&mut self, cause: Cause, now: Instant) {
        let came_first = self.0.as_ref().is_none_or(|(first, seen)| {
            now - *seen < REPORT_DELAY && is_sudden_death(&cause) && may_be_a_reaction(first)
        });
        if came_first {
            self.0 = Some((cause, now));
        }
    }

    pub(super) fn into_result(self) -> Result<(), Cause> {
        self.0.map_or(Ok(()), |(cause, _)| Err(cause))
    }
}

fn may_be_a_reaction(cause: &Cause) -> bool {
    matches!(cause, Cause::Ended { .. }) && !is_sudden_death(cause)
}

fn is_sudden_death(cause: &Cause) -> bool {
    let Cause::Ended { status, .. } = cause else { return false };
    Signal::that_caused(*status).is_some_and(|signal| !signal.can_be_a_reaction())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;
    use crate::launch::Failure;

    const ERROR: i32 = 1 << 8;

    /// Rank `i` is seen to end with wait status `ends[i].0` after `ends[i].1` milliseconds.
    fn culprit(ends: &[(i32, u64)]) -> usize {
        let (mut blame, start) = (FirstFailure::default(), Instant::now());
        for (rank, &(status, millis)) in ends.iter().enumerate() {
            let cause = Cause::Ended { rank, status: ExitStatusExt::from_raw(status) };
            blame.record(cause, start + Duration::from_millis(millis));
        }
        Failure::from(blame.into_result().unwrap_err()).rank().unwrap()
    }

    #[test]
    fn a_killed_rank_is_blamed_although_its_peers_were_seen_first() {
        assert_eq!(culprit(&[(ERROR, 0), (libc::SIGABRT, 1), (libc::SIGKILL, 2), (libc::SIGSEGV, 3)]), 2);
    }

    #[test]
    fn otherwise_the_first_is_blamed() {
        assert_eq!(culprit(&[(ERROR, 0), (ERROR, 0), (libc::SIGPIPE, 1), (libc::SIGTERM, 1000)]), 0);
    }
}
