//! The `collectix` command.

mod run;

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
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(args) => run::main(args),
    }
}
