//! What the root and the clients have in common. It all runs on the store's thread, which may block.

use std::io;
use std::net::TcpListener;
use std::time::Duration;

use flume::RecvTimeoutError;

use super::long_join::LongJoin;
use super::messages::{ClientMessage, Placement, StoreChannel};
use super::registry::{Claim, JoinError};
use super::settings::{JoinConfig, Transport};
use super::store_source::{StoreRoute, StoreSource};
use crate::deadline::Deadline;
use crate::net::{Reach, interfaces};
use crate::secret::Nonce;
use crate::transport::directory::Directory;

/// How long a rank stays to pass an error on, or to receive one.
pub(super) const LINGER: Duration = Duration::from_secs(2);

/// What the store's thread tells its rank.
pub(super) enum Milestone {
    Listening(TcpListener),
    /// At rank 0 only.
    Directory(Directory),
}

/// Why a rank could not join.
pub(super) enum RendezvousError {
    Failed(JoinError),
    Store(io::Error),
    /// A later rank 0 has taken over the store and its clients.
    Replaced,
}

impl From<JoinError> for RendezvousError {
    fn from(error: JoinError) -> Self {
        Self::Failed(error)
    }
}

impl From<io::Error> for RendezvousError {
    fn from(error: io::Error) -> Self {
        Self::Store(error)
    }
}

pub(super) struct Participant {
    pub config: JoinConfig,
    /// This process's key in the directory.
    pub key: u64,
    pub source: StoreSource,
    pub timeout: Duration,
    pub deadline: Deadline,
    pub long_join: LongJoin,
    /// Known once a TCP store has been reached.
    pub path: Option<StoreRoute>,
    pub milestones: flume::Sender<Milestone>,
    pub connected: flume::Receiver<Result<(), JoinError>>,
}

impl Participant {
    /// Takes part in the meeting, and returns once the store has been dropped.
    pub fn meet(mut self) -> Result<(), JoinError> {
        let outcome =
            if self.config.rank == 0 { super::root::run(&mut self) } else { super::client::run(&mut self) };
        outcome.map_err(|error| match error {
            RendezvousError::Failed(error) => error,
            RendezvousError::Replaced => {
                JoinError::new("two processes claim rank 0, and the other came later", &[0])
            }
            RendezvousError::Store(error) if self.config.rank > 0 && self.source.master().is_some() => {
                JoinError::new(
                    format!("lost rank 0, or its group formed without this process: {error}"),
                    &[0],
                )
            }
            RendezvousError::Store(error) => JoinError::new(format!("{} failed: {error}", self.source), &[]),
        })
    }

    pub fn open_channel(&mut self) -> Result<StoreChannel, JoinError> {
        let (store, path) = self.source.reach(self.config.rank, self.deadline, self.timeout)?;
        self.path = path;
        let secret = self.config.peer.credentials.secret.clone();
        Ok(StoreChannel { store, secret, rank: self.config.rank, run_id: Nonce::default() })
    }

    pub fn claim(&self) -> Claim {
        Claim {
            size: self.config.size,
            job: self.config.job.clone(),
            who: format!("process {} on {}", std::process::id(), gethostname::gethostname().display()),
            machine: interfaces::machine(),
            store: self.path.map(|path| path.store),
            memory_domain: self.config.peer.memory_domain,
            must_share: self.config.peer.transport == Transport::Shm,
            uses_tls: self.config.peer.credentials.tls.is_some(),
            expects_newcomers: self.config.expects_newcomers,
            topology: self.config.peer.topology.digest,
        }
    }

    /// Opens this rank's port, and returns the message that tells the root how that went.
    pub fn listen(&self, placement: Placement) -> ClientMessage {
        let reach = match (placement, self.path) {
            (Placement::OneMachine, _) => Reach::Machine,
            // On Debian a host's own name resolves to loopback. The address at which others reached the store
            // is then this machine's.
            (Placement::Spread { store }, Some(path)) if path.own.is_loopback() => {
                Reach::Cluster { proven: store }
            }
            (Placement::Spread { .. }, path) => Reach::Cluster { proven: path.map(|path| path.own) },
        };
        match self.config.peer.listen(reach, self.key) {
            Ok((listener, info)) => {
                let _ = self.milestones.send(Milestone::Listening(listener));
                ClientMessage::PeerInfo(info)
            }
            Err(why) => ClientMessage::CannotListen(why),
        }
    }

    pub fn publish_directory(&self, directory: Directory) {
        let _ = self.milestones.send(Milestone::Directory(directory));
    }

    /// Whether the ranks have connected, if that becomes known within `wait`.
    pub fn connected(&self, wait: Duration) -> Option<Result<(), JoinError>> {
        match self.connected.recv_timeout(wait) {
            Ok(connected) => Some(connected),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(JoinError::new("rank 0 could not start", &[0]))),
        }
    }
}
