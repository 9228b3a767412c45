//! Which build of the library a rank runs. Only ranks of one version form a group.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::transport::auth::PREAMBLE;

/// Every version must keep this shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    pub release: String,
    /// The number of the protocol between ranks. It tells apart builds that have the same release number.
    pub protocol: u32,
}

impl Version {
    pub fn own() -> Self {
        Self { release: env!("CARGO_PKG_VERSION").into(), protocol: PREAMBLE[PREAMBLE.len() - 1].into() }
    }

    /// The version of a rank whose messages name none.
    pub fn first() -> Self {
        Self { release: "0.1.0".into(), protocol: 1 }
    }

    /// The reason why `rank`, which runs this version, cannot join a rank 0 that runs `root`.
    pub fn mismatch(&self, rank: usize, root: &Self) -> String {
        format!("the ranks run different versions of collectix: rank {rank} has {self} and rank 0 has {root}")
    }
}

/// What a newcomer must have in common with a running job. It travels as text, which every version can show.
pub(super) struct Terms(pub String);

impl Terms {
    const SEPARATOR: &str = " with topology ";

    /// This version, and the topology file that has this digest.
    pub fn own(topology: Option<u64>) -> Self {
        let topology = topology.map(|digest| format!("{}{digest:016x}", Self::SEPARATOR));
        Self(Version::own().to_string() + &topology.unwrap_or_default())
    }

    /// The reason why a process with these terms cannot join the `job`, if there is one.
    pub fn mismatch(&self, job: &Self) -> Option<String> {
        Some(match (self.parts(), job.parts()) {
            ((ours, _), (theirs, _)) if ours != theirs => {
                format!("the job runs collectix {}, and this process has {ours}", theirs.escape_debug())
            }
            ((_, ours), (_, theirs)) if ours == theirs => return None,
            ((_, None), _) => "the job has COLLECTIX_TOPOLOGY set, and this process has not".to_owned(),
            (_, (_, None)) => "this process has COLLECTIX_TOPOLOGY set, and the job has not".to_owned(),
            _ => "the job and this process have different files in COLLECTIX_TOPOLOGY".to_owned(),
        })
    }

    fn parts(&self) -> (&str, Option<&str>) {
        self.0
            .split_once(Self::SEPARATOR)
            .map_or((&self.0, None), |(version, digest)| (version, Some(digest)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (protocol {})", self.release.escape_debug(), self.protocol)
    }
}
