//! Has the GPU vendor's library carry a send that has been matched.
//!
//! The library has no tags, so matching stays here. Its kernels can deadlock unless every device launches them in one
//! order, so both ends reserve their device's next launch before either launches:
//!
//! ```text
//! receiver ── Ready ──▶ sender      Each end's buffer is ready, and the frame has its introduction.
//! receiver ◀── Ready ── sender
//!    lower ─ Reserved ▶ higher      The lower rank reserves first, so that no cycle of reservations can form.
//!    lower ◀ Reserved ─ higher
//!          ◀── Done ──▶             Each end's kernel has ended.
//! ```
//!
//! The sender may answer `Ready` with `Refused`, and either end may send it in place of `Reserved`. The receiver then
//! accepts the offer as it would any other.

use bytemuck::Zeroable;

use super::Transfer;
use crate::frame::{Corrupt, Header, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::{Attempt, Operation, TransferOffload};
use crate::signature::Signature;

const INTRODUCTION_LIMIT: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u16)]
enum Step {
    #[default]
    None,
    Ready,
    Reserved,
    Done,
    Refused,
}

/// How a negotiation stands.
pub enum Outcome {
    Pending,
    /// The engine must carry the bytes.
    Refused,
    /// The library has carried them.
    Carried,
}

/// One end of a negotiation. It lives in its transfer.
#[derive(Default)]
pub struct Negotiation {
    sent: Step,
    heard: Step,
    /// The peer's introduction.
    introduction: Vec<u8>,
    /// How much of this end's introduction has been sent. It may take several frames, whose signatures count the whole.
    introduced: usize,
}

impl Negotiation {
    /// Consumes what has arrived of the peer's step. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let step = Step::from_repr(arrival.header.step).filter(|&step| match step {
            Step::Refused => self.heard < Step::Reserved,
            _ => step as u16 == self.heard as u16 + 1,
        });
        let step = step.filter(|_| self.introduction.len() + arrival.remaining <= INTRODUCTION_LIMIT);
        let step = step.ok_or(Corrupt("a step of offloading that is out of place"))?;
        let payload = channel.payload();
        let len = payload.len();
        self.introduction.extend_from_slice(payload);
        if self.introduction.len() as u64 >= arrival.header.signature.count {
            self.heard = step;
        }
        Ok(channel.consume(arrival, len))
    }

    /// Whether the peer has given the transfer back to the engine. Only then may it send an acceptance or content.
    pub fn is_refused(&self) -> bool {
        self.heard == Step::Refused
    }

    /// The step that this end can now take, with its payload.
    fn next_step(
        &self,
        library: &mut dyn TransferOffload,
        Ends { me, peer, is_sender, .. }: Ends,
        bytes: usize,
    ) -> Result<Attempt<(Step, Vec<u8>)>, String> {
        let then = |step, attempt| match attempt {
            Attempt::Pending => Attempt::Pending,
            Attempt::Refused => Attempt::Refused,
            Attempt::Done(()) => Attempt::Done((step, Vec::new())),
        };
        Ok(match self.sent {
            Step::None if is_sender && self.heard == Step::None => Attempt::Pending,
            Step::None => match library.introduce(peer)? {
                Attempt::Done(introduction) => Attempt::Done((Step::Ready, introduction)),
                Attempt::Pending => Attempt::Pending,
                Attempt::Refused => Attempt::Refused,
            },
            Step::Ready if self.heard >= Step::Ready => match library.connect(&self.introduction)? {
                _ if me > peer && self.heard < Step::Reserved => Attempt::Pending,
                Attempt::Done(()) => then(Step::Reserved, library.reserve()),
                other => then(Step::Reserved, other),
            },
            Step::Reserved if self.heard >= Step::Reserved && library.carry(bytes)? => {
                Attempt::Done((Step::Done, Vec::new()))
            }
            _ => Attempt::Pending,
        })
    }

    /// Whether the next step is the peer's.
    fn awaits_peer(&self, Ends { me, peer, .. }: Ends) -> bool {
        self.heard < self.sent || self.sent == Step::Ready && self.heard == Step::Ready && me > peer
    }
}

/// The two ranks of a transfer, and the number of its offer.
#[derive(Clone, Copy)]
pub struct Ends {
    pub me: usize,
    pub peer: usize,
    pub is_sender: bool,
    pub offer: u32,
}

impl<O: Operation> Transfer<O> {
    /// Takes every step of the negotiation that can be taken now. The negotiation begins if it has not.
    pub fn negotiate<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, ends: Ends) -> Outcome {
        let Some(library) = self.operation.transfer_offload() else { return Outcome::Refused };
        let negotiation = self.negotiation.get_or_insert_default();
        loop {
            if negotiation.sent == Step::Refused || negotiation.heard == Step::Refused {
                library.decline();
                (self.negotiation, self.awaits_device) = (None, false);
                return Outcome::Refused;
            }
            if (negotiation.sent, negotiation.heard) == (Step::Done, Step::Done) {
                (self.negotiation, self.awaits_device, self.done) = (None, false, self.bytes);
                return Outcome::Carried;
            }
            let (step, payload) = match negotiation.next_step(library, ends, self.bytes) {
                Ok(Attempt::Done(next)) => next,
                Ok(Attempt::Refused) => (Step::Refused, Vec::new()),
                Ok(Attempt::Pending) => {
                    self.awaits_device = !negotiation.awaits_peer(ends);
                    return Outcome::Pending;
                }
                Err(error) => {
                    self.device_error = Some(error);
                    return Outcome::Pending;
                }
            };
            let unsent = if step == Step::Ready { &payload[negotiation.introduced..] } else { &[] };
            let Some(room) = channel.room(unsent.len()) else { return Outcome::Pending };
            let signature = Signature { count: payload.len() as u64, ..Signature::zeroed() };
            let header = Header::new(Kind::Offload, self.record.group, ends.offer, signature);
            let flags = if ends.is_sender { 0 } else { Header::TO_SENDER };
            self.mark = channel.send(Header { flags, step: step as u16, ..header }, &unsent[..room]);
            negotiation.introduced += room;
            if room == unsent.len() {
                (negotiation.sent, self.stalled_since) = (step, None);
            }
        }
    }
}
