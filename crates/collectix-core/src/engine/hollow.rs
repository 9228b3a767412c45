//! Steps on hollow memory. They send the same frames at the same moments as
//! real ones, and touch no bytes, so that a simulation can time more data than its machine could hold.

use super::memory::{Site, elements};
use super::segment::{Incoming, Sites};
use super::wire::Port;
use crate::frame::Header;
use crate::link::{Link, filler};

#[cold]
pub(super) fn send<L: Link + ?Sized>(
    port: &mut Port<L>,
    site: Site,
    limit: usize,
    header: Header,
) -> Option<usize> {
    let bytes = port.room(site.len.min(limit) * site.unit)?;
    port.send(header, filler(bytes));
    Some(elements(bytes, site.unit))
}

#[cold]
pub(super) fn receive<L: Link + ?Sized>(
    port: &mut Port<L>,
    sites: &Sites,
    Incoming { arrival, unit, .. }: Incoming,
    limit: usize,
) -> Option<usize> {
    let done = transform(sites, limit).min(elements(port.payload().len(), unit));
    port.consume(arrival, done * unit).then_some(done)
}

pub(super) fn transform(sites: &Sites, limit: usize) -> usize {
    sites.operand.len.min(sites.target.len).min(limit)
}
