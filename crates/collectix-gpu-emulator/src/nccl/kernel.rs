//! Every collective as sends, and then receives that may reduce.

use std::sync::Arc;

use super::{Arithmetic, Communicator, Status, status_of};
use crate::error::require;
use crate::memory::{BlockRange, OnDevice};

/// The fault site for the middle of a kernel. Other sites are named after functions.
const SITE: &str = "ncclKernel";

/// A range, and the members that it is sent to or received from.
pub struct PeerRange {
    pub span: BlockRange<OnDevice>,
    pub peers: Vec<usize>,
}

#[derive(Default)]
pub struct Kernel {
    pub sends: Vec<PeerRange>,
    pub receives: Vec<PeerRange>,
    pub arithmetic: Option<Arithmetic>,
}

impl Kernel {
    pub fn run(self, communicator: &Arc<Communicator>) {
        self.try_run(communicator).unwrap_or_else(|status| communicator.fail(status));
    }

    fn try_run(self, communicator: &Communicator) -> Result<(), Status> {
        communicator.gpu.faults.pass(SITE).map_err(status_of)?;
        for PeerRange { span, peers } in self.sends {
            let bytes = span.bytes().to_vec();
            peers.into_iter().try_for_each(|peer| communicator.send(peer, &bytes))?;
        }
        for PeerRange { span, peers } in self.receives {
            let parts =
                peers.into_iter().map(|peer| communicator.receive(peer)).collect::<Result<Vec<_>, _>>()?;
            require(parts.iter().all(|part| part.len() == span.len()), "the members must make the same call");
            let result = self.arithmetic.map(|arithmetic| arithmetic.reduce(&parts));
            span.bytes().copy_from_slice(result.as_ref().unwrap_or(&parts[0]));
        }
        Ok(())
    }
}
