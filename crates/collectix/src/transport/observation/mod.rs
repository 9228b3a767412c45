//! Lets `collectix status` and the launcher ask a running rank what it is doing, at the port that the rank has anyway.
//!
//! An *observer* is no member of the job. It makes one [inquiry](super::inquiry) on each connection, and no question changes anything.
//! Invariants:
//!
//! - An observer proves itself with the job's token, or with the job's *observer key*. Only members can compute that key,
//!   and they [list](Entry) it for their own user. So a job with no token can be observed only from its own hosts.
//! - Neither the observer key nor any answer is of use in joining the job, or in passing for a member.

mod entry;
mod observer;
mod responder;

use serde::{Deserialize, Serialize};

pub(crate) use self::entry::Entry;
pub use self::observer::Unanswered;
pub(crate) use self::observer::{Members, Observer};
pub(crate) use self::responder::Responder;
use crate::net::Endpoint;
use crate::secret::{Mac, Secret};

/// Opens an observer's connection, in place of a member's preamble. The last byte is the version of what follows.
pub(super) const PREAMBLE: [u8; 8] = *b"cllobs\0\x01";

#[derive(Serialize, Deserialize)]
enum Question {
    Members,
    /// The rank's flight record, with at most so many calls that have ended.
    Record {
        recent: usize,
    },
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Members {
        job: u64,
        endpoints: Vec<(usize, Endpoint)>,
    },
    /// As JSON, which has a stable format.
    Record(String),
}

fn secret_of_key(key: &Mac) -> Secret {
    Secret::default().derive(key)
}
