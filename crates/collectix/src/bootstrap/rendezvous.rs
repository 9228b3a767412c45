//! The meeting, as its rank sees it.
//!
//! A store blocks, and may be the user's own, so it is called and dropped only on a thread that does
//! nothing else. Every wait for that thread has a deadline.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout_at;

use super::attendee::{Attendee, Identity, PARTING, Progress};
use super::roll::Refusal;
use super::venue::Venue;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::host;
use crate::settings::{Meeting, Transport};
use crate::store::tcp::Server;
use crate::transport::directory::Directory;

pub(super) struct Rendezvous {
    pub key: u64,
    timeout: Duration,
    /// By when the thread has ended, unless the store hangs.
    limit: Deadline,
    progress: flume::Receiver<Progress>,
    linked: Option<flume::Sender<Result<(), Refusal>>>,
    outcome: flume::Receiver<Result<(), Refusal>>,
    server: Option<Server>,
    /// Other ranks may need a unique id's store after this one's thread has ended.
    _id_server: Option<Arc<Server>>,
}

impl Rendezvous {
    /// Does not block.
    pub fn start(meeting: &Meeting, venue: Venue, timeout: Duration) -> Result<Self> {
        let &Meeting { rank, size, transport, .. } = meeting;
        let system = |error: std::io::Error| Error::new(ErrorKind::System, format!("cannot join: {error}"));
        let key = getrandom::u64().map_err(|error| system(error.into()))?;
        let server = if rank == 0 { venue.serve(size)? } else { None };
        let _id_server = if let Venue::Id(id) = &venue { id._server.clone() } else { None };
        let (progress, linked, outcome) = (flume::unbounded(), flume::unbounded(), flume::unbounded());
        let deadline = Deadline::after(timeout);
        let attendee = Attendee {
            rank,
            size,
            identity: Identity {
                key,
                memory_domain: host::memory_domain().filter(|_| transport != Transport::Tcp),
                core_domain: host::core_domain(),
                must_share: transport == Transport::Shm,
                uses_tls: meeting.tls.is_some(),
            },
            venue,
            secret: meeting.secret.clone(),
            network: meeting.network.clone(),
            timeout,
            deadline,
            path: None,
            progress: progress.0,
            linked: linked.1,
        };
        let thread = std::thread::Builder::new().name("collectix-join".into());
        thread.spawn(move || outcome.0.send(attendee.meet())).map_err(system)?;
        let limit = deadline.extended(2 * PARTING);
        let (progress, linked, outcome) = (progress.1, Some(linked.0), outcome.1);
        Ok(Self { key, timeout, limit, progress, linked, outcome, server, _id_server })
    }

    /// This rank's own port, which opens once all ranks have arrived.
    pub async fn listener(&self) -> Result<TcpListener> {
        match self.next().await {
            Some(Progress::Listening(listener)) => Ok(listener),
            _ => Err(self.failure().await),
        }
    }

    /// Rank 0 calls `spread`, after which every rank's `directory` resolves.
    pub async fn directory(
        &self,
        directory: oneshot::Receiver<Arc<Directory>>,
        spread: impl Fn(Arc<Directory>),
    ) -> Result<Arc<Directory>> {
        let failure = async {
            while let Some(Progress::Directory(directory)) = self.next().await {
                spread(Arc::new(directory));
            }
        };
        tokio::select! {
            biased;
            Ok(directory) = directory => Ok(directory),
            () = failure => Err(self.failure().await),
        }
    }

    /// Ends the meeting with the result of linking up. Rank 0's reaches the ranks that no link has.
    pub async fn conclude(&mut self, linked: Result<()>) -> Result<()> {
        let linked = linked.map_err(|error| Refusal::new(&error, error.ranks()));
        self.linked.take().map(|chair| chair.send(linked.clone()));
        let soon = Deadline::after(2 * PARTING);
        self.limit = if linked.is_ok() { self.limit.max(soon) } else { soon };
        Ok(linked.and(self.outcome().await)?)
    }

    /// Returns once the master port is free.
    pub async fn leave(&mut self) {
        if let Some(server) = self.server.take() {
            server.close().await;
        }
    }

    /// Nothing, if the thread has ended or hangs.
    async fn next(&self) -> Option<Progress> {
        timeout_at(self.limit.instant().into(), self.progress.recv_async()).await.ok()?.ok()
    }

    async fn failure(&self) -> Error {
        let outcome = self.outcome().await;
        outcome
            .err()
            .unwrap_or_else(|| Refusal::new("rank 0 formed its group without this process", &[0]))
            .into()
    }

    async fn outcome(&self) -> Result<(), Refusal> {
        match timeout_at(self.limit.instant().into(), self.outcome.recv_async()).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Refusal::new("the store panicked", &[])),
            Err(_) => Err(Refusal::new(format!("the store did not answer within {:?}", self.timeout), &[])),
        }
    }
}
