//! The link between any two processes: a data stream over TCP, beside the control stream.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;

use std::io;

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

    fn needs_data_stream(&self) -> bool {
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
    fn connect(self: Box<Self>, context: LinkContext) -> Box<dyn Link> {
        context.label.attach(TcpLink::new(context.data_stream.expect("the connector has asked for one")))
    }
}
