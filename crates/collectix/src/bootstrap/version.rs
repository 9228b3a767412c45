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

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (protocol {})", self.release.escape_debug(), self.protocol)
    }
}
