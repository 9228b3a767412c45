//! `collectix run`: start the ranks of a job on this machine.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use collectix::launch::Job;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,

    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,

    /// Do not start each line of output with its rank
    #[arg(long)]
    no_prefix: bool,

    /// The program that every rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> ExitCode {
    let (program, arguments) = args.command.split_first().expect("clap requires a command");
    let job = Job::new(args.ranks, program).args(arguments);
    match job.keep_going(args.keep_going).prefix_output(!args.no_prefix).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            // `eprintln!` would panic if stderr were closed.
            let _ = writeln!(io::stderr(), "collectix: {failure}");
            ExitCode::from(failure.exit_code())
        }
    }
}
