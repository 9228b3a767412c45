//! A rank's control channels, and the messages that wait for one to open.

use std::collections::VecDeque;
use std::sync::Arc;

use collectix_core::control::ControlMessage;
use rustc_hash::FxHashMap;

use crate::transport::ControlChannel;

/// How many messages are kept for a peer whose channel is not open yet. The latest matter most.
const QUEUE_LIMIT: usize = 64;

#[derive(Default)]
pub(super) struct Outbox(FxHashMap<usize, Route>);

enum Route {
    #[expect(clippy::box_collection, reason = "it keeps the far more common open route small")]
    Opening(Box<VecDeque<ControlMessage>>),
    Open(Arc<dyn ControlChannel>),
}

impl Outbox {
    pub fn send(&mut self, peer: usize, message: ControlMessage) {
        match self.0.entry(peer).or_insert_with(|| Route::Opening(Box::default())) {
            Route::Open(channel) => channel.send(message),
            Route::Opening(queue) => {
                if queue.len() == QUEUE_LIMIT {
                    queue.pop_front();
                }
                queue.push_back(message);
            }
        }
    }

    pub fn open(&mut self, peer: usize, channel: Arc<dyn ControlChannel>) {
        if let Some(Route::Opening(queue)) = self.0.insert(peer, Route::Open(Arc::clone(&channel))) {
            queue.into_iter().for_each(|message| channel.send(message));
        }
    }

    pub fn forget(&mut self, peer: usize) {
        self.0.remove(&peer);
    }

    /// Tells every peer that this rank is ending in good order, and lets go of the channels.
    pub fn say_goodbye(&mut self) {
        for (_, route) in self.0.drain() {
            if let Route::Open(channel) = route {
                channel.say_goodbye();
            }
        }
    }
}
