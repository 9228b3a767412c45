//! `collectix status`: shows what every rank of a running job is doing, and names the straggler.

mod report;
mod summary;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use collectix::status::{Job, Unanswered};

use self::summary::Summary;
use crate::Outcome;
use crate::text::printable;

/// How many of each rank's ended calls are compared, to find one that always comes last.
const RECENT_CALLS: usize = 32;
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[2J\x1b[H";

#[derive(clap::Args)]
pub struct Args {
    /// The start of the id of a job on this host, or any rank's HOST:PORT, which needs COLLECTIX_TOKEN [default: all of this
    /// user's jobs on this host]
    job: Option<String>,

    /// Ask again every two seconds, until the job ends
    #[arg(long)]
    watch: bool,

    /// Print one JSON object for each job, on one line
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Outcome {
    let (wanted, mut has_seen_job) = (args.job.as_deref().unwrap_or_default().trim(), false);
    loop {
        let started = Instant::now();
        let summaries = ask(wanted);
        if has_seen_job && summaries.as_ref().is_ok_and(Vec::is_empty) {
            crate::tell(&"the job has ended");
            return Ok(());
        }
        let text = match summaries {
            Ok(summaries) if summaries.is_empty() => return Err(describe_absence(wanted).into()),
            Ok(summaries) if args.json => {
                summaries.iter().map(|summary| format!("{}\n", summary.to_json())).collect()
            }
            Ok(summaries) => printable(&Vec::from_iter(summaries.iter().map(Summary::to_string)).join("\n")),
            // The rank that is asked may be stopped for a while, which is just what a watcher wants to see through.
            Err(error) if has_seen_job => {
                crate::tell(&error);
                String::new()
            }
            Err(error) => return Err(error),
        };
        let clears = args.watch && !args.json && !text.is_empty() && io::stdout().is_terminal();
        match write!(io::stdout(), "{}{text}", if clears { CLEAR_SCREEN } else { "" }) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            Ok(()) if args.watch => has_seen_job = true,
            written => return Ok(written?),
        }
        std::thread::sleep(WATCH_INTERVAL.saturating_sub(started.elapsed()));
    }
}

/// Asks the wanted jobs, and leaves out those that have ended.
fn ask(wanted: &str) -> Outcome<Vec<Summary>> {
    let jobs = match is_address(wanted) {
        true => vec![Job::at(wanted)?],
        false => Job::on_this_host()?,
    };
    let is_wanted =
        |job: &&Job| job.id.as_ref().is_none_or(|id| id.starts_with(&wanted.to_ascii_lowercase()));
    let (mut summaries, mut errors) = (Vec::new(), Vec::new());
    for job in jobs.iter().filter(is_wanted) {
        match (job.snapshot(RECENT_CALLS), &job.id) {
            (Ok(snapshot), _) => summaries.push(Summary::new(snapshot)),
            (Err(Unanswered::Gone), _) => {}
            (Err(why), Some(id)) => errors.push(format!("job {id}: each of its ranks on this host {why}")),
            (Err(Unanswered::Rejected), None) => errors.push(format!(
                "{wanted} did not accept the question. Is that a rank's own port, and not the master port? Are \
                 COLLECTIX_TOKEN and COLLECTIX_TLS as the job has them?"
            )),
            (Err(why), None) => errors.push(format!("the rank at {wanted} {why}. Any other rank's address will do")),
        }
    }
    if summaries.is_empty() && !errors.is_empty() {
        return Err(errors.join("\n").into());
    }
    errors.iter().for_each(|error| crate::tell(error));
    Ok(summaries)
}

fn is_address(wanted: &str) -> bool {
    wanted.contains([':', '.'])
}

fn describe_absence(wanted: &str) -> String {
    match wanted {
        _ if is_address(wanted) => format!("nothing listens at {wanted}"),
        "" => "this user has no job with a rank on this host. For one elsewhere, give a rank's HOST:PORT"
            .to_owned(),
        _ => format!(
            "this user has no job on this host whose id starts with {wanted}. A rank's address is HOST:PORT"
        ),
    }
}
