//! How a call is described to the engine.

use crate::call::{Call, Options, Origin};
use crate::frame::GroupId;
use crate::growth::Sizes;
use crate::leniency::Leniency;
use crate::rma::RmaOp;
use crate::signature::{Method, Signature};

/// What a call asks for. Its arguments have been checked, and its peers are world ranks.
pub enum Request {
    /// A collective, which takes the next place in its group's order.
    Collective(Call),
    /// A send or a receive, as the signature says.
    Message {
        /// The tag stands in place of the root.
        signature: Signature,
        /// The other end, which a receive may leave open.
        peer: Option<usize>,
        /// How it departs from the usual rules.
        leniency: Leniency,
    },
    /// A one-sided call.
    Rma {
        /// How the call is recorded.
        signature: Signature,
        /// The target, which a wait for a signal does not have.
        peer: Option<usize>,
        /// What to do.
        op: Box<RmaOp>,
    },
    /// A wait for the group's failure, which meanwhile looks out for members that die or fall silent.
    Watch,
    /// An agreement, with this rank's vote.
    Agree(bool),
    /// The agreement on who remains in the group.
    Shrink,
    /// The agreement on who remains and who is admitted.
    Grow(Sizes),
}

impl Request {
    /// How the call is recorded.
    pub fn signature(&self) -> Signature {
        match self {
            Self::Collective(call) => call.signature(),
            Self::Message { signature, .. } | Self::Rma { signature, .. } => *signature,
            Self::Watch => Signature::bare(Method::Failed),
            Self::Agree(_) => Signature::bare(Method::Agree),
            Self::Shrink => Signature::bare(Method::Shrink),
            Self::Grow(_) => Signature::bare(Method::Grow),
        }
    }

    /// Whether the call is an agreement, which only ticks carry on and which works on a group that has failed.
    #[inline]
    pub fn is_agreement(&self) -> bool {
        matches!(self, Self::Agree(_) | Self::Shrink | Self::Grow(_))
    }
}

impl From<Call> for Request {
    #[inline(always)]
    fn from(call: Call) -> Self {
        Self::Collective(call)
    }
}

/// On which group, with which options and from which source line a call is made.
pub struct Submission<'a> {
    /// A group that is open.
    pub group: GroupId,
    /// The timeout and the choice of algorithm.
    pub options: &'a Options,
    /// Where the user made the call.
    pub origin: Origin,
}
