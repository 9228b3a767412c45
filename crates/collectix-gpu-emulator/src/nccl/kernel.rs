//! What a communicator runs on a stream: the collectives of a group in turn, and then all its sends and receives
//! together.
//!
//! In a collective every member sends one message to every other, so none ends before all have started. A send
//! ends only once it has been received. Members that disagree on a call's name, size or root hang until they are
//! aborted. Members that disagree only on the type or the operation each get a result of their own.

use std::time::Instant;

use super::mailbox::Lane;
use super::{Arithmetic, Communicator, Status, status_of};
use crate::memory::Reachable;
use crate::race::Access;

/// The fault site for the start of a kernel. Other sites are named after functions.
const SITE: &str = "ncclKernel";

/// A range, and the members that it is sent to or received from.
pub struct PeerRange {
    pub span: Reachable,
    pub peers: Vec<usize>,
}

/// What one member sends and receives.
#[derive(Default)]
pub struct Transfers {
    pub sends: Vec<PeerRange>,
    pub receives: Vec<PeerRange>,
}

pub struct Collective {
    /// What the members must agree on. It heads each of their messages.
    pub signature: String,
    pub transfers: Transfers,
    pub arithmetic: Option<Arithmetic>,
}

#[derive(Default)]
pub struct Kernel {
    /// The function that was called, or `ncclGroupEnd` if there were several.
    pub name: &'static str,
    pub collectives: Vec<Collective>,
    pub point_to_point: Transfers,
}

impl Kernel {
    pub fn is_lone_transfer(&self) -> bool {
        matches!(self.name, "ncclSend" | "ncclRecv")
    }

    pub fn accesses(&self) -> Vec<Access> {
        let all =
            self.collectives.iter().map(|collective| &collective.transfers).chain([&self.point_to_point]);
        all.flat_map(|Transfers { sends, receives }| {
            let reads = sends.iter().filter_map(|send| send.span.access(false));
            reads.chain(receives.iter().filter_map(|receive| receive.span.access(true)))
        })
        .collect()
    }

    pub fn run(self, communicator: &Communicator) {
        self.try_run(communicator).unwrap_or_else(|status| communicator.fail(status));
    }

    fn try_run(self, communicator: &Communicator) -> Result<(), Status> {
        communicator.check_not_aborted()?;
        communicator.gpu.faults.pass_unless(SITE, || communicator.is_aborted()).map_err(status_of)?;
        let mut pace = Pace { communicator, is_paid: false };
        self.collectives.into_iter().try_for_each(|collective| collective.run(communicator, &mut pace))?;
        self.point_to_point.run_point_to_point(communicator, &mut pace)
    }
}

/// Spends a kernel's time once, after the peers have started and before the first result is written.
struct Pace<'a> {
    communicator: &'a Communicator,
    is_paid: bool,
}

impl Pace<'_> {
    fn pay(&mut self) -> Result<(), Status> {
        if std::mem::replace(&mut self.is_paid, true) {
            return Ok(());
        }
        let time = *self.communicator.gpu.collective_time.lock();
        self.communicator.sleep_until(Instant::now() + time + self.communicator.jitter())
    }
}

impl Collective {
    fn run(self, communicator: &Communicator, pace: &mut Pace) -> Result<(), Status> {
        let heading = self.signature.as_bytes();
        for peer in 0..communicator.size {
            let part = self.transfers.sends.iter().find(|send| send.peers.contains(&peer));
            let part = part.map(|send| send.span.read()).unwrap_or_default();
            communicator.send(Lane::Collective, peer, &[heading, &part].concat())?;
        }
        let mut parts = Vec::new();
        for peer in 0..communicator.size {
            let message = communicator.receive(Lane::Collective, peer)?;
            parts.push(message.strip_prefix(heading).ok_or_else(|| communicator.hang())?.to_vec());
        }
        pace.pay()?;
        for PeerRange { span, peers } in self.transfers.receives {
            match self.arithmetic {
                Some(arithmetic) => span.write(&arithmetic.reduce(&parts)),
                None => span.write(&parts[peers[0]]),
            }
        }
        Ok(())
    }
}

impl Transfers {
    fn run_point_to_point(self, communicator: &Communicator, pace: &mut Pace) -> Result<(), Status> {
        for PeerRange { span, peers } in &self.sends {
            communicator.send(Lane::PointToPoint, peers[0], &span.read())?;
        }
        let mut messages = Vec::new();
        for PeerRange { span, peers } in &self.receives {
            let message = communicator.receive(Lane::PointToPoint, peers[0])?;
            if message.len() != span.len() {
                return Err(communicator.hang());
            }
            communicator.send(Lane::Receipt, peers[0], &[])?;
            messages.push(message);
        }
        for send in &self.sends {
            communicator.receive(Lane::Receipt, send.peers[0])?;
        }
        pace.pay()?;
        self.receives.iter().zip(messages).for_each(|(receive, message)| receive.span.write(&message));
        Ok(())
    }
}
