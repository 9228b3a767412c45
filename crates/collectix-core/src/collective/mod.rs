//! Runs the collectives of a group.
//!
//! A call joins its group's [`Queue`], where the planner turns it into a program. The executor runs the program of
//! the first call, a segment at a time. A short call on an idle engine tries the fast path first, and a call on
//! device memory may be offloaded to the vendor's library. Invariants:
//!
//! - A group's collectives end in the order in which they were called. Only the short calls of a pipeline run side by side.
//! - A frame's call number and signature are compared with this rank's before its payload is touched.
//! - A call that follows a refused one pairs only with calls of the same step of the program.
//! - One visit to a queue moves a few segments at most.

mod coder;
mod executor;
mod fast_path;
mod lookahead;
mod offload;
mod pairing;
mod pipeline;
mod planner;
mod queue;
mod segment;
mod tiles;
mod timing_only;
mod workspace;

pub use self::executor::{ExecError, ForeignFrame};
pub use self::fast_path::ShortCall;
pub use self::planner::Refusal;
pub use self::queue::{Queue, QueuedCall, precedes};
