//! What the cache keeps pinned.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::super::cache::{Cache, Found, Pinned, page_size};
use super::fake::locate;
use super::{LIMIT, SEGMENT, shared_buffer};

/// A cache, and a function that counts the regions that it has pinned.
fn counting_cache(limit: usize) -> (Arc<Cache>, impl Fn() -> usize) {
    let regions = Arc::new(());
    let weak = Arc::downgrade(&regions);
    let pin = move |mapping: Arc<_>| {
        Ok(Pinned { memory: locate(&mapping), region: Box::new(Arc::clone(&regions)) })
    };
    (Cache::new(limit, pin), move || weak.strong_count() - 1)
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Some(value) => return value,
            None => std::thread::sleep(Duration::from_millis(1)),
        }
        assert!(started.elapsed() < LIMIT, "the test hangs");
    }
}

#[test]
fn the_least_recently_used_buffer_makes_room() {
    let (cache, pinned) = counting_cache(2 * SEGMENT);
    let [first, second, third] = [(); 3].map(|()| shared_buffer(SEGMENT));
    for buffer in [&first, &second, &first, &third] {
        until(|| cache.find(buffer));
    }
    until(|| (pinned() == 2).then_some(()));
    assert!(cache.find(&first).is_some() && cache.find(&third).is_some());
    assert!(cache.find(&second).is_none());
}

#[test]
fn the_heap_and_a_buffer_beyond_the_limit_disturb_nothing() {
    let (cache, pinned) = counting_cache(SEGMENT);
    let (small, large, heap) = (shared_buffer(SEGMENT), shared_buffer(SEGMENT + 1), vec![0; SEGMENT]);
    until(|| cache.find(&small));
    assert!(cache.find(&large).is_none() && cache.find(&heap).is_none());
    assert_eq!((cache.find(&small[5..]).unwrap().offset, pinned()), (5, 1));
}

#[test]
fn a_freed_buffer_is_unpinned_though_the_cache_is_not_used_again() {
    let ((cache, pinned), buffer) = (counting_cache(SEGMENT), shared_buffer(SEGMENT));
    until(|| cache.find(&buffer));
    assert_eq!(pinned(), 1);
    drop(buffer);
    until(|| (pinned() == 0).then_some(()));
}

#[test]
fn replaced_pages_outdate_the_buffer_in_every_cache() {
    let (caches, buffer) = ([(); 2].map(|()| counting_cache(SEGMENT).0), shared_buffer(SEGMENT));
    let before = caches.each_ref().map(|cache| until(|| cache.find(&buffer)).registration);
    before[0].take_back(0..page_size());
    for (cache, before) in caches.iter().zip(&before) {
        assert!(!Arc::ptr_eq(&until(|| cache.find(&buffer)).registration, before));
    }
}

#[test]
fn pages_that_cannot_be_replaced_are_deregistered_at_once() {
    let ((cache, pinned), buffer) = (counting_cache(SEGMENT), shared_buffer(SEGMENT));
    let Found { registration, .. } = until(|| cache.find(&buffer));
    // SAFETY: it changes no byte.
    assert_eq!(unsafe { libc::mlock(registration.memory.address as _, 1) }, 0);
    registration.take_back(0..page_size());
    assert_eq!(pinned(), 0);
}

#[test]
fn a_refused_buffer_is_not_tried_again() {
    static ATTEMPTS: AtomicUsize = AtomicUsize::new(0);
    let cache = Cache::new(usize::MAX, |mapping| match mapping.len() {
        SEGMENT => Err(io::Error::other(format!("refusal {}", ATTEMPTS.fetch_add(1, SeqCst)))),
        _ => Ok(Pinned { memory: locate(&mapping), region: Box::new(()) }),
    });
    let (refused, accepted) = (shared_buffer(SEGMENT), shared_buffer(2 * SEGMENT));
    until(|| (cache.find(&refused).is_none() && ATTEMPTS.load(SeqCst) > 0).then_some(()));
    until(|| cache.find(&refused).or_else(|| cache.find(&accepted)));
    assert_eq!(ATTEMPTS.load(SeqCst), 1);
}
