//! Calls that RCCL or NCCL run.
//!
//! The engine decides with the other ranks whether the library runs a call. A [`CclCollective`] or a [`CclTransfer`] then
//! takes the call through its steps, each of which is a job for a [launcher](super::launcher).

mod collective;
mod communicator;
mod kernel;
mod transfer;

pub(super) use self::collective::CclCollective;
pub(super) use self::transfer::{CclTransfer, PairComm};
