//! Collective communication for async Rust: all-reduce and its kin, between processes over shared
//! memory and TCP, or between ranks in one process.
//!
//! ```
//! use collectix::ReduceOp;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> collectix::Result<()> {
//! let group = collectix::init().await?;
//!
//! let weights = group.broadcast(vec![0.1_f32; 1024], 0).await?;
//! let gradient: Vec<f32> = weights.iter().map(|weight| weight * group.rank() as f32).collect();
//!
//! let work = group.all_reduce(gradient, ReduceOp::Avg); // running from here on
//! // ... compute the next layer's gradient ...
//! let gradient = work.await?;
//! # Ok(()) }
//! ```
//!
//! Run that with `collectix run -n 4 -- my-program`, under any launcher that sets `RANK`, `WORLD_SIZE`,
//! `MASTER_ADDR` and `MASTER_PORT`, or alone as a group of one. A program can also [`launch`] its own ranks.
//!
//! # The model
//!
//! - A [`Group`] has the calls. All its members make the same collectives in the same order.
//! - A call takes its [`Buffer`] and returns a [`Work`], which gives the buffer back. Await it under
//!   any executor, or `wait()` for it with none. [`Group::blocking`] borrows slices instead.
//! - Ranks that disagree on a call get an [`Error`] that shows both calls. A rank that dies or falls
//!   behind for too long is named in an error. Only a [patient](Group::patient) call waits without a limit, and
//!   only for a rank that is alive.
//! - Every rank gets the same bits. [`ReduceOp`] has the arithmetic.

mod actor;
#[macro_use]
mod api;
mod bootstrap;
mod buffer;
mod codec;
mod deadline;
pub mod device;
#[doc(hidden)]
pub mod driver;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gpu;
pub mod launch;
mod net;
mod platform;
mod progress;
mod runtime;
mod secret;
#[doc(hidden)]
pub mod status;
pub mod store;
mod telemetry;
mod transport;

pub use bytemuck::Pod;
pub use collectix_core::algorithm::Algorithm;
pub use collectix_core::call::Vendor;
pub use collectix_core::codec::Codec;
pub use collectix_core::dtype::{Complex, DType, Element, F8E4M3, F8E5M2, bf16, f16};
pub use collectix_core::name::UnknownName;
pub use collectix_core::reduce::{CustomOp, ReduceOp};
pub use collectix_core::rma::Compare;

#[doc(hidden)]
pub use self::api::untyped;
pub use self::api::work::Work;
pub use self::api::{
    Atom, Blocking, BlockingSymmetric, Builder, DeviceSymmetric, Group, Inbox, Signal, Sparse, Strided,
    Symmetric, Transfer,
};
pub use self::bootstrap::UniqueId;
#[doc(hidden)]
pub use self::bootstrap::settings::HostIdentity;
pub use self::bootstrap::settings::Transport;
pub use self::buffer::{Buffer, BufferMut, Elements, ElementsMut, ForeignBuffer, SharedBuffer};
pub use self::error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use self::runtime::worker::dispose;
#[doc(hidden)]
pub use self::telemetry::announce;

/// Joins the ranks that the environment describes, or makes a group of one if it describes none.
///
/// Ranks may start in any order. The work ends once all have arrived. [`Builder`] lists the variables,
/// and sets the same things from code.
#[doc = cancel_safety!(join)]
#[track_caller]
pub fn init() -> Work<Group> {
    Builder::new().init()
}

/// Starts `ranks` ranks in this process, and returns each one's [`Group`].
///
/// They share a few threads however many they are, and open no socket.
///
/// ```
/// use collectix::ReduceOp;
///
/// let groups = collectix::local(8)?;
/// let works: Vec<_> = groups.iter().map(|group| group.all_reduce([group.rank()], ReduceOp::Sum)).collect();
/// for work in works {
///     assert_eq!(work.wait()?, [28]);
/// }
/// # Ok::<(), collectix::Error>(())
/// ```
pub fn local(ranks: usize) -> Result<Vec<Group>> {
    Builder::new().local(ranks)
}
