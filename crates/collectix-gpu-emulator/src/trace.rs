//! The file with a line for each copy. It has the times at which copies really ran, not those at which they were due.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use collectix_device::Direction;
use parking_lot::Mutex;

use crate::error::broken;
use crate::gpu::Gpu;

/// Locked against threads and against processes, because an append is not atomic under Wine.
static FILE: OnceLock<Mutex<File>> = OnceLock::new();

pub fn open(path: &Path) {
    let file = File::options().create(true).read(true).append(true).open(path);
    FILE.get_or_init(|| {
        Mutex::new(file.unwrap_or_else(|error| broken(&format!("cannot open {}: {error}", path.display()))))
    });
}

pub fn record(gpu: &Gpu, direction: Direction, bytes: usize, start: SystemTime) {
    let Some(file) = FILE.get() else { return };
    let nanoseconds =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let line = serde_json::json!({
        "pid": std::process::id(),
        "device": gpu.ordinal,
        "direction": if direction == Direction::ToHost { "to_host" } else { "to_device" },
        "bytes": bytes,
        "start": nanoseconds(start),
        "end": nanoseconds(SystemTime::now()),
        "pinned_peak": gpu.usage.lock().pinned_peak,
    });
    if let Err(error) = append(&file.lock(), &format!("{line}\n")) {
        broken(&format!("cannot write the trace: {error}"));
    }
}

fn append(mut file: &File, text: &str) -> io::Result<()> {
    file.lock()?;
    let written = file.write_all(text.as_bytes());
    // Wine reports an error even though it has unlocked.
    let _ = file.unlock();
    written
}
