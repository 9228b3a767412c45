//! Accepts connections, and owns the task that serves each of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::protocol::GREETING;
use super::session::Session;
use crate::net::{self, PendingHandshakes};
use crate::runtime::threads::transport_thread;
use crate::store::table::Table;

/// How long a connection may hold a descriptor before it shows that it is a client.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// A running store. Dropping it closes its port and connections soon after.
pub(crate) struct Server {
    /// Each signals by being dropped.
    stop: oneshot::Sender<()>,
    closed: oneshot::Receiver<()>,
}

impl Server {
    /// Serves `table` on the transport thread. A client beyond `max_clients` is hung up on.
    pub(super) fn start(
        listener: std::net::TcpListener,
        max_clients: usize,
        table: Table,
    ) -> io::Result<Server> {
        let ((stop, stopped), (has_closed, closed)) = (oneshot::channel(), oneshot::channel());
        transport_thread().map_err(io::Error::other)?.spawn(async move {
            if let Ok(listener) = TcpListener::from_std(listener) {
                listen(listener, max_clients, table, stopped).await;
            }
            drop(has_closed);
        });
        Ok(Server { stop, closed })
    }

    /// Returns once the port and every connection are closed. Pending queries go unanswered.
    pub async fn close(self) {
        drop(self.stop);
        let _ = self.closed.await;
    }
}

async fn listen(listener: TcpListener, max_clients: usize, table: Table, mut stopped: oneshot::Receiver<()>) {
    let table = Arc::new(Mutex::new(table));
    let (mut unidentified, mut greetings, mut sessions) =
        (PendingHandshakes::default(), JoinSet::new(), JoinSet::new());
    let mut admitted = 0;
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => break,
            // A session's error is its client's to report, who sees the hang-up.
            Some(_) = sessions.join_next() => {}
            Some(greeted) = greetings.join_next() => {
                if let Ok(Ok(stream)) = greeted && sessions.len() < max_clients {
                    admitted += 1;
                    sessions.spawn(Session::new(admitted, Arc::clone(&table)).run(stream));
                }
            }
            stream = net::accept(&listener, || {}) => {
                unidentified.admit(greetings.spawn(read_greeting(stream, GREETING_TIMEOUT)));
            }
        }
    }
    drop(listener);
    greetings.shutdown().await;
    sessions.shutdown().await;
}

pub(super) async fn read_greeting(mut stream: TcpStream, timeout: Duration) -> io::Result<TcpStream> {
    let mut greeting = [0; GREETING.len()];
    tokio::time::timeout(timeout, stream.read_exact(&mut greeting)).await??;
    if greeting == GREETING { Ok(stream) } else { Err(io::ErrorKind::InvalidData.into()) }
}
