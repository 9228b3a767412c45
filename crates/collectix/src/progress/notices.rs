//! Words the warnings that a rank gives its user, and keeps them from repeating.

use std::time::Duration;

use collectix_core::call::Origin;
use collectix_core::engine::LongWait;
use rustc_hash::{FxHashMap, FxHashSet};

/// The calls of one source line that stall together, as those of many groups do, get one warning in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(10);

type Line = (&'static str, u32);

#[derive(Default)]
pub(super) struct Notices {
    /// The source lines whose receives have discarded a message.
    discards: FxHashSet<Line>,
    /// When each source line's long wait was last reported.
    long_waits: FxHashMap<Line, u64>,
}

impl Notices {
    /// The warning that a dropped receive has taken a message, the first time for each source line.
    pub fn discard(&mut self, origin: Origin, sender: usize) -> Option<String> {
        // A binding's buffers outlive its work handles, so its program does get the message.
        (matches!(origin, Origin::Native(_)) && self.discards.insert(origin.line())).then(|| {
            format!(
                "the receive at {origin} was dropped, and has discarded a message from rank {sender}. \
                 Keep its Work, cancel it, or use an inbox. This is said once for each line."
            )
        })
    }

    /// The warning of a long wait. A patient call is expected to wait again, so its source line gets only one.
    pub fn long_wait(
        &mut self,
        LongWait { line, text, is_patient }: LongWait,
        now_ns: u64,
    ) -> Option<String> {
        let is_recent = |&then_ns: &u64| is_patient || Duration::from_nanos(now_ns - then_ns) < REPEAT_AFTER;
        if self.long_waits.get(&line).is_some_and(is_recent) {
            return None;
        }
        self.long_waits.insert(line, now_ns);
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_s_long_waits_are_reported_again_only_later_and_only_if_it_is_not_patient() {
        let mut notices = Notices::default();
        let mut report = |line, is_patient, seconds: u64| {
            let wait = LongWait { line: ("main.rs", line), text: String::new(), is_patient };
            notices.long_wait(wait, seconds * 1_000_000_000).is_some()
        };
        assert_eq!([30, 31, 70].map(|seconds| report(1, false, seconds)), [true, false, true]);
        assert_eq!([70, 71, 900].map(|seconds| report(2, true, seconds)), [true, false, false]);
    }
}
