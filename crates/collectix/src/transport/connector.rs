//! What a type of link must provide, and the list of the types.
//!
//! To add a type of link, write a folder with a [`Link`] and a [`Connector`], and name the connector in
//! [`CONNECTORS`]. The handshake does the rest:
//!
//! ```text
//!   dialler                                     acceptor
//!   can_connect, offer ── every offer ────────▶ accept, on each offer until one succeeds
//!                      ◀─ that one's answer ───
//!   connect                                     connect
//! ```

use std::io;
use std::sync::Arc;

use futures::future::LocalBoxFuture;

use super::directory::Route;
use super::metered::Metered;
use super::shm::ShmConnector;
use super::stream::MaybeTlsStream;
use super::tcp::TcpConnector;
use super::{ControlChannel, Link};

/// Every type of link between processes, the preferred first.
pub(super) const CONNECTORS: &[&dyn Connector] = &[&ShmConnector, &TcpConnector];

/// One type of link. Its methods run on the transport thread, so they must not block.
pub(super) trait Connector: Sync {
    /// Names the type on the wire, in `COLLECTIX_TRANSPORT` and in metrics.
    fn name(&self) -> &'static str;

    /// Whether this type of link may work between the two ranks.
    fn can_connect(&self, route: &Route) -> bool;

    /// Sets up the dialler's end. It is dropped if the acceptor chooses another type.
    fn offer(&self, route: &Route) -> io::Result<LinkSetup>;

    /// Sets up the acceptor's end from the dialler's offer. After an error, the next offer is tried.
    fn accept(&self, offer: &[u8]) -> io::Result<LinkSetup>;
}

/// One end of a link that is set up and not yet connected.
pub(super) struct LinkSetup {
    /// The offer or the answer. It is for the same connector at the other end.
    pub message: Vec<u8>,
    pub link: Box<dyn PendingLink>,
}

pub(super) trait PendingLink {
    /// Finishes this end, once both ranks have agreed on the type.
    fn connect(self: Box<Self>, context: LinkContext) -> LocalBoxFuture<io::Result<Box<dyn Link>>>;
}

/// What the handshake provides for connecting a link.
pub(super) struct LinkContext<'a> {
    pub label: LinkLabel,
    #[expect(dead_code, reason = "shared memory and TCP send an empty answer")]
    pub peer_message: Vec<u8>,
    /// For a link that wakes its peer by the doorbell.
    pub control: Arc<dyn ControlChannel>,
    /// Opens a second authenticated TCP connection. Either both ends await this, or neither does.
    pub data_stream: LocalBoxFuture<'a, io::Result<MaybeTlsStream>>,
}

/// How metrics and logs name a link.
#[derive(Clone, Copy)]
pub(super) struct LinkLabel {
    pub kind: &'static str,
    pub rank: usize,
    pub peer: usize,
}

impl LinkLabel {
    /// Boxes a link, and has its bytes counted under this label.
    pub fn attach(self, link: impl Link + 'static) -> Box<dyn Link> {
        Box::new(Metered::new(link, self))
    }
}
