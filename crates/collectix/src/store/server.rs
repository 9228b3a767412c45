//! Accepts connections, and owns the task that serves each of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use super::session::Session;

/// How long a connection may hold a descriptor before it shows that it is a client.
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// A running store. Dropping it closes its port and connections on the runtime's next turns.
pub(crate) struct Server {
    /// Signals by being dropped.
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    /// Serves an empty store on the current runtime.
    pub(crate) fn serve(listener: TcpListener) -> Server {
        let (stop, stopped) = oneshot::channel();
        Server { stop, task: tokio::spawn(listen(listener, stopped)) }
    }

    /// Returns once the port and every connection are closed. Pending queries go unanswered.
    pub(crate) async fn close(self) {
        drop(self.stop);
        // However the task ended, it has dropped its sockets.
        let _ = self.task.await;
    }
}

async fn listen(listener: TcpListener, mut stopped: oneshot::Receiver<()>) {
    let table = Arc::default();
    let mut sessions = JoinSet::new();
    let mut accepted = 0;
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => break,
            // A session's error is its client's to report, who sees the hang-up.
            Some(_) = sessions.join_next() => {}
            (stream, _) = persist(|| listener.accept()) => {
                accepted += 1;
                sessions.spawn(Session::new(accepted, Arc::clone(&table)).run(stream, GREETING_PATIENCE));
            }
        }
    }
    drop(listener);
    sessions.shutdown().await;
}

/// Retries `accept` until it succeeds. A listener that is out of descriptors stays ready, so
/// without the pause this would spin.
pub(super) async fn persist<T, F: Future<Output = io::Result<T>>>(mut accept: impl FnMut() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}
