//! The link between any two processes: a second TCP connection, beside the control connection.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;
mod socket;

use std::io;

use futures::future::LocalBoxFuture;

use self::link::TcpLink;
use super::Link;
use super::connector::{Connector, LinkContext, LinkSetup, PendingLink};
use super::directory::Route;

/// It has nothing to set up, so it is its own [`PendingLink`].
pub(super) struct TcpConnector;

impl Connector for TcpConnector {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn can_connect(&self, _: &Route) -> bool {
        true
    }

    fn offer(&self, _: &Route) -> io::Result<LinkSetup> {
        Ok(LinkSetup { message: Vec::new(), link: Box::new(Self) })
    }

    fn accept(&self, _: &[u8]) -> io::Result<LinkSetup> {
        Ok(LinkSetup { message: Vec::new(), link: Box::new(Self) })
    }
}

impl PendingLink for TcpConnector {
    fn connect(self: Box<Self>, context: LinkContext) -> LocalBoxFuture<io::Result<Box<dyn Link>>> {
        Box::pin(async move { Ok(context.label.attach(TcpLink::new(context.data_stream.await?)?)) })
    }
}
