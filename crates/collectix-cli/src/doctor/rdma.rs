//! The RDMA port that a rank would use and whether it carries a call, or the reason for TCP in its place.

use std::io;

use collectix::Transport;

use super::report::Report;
use super::{ALL_REDUCE_WORKS, link};

/// A job that insists on RDMA fails the check of the settings, so nothing here fails the command.
pub fn examine(report: &mut Report) -> io::Result<()> {
    let port = Transport::describe_rdma_port();
    match port.clone().map_err(Into::into).and_then(|_| link::try_out(Transport::Rdma)) {
        Ok(()) => report.fact("RDMA", format_args!("{ALL_REDUCE_WORKS}; `auto` uses it if COLLECTIX_RDMA=1")),
        Err(why) => report.fact("RDMA", format_args!("off, so `auto` uses TCP: {why}")),
    }?;
    port.iter().try_for_each(|port| report.fact("RDMA port", port))
}
