//! The record of a run: always a digest, and on request the spans for Perfetto.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::json;

use crate::time::Time;
use crate::{Error, ErrorKind};

#[derive(Default)]
pub struct Trace {
    hash: u64,
    spans: Option<Vec<Span>>,
}

#[derive(PartialEq)]
pub struct Span {
    pub rank: usize,
    /// Spans of one name share a track.
    pub name: String,
    pub detail: String,
    pub start: Time,
    pub end: Time,
}

impl Span {
    fn describe(&self) -> String {
        let [start, end] = [self.start, self.end].map(std::time::Duration::from_nanos);
        let what = if self.detail.is_empty() { &self.name } else { &self.detail };
        format!("{what} on rank {} from {start:?} to {end:?}", self.rank)
    }
}

impl Trace {
    pub fn new(keeps_spans: bool) -> Self {
        Self { hash: 0, spans: keeps_spans.then(Vec::new) }
    }

    pub fn hash(&self) -> u64 {
        self.hash
    }

    /// Folds words into the digest. Each step is a bijection, so two runs that differ once keep different digests.
    pub fn digest<const N: usize>(&mut self, words: [u64; N]) {
        for word in words {
            self.hash =
                (self.hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_add(1);
        }
    }

    pub fn record(&mut self, span: impl FnOnce() -> Span) {
        if let Some(spans) = &mut self.spans {
            spans.push(span());
        }
    }

    /// Where two runs part, if they do. A call says more than a frame, so a call is shown if any differs.
    pub fn first_difference(&self, second: &Self) -> Option<String> {
        let among = |is_shown: fn(&&Span) -> bool| {
            let [mut first, mut second] =
                [self, second].map(|trace| trace.spans.iter().flatten().filter(is_shown));
            let mut pairs = std::iter::repeat_with(|| [first.next(), second.next()]);
            let pair = pairs.find(|[first, second]| first != second || first.is_none())?;
            (pair != [None, None])
                .then(|| pair.map(|span| span.map_or("nothing more".to_owned(), Span::describe)))
        };
        match among(|span| span.name != "frame").or_else(|| among(|_| true)) {
            Some([first, second]) => Some(format!("the first run has {first}, and the second has {second}.")),
            None => {
                (self.hash != second.hash).then(|| "the runs differ in their control messages.".to_owned())
            }
        }
    }

    /// In Chrome's trace event format. The events are of the asynchronous kind, as those may overlap.
    fn write(&self, ended: Time, out: &mut impl Write) -> io::Result<()> {
        let spans = self.spans.as_deref().unwrap_or_default();
        out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        let mut separator = "";
        let mut emit = |event| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
        // Perfetto takes process 0 for the idle task.
        for (rank, pid) in (0..spans.iter().map(|span| span.rank + 1).max().unwrap_or(0)).zip(1..) {
            emit(
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {rank}")}}),
            )?;
        }
        for (id, Span { rank, name, detail, start, end }) in spans.iter().enumerate() {
            for (phase, at) in [("b", *start), ("e", (*end).min(ended).max(*start))] {
                let mut event = json!({
                    "ph": phase, "cat": "sim", "name": name, "pid": rank + 1, "id2": {"local": id},
                    "ts": at as f64 / 1e3,
                });
                if phase == "b" && !detail.is_empty() {
                    event["args"] = json!({"detail": detail});
                }
                emit(event)?;
            }
        }
        out.write_all(b"\n]}\n")?;
        out.flush()
    }
}

/// Where a trace goes. It is created before the run, so that a bad path wastes none.
pub struct File<'a>(&'a Path, std::fs::File);

impl<'a> File<'a> {
    pub fn create(path: &'a Path) -> Result<Self, Error> {
        Ok(Self(path, std::fs::File::create(path).map_err(|error| unwritable(path, &error))?))
    }

    pub fn write(self, trace: &Trace, ended: Time) -> Result<(), Error> {
        trace.write(ended, &mut BufWriter::new(self.1)).map_err(|error| unwritable(self.0, &error))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot write the trace to {}: {error}", path.display()))
}
