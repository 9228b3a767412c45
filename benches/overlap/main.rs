//! How much of an all-reduce's device copies hides behind the network. `scripts/bench-overlap` starts two
//! of these, at the ends of a slow link.
//!
//! The GPU is emulated, and its copy rate is set so that the three stages take equally long. Doing them
//! one after another then takes three times as long as a perfect pipeline.

mod baseline;
mod recorder;
mod rig;
mod timeline;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use collectix::{Builder, ReduceOp, Transport};

use self::recorder::Recorder;
use self::rig::{BYTES, Rig, Subject};

const LEAST_SPEEDUP: f64 = 2.2;
const MOST_OVER_SLOWEST_STAGE: f64 = 1.1;
const PINNED_LIMIT: usize = 64 << 20;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Compares a pipelined all-reduce of emulated GPU memory with copy, reduce, copy in sequence.
#[derive(Parser)]
#[command(name = "bench-overlap", bin_name = "bench-overlap")]
struct Args {
    /// How many timed runs each median is taken from
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Draw the trace of one more call as an SVG
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

/// Times are in milliseconds.
struct Figures {
    network: f64,
    to_host: f64,
    to_device: f64,
    sequence: f64,
    pipelined: f64,
    pinned_peak: usize,
}

fn main() -> ExitCode {
    run(&Args::parse()).unwrap_or_else(|error| {
        eprintln!("bench-overlap: {error}");
        ExitCode::FAILURE
    })
}

fn run(args: &Args) -> Outcome<ExitCode> {
    let group = Builder::new().transport(Transport::Tcp).dump_dir(None).init().wait()?;
    if group.size() != 2 {
        return Err("this needs two ranks, which scripts/bench-overlap starts".into());
    }
    let speaks = group.rank() == 0;
    let mut rig = Rig::new(group.clone())?;
    let median = |rig: &mut Rig, subject: Subject| -> Outcome<f64> {
        // Untimed: it opens the link and touches the memory.
        rig.time(subject)?;
        let mut times = (0..args.runs).map(|_| rig.time(subject)).collect::<Outcome<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
        if speaks {
            println!("{:<24}{median:>8.1} ms   ({least:.1} to {most:.1})", subject.name());
        }
        Ok(median)
    };

    let network = median(&mut rig, Subject::Network)?;
    rig.set_copy_rate(BYTES as f64 / (network / 1e3));
    let figures = Figures {
        network,
        to_host: median(&mut rig, Subject::ToHost)?,
        to_device: median(&mut rig, Subject::ToDevice)?,
        sequence: median(&mut rig, Subject::Sequence)?,
        pipelined: median(&mut rig, Subject::Pipelined)?,
        pinned_peak: group.all_reduce([rig.pinned_peak()], ReduceOp::Max).wait()?[0],
    };

    if let Some(file) = &args.timeline {
        // Only now, so that tracing costs the figures nothing.
        let recorder = Recorder::install()?;
        rig.time(Subject::Pipelined)?;
        if speaks {
            std::fs::write(file, timeline::draw(&recorder.rows(), figures.sequence)?)
                .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        }
    }
    Ok(if !speaks || figures.judge() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Figures {
    /// Prints the misses and then the line of JSON, and returns whether every target was met.
    fn judge(&self) -> bool {
        let speedup = self.sequence / self.pipelined;
        let over_slowest_stage = self.pipelined / self.network.max(self.to_host).max(self.to_device);
        let targets = [
            (speedup >= LEAST_SPEEDUP, format!("speedup of at least {LEAST_SPEEDUP}")),
            (
                over_slowest_stage <= MOST_OVER_SLOWEST_STAGE,
                format!("at most {MOST_OVER_SLOWEST_STAGE} times the slowest stage"),
            ),
            (self.pinned_peak < PINNED_LIMIT, format!("under {} MiB pinned", PINNED_LIMIT >> 20)),
        ];
        for (_, target) in targets.iter().filter(|(is_met, _)| !is_met) {
            eprintln!("missed the target: {target}");
        }
        let line = serde_json::json!({
            "speedup": speedup,
            "over_slowest_stage": over_slowest_stage,
            "to_host_ms": self.to_host,
            "network_ms": self.network,
            "to_device_ms": self.to_device,
            "sequence_ms": self.sequence,
            "pipelined_ms": self.pipelined,
            "pinned_peak_bytes": self.pinned_peak,
            "bytes": BYTES,
            "emulated": true,
        });
        println!("{line}");
        targets.iter().all(|(is_met, _)| *is_met)
    }
}
