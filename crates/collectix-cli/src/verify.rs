//! `collectix verify`: proves every algorithm.

use std::io::{self, Write};
use std::num::NonZero;
use std::time::Instant;

use collectix_core::verify::{Progress, Sweep, Tally};
use indicatif::{ProgressBar, ProgressStyle};

use crate::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Prove these rank counts only, rather than 1 to 64 and several larger ones
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',')]
    ranks: Vec<NonZero<u16>>,
}

pub fn main(args: &Args) -> Outcome {
    let sweep = match &args.ranks[..] {
        [] => Sweep::full(),
        counts => Sweep::over(counts.iter().map(|count| usize::from(count.get()))),
    };
    let started = Instant::now();
    let bar =
        ProgressBar::no_length().with_style(ProgressStyle::with_template("{wide_bar} {percent:>3}% {msg}")?);
    let tallies = sweep.run(|Progress { ranks, done, total }| {
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(format!("{ranks:>3} ranks"));
    });
    bar.finish_and_clear();
    let tallies = tallies?;

    let mut out = io::stdout().lock();
    writeln!(out, "{:<16} {:<20} {:>8} {:>12}", "collective", "algorithm", "cases", "steps")?;
    for Tally { collective, algorithm, is_compressed, cases, steps } in &tallies {
        let algorithm = format!("{algorithm}{}", if *is_compressed { "+codec" } else { "" });
        writeln!(out, "{:<16} {algorithm:<20} {cases:>8} {steps:>12}", collective.to_string())?;
    }
    let cases: u64 = tallies.iter().map(|tally| tally.cases).sum();
    Ok(writeln!(out, "proved {cases} cases in {:.1?}", started.elapsed())?)
}
