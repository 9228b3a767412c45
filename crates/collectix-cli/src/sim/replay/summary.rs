//! The mean time of a step on one rank, and where it goes.

use std::fmt::Write;
use std::time::Duration;

use super::player::Replay;
use super::script::{Kind, Script};
use crate::text::printable;

/// How many calls are listed. The rest are added up.
const SHOWN: usize = 8;

pub struct Summary {
    steps: usize,
    /// How many calls those steps make in all.
    calls: usize,
    /// The whole step, the computing, and then the wait for each call, longest first.
    rows: Vec<Row>,
}

struct Row {
    name: String,
    recorded: Duration,
    predicted: Duration,
}

impl Summary {
    /// `times` are those of [`Replay::play`]. Returns nothing if the replay has ended before its first call.
    pub fn new(replay: &Replay, script: &Script, times: &[Duration]) -> Option<Self> {
        let mut bounds = script.steps();
        bounds.retain(|&bound| bound < times.len());
        if bounds.len() < 2 {
            bounds = vec![0, times.len() - 1];
        }
        let (steps, range) =
            (bounds.len() - 1, Some(bounds[0]..*bounds.last()?).filter(|range| !range.is_empty())?);
        let row =
            |name: &str| Row { name: printable(name), recorded: Duration::ZERO, predicted: Duration::ZERO };
        let mut rows = vec![row("step"), row("computing")];
        for (instruction, times) in
            script.instructions[range.clone()].iter().zip(times[range.start..].windows(2))
        {
            let add = |row: usize, [recorded, predicted]: [Duration; 2], rows: &mut Vec<Row>| {
                for row in [0, row] {
                    rows[row].recorded += recorded;
                    rows[row].predicted += predicted;
                }
            };
            add(1, [instruction.computing; 2], &mut rows);
            if let Kind::Wait(recorded) = instruction.kind {
                let call = &script.calls[instruction.call];
                let note = if replay.is_replayed(call) { "" } else { ", as recorded" };
                let name = printable(&format!("waiting for {}{note}", call.name));
                let index = rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
                    rows.push(row(&name));
                    rows.len() - 1
                });
                add(
                    index,
                    [recorded, (times[1] - times[0]).saturating_sub(instruction.computing)],
                    &mut rows,
                );
            }
        }
        rows[2..].sort_by_key(|row| std::cmp::Reverse(row.predicted));
        if rows.len() > 2 + SHOWN {
            let rest = rows.split_off(2 + SHOWN);
            let [recorded, predicted] =
                [|row: &Row| row.recorded, |row: &Row| row.predicted].map(|of| rest.iter().map(of).sum());
            rows.push(Row { name: format!("waiting for {} other calls", rest.len()), recorded, predicted });
        }
        let calls = script.instructions[range].iter().filter(|it| it.kind == Kind::Make).count();
        Some(Self { steps, calls, rows })
    }

    fn milliseconds(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1e3 / self.steps as f64
    }

    pub fn table(&self) -> String {
        let mut text = match self.steps {
            1 => format!(
                "too few steps repeat, so these are the totals of {} calls on rank 0, in ms:\n",
                self.calls
            ),
            steps => {
                format!("the mean of {steps} steps, with {} calls in all, on rank 0, in ms:\n", self.calls)
            }
        };
        _ = writeln!(text, "{:>10} {:>10} {:>6}", "recorded", "predicted", "share");
        for Row { name, recorded, predicted } in &self.rows {
            let share =
                100.0 * predicted.div_duration_f64(self.rows[0].predicted.max(Duration::from_nanos(1)));
            let [recorded, predicted] = [recorded, predicted].map(|&time| self.milliseconds(time));
            _ = writeln!(text, "{recorded:>10.3} {predicted:>10.3} {share:>5.0}%  {name}");
        }
        text
    }

    pub fn json(&self, ranks: usize) -> serde_json::Value {
        let times = |row: &Row| (self.milliseconds(row.recorded), self.milliseconds(row.predicted));
        let part = |row: &Row| serde_json::json!({"name": row.name, "recorded_ms": times(row).0, "predicted_ms": times(row).1});
        serde_json::json!({
            "ranks": ranks,
            "steps": self.steps,
            "calls": self.calls,
            "recorded_ms": times(&self.rows[0]).0,
            "predicted_ms": times(&self.rows[0]).1,
            "parts": Vec::from_iter(self.rows[1..].iter().map(part)),
        })
    }
}
