//! Metrics and spans say what happened. Each rank has a process, and so a global recorder, to itself.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use collectix::ReduceOp;
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

use crate::stage::{self, board};

const DELAY: Duration = Duration::from_millis(200);

/// Each series as `name,label=value,...`, with its count or its samples since the last reading.
struct Reading(Vec<(String, Vec<f64>)>);

impl Reading {
    fn take(source: &Snapshotter) -> Self {
        let series = source.snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
            let labels = key.key().labels().map(|label| format!(",{}={}", label.key(), label.value()));
            let values = match value {
                DebugValue::Counter(count) => vec![count as f64],
                DebugValue::Gauge(level) => vec![level.0],
                DebugValue::Histogram(samples) => samples.iter().map(|sample| sample.0).collect(),
            };
            (format!("{}{}", key.key().name(), labels.collect::<String>()), values)
        });
        Self(series.collect())
    }

    #[track_caller]
    fn of(&self, name: &str, labels: &str) -> &[f64] {
        let name = format!("collectix_{name},rank={}{labels}", board::me());
        let found = self.0.iter().find(|(series, _)| *series == name);
        &found.unwrap_or_else(|| panic!("no {name} in {:?}", self.0)).1
    }
}

#[test]
fn metrics_count_calls_bytes_depth_and_waits() {
    let recorder = DebuggingRecorder::new();
    let source = recorder.snapshotter();
    if collectix::launch::is_rank() {
        recorder.install().unwrap();
    }
    stage::run(2, |group| {
        let (peer, started) = (1 - group.rank(), Instant::now());
        Reading::take(&source);
        if group.rank() == 1 {
            board::read("called");
            thread::sleep(DELAY);
        }
        let works = [(); 3].map(|()| group.all_reduce(vec![1_f32; 250], ReduceOp::Sum));
        board::mark("called");
        works.into_iter().for_each(|work| drop(work.wait().unwrap()));
        (0..4).for_each(|_| drop(group.all_reduce(vec![1_f32; 250], ReduceOp::Sum).wait().unwrap()));
        board::meet("summed");
        group.abort();
        group.all_reduce([1], ReduceOp::Sum).wait().unwrap_err();

        let (reading, elapsed) = (Reading::take(&source), started.elapsed().as_secs_f64());
        assert_eq!(reading.of("calls_total", ",call=all_reduce,outcome=ok"), [7.0]);
        assert_eq!(reading.of("calls_total", ",call=all_reduce,outcome=error"), [1.0]);
        let link = std::env::var("COLLECTIX_TRANSPORT").unwrap().replace("auto", "tcp");
        for direction in ["sent", "received"] {
            let labels = format!(",peer={peer},link={link},direction={direction}");
            assert_eq!(reading.of("link_bytes_total", &labels), [7000.0]);
        }
        let seconds = reading.of("call_seconds", ",call=all_reduce");
        assert_eq!(seconds.len(), 8);
        if group.rank() == 0 {
            assert_eq!(reading.of("queue_depth", ""), [1.0, 2.0, 3.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
            let plausible = 0.9 * DELAY.as_secs_f64()..1.1 * elapsed;
            let waited = reading.of("wait_nanoseconds_total", ",peer=1")[0] * 1e-9;
            assert!(
                plausible.contains(&waited) && plausible.contains(&seconds[0]),
                "{waited} s, {seconds:?}"
            );
        }
    });
}

static TRACE: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Writes a line to [`TRACE`] for each event, and for each end of a span.
struct Scribe;

fn note(what: &str, record: impl FnOnce(&mut dyn tracing::field::Visit)) -> usize {
    let mut line = what.to_owned();
    record(&mut |field: &Field, value: &dyn Debug| write!(line, " {field}={value:?}").unwrap());
    let mut trace = TRACE.lock().unwrap();
    trace.push(line);
    trace.len()
}

impl Subscriber for Scribe {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "collectix"
    }

    fn new_span(&self, span: &span::Attributes) -> span::Id {
        span::Id::from_u64(note(span.metadata().name(), |visitor| span.record(visitor)) as u64)
    }

    fn try_close(&self, id: span::Id) -> bool {
        let mut trace = TRACE.lock().unwrap();
        let line = format!("end of {}", trace[id.into_u64() as usize - 1]);
        trace.push(line);
        true
    }

    fn event(&self, event: &Event) {
        note(event.metadata().level().as_str(), |visitor| event.record(visitor));
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_span_lasts_as_long_as_its_call_and_a_failure_is_a_warning() {
    stage::run(2, |group| {
        tracing::subscriber::set_global_default(Scribe).unwrap();
        let rank = group.rank();
        let count = |line: &str| TRACE.lock().unwrap().iter().filter(|noted| *noted == line).count();
        let span = format!("call rank={rank} group=\"world\" call=all_reduce(sum, 3 × f32)");
        let spans = || (count(&span), count(&format!("end of {span}")));
        let call = || group.all_reduce([1_f32; 3], ReduceOp::Sum);

        let early = (rank == 0).then(call);
        assert_eq!(spans(), (1 - rank, 0), "{TRACE:?}");
        board::meet("called");
        early.unwrap_or_else(call).wait().unwrap();
        (0..9).for_each(|_| _ = call().wait().unwrap());
        assert_eq!(spans(), (10, 10), "{TRACE:?}");

        board::meet("summed");
        if rank == 1 {
            group.abort();
        }
        call().wait().unwrap_err();
        let warning =
            format!("WARN message=group failed rank={rank} group=world fault=rank 1 aborted the group");
        assert_eq!((spans(), count(&warning)), ((11, 11), 1), "{TRACE:?}");
    });
}
