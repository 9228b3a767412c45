//! Why a group failed. Every fault names who is to blame, by world rank.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Origin;
use crate::signature::Signature;

/// How many bytes of a text, or ranks of a list, are kept of what a peer reports.
const REPORT_LIMIT: usize = 4096;

/// The cause of a group's failure, the same on all members that heard of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Fault {
    /// Two ranks made different calls. `seq` is absent for a send and its receive.
    Mismatch { seq: Option<u32>, calls: Box<[CallReport; 2]> },
    /// A rank that was still needed is gone.
    Lost { peer: usize, how: DisconnectReason },
    /// Nothing moved for this long.
    Timeout { stalled: StalledRank, after: Duration },
    /// A rank waited this long for a message from any rank, and none came.
    NoSender { peer: usize, after: Duration },
    /// A rank gave the group up.
    Aborted { peer: usize },
    /// A user's operator, or the library itself, panicked.
    Panic { peer: usize, message: String },
    /// A rank's GPU runtime reported this error.
    Device { peer: usize, message: String },
    /// The other members have decided without this rank.
    LeftOut { peer: usize },
    /// This rank reaches too few members to decide anything, as these do not answer.
    NoQuorum { peer: usize, silent: Vec<usize> },
}

/// Why a call failed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The name of its group.
    pub group: Arc<str>,
    /// What is wrong with the group.
    pub fault: Arc<Fault>,
    /// The peers that the call was waiting for.
    pub(crate) awaited: Vec<usize>,
}

/// What one rank called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallReport {
    /// Who made the call.
    pub peer: usize,
    /// Absent if the call was so long ago that the rank has forgotten it.
    pub signature: Option<Signature>,
    /// The source line, if the rank could be asked for it.
    pub origin: Option<String>,
}

/// How a rank went away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DisconnectReason {
    /// Its connection ended without a goodbye.
    Died,
    /// It dropped the group, or ended in good order.
    Left,
    /// Its host says that nothing listens at its address.
    Vanished,
    /// No link to it could be opened, for this reason.
    Unreachable(String),
    /// It broke the protocol by sending this.
    Corrupt(String),
}

/// The rank at the end of a chain of waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StalledRank {
    /// Who it is.
    pub peer: usize,
    /// What is known of it.
    pub state: Stall,
}

/// What is known of a rank that holds things up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stall {
    /// It answers no heartbeat.
    Silent,
    /// It answers, and has not made the call.
    Absent,
    /// It answers, and nothing more is known.
    Slow,
    /// It cast no vote.
    Missing,
    /// It waits for its own GPU.
    Device,
}

impl DisconnectReason {
    /// Whether the rank has ended, as opposed to being out of reach.
    pub fn is_certain(&self) -> bool {
        matches!(self, Self::Died | Self::Left | Self::Vanished)
    }
}

impl Fault {
    /// Cuts a peer's report down to a size that can be kept for every group.
    pub(crate) fn truncate(&mut self) {
        match self {
            Self::Mismatch { calls, .. } => calls.iter_mut().for_each(CallReport::truncate),
            Self::Lost {
                how: DisconnectReason::Unreachable(text) | DisconnectReason::Corrupt(text), ..
            }
            | Self::Panic { message: text, .. }
            | Self::Device { message: text, .. } => truncate(text),
            Self::NoQuorum { silent, .. } => *silent = silent[..silent.len().min(REPORT_LIMIT)].to_vec(),
            Self::Lost { .. }
            | Self::Timeout { .. }
            | Self::NoSender { .. }
            | Self::Aborted { .. }
            | Self::LeftOut { .. } => {}
        }
    }

    /// The ranks to blame.
    pub fn culprits(&self) -> Vec<usize> {
        match self {
            Self::Mismatch { calls, .. } => calls.iter().map(|call| call.peer).collect(),
            Self::NoQuorum { silent, .. } if !silent.is_empty() => silent.clone(),
            Self::Timeout { stalled: StalledRank { peer, .. }, .. }
            | Self::NoQuorum { peer, .. }
            | Self::LeftOut { peer }
            | Self::Device { peer, .. }
            | Self::Lost { peer, .. }
            | Self::NoSender { peer, .. }
            | Self::Aborted { peer }
            | Self::Panic { peer, .. } => vec![*peer],
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mismatch { calls, .. } => {
                let [one, other] = &**calls;
                f.write_str("the ranks disagree")?;
                one.write_beside(other, f)?;
                other.write_beside(one, f)
            }
            Self::Lost { peer, how } => match how {
                DisconnectReason::Died => {
                    write!(f, "rank {peer} died: its connection ended without a farewell")
                }
                DisconnectReason::Left => write!(f, "rank {peer} left without making this call"),
                DisconnectReason::Vanished => {
                    write!(f, "rank {peer} is gone: nothing listens at its address")
                }
                DisconnectReason::Unreachable(why) => write!(f, "rank {peer} cannot be reached: {why}"),
                DisconnectReason::Corrupt(what) => {
                    write!(f, "rank {peer} broke the protocol: it sent {what}")
                }
            },
            Self::Timeout { stalled: StalledRank { peer, state }, after } => {
                let state = match state {
                    Stall::Silent => "is silent: it may be stopped or cut off",
                    Stall::Absent => "is alive but has not made the call",
                    Stall::Device => "is waiting for its device, where a kernel, a copy or the driver hangs",
                    Stall::Missing => "took no part in an agreement",
                    Stall::Slow => "is alive but makes no progress",
                };
                write!(f, "timed out after {after:?}: rank {peer} {state}")
            }
            Self::NoSender { peer, after } => {
                write!(f, "timed out after {after:?}: rank {peer} waits for any rank, and none has sent")
            }
            Self::LeftOut { peer } => {
                write!(f, "the others have gone on without rank {peer}, which came too late")
            }
            Self::NoQuorum { peer, silent } => {
                write!(f, "rank {peer} reaches too few members to go on")?;
                if silent.is_empty() { Ok(()) } else { write!(f, ": no answer from {}", name_ranks(silent)) }
            }
            Self::Aborted { peer } => write!(f, "rank {peer} aborted the group"),
            Self::Device { peer, message } => write!(f, "the device of rank {peer} failed: {message}"),
            Self::Panic { peer, message } => write!(f, "rank {peer} panicked: {message}"),
        }
    }
}

fn truncate(text: &mut String) {
    let end = (0..=REPORT_LIMIT).rfind(|&end| text.is_char_boundary(end));
    text.truncate(end.unwrap_or(0));
    text.shrink_to_fit();
}

/// What a panic said.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a value that is not text").to_owned()
}

/// `rank 2, rank 5`, cut short if there are many.
pub fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 8;
    let names = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ");
    if ranks.len() > SHOWN { format!("{names} and {} more", ranks.len() - SHOWN) } else { names }
}

impl CallReport {
    /// A rank's report of its own call.
    pub fn of(peer: usize, signature: Signature, origin: Origin) -> Self {
        Self { peer, signature: Some(signature), origin: Some(origin.to_string()) }
    }

    pub(crate) fn truncate(&mut self) {
        self.origin.iter_mut().for_each(truncate);
    }

    fn write_beside(&self, other: &Self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(signature) = self.signature else {
            return write!(f, "\n  rank {} called something else", self.peer);
        };
        write!(f, "\n  rank {} called {signature}", self.peer)?;
        if let Some(difference) = other.signature.and_then(|other| signature.hidden_difference(&other)) {
            write!(f, " with {difference}")?;
        }
        self.origin.iter().try_for_each(|origin| write!(f, " at {origin}"))
    }
}
