//! What rank 0 and its guests do alike at the meeting, on a thread that may block.

use std::io;
use std::net::TcpListener;
use std::time::Duration;

use flume::RecvTimeoutError;

use super::post::{Layout, Post, Word};
use super::roll::{Claim, Refusal};
use super::venue::{Path, Venue};
use crate::deadline::Deadline;
use crate::net::{Network, Reach, interfaces};
use crate::runtime::threads::cores;
use crate::secret::{Nonce, Secret};
use crate::transport::directory::{Directory, PeerInfo};

/// How long a rank stays on to pass a refusal along, or to hear one.
pub(super) const PARTING: Duration = Duration::from_secs(2);

/// What the meeting's thread tells its rank.
pub(super) enum Progress {
    Listening(TcpListener),
    /// At rank 0 only.
    Directory(Directory),
}

/// How a meeting fails.
pub(super) enum Setback {
    Refused(Refusal),
    Store(io::Error),
    /// A later rank 0 has taken over the meeting and its guests.
    Replaced,
}

impl From<Refusal> for Setback {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Store(error)
    }
}

/// What a rank knows of itself before the meeting.
pub(super) struct Identity {
    pub key: u64,
    pub memory_domain: Option<u64>,
    pub core_domain: Option<u64>,
    pub must_share: bool,
    pub uses_tls: bool,
}

pub(super) struct Attendee {
    pub rank: usize,
    pub size: usize,
    pub identity: Identity,
    pub venue: Venue,
    pub secret: Secret,
    pub network: Network,
    pub timeout: Duration,
    pub deadline: Deadline,
    /// Known once a TCP store has been reached.
    pub path: Option<Path>,
    pub progress: flume::Sender<Progress>,
    pub linked: flume::Receiver<Result<(), Refusal>>,
}

impl Attendee {
    /// Returns once the store is let go of.
    pub fn meet(mut self) -> Result<(), Refusal> {
        let outcome =
            if self.rank == 0 { super::chair::preside(&mut self) } else { super::guest::attend(&mut self) };
        outcome.map_err(|setback| match setback {
            Setback::Refused(refusal) => refusal,
            Setback::Replaced => Refusal::new("two processes claim rank 0, and the other came later", &[0]),
            Setback::Store(error) if self.rank > 0 && self.venue.served_at().is_some() => {
                Refusal::new(format!("lost rank 0, or its group formed without this process: {error}"), &[0])
            }
            Setback::Store(error) => Refusal::new(format!("{} failed: {error}", self.venue), &[]),
        })
    }

    pub fn enter(&mut self) -> Result<Post, Refusal> {
        let (store, path) = self.venue.reach(self.rank, self.deadline, self.timeout)?;
        self.path = path;
        Ok(Post { store, secret: self.secret.clone(), rank: self.rank, meeting: Nonce::default() })
    }

    pub fn claim(&self) -> Claim {
        let Identity { memory_domain, must_share, uses_tls, .. } = self.identity;
        let who = format!("process {} on {}", std::process::id(), gethostname::gethostname().display());
        let (machine, store) = (interfaces::machine(), self.path.map(|path| path.store));
        Claim { size: self.size, who, machine, store, memory_domain, must_share, uses_tls }
    }

    /// Opens this rank's port, and returns the word that tells how that went.
    pub fn listen(&self, layout: Layout) -> Word {
        let reach = match (layout, self.path) {
            (Layout::OneMachine, _) => Reach::Machine,
            // A name that leads to loopback here, as on Debian, leads others to this machine.
            (Layout::Spread { store }, Some(path)) if path.own.is_loopback() => {
                Reach::Cluster { proven: store }
            }
            (Layout::Spread { .. }, path) => Reach::Cluster { proven: path.map(|path| path.own) },
        };
        match self.network.listen(reach) {
            Ok((_, endpoint)) if endpoint.addresses.is_empty() => {
                Word::CannotListen("its host has no address but loopback: set COLLECTIX_ADDRESS".into())
            }
            Ok((listener, endpoint)) => {
                let _ = self.progress.send(Progress::Listening(listener));
                let Identity { key, memory_domain, core_domain, .. } = self.identity;
                Word::PeerInfo(PeerInfo { endpoint, key, memory_domain, core_domain, cores: cores() })
            }
            Err(error) => Word::CannotListen(error.to_string()),
        }
    }

    pub fn spread(&self, directory: Directory) {
        let _ = self.progress.send(Progress::Directory(directory));
    }

    /// Whether the ranks have linked up, if that becomes known within `patience`.
    pub fn linked(&self, patience: Duration) -> Option<Result<(), Refusal>> {
        match self.linked.recv_timeout(patience) {
            Ok(linked) => Some(linked),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(Refusal::new("rank 0 could not start", &[0]))),
        }
    }
}
