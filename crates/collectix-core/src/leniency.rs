//! The ways in which a send or a receive may depart from the usual rules, for PyTorch's programs and for inboxes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crate::dtype::DType;
use crate::signature::Signature;

/// By default, a message's timeout runs from its call, and both ends must have the same type and length.
#[derive(Clone, Default)]
pub struct Leniency {
    /// Holds the timeout back. A peer's death still fails the call at once.
    pub patience: Option<Patience>,
    /// A receive may be longer than its message, and either end may be plain bytes where the other has a type.
    pub takes_what_fits: bool,
    /// Present for the receive of an inbox.
    pub inbox: Option<Arc<InboxRules>>,
}

/// How one receive of an inbox keeps any sender from holding up the others. Ranks are world ranks.
pub struct InboxRules {
    /// Senders take turns, so of those that wait, the next after this one is chosen.
    pub last_sender: Option<usize>,
    /// The senders whose earlier messages are still under way.
    pub excluded: Vec<usize>,
    /// The engine sets this to the sender if its message stops arriving. The inbox then posts another receive.
    pub stalled_on: OnceLock<usize>,
    /// The engine then calls this, under the rank's lock.
    pub on_stall: Arc<dyn Fn() + Send + Sync>,
}

impl Leniency {
    /// Whether a receive from any rank may match an offer of this one.
    pub(crate) fn admits(&self, sender: usize) -> bool {
        self.inbox.as_ref().is_none_or(|rules| !rules.excluded.contains(&sender))
    }

    /// Whether a receive may take a message.
    pub(crate) fn accepts(&self, receive: Signature, send: Signature) -> bool {
        if !self.takes_what_fits || send.is_placeholder() {
            return (send.dtype, send.count) == (receive.dtype, receive.count);
        }
        let types_agree =
            send.dtype == receive.dtype || [send.dtype, receive.dtype].contains(&(DType::U8 as u8));
        types_agree && send.bytes() <= receive.bytes()
    }
}

/// Keeps a transfer from expiring until its caller begins to wait for it. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Patience {
    has_ended: Arc<AtomicBool>,
}

impl Patience {
    /// Lets the timeout run, from the engine's next tick.
    pub fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }
}
