//! What engines tell each other beside the frames. Notices never queue behind data, and none is sent
//! while all is well.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fault::{CallReport, Fault, StalledRank};
use crate::frame::GroupId;
use crate::membership::Word;

/// A message between two engines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum ControlMessage {
    /// "I have been waiting for you in this call."
    Probe { group: GroupId, seq: u32 },
    /// The transport's own answer to a probe, sent however busy the engine is.
    Heartbeat,
    /// The engine's answer to a probe: its own call of that number, and whom it waits for in turn.
    Status { group: GroupId, seq: u32, call: Option<CallReport>, blame: Option<WaitChain> },
    /// The answer to a probe of a group that was closed before the call of this number.
    Closed { group: GroupId, next_seq: u32 },
    /// The group has failed. Each member that learns this passes it on.
    Failed { group: GroupId, fault: Arc<Fault> },
    /// A step in deciding the group's motion of this number.
    Word { group: GroupId, number: u64, word: Word },
    /// A rank has died. Each rank that learns this passes it on.
    Died { peer: usize },
    /// Part of the answer to a probe: "I have yet to make that call, and these ranks are dead already."
    Outlived { group: GroupId, seq: u32, dead: Vec<usize> },
}

/// A holdup, and the length of the chain of waits that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitChain {
    /// The end of the chain.
    pub holdup: StalledRank,
    /// The shortest chain is believed, so that stale blame cannot circle for ever.
    pub hops: u32,
}
