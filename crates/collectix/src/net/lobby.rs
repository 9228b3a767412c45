//! Bounds the connections that have yet to say who they are.

use std::collections::VecDeque;

use tokio::task::AbortHandle;

/// The tasks that wait for a greeting, oldest first.
#[derive(Default)]
pub(crate) struct Lobby(VecDeque<AbortHandle>);

impl Lobby {
    /// A rank may have two lobbies, and they must leave it most of the usual 1,024 descriptors.
    pub const CAPACITY: usize = 128;

    pub fn admit(&mut self, task: AbortHandle) {
        self.0.retain(|task| !task.is_finished());
        // A peer greets at once, so the oldest is the least likely to be one. If it is, it calls again.
        if self.0.len() >= Self::CAPACITY {
            self.0.pop_front().inspect(|task| task.abort());
        }
        self.0.push_back(task);
    }
}
