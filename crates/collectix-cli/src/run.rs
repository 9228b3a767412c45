//! `collectix run`: start the ranks of a job on this machine.

use std::ffi::OsString;
use std::process::ExitCode;

use collectix::launch::{Failure, Job};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,

    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,

    /// Confine each rank to an equal share of the processors
    #[arg(long)]
    pin: bool,

    /// Do not start each line of output with its rank
    #[arg(long)]
    no_prefix: bool,

    /// The program that every rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> ExitCode {
    let (program, arguments) = args.command.split_first().expect("clap requires a command");
    let job = Job::new(args.ranks, program).args(arguments).pin(args.pin);
    conclude(job.keep_going(args.keep_going).prefix_output(!args.no_prefix).run())
}

/// Reports a job's failure, and exits as the rank that failed first did.
pub fn conclude(outcome: Result<(), Failure>) -> ExitCode {
    outcome.map_or_else(|failure| crate::fail(&failure, failure.exit_code()), |()| ExitCode::SUCCESS)
}
