//! What the examples tell their user. The first rank of the present group speaks for all.

use std::error::Error;
use std::io::{self, Write};
use std::time::Instant;

use collectix::Group;
use collectix_train::Step;
use indicatif::{ProgressBar, ProgressStyle};

/// How many lines stand in for the progress bar where there is no terminal, as under a launcher.
const LINES: u64 = 10;
const BAR_WIDTH: u64 = 20;

/// Prints a line, on the first rank.
pub fn say(group: &Group, line: impl AsRef<str>) {
    if group.rank() == 0 {
        // A reader that has left, such as `head`, is no reason to fail the other ranks.
        let _ = writeln!(io::stdout(), "{}", line.as_ref());
    }
}

/// A progress bar with the loss, which ends with the speed.
pub struct Progress {
    steps: u64,
    bar: Option<ProgressBar>,
    /// When the first step ended, and the samples since. That step opens links and touches memory.
    timed: Option<(Instant, u64)>,
    is_of_one_rank: bool,
}

impl Progress {
    /// For a run of this many steps.
    pub fn new(steps: usize) -> Self {
        Self { steps: steps as u64, bar: None, timed: None, is_of_one_rank: false }
    }

    /// Says whether a step's samples are only this rank's, as under DiLoCo. The speed then counts as many for each rank.
    pub fn of_one_rank(self, is_of_one_rank: bool) -> Self {
        Self { is_of_one_rank, ..self }
    }

    /// Shows that a step has ended.
    pub fn advance(&mut self, group: &Group, step: Step, loss: f64) {
        let (done, steps) = (step.completed(), self.steps);
        let ranks = if self.is_of_one_rank { group.size() as u64 } else { 1 };
        let (start, samples) = match self.timed {
            Some((start, samples)) => (start, samples + ranks * step.samples()),
            None => (Instant::now(), 0),
        };
        self.timed = Some((start, samples));
        if group.rank() != 0 {
            return;
        }

        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("[{wide_bar}] step {pos}/{len}  {msg}  {eta} left");
            ProgressBar::new(steps).with_style(style.expect("the template is valid").progress_chars("##-"))
        });
        bar.set_message(format!("loss {loss:.3}"));
        bar.set_position(done);
        if bar.is_hidden() && (done == 1 || done == steps || done % steps.div_ceil(LINES) == 0) {
            let filled = "#".repeat((BAR_WIDTH * done / steps) as usize);
            say(group, format!("[{filled:-<0$}] step {done}/{steps}  loss {loss:.5}", BAR_WIDTH as usize));
        }
        if done == steps {
            bar.finish();
            if samples > 0 {
                say(group, format!("{:.1} samples a second", samples as f64 / start.elapsed().as_secs_f64()));
            }
        }
    }
}

/// Fails on every rank if any has weights that differ from the first rank's in a single bit.
pub async fn check_identical(
    group: &Group,
    weights: impl IntoIterator<Item = &f32>,
) -> Result<(), Box<dyn Error>> {
    let own = Vec::from_iter(weights.into_iter().map(|weight| weight.to_bits()));
    let differs = group.broadcast(own.clone(), 0).await? != own;
    if let Some(rank) = group.all_gather([differs]).await?.iter().position(|&differs| differs) {
        return Err(format!("the weights of rank {rank} differ from those of rank 0").into());
    }
    say(group, format!("the weights are bitwise identical on every rank, of {}", group.size()));
    Ok(())
}
