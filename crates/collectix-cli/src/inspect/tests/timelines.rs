use super::*;

/// The track, start and end of every slice, sorted.
fn slices(scene: &Scene) -> Vec<(u64, f64, f64)> {
    let slice = |event: &Value| {
        let start = event["ts"].as_f64()?;
        Some((event["tid"].as_u64()?, start, start + event["dur"].as_f64()?))
    };
    let mut slices: Vec<_> = scene.events().iter().filter_map(slice).collect();
    slices.sort_by(|one, other| one.partial_cmp(other).unwrap());
    slices
}

#[test]
fn every_call_is_drawn_and_none_overlap_on_a_track() {
    let mut scene = Scene::run(2, 5, |call, _| call * MS / 3);
    scene.pending(0, "world", &[1]);
    scene.pending(0, "world", &[]);
    for made in 0..3 {
        scene.receive(1, 0).made_ns = made * MS;
    }
    let slices = slices(&scene);
    assert_eq!(slices.len(), 15);
    assert!(slices.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].2 <= pair[1].1));
    assert!(slices[..6].iter().all(|slice| slice.0 == slices[0].0), "queued calls share a track");
}

#[test]
fn a_skewed_clock_is_corrected() {
    let mut scene = Scene::run(3, 5, |call, rank| (call * 10 + rank as u64) * MS);
    let truth = slices(&scene);
    scene.skew(0, 7000 * MS);
    scene.skew(2, 40 * MS);
    assert_eq!(slices(&scene), truth);
}

#[test]
fn clocks_that_may_agree_are_left_alone() {
    let mut scene = Scene::new(2);
    scene.done(0, 0, MS);
    scene.done(1, 0, 2 * MS);
    assert!(slices(&scene).iter().all(|&(_, start, _)| start == 0.0));
}
