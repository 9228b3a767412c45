//! Shows whether any async call holds its executor.
//!
//! Each rank is a process with a current-thread tokio runtime, on which one task makes the calls and another ticks once
//! a millisecond. Every public async call runs in a loop at 16 B, and alone at 16 MiB and at 256 MiB. Two figures come of
//! that, each the worst of all ranks:
//!
//! - **gap**: the most processor time that the thread used between two ticks. It includes the timer's own period.
//! - **share**: the thread's processor time during a long call, as a share of the call's duration.
//!
//! The exit status says whether both targets were met. The device calls run on the emulator.
//!
//! ```sh
//! cargo run --release -p collectix-benches --bin executor -- --transport shm
//! ```

mod calls;
mod probe;

use std::process::ExitCode;

use clap::Parser;
use collectix::launch::{self, Job};

use self::probe::Probe;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
struct Args {
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: usize,
    /// shm or tcp
    #[arg(long, default_value = "shm")]
    transport: String,
    /// The sizes in bytes
    #[arg(long, value_delimiter = ',', default_values_t = [16, 16 << 20, 256 << 20])]
    sizes: Vec<usize>,
    /// Run only the calls whose name contains this
    #[arg(long, default_value = "")]
    only: String,
}

fn main() -> Outcome<ExitCode> {
    let args = Args::parse();
    if !launch::is_rank() {
        Job::this_program(args.ranks)
            .env("COLLECTIX_TRANSPORT", &args.transport)
            .prefix_output(false)
            .run()?;
        return Ok(ExitCode::SUCCESS);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // A spawned task is the harder case: tokio polls it 61 times before it looks at its timers.
    runtime.block_on(runtime.spawn(async move {
        let mut probe = Probe::start(args.only).await?;
        for bytes in args.sizes {
            calls::run_all(&mut probe, bytes).await?;
        }
        probe.conclude().await
    }))?
}
