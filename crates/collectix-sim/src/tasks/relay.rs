//! Finds a thread on which a rank's runtime may run.
//!
//! Tokio refuses to run a runtime within another. So under `#[tokio::test]` each turn is taken on a second thread, while
//! the simulation's own thread waits. The world goes there and comes back with it. Tasks are `Send`, so they cannot tell.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use tokio::runtime::{Handle, Runtime};

use super::panics;
use super::scheduler::{Turn, take_turn};
use crate::world::{self, World};

type Loan = Option<Box<World>>;
type Channels = (Sender<(Arc<Runtime>, Loan)>, Receiver<(Result<Turn, String>, Loan)>);

pub struct Relay {
    is_within_runtime: bool,
    /// The thread starts with the first turn, and ends when these are dropped.
    channels: Option<Channels>,
}

impl Relay {
    /// Must be called before any rank's runtime is entered.
    pub fn new() -> Self {
        Self { is_within_runtime: Handle::try_current().is_ok(), channels: None }
    }

    /// Fails with the text of a task's panic.
    pub(super) fn run(&mut self, runtime: &Arc<Runtime>) -> Result<Turn, String> {
        if !self.is_within_runtime {
            return panics::watch(|| take_turn(runtime));
        }
        let (requests, replies) = self.channels.get_or_insert_with(start_thread);
        requests.send((Arc::clone(runtime), world::swap(None))).expect("the thread outlives its channel");
        let (turn, world) = replies.recv().expect("tokio catches the panics of tasks");
        world::swap(world);
        turn
    }
}

fn start_thread() -> Channels {
    let ((requests, incoming), (outgoing, replies)) = (channel::<(Arc<Runtime>, Loan)>(), channel());
    std::thread::spawn(move || {
        for (runtime, world) in incoming {
            world::swap(world);
            let turn = collectix::driver::unconstrained(|| panics::watch(|| take_turn(&runtime)));
            drop(runtime);
            _ = outgoing.send((turn, world::swap(None)));
        }
    });
    (requests, replies)
}
