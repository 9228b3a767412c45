//! The link over InfiniBand or RoCE: a reliable queue pair, with a TCP link behind it to fall back to.
//!
//! The handshake only agrees to try RDMA, because making a queue pair blocks. The two ends then set it up over the data
//! stream. `linux` has the link itself.

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

mod settings;

use std::io;

use serde::{Deserialize, Serialize};

pub(crate) use self::settings::{RdmaSettings, describe_port, is_in_use};
use super::connector::{Connector, LinkSettings, LinkSetup};
use super::directory::Route;
use super::tcp::TcpConnector;
use crate::codec;

const NAME: &str = "rdma";

pub(super) struct RdmaConnector;

/// The answer is that of the TCP link.
#[derive(Serialize, Deserialize)]
struct RdmaOffer {
    /// How many ranks the job has, which sets the size of the rings.
    ranks: usize,
    tcp_offer: Vec<u8>,
}

impl Connector for RdmaConnector {
    fn name(&self) -> &'static str {
        NAME
    }

    /// Only the set-up shows whether there is a route.
    fn can_connect(&self, _: &Route) -> bool {
        true
    }

    fn needs_data_stream(&self) -> bool {
        true
    }

    fn offer(&self, route: &Route) -> io::Result<LinkSetup> {
        let (adapter, ranks) = (route.links.rdma.adapter()?, route.directory.size());
        let LinkSetup { message: tcp_offer, link: tcp } = TcpConnector.offer(route)?;
        let link = adapter.link(ranks, route.links.rdma.is_required, tcp);
        Ok(LinkSetup { message: codec::encode(&RdmaOffer { ranks, tcp_offer }), link })
    }

    fn accept(&self, mut offer: &[u8], settings: &LinkSettings) -> io::Result<LinkSetup> {
        let (adapter, RdmaOffer { ranks, tcp_offer }) =
            (settings.rdma.adapter()?, codec::decode(&mut offer)?);
        let LinkSetup { message, link: tcp } = TcpConnector.accept(&tcp_offer, settings)?;
        Ok(LinkSetup { message, link: adapter.link(ranks, settings.rdma.is_required, tcp) })
    }
}
