//! The choice among the types of link.

use std::str::FromStr;

use collectix_core::name::{self, UnknownName};

use crate::platform::environment::{Environment, parse};
use crate::transport::rdma;

/// How ranks in different processes exchange data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory where two ranks can share it, and TCP elsewhere. With `COLLECTIX_RDMA=1`, RDMA is tried before TCP.
    #[default]
    Auto,
    /// Shared memory, or else an error.
    Shm,
    /// TCP, even within a host.
    Tcp,
    /// RDMA over InfiniBand or RoCE, even within a host, or else an error. It needs Linux, and cannot be used with TLS.
    Rdma,
}

impl Transport {
    /// `set` is what the builder has been given.
    pub(super) fn read(set: Option<Self>, environment: &Environment) -> crate::error::Result<Self> {
        Ok(environment.or(set, "COLLECTIX_TRANSPORT", "auto, shm, tcp or rdma", parse)?.unwrap_or_default())
    }

    pub(super) fn may_share_memory(self) -> bool {
        matches!(self, Self::Auto | Self::Shm)
    }

    /// The name of the only connector that may be used, unless the choice is left open.
    pub(crate) fn required_link(self) -> Option<&'static str> {
        match self {
            Self::Auto => None,
            Self::Shm => Some("shm"),
            Self::Tcp => Some("tcp"),
            Self::Rdma => Some("rdma"),
        }
    }

    /// For `collectix doctor`: the RDMA port that a rank would use, or why there is none.
    #[doc(hidden)]
    pub fn describe_rdma_port() -> Result<String, String> {
        rdma::describe_port(&Environment::capture())
    }
}

impl FromStr for Transport {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        name::parse("transport", &[Self::Auto, Self::Shm, Self::Tcp, Self::Rdma], text)
    }
}
