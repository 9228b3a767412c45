//! Supervises one running rank: forwards signals to it, relays its output, and cleans up when it ends.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{Notify, broadcast, mpsc, watch};
use tokio::time::sleep;

use super::failure::Cause;
use super::output::{Output, Stream};
use crate::platform::process::{ProcessTree, Signal};

/// How long a rank's helpers, such as a `tee`, may go on writing after it has ended by itself.
const LINGER: Duration = Duration::from_millis(250);

/// What becomes of the process that has this serial number.
pub(super) enum Event {
    Exited(usize, Result<(), Cause>),
    /// Its descendants are gone too.
    Gone(usize),
}

pub(super) struct RankProcess {
    pub(super) serial: usize,
    pub(super) rank: usize,
    pub(super) tree: ProcessTree,
    pub(super) signals: broadcast::Receiver<Signal>,
    /// Asks for this process alone to be killed.
    pub(super) kill: Arc<Notify>,
    pub(super) events: mpsc::UnboundedSender<Event>,
}

impl RankProcess {
    /// Returns when the rank's processes are gone and its output is written.
    pub(super) async fn supervise(mut self, output: Output, prefix: String) {
        let stdout = self.tree.root.stdout.take().expect("stdout is piped");
        let stderr = self.tree.root.stderr.take().expect("stderr is piped");
        let (died, has_died) = watch::channel(false);
        // A task of its own, so that this one wakes only for the exit, and so in the order of the exits.
        let relays = tokio::spawn(async move {
            tokio::join!(
                output.relay(stdout, Stream::Stdout, prefix.clone(), has_died.clone()),
                output.relay(stderr, Stream::Stderr, prefix, has_died),
            )
        });
        let relayed = relays.map(drop).shared();

        let signalled = self.wait().await;
        self.linger(signalled, relayed.clone()).await;
        drop(self.tree);
        _ = self.events.send(Event::Gone(self.serial));
        died.send_replace(true);
        relayed.await;
    }

    /// Waits for the rank itself, and returns the last signal that it was sent.
    async fn wait(&mut self) -> Option<Signal> {
        let mut signalled = None;
        let status = loop {
            tokio::select! {
                status = self.tree.root.wait() => break status,
                () = self.kill.notified() => {
                    self.tree.signal(Signal::KILL);
                    signalled = Some(Signal::KILL);
                }
                Ok(signal) = self.signals.recv() => {
                    self.tree.signal(signal);
                    signalled = Some(signal);
                }
            }
        };
        let rank = self.rank;
        let outcome = match status {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(Cause::Ended { rank, status }),
            Err(error) => Err(Cause::Wait { rank, error }),
        };
        _ = self.events.send(Event::Exited(self.serial, outcome));
        signalled
    }

    /// Waits for descendants to close the rank's pipes.
    ///
    /// After a signal they get the job's whole grace period, because a wrapper script dies at once while the
    /// program that it started may be saving its state.
    async fn linger(&mut self, mut signalled: Option<Signal>, pipes_closed: impl Future<Output = ()>) {
        let mut pipes_closed = pin!(pipes_closed);
        while signalled != Some(Signal::KILL) {
            tokio::select! {
                () = &mut pipes_closed => return,
                () = sleep(LINGER), if signalled.is_none() => return,
                Ok(signal) = self.signals.recv() => {
                    self.tree.signal(signal);
                    signalled = Some(signal);
                }
            }
        }
    }
}
