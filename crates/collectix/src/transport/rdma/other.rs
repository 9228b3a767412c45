//! Only Linux has libibverbs.

use std::fmt;
use std::sync::Arc;

use super::settings::Wish;
use crate::transport::connector::PendingLink;

#[derive(Debug)]
pub(super) enum Adapter {}

impl Adapter {
    pub fn open(_: &Wish) -> Result<Arc<Self>, String> {
        Err("RDMA needs Linux".to_owned())
    }

    pub fn link(&self, _ranks: usize, _is_required: bool, _tcp: PendingLink) -> PendingLink {
        match *self {}
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}
