//! Runs a distributed program's ranks on one thread, in virtual time, the same way every time.
//!
//! Each rank gets a real [`Group`](collectix::Group). The engine, the scheduling, the connection logic, the
//! deadlines, the detection of failures and `shrink` are the code that a cluster runs. Only the network, the
//! clock and the device are simulated.
//!
//! ```
//! use std::time::Duration;
//! use collectix::ReduceOp;
//! use collectix_sim::{Fault, Simulation, compute};
//!
//! let crash = Fault::crash(2).within(Duration::ZERO..Duration::from_secs(60));
//! let report = Simulation::new(4).seed(7).fault(crash).run(async |group| {
//!     compute(Duration::from_secs(60)).await; // takes no real time
//!     let error = group.all_reduce([1], ReduceOp::Sum).await.unwrap_err();
//!     assert_eq!(error.ranks(), [2]);
//!
//!     let survivors = group.shrink().await.unwrap();
//!     survivors.all_reduce([1], ReduceOp::Sum).await.unwrap()
//! })?;
//! assert_eq!(report.results(), [Some([3]), Some([3]), None, Some([3])]);
//! # Ok::<(), collectix_sim::Error>(())
//! ```
//!
//! A program may await its calls or block on them, and may share state among its ranks through an `Rc`.
//! It must keep its groups on the simulation's thread, and cannot await anything that another thread or a
//! real timer completes. The same seed gives the same run so long as the program draws on no clock or
//! randomness of its own.

mod blank;
mod deadlock_report;
mod device;
mod driver;
mod error;
mod fault;
mod fiber;
mod network;
mod report;
mod simulation;

mod time;
mod trace;
mod world;

pub use self::blank::Blank;
pub use self::device::{compute_on, device};
pub use self::error::{Error, ErrorKind};
pub use self::fault::{Fault, inject};
pub use self::network::Network;
#[doc(hidden)]
pub use self::report::ConnectionStats;
pub use self::report::Report;
pub use self::simulation::Simulation;
pub use self::time::{compute, now};
