//! How a process applies to a member of a running job, at the port that the member has anyway.
//!
//! An application is an [inquiry](super::inquiry) that the member leaves unanswered while the applicant waits. So an
//! applicant that dies is withdrawn at once. It proves itself with the job's token. A job that has no token has an
//! *invitation* instead, which it leaves only in its store and in its ranks' private listings.

use std::sync::Arc;
use std::time::Duration;

use collectix_core::roster::TransitionalGroup;
use serde::{Deserialize, Serialize};

use super::directory::{Directory, PeerInfo};
use super::inquiry::Preamble;
use crate::net::Endpoint;

/// Ranks of different versions must be able to tell each other so. Every version therefore keeps this, and the encoding
/// of [`Question::Members`] and [`Answer::Members`].
pub(crate) const PREAMBLE: Preamble = *b"clljoin\x01";

/// How long a member keeps an application before it asks for a new one. The applicant's host may have vanished.
pub(crate) const LEASE: Duration = Duration::from_secs(10);
/// The most members in a list. Any one of them is enough.
const LISTED_MEMBERS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Members,
    /// `epoch` is that of the latest list that the applicant knows.
    Apply {
        job: u64,
        epoch: u32,
        info: PeerInfo,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    /// To an application this comes when the lease ends, or when the member has a later list.
    Members(MemberList),
    Admitted(Admission),
    /// The applicant was admitted, and has been left out since. It may apply again under a new key.
    TooLate,
}

/// Where some of a job's members listen. It holds nothing that is secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MemberList {
    /// What a newcomer must have in common with the job, as people read it: the version of the library, and then the
    /// digest of the topology file if there is one.
    pub version: String,
    pub job: u64,
    /// The epoch of the first group that had these members.
    pub epoch: u32,
    pub endpoints: Vec<Endpoint>,
}

/// All that a newcomer needs in order to start its rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub group: Arc<TransitionalGroup>,
    pub directory: Arc<Directory>,
}

impl MemberList {
    pub fn new(version: String, epoch: u32, directory: &Directory) -> Self {
        let members = directory.members().step_by(directory.size().div_ceil(LISTED_MEMBERS).max(1));
        let endpoints = members.map(|(_, info)| info.endpoint.clone()).collect();
        Self { version, job: directory.job(), epoch, endpoints }
    }
}
