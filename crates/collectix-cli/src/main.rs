//! The `collectix` command.

mod bench;
mod doctor;
mod inspect;
mod output;
mod probe;
mod run;
mod sim;
mod status;
mod text;
mod verify;
mod workload;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Collective communication between processes.
#[derive(Parser)]
#[command(name = "collectix", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start N ranks of a program on this machine
    Run(run::Args),
    /// Time a collective at several sizes, and check its results
    Bench(bench::Args),
    /// Check that every pair of ranks connects, measure the network, and write its topology file
    Probe(probe::Args),
    /// Prove every algorithm by running its plans symbolically
    Verify(verify::Args),
    /// Predict a collective's time on a simulated cluster
    Sim(sim::Args),
    /// Say what this machine offers, and why anything is off
    Doctor,
    /// Show what every rank of a running job is doing, and name the straggler
    Status(status::Args),
    /// Merge flight records, and say who was waiting for whom
    Inspect(inspect::Args),
}

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(&args),
        Command::Probe(args) => probe::main(&args),
        Command::Verify(args) => conclude(verify::main(&args)),
        Command::Sim(args) => conclude(sim::main(&args)),
        Command::Doctor => conclude(doctor::main()),
        Command::Status(args) => conclude(status::main(&args)),
        Command::Inspect(args) => conclude(inspect::main(&args)),
    }
}

fn conclude(outcome: Outcome) -> ExitCode {
    outcome.map_or_else(|error| fail(&error, 1), |()| ExitCode::SUCCESS)
}

fn fail(why: &dyn Display, code: u8) -> ExitCode {
    tell(why);
    ExitCode::from(code)
}

fn tell(what: &dyn Display) {
    // One write keeps the ranks' messages apart, and `eprintln!` would panic if stderr were closed.
    let _ = io::stderr().write_all(text::printable(&format!("collectix: {what}\n")).as_bytes());
}
