//! Listens to the library's trace of one call, and works out when each tile was in each stage.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::SetGlobalDefaultError;
use tracing::{Event, Metadata, Subscriber};

use crate::rig::Subject;

/// A stage, with a bar for each tile in order.
pub struct Row {
    pub stage: Subject,
    pub bars: Vec<Range<Instant>>,
}

#[derive(Default)]
pub struct Recorder(Mutex<Vec<Mark>>);

/// An event, or a span.
struct Mark {
    /// An event's message, or a copy's direction.
    label: String,
    tile: u64,
    time: Range<Instant>,
}

impl Recorder {
    pub fn install() -> Result<Arc<Self>, SetGlobalDefaultError> {
        let recorder = Arc::<Self>::default();
        tracing::subscriber::set_global_default(Arc::clone(&recorder)).map(|()| recorder)
    }

    pub fn rows(&self) -> [Row; 3] {
        [
            self.row(Subject::ToHost, "to_host", "to_host"),
            self.row(Subject::Network, "tile ready", "tile done"),
            self.row(Subject::ToDevice, "to_device", "to_device"),
        ]
    }

    /// A stage takes its tiles in order, so it starts on one when that has come and the one before has gone.
    fn row(&self, stage: Subject, comes: &str, goes: &str) -> Row {
        let times = |label: &str| -> BTreeMap<u64, Range<Instant>> {
            let marks = self.0.lock();
            marks
                .iter()
                .filter(|mark| mark.label == label)
                .map(|mark| (mark.tile, mark.time.clone()))
                .collect()
        };
        let mut bars: Vec<Range<Instant>> = Vec::new();
        for (came, went) in times(comes).into_values().zip(times(goes).into_values()) {
            bars.push(bars.last().map_or(came.start, |before| before.end.max(came.start))..went.end);
        }
        Row { stage, bars }
    }

    fn mark(&self, describe: impl FnOnce(&mut Mark)) -> Id {
        let now = Instant::now();
        let mut mark = Mark { label: String::new(), tile: 0, time: now..now };
        describe(&mut mark);
        let mut marks = self.0.lock();
        marks.push(mark);
        Id::from_u64(marks.len() as u64)
    }
}

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "collectix" && metadata.fields().field("tile").is_some()
    }

    fn event(&self, event: &Event<'_>) {
        self.mark(|mark| event.record(mark));
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.mark(|mark| span.record(mark))
    }

    fn try_close(&self, span: Id) -> bool {
        self.0.lock()[span.into_u64() as usize - 1].time.end = Instant::now();
        true
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

impl Visit for Mark {
    fn record_u64(&mut self, field: &Field, value: u64) {
        if field.name() == "tile" {
            self.tile = value;
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if matches!(field.name(), "message" | "direction") {
            self.label = format!("{value:?}");
        }
    }
}
