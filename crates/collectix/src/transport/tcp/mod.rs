//! The link between any two processes: a data stream over TCP, beside the control stream.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;

use std::io;

use self::link::TcpLink;
use super::connector::{Connector, LinkContext, LinkSettings, LinkSetup};
use super::directory::Route;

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
        Ok(setup())
    }

    fn accept(&self, _: &[u8], _: &LinkSettings) -> io::Result<LinkSetup> {
        Ok(setup())
    }
}

/// Neither end has anything to set up, or to tell the other.
fn setup() -> LinkSetup {
    let link = Box::new(|LinkContext { data_stream, meters, .. }| {
        Box::new(TcpLink::new(data_stream.expect("the connector has asked for one"), meters)) as _
    });
    LinkSetup { message: Vec::new(), link }
}
