//! The async side of the meeting at the store.
//!
//! A store blocks, and may be the user's own, so it is called and dropped only on a thread that does nothing
//! else. Every wait for that thread has a deadline.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout_at;

use super::cannot_join;
use super::long_join::LongJoin;
use super::participant::{LINGER, Milestone, Participant};
use super::registry::JoinError;
use super::settings::JoinConfig;
use super::store_source::StoreSource;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, Result};
use crate::store::tcp::Server;
use crate::transport::directory::Directory;

pub(crate) struct Rendezvous {
    /// This process's key in the directory.
    pub key: u64,
    /// The timeout of the meeting, and of the rank's calls.
    pub timeout: Duration,
    pub master_port: Option<u16>,
    /// The store's thread has ended by then, unless the store hangs.
    limit: Deadline,
    milestones: flume::Receiver<Milestone>,
    connected: Option<flume::Sender<Result<(), JoinError>>>,
    outcome: flume::Receiver<Result<(), JoinError>>,
    server: Option<Server>,
    /// Rank 0 stays until the others have heard of a failure. Any other rank that serves the store cannot know
    /// when they have, and so lingers unless the group has formed.
    must_linger: bool,
    /// Other ranks may need a unique id's store after this one's thread has ended.
    _id_server: Option<Arc<Server>>,
}

impl Rendezvous {
    /// Serves the store, if that falls to this rank, and starts the store's thread.
    pub fn start(
        config: &JoinConfig,
        source: StoreSource,
        timeout: Duration,
        long_join: LongJoin,
    ) -> Result<Self> {
        let &JoinConfig { rank, size, .. } = config;
        let key = super::new_key()?;
        let deadline = Deadline::after(timeout);
        let server = source.master().map_or(Ok(None), |master| master.serve(rank, size, deadline))?;
        let master_port = source.master().map(|master| master.port);
        let _id_server = if let StoreSource::Id(id) = &source { id._server.clone() } else { None };
        let (milestones, connected, outcome) = (flume::unbounded(), flume::unbounded(), flume::unbounded());
        let participant = Participant {
            config: config.clone(),
            key,
            source,
            timeout,
            deadline,
            long_join,
            path: None,
            milestones: milestones.0,
            connected: connected.1,
        };
        let thread = std::thread::Builder::new().name("collectix-store".into());
        thread.spawn(move || outcome.0.send(participant.meet())).map_err(cannot_join)?;
        let limit = deadline.extended(2 * LINGER);
        let (milestones, connected, outcome) = (milestones.1, Some(connected.0), outcome.1);
        Ok(Self {
            key,
            timeout,
            master_port,
            limit,
            milestones,
            connected,
            outcome,
            server,
            must_linger: rank > 0,
            _id_server,
        })
    }

    /// This rank's own port, which opens once all ranks have arrived.
    pub(super) async fn listener(&self) -> Result<TcpListener> {
        match self.next().await {
            Some(Milestone::Listening(listener)) => Ok(listener),
            _ => Err(self.failure().await),
        }
    }

    /// Waits for the directory to come from the Transport. Rank 0 first gives it to its own, through `publish`.
    pub(super) async fn directory(
        &self,
        directory: oneshot::Receiver<Arc<Directory>>,
        publish: impl Fn(Arc<Directory>),
    ) -> Result<Arc<Directory>> {
        let failure = async {
            while let Some(Milestone::Directory(directory)) = self.next().await {
                publish(Arc::new(directory));
            }
        };
        tokio::select! {
            biased;
            Ok(directory) = directory => Ok(directory),
            () = failure => Err(self.failure().await),
        }
    }

    /// Ends the meeting with the result of the first barrier. Rank 0 passes its result on through the store, which
    /// also reaches the ranks that it could not connect to.
    pub async fn finish(&mut self, connected: Result<()>) -> Result<()> {
        let connected = connected.map_err(|error| {
            let is_timeout = error.kind() == ErrorKind::Timeout;
            let hint = if is_timeout { "\n  all ranks had arrived: is a firewall between them?" } else { "" };
            JoinError::new(format!("{error}{hint}"), error.ranks())
        });
        self.connected.take().map(|root| root.send(connected.clone()));
        let soon = Deadline::after(2 * LINGER);
        self.limit = if connected.is_ok() { self.limit.max(soon) } else { soon };
        connected.and(self.outcome().await)?;
        self.must_linger = false;
        Ok(())
    }

    /// Stops serving the store, and returns once the master port is free.
    pub async fn close_store(&mut self) {
        if let Some(server) = self.server.take() {
            if self.must_linger {
                tokio::time::sleep(LINGER).await;
            }
            server.close().await;
        }
    }

    /// Returns nothing if the thread has ended or hangs.
    async fn next(&self) -> Option<Milestone> {
        timeout_at(self.limit.instant().into(), self.milestones.recv_async()).await.ok()?.ok()
    }

    async fn failure(&self) -> Error {
        let outcome = self.outcome().await;
        outcome
            .err()
            .unwrap_or_else(|| JoinError::new("rank 0 formed its group without this process", &[0]))
            .into()
    }

    async fn outcome(&self) -> Result<(), JoinError> {
        match timeout_at(self.limit.instant().into(), self.outcome.recv_async()).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(JoinError::new("the store panicked", &[])),
            Err(_) => Err(JoinError::new(format!("the store did not answer within {:?}", self.timeout), &[])),
        }
    }
}
