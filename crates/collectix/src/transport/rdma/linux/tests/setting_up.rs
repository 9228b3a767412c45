//! Both ends of a set-up come to the same outcome.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use super::super::setup::{Exchange, Failure, Signals};
use super::sessions;
use crate::transport::connector::Ranks;

/// One step, in which each end tells its rank. Returns what each end makes of it.
async fn step(fails: [bool; 2], is_required: [bool; 2]) -> [String; 2] {
    let sessions = sessions();
    let play = async |own: usize| {
        let (stream, signals) = (sessions[own].data.as_deref().unwrap(), &Signals::default());
        let exchange =
            Exchange { stream, signals, ranks: Ranks { own, peer: 1 - own }, is_required: is_required[own] };
        let work = move || if fails[own] { Err(io::Error::other("no luck")) } else { Ok((own, ())) };
        let outcome = exchange.step("cannot", work).await;
        assert!(!stream.lock().read_ahead(1), "the set-up has left bytes in the stream");
        match outcome {
            Ok((peer, ())) => format!("told {peer}"),
            Err(Failure::Lacking(why)) => format!("TCP: {why}"),
            Err(Failure::Fatal(why)) => format!("error: {why}"),
            Err(Failure::PeerHasGone) => unreachable!(),
        }
    };
    tokio::join!(play(0), play(1)).into()
}

#[tokio::test]
async fn each_end_hears_the_other() {
    assert_eq!(step([false; 2], [true; 2]).await, ["told 1", "told 0"]);
}

#[tokio::test]
async fn a_failure_at_one_end_sends_both_to_tcp_with_its_reason() {
    assert_eq!(step([false, true], [false; 2]).await, ["TCP: rank 1 cannot: no luck"; 2]);
}

#[tokio::test]
async fn a_failure_is_an_error_at_both_ends_if_either_insists() {
    assert_eq!(
        step([false, true], [true, false]).await,
        ["error: the transport is rdma, and rank 1 cannot: no luck"; 2]
    );
}

#[tokio::test]
async fn a_peer_that_has_gone_is_not_waited_for() {
    let (sessions, signals) = (sessions(), &Signals::default());
    let stream = sessions[0].data.as_deref().unwrap();
    let exchange = Exchange { stream, signals, ranks: Ranks { own: 0, peer: 1 }, is_required: false };
    signals.peer_has_gone.store(true, SeqCst);
    assert!(matches!(exchange.step("cannot", || Ok(((), ()))).await, Err(Failure::PeerHasGone)));
}
