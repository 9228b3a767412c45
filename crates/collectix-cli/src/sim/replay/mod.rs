//! `collectix sim --replay`: runs a recorded job's calls and computing on a simulated cluster.

mod load;
mod player;
mod script;
mod summary;

use std::io::{self, Write};
use std::path::Path;

use collectix_sim::Network;

use self::player::Replay;
use self::script::Script;
use self::summary::Summary;
use super::Args;
use crate::Outcome;
use crate::text::printable;

pub fn main(args: &Args, folder: &Path, network: &Network) -> Outcome {
    let (ranks, other_jobs) = load::newest_job(folder)?;
    if other_jobs > 0 {
        writeln!(
            io::stderr(),
            "collectix: the folder has {} jobs, and this is the one that started last",
            other_jobs + 1
        )?;
    }
    let parse = |(rank, events)| {
        Script::new(events).map_err(|why| format!("the file of rank {rank} is damaged: {why}"))
    };
    let scripts = ranks.into_iter().enumerate().map(parse).collect::<Result<Vec<_>, _>>()?;
    let (replay, recorded) = (Replay::new(&scripts), scripts.len());

    let sizes = if args.ranks.is_empty() { &[recorded] } else { &args.ranks[..] };
    if args.trace.is_some() && sizes.len() > 1 {
        return Err("--trace shows one run, so give one rank count".into());
    }
    if let Some(call) = replay.first_tied_to_size().filter(|_| sizes.iter().any(|&size| size != recorded)) {
        let why = "has a subgroup or a peer, which other rank counts do not define";
        return Err(printable(&format!(
            "this job replays only on its own {recorded} ranks: {} {why}",
            call.name
        ))
        .into());
    }
    for &size in sizes {
        // The recorded job may have waited for any length of time, and no rank fails here.
        let simulation = super::simulation(args, size, network).timing_only();
        let simulation = simulation.timeout(std::time::Duration::from_secs(24 * 60 * 60));
        let report =
            simulation.run(|world| replay.play(world)).map_err(|error| printable(&error.to_string()))?;
        let times = report.into_results().into_iter().flatten().collect::<Outcome<Vec<_>>>();
        let times = times.map_err(|error| printable(&error.to_string()))?;
        if scripts[0].is_cut_short {
            writeln!(io::stderr(), "collectix: the replay ends at the job's first shrink or grow")?;
        } else if times[0].len() <= scripts[0].instructions.len() {
            writeln!(io::stderr(), "collectix: the replay ends early, where another rank's file does")?;
        }
        let summary = Summary::new(&replay, &scripts[0], &times[0])
            .ok_or("the recording has no call that all ranks have made")?;
        match args.json {
            true => writeln!(io::stdout(), "{}", summary.json(size))?,
            false => {
                let title = format!(
                    "a recorded job of size {recorded}, simulated at size {size} on {}",
                    printable(&args.network)
                );
                write!(io::stdout(), "{title}\n{}", summary.table())?;
            }
        }
    }
    Ok(())
}
