//! Bounds how many accepted connections have yet to say who they are.

use std::collections::VecDeque;

use tokio::task::AbortHandle;

/// The tasks that wait for a first message, oldest first.
#[derive(Default)]
pub(crate) struct PendingHandshakes(VecDeque<AbortHandle>);

impl PendingHandshakes {
    /// A rank may have two of these, and together they must leave it most of the usual 1,024 descriptors.
    pub const CAPACITY: usize = 128;

    pub fn admit(&mut self, task: AbortHandle) {
        self.0.retain(|task| !task.is_finished());
        // A real peer speaks at once, so the oldest is the least likely to be one. If it is one, it dials again.
        if self.0.len() >= Self::CAPACITY {
            self.0.pop_front().inspect(|task| task.abort());
        }
        self.0.push_back(task);
    }
}
