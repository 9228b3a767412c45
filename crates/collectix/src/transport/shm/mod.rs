//! The link between processes that can share memory: a lock-free ring in each direction.
//!
//! The dialler creates the memory and offers its name. The acceptor maps it.

#![allow(unsafe_code)]

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;
mod loans;
// Loom unwinds on stacks of its own, which Wine cannot follow.
#[cfg(all(test, unix))]
mod model;
mod region;
mod ring;
mod store_mode;

use std::io;

use serde::{Deserialize, Serialize};

pub(super) use self::link::RingLink;
pub(super) use self::region::Region;
pub(crate) use self::ring::{Ring, RingLayout, Side};
use super::Link;
use super::connector::{Connector, LinkContext, LinkSettings, LinkSetup};
use super::directory::Route;
use crate::codec;
use crate::platform::host::{self, Mapping, MemoryName};

pub(super) struct ShmConnector;

#[derive(Serialize, Deserialize)]
struct ShmOffer {
    memory: MemoryName,
    /// How many ranks share the host, which sets the size of the rings.
    ranks_on_host: u32,
}

impl Connector for ShmConnector {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn can_connect(&self, route: &Route) -> bool {
        route.own().memory_domain.is_some() && route.own().memory_domain == route.peer().memory_domain
    }

    fn offer(&self, route: &Route) -> io::Result<LinkSetup> {
        let ranks_on_host = route.directory.ranks_sharing_memory_with(route.from);
        let layout = RingLayout::among(ranks_on_host);
        let (mapping, memory, handle) = host::create_memory(layout.bytes())?;
        let message = codec::encode(&ShmOffer { memory, ranks_on_host: ranks_on_host as u32 });
        let link = Box::new(move |context| {
            // The memory's name had to stay valid until the acceptor had answered.
            drop(handle);
            connect(mapping, layout, Side::Dialler, context)
        });
        Ok(LinkSetup { message, link })
    }

    fn accept(&self, mut offer: &[u8], _: &LinkSettings) -> io::Result<LinkSetup> {
        let ShmOffer { memory, ranks_on_host } = codec::decode(&mut offer)?;
        let layout = RingLayout::among(ranks_on_host.clamp(1, 1 << 30) as usize);
        let mapping = host::open_memory(&memory, layout.bytes())?;
        let link = Box::new(move |context| connect(mapping, layout, Side::Acceptor, context));
        Ok(LinkSetup { message: Vec::new(), link })
    }
}

fn connect(mapping: Mapping, layout: RingLayout, side: Side, context: LinkContext) -> Box<dyn Link> {
    let LinkContext { control, meters, .. } = context;
    Box::new(RingLink::new(Ring::new(Region::mapped(mapping), layout, side), control, meters))
}
