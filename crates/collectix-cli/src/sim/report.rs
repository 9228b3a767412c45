//! Prints predictions as a table or as JSON.

use std::fmt::Write;

use super::Args;
use super::case::Figure;
use crate::text::printable;
use crate::workload::{size, spelling};

pub fn title(args: &Args) -> String {
    format!("{} on {}, simulated", spelling(&args.op()), printable(&args.network))
}

pub fn json(args: &Args, figure: &Figure) -> serde_json::Value {
    serde_json::json!({
        "op": spelling(&args.op()),
        "ranks": figure.case.ranks,
        "bytes": figure.case.bytes,
        "algorithm": figure.case.algorithm_name(),
        "chosen": figure.chosen,
        "seed": args.seed,
        "checked": !args.timing_only,
        "time_us": figure.time.as_nanos() as f64 / 1e3,
        "messages": figure.messages,
        // As text, because many readers of JSON round long numbers.
        "trace_hash": format!("{:016x}", figure.trace_hash),
    })
}

/// A row for each rank count and size, and a column for each algorithm.
pub fn table(args: &Args, figures: &[Figure]) -> String {
    let rows = figures.chunk_by(|a, b| (a.case.ranks, a.case.bytes) == (b.case.ranks, b.case.bytes));
    let width = |figure: &Figure| figure.case.algorithm_name().len().max(12);
    let data = if args.timing_only { "timing only" } else { "results checked" };
    let mut text = format!("{}: seed {}, {data}, in µs\n", title(args), args.seed);
    for (index, row) in rows.enumerate() {
        if index == 0 {
            _ = write!(text, "{:>7} {:>10}", "ranks", "size");
            row.iter()
                .for_each(|figure| _ = write!(text, " {:>1$}", figure.case.algorithm_name(), width(figure)));
            text += if row.len() > 1 { "  fastest\n" } else { "\n" };
        }
        _ = write!(text, "{:>7} {:>10}", row[0].case.ranks, size::show(row[0].case.bytes));
        row.iter()
            .for_each(|figure| _ = write!(text, " {:>1$.1}", figure.time.as_secs_f64() * 1e6, width(figure)));
        if let Some(fastest) = row.iter().min_by_key(|figure| figure.time).filter(|_| row.len() > 1) {
            _ = write!(text, "  {}", fastest.case.algorithm_name());
        }
        text.push('\n');
    }
    if let [figure] = figures {
        _ = writeln!(text, "{} messages, trace hash {:016x}", figure.messages, figure.trace_hash);
    }
    text
}
