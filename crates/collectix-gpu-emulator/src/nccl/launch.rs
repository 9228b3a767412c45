//! How a kernel reaches its stream.
//!
//! The first use of a connection waits until the other end makes its own first use. After that, the kernels of a
//! device run one at a time, in the order of their launches, whatever their communicators and streams. That is the
//! worst case that NCCL's manual allows, so ranks that launch in different orders deadlock on every run. A lone send
//! or receive takes part in that order only on request, since programs rely on those running side by side.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::mailbox::Lane;
use super::{Communicator, Kernel, SUCCESS, Status, status_of, version};
use crate::machine::machine;
use crate::work::StreamOp;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Connection {
    Collectives,
    To(usize),
    From(usize),
}

impl Communicator {
    /// If this returns `ncclInProgress`, the kernel is on the stream only once the job has ended.
    pub fn launch(self: &Arc<Self>, kernel: Kernel, stream: usize) -> Result<Status, Status> {
        self.check_ready()?;
        let new = self.claim_connections(&kernel);
        let is_job =
            version().launches_in_background() || new.iter().any(|&new| new != Connection::Collectives);
        let work = move |this: &Arc<Self>| this.connect(&new).and_then(|()| this.submit(kernel, stream));
        if is_job { Ok(self.defer(work)) } else { work(self).map(|()| SUCCESS) }
    }

    /// The connections that `kernel` is the first to use.
    fn claim_connections(&self, kernel: &Kernel) -> Vec<Connection> {
        let is_lazy = !kernel.collectives.is_empty() && version().connects_at_first_collective();
        let sends = kernel.point_to_point.sends.iter().map(|send| Connection::To(send.peers[0]));
        let receives =
            kernel.point_to_point.receives.iter().map(|receive| Connection::From(receive.peers[0]));
        let mut connected = self.connected.lock();
        let used = sends.chain(receives).chain(is_lazy.then_some(Connection::Collectives));
        used.filter(|&connection| connected.insert(connection)).collect()
    }

    fn connect(&self, connections: &[Connection]) -> Result<(), Status> {
        // Each is a peer, the lane on which we greet it, and the lane on which it greets us.
        let greetings = Vec::from_iter(connections.iter().flat_map(|&connection| match connection {
            Connection::Collectives => {
                (0..self.size).map(|peer| (peer, Lane::Bootstrap, Lane::Bootstrap)).collect()
            }
            Connection::To(peer) => vec![(peer, Lane::SenderReady, Lane::ReceiverReady)],
            Connection::From(peer) => vec![(peer, Lane::ReceiverReady, Lane::SenderReady)],
        }));
        greetings.iter().try_for_each(|&(peer, ours, _)| self.send(ours, peer, &[]))?;
        greetings.iter().try_for_each(|&(peer, _, theirs)| self.receive(theirs, peer).map(drop))
    }

    fn submit(self: &Arc<Self>, kernel: Kernel, stream: usize) -> Result<(), Status> {
        self.check_not_aborted()?;
        let stream = machine().working_stream(stream, self.gpu).map_err(status_of)?;
        let takes_turns = !kernel.is_lone_transfer() || self.gpu.orders_lone_transfers.load(Relaxed);
        let (name, accesses, this) = (kernel.name, kernel.accesses(), self.clone());
        let work = StreamOp::Kernel { name, accesses, run: Box::new(move || kernel.run(&this)) };

        let mut streams = machine().streams.lock();
        if streams.capture(stream).is_some() {
            return Ok(());
        }
        let (mut own_last, mut device_last) = (self.last_kernel.lock(), self.gpu.last_nccl_kernel.lock());
        let behind = own_last.iter().chain(device_last.iter().filter(|_| takes_turns)).cloned().collect();
        *own_last = Some(streams.submit_behind(stream, work, behind));
        if takes_turns {
            device_last.clone_from(&own_last);
        }
        Ok(())
    }
}
