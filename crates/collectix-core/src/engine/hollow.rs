//! Steps on hollow memory. They send the same frames at the same moments as
//! real ones, and touch no bytes, so that a simulation can time more data than its machine could hold.

use std::sync::LazyLock;

use super::memory::{Site, elements};
use super::segment::{Incoming, Sites};
use super::wire::Port;
use crate::frame::{Header, MAX_PAYLOAD};
use crate::link::Link;

static BLANK: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; MAX_PAYLOAD]);

/// What stands for a payload of this length.
pub fn blank(len: usize) -> &'static [u8] {
    &BLANK[..len]
}

/// Whether a payload came from [`blank`], so that a link need not keep it.
pub fn is_blank(payload: &[u8]) -> bool {
    payload.as_ptr() == BLANK.as_ptr()
}

#[cold]
pub(super) fn send<L: Link + ?Sized>(
    port: &mut Port<L>,
    site: Site,
    limit: usize,
    header: Header,
) -> Option<usize> {
    let bytes = port.room(site.len.min(limit) * site.unit)?;
    port.send(header, blank(bytes));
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
