//! Starts the ranks of a job on this machine, as `collectix run` does.
//!
//! A program can be its own launcher:
//!
//! ```no_run
//! use collectix::launch::{self, Job};
//!
//! fn main() -> Result<(), launch::Failure> {
//!     if !launch::is_rank() {
//!         return Job::this_program(4).run();
//!     }
//!     println!("hello from one of four ranks");
//!     Ok(())
//! }
//! ```

mod blame;
mod failure;
mod job;
mod lines;
mod nodes;
mod output;
mod port;
mod rank;
mod records;
mod restarts;
mod starter;
mod supervisor;

pub use failure::Failure;
pub use job::Job;

/// Whether a launcher started this process as a rank, by `RANK` or by a variable of its own.
///
/// ```
/// let role = if collectix::launch::is_rank() { "rank" } else { "launcher" };
/// ```
pub fn is_rank() -> bool {
    crate::bootstrap::settings::has_rank()
}
