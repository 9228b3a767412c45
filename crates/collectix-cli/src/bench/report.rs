//! Prints figures as a table or as JSON.

use std::io::{self, Write};

use collectix::DType;

use super::measure::Figure;
use super::{Args, Place, Subject};
use crate::workload::{size, spelling};

pub struct Report<'a> {
    args: &'a Args,
    ranks: usize,
    dtype: DType,
    has_heading: bool,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args, ranks: usize, dtype: DType) -> Self {
        Self { args, ranks, dtype, has_heading: false }
    }

    /// `bytes` is the size that was asked for.
    pub fn row(&mut self, bytes: usize, figure: &Figure) -> io::Result<()> {
        let Self { args, ranks, dtype, .. } = *self;
        let (op, api) = (spelling(&args.op), spelling(&args.api));
        let time_us = figure.seconds * 1e6;
        let algorithm_bandwidth = figure.bytes as f64 / figure.seconds / 1e9;
        let bus_bandwidth = match args.op {
            Subject::Call(op) => algorithm_bandwidth * op.bus_factor(ranks),
            Subject::Access(_) => algorithm_bandwidth,
        };
        let mut out = io::stdout().lock();
        if args.json {
            let row = serde_json::json!({
                "op": op,
                "ranks": ranks,
                "bytes": bytes,
                "dtype": dtype.to_string(),
                "device": spelling(&args.device),
                "api": api,
                "compress": spelling(&args.compress),
                "link": figure.route.link,
                "algorithm": figure.route.algorithm,
                "time_us": time_us,
                "algbw_gbs": algorithm_bandwidth,
                "busbw_gbs": bus_bandwidth,
            });
            return writeln!(out, "{row}");
        }
        if !std::mem::replace(&mut self.has_heading, true) {
            let noun = if ranks == 1 { "rank" } else { "ranks" };
            let place = if args.device != Place::Cpu { ", in GPU memory" } else { "" };
            let link = figure.route.link.as_ref().map(|link| format!(" over {link}")).unwrap_or_default();
            let codec = args.compress.codec().map(|codec| format!(" as {codec}")).unwrap_or_default();
            writeln!(out, "{op} of {dtype}{codec} on {ranks} {noun}{link}, {api}{place}")?;
            writeln!(
                out,
                "{:>12} {:>12} {:>14} {:>14}  algorithm",
                "size", "time (µs)", "algbw (GB/s)", "busbw (GB/s)"
            )?;
        }
        writeln!(
            out,
            "{:>12} {time_us:>12.2} {algorithm_bandwidth:>14.3} {bus_bandwidth:>14.3}  {}",
            size::show(bytes),
            figure.route.algorithm.as_deref().unwrap_or("none")
        )
    }
}
