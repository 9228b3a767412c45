//! Calls out of turn, bad arguments and cancellation.

use collectix::ErrorKind;
use collectix_train::{Error, Options, Parameter, Result, Synchronizer};
use futures::FutureExt;

use crate::{gradients, on_ranks, start};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, reason: &str) {
    match result {
        Err(Error::InvalidArgument(message)) => assert!(message.contains(reason), "{message}"),
        other => panic!("{other:?} is no refusal"),
    }
}

#[test]
fn a_refused_call_changes_nothing() {
    on_ranks(2, async |group| {
        let (mut trained, mut frozen) = (vec![0.0_f32; 2], vec![0.0_f32]);
        let parameters =
            [Parameter::new("w", &[2], &mut trained), Parameter::new("f", &[1], &mut frozen).frozen()];
        let mut sync = Synchronizer::new(&group, parameters, Options::new()).await.unwrap();
        let gradient = vec![1.0, 2.0];

        assert_refused(sync.push(0, &gradient), "no pass is open");
        sync.begin(1).unwrap();
        assert_refused(sync.begin(1), "call `finish` first");
        assert_refused(sync.accumulate(1), "call `finish` first");
        assert_refused(sync.mean([0.0], 1).await, "call `finish` first");
        assert_refused(sync.push(0, &vec![1.0]), "has 1 elements, for \"w\", [2] × f32");
        assert_refused(sync.push(1, &vec![1.0]), "\"f\" was frozen");
        assert_refused(sync.skip(2), "there is no parameter 2");
        sync.push(0, &gradient).unwrap();
        assert_refused(sync.push(0, &gradient), "has had \"w\" already");

        assert_eq!(sync.finish().await.unwrap().samples(), 2);
        assert_eq!(gradients(&sync), [(0, gradient)]);
    });
}

#[test]
fn a_sharded_step_must_be_gathered() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[2], Options::new().sharded(true)).await;
        sync.begin(1).unwrap();
        sync.finish().await.unwrap();
        assert_refused(sync.begin(1), "call `gather` first");
        assert_refused(sync.gather(Vec::<Vec<f32>>::new()).await, "0 weights, for 1 parameters");
        assert_refused(sync.gather([vec![0.0]]).await, "1 weights for \"p0\"");
        sync.gather([vec![0.0; 2]]).await.unwrap();
        sync.begin(1).unwrap();
    });
}

#[test]
fn a_cancelled_step_fails_the_other_ranks_instead_of_hanging_them() {
    let mut syncs = on_ranks(2, async |group| start(&group, &[1], Options::new()).await);
    assert!(syncs[0].finish().now_or_never().is_none());
    assert_refused(syncs[0].begin(1), "failed or was cancelled");

    // The first step may have had all that it needs from rank 0.
    let error = (0..2).find_map(|_| collectix_train::block_on(syncs[1].finish()).err());
    let Some(Error::Collective(error)) = error else { panic!("{error:?}") };
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[0][..]));
}

#[test]
fn the_futures_can_move_between_threads() {
    fn sendable<F: Future + Send>(future: F) -> F {
        future
    }
    on_ranks(1, async |group| {
        let mut weights = vec![1.0_f32];
        let parameters = [Parameter::new("w", &[1], &mut weights)];
        let mut sync = sendable(Synchronizer::new(&group, parameters, Options::new())).await.unwrap();
        sendable(sync.finish()).await.unwrap();
        sendable(sync.gather([&mut weights])).await.unwrap();
        assert_eq!(sendable(sync.mean([2.0], 1)).await.unwrap(), [2.0]);
    });
}
