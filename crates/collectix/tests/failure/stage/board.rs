//! A folder of notes, by which ranks keep in step without the library that they test.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

pub(super) const BOARD: &str = "TEST_BOARD";
pub(super) const POLL: Duration = Duration::from_millis(2);

pub fn folder() -> PathBuf {
    env::var_os(BOARD).unwrap().into()
}

/// This process's rank in the world.
pub fn me() -> usize {
    env::var("RANK").unwrap().parse().unwrap()
}

pub fn post(name: &str, text: &str) {
    let draft = folder().join(format!("{name}.{}.draft", me()));
    fs::write(&draft, text).unwrap();
    // Windows does not replace a note while another rank reads it.
    until(|| fs::rename(&draft, folder().join(name)).is_ok());
}

pub fn has(name: &str) -> bool {
    folder().join(name).exists()
}

/// Waits for a note.
pub fn read(name: &str) -> String {
    until(|| has(name));
    fs::read_to_string(folder().join(name)).unwrap()
}

/// Posts the time.
pub fn mark(name: &str) {
    post(name, &SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().to_string());
}

pub fn since(mark: &str) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    now.saturating_sub(Duration::from_nanos(read(mark).parse().unwrap()))
}

/// Says that this rank will not be heard from again, so that nobody waits for it.
pub fn retire() {
    post(&format!("retired-{}", me()), "");
}

/// Waits for every rank that has not retired.
pub fn meet(name: &str) {
    share(name, "");
}

/// Every rank that has not retired must bring the same text.
#[track_caller]
pub fn assert_alike(name: &str, text: &str) {
    let texts = share(name, text);
    assert!(texts.iter().all(|other| other == text), "the ranks differ on {name}: {texts:?}");
}

fn share(name: &str, text: &str) -> Vec<String> {
    post(&format!("{name}-{}", me()), text);
    let text_of = |rank| {
        let note = format!("{name}-{rank}");
        until(|| has(&note) || has(&format!("retired-{rank}")));
        has(&note).then(|| read(&note))
    };
    (0..env::var("WORLD_SIZE").unwrap().parse::<usize>().unwrap()).filter_map(text_of).collect()
}

/// It needs no limit, because the test has one for the whole job.
pub fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        thread::sleep(POLL);
    }
}
