//! The sending half of a link, shared between the engine and a task that looks after it while no call does.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::replay;
use super::sender::Sender;
use super::setup::report_fallback;
use crate::transport::connector::Ranks;
use crate::transport::resumable::ResumableStream;

/// A deferred payload that the receiver has not asked for in this time, or at most twice that, is pushed to its ring. So a
/// late receiver holds up its sender no more than it would with eager frames.
const PATIENCE: Duration = Duration::from_millis(20);

pub(super) struct Outbound {
    state: Mutex<State>,
    has_fallen_back: AtomicBool,
    pub stream: Arc<ResumableStream>,
    ranks: Ranks,
    /// Wakes the Scheduler, once the link has fallen back.
    pub fell_back: Notify,
    /// Wakes the task, once a payload has been deferred.
    pub deferred: Notify,
}

enum State {
    Rdma(Box<Sender>),
    /// With the bytes of the frames that had not been delivered when the replay was written.
    Tcp(usize),
}

impl Outbound {
    pub fn new(sender: Sender, stream: Arc<ResumableStream>, ranks: Ranks) -> Arc<Self> {
        let (has_fallen_back, fell_back, deferred) = Default::default();
        let state = Mutex::new(State::Rdma(Box::new(sender)));
        Arc::new(Self { state, has_fallen_back, stream, ranks, fell_back, deferred })
    }

    /// Uses the sender, unless the link has fallen back. If the sender then has failed, the link falls back.
    pub fn with_sender<R>(&self, work: impl FnOnce(&mut Sender) -> R) -> Option<R> {
        let mut state = self.state.lock();
        let State::Rdma(sender) = &mut *state else { return None };
        let result = work(sender);
        if let Some(why) = sender.failure.take() {
            // A peer that has gone breaks the queue pair too, and is reported in another way.
            if !self.stream.lock().has_ended() {
                report_fallback(self.ranks, why);
            }
            replay::write(sender, &self.stream);
            *state = State::Tcp(sender.held());
            self.has_fallen_back.store(true, Release);
            self.fell_back.notify_one();
        }
        Some(result)
    }

    pub fn fall_back(&self, why: impl ToString) {
        self.with_sender(|sender| sender.failure = Some(why.to_string()));
    }

    pub fn has_fallen_back(&self) -> bool {
        self.has_fallen_back.load(Acquire)
    }

    /// The bytes of the frames that only the replay has delivered, the first time that this is asked after it.
    pub fn take_replayed(&self) -> usize {
        match &mut *self.state.lock() {
            State::Rdma(_) => 0,
            State::Tcp(replayed) => std::mem::take(replayed),
        }
    }

    /// Falls back if the peer has. Until then nothing is sent on the stream, so any byte is the start of its replay.
    pub fn follow_peer(&self) {
        if !self.has_fallen_back() && self.stream.lock().read_ahead(1) {
            self.fall_back("the peer's queue pair has broken");
        }
    }

    /// The task, which runs on the transport thread until the link has fallen back.
    pub async fn attend(self: Arc<Self>) {
        let follow_peer = async {
            loop {
                self.follow_peer();
                if self.has_fallen_back() {
                    return;
                }
                self.stream.ready(false).await;
            }
        };
        tokio::select! {
            () = follow_peer => {}
            never = self.push_overdue() => never,
        }
    }

    async fn push_overdue(&self) -> ! {
        loop {
            let Some(oldest) = self.with_sender(|sender| sender.oldest_deferred()).flatten() else {
                self.deferred.notified().await;
                continue;
            };
            tokio::time::sleep(PATIENCE).await;
            self.with_sender(|sender| {
                if sender.oldest_deferred() == Some(oldest) {
                    sender.push_deferred();
                }
            });
        }
    }
}
