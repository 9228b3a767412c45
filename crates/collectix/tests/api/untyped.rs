//! The calls that bindings make, beside typed calls on the other rank.

use std::sync::LazyLock;
use std::time::Duration;

use collectix::untyped::{Collective, Descriptor, Outcome, Patience, SourceLine, Table, Untyped};
use collectix::{DType, ErrorKind, Group, ReduceOp};

static LINE: LazyLock<SourceLine> = LazyLock::new(|| SourceLine("train.py".to_owned(), 88));

/// Rank 0 for untyped calls on `i32`, and rank 1.
fn pair() -> (Untyped, Group) {
    let mut groups = collectix::local(2).unwrap();
    (Untyped::new(groups.remove(0), DType::I32, &LINE), groups.remove(0))
}

fn bytes(elements: &[i32]) -> Vec<u8> {
    elements.iter().flat_map(|element| element.to_ne_bytes()).collect()
}

#[test]
fn a_list_of_buffers_is_taken_end_to_end() {
    let (untyped, typed) = pair();
    let operation = Descriptor::of(Collective::AllReduce).op(ReduceOp::Sum);
    let work = untyped.start(operation, Vec::new(), vec![bytes(&[1]), bytes(&[]), bytes(&[2, 3])]);
    assert_eq!(typed.all_reduce(vec![10, 20, 30], ReduceOp::Sum).wait().unwrap(), [11, 22, 33]);
    assert_eq!(work.wait().unwrap(), Outcome::Done);
}

#[test]
fn a_receive_from_anyone_names_its_sender() {
    let (untyped, typed) = pair();
    let work = untyped.recv(vec![bytes(&[0])], None, 3, Patience::default());
    typed.send(vec![7], 0, 3).wait().unwrap();
    assert_eq!(work.wait().unwrap(), Outcome::Sender(1));
}

#[test]
fn sparse_rows_are_added_as_their_type() {
    let (untyped, typed) = pair();
    let table = Table { shape: &[], width: 1, indices: &[4], values: &bytes(&[255]) };
    let work = untyped.all_reduce_sparse(table, ReduceOp::Sum);
    assert_eq!(typed.all_reduce_sparse(&[4], &[1], 1, ReduceOp::Sum).wait().unwrap().values, [256]);
    assert!(matches!(work.wait().unwrap(), Outcome::Rows(rows) if rows.values == bytes(&[256])));
}

#[test]
fn a_mismatch_shows_the_foreign_line() {
    let (untyped, typed) = pair();
    let work = untyped.start(Descriptor::of(Collective::Broadcast), Vec::new(), vec![bytes(&[1])]);
    let error = typed.broadcast(vec![1, 2], 0).wait().unwrap_err().to_string();
    assert!(error.contains("rank 0 called broadcast(1 × i32, root 0) at train.py:88"), "{error}");
    drop(work);
}

#[test]
fn part_of_an_element_is_refused() {
    let work = pair().0.start(Descriptor::of(Collective::Broadcast), Vec::new(), vec![vec![0_u8; 5]]);
    assert_eq!(work.wait().unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_receive_takes_a_shorter_message_or_plain_bytes_and_nothing_else() {
    let receive = |untyped: &Untyped| untyped.recv(vec![bytes(&[0, 0])], Some(1), 0, Patience::default());
    let (untyped, typed) = pair();
    let sends = (typed.send(vec![7], 0, 0), typed.send(vec![7_u8; 8], 0, 0));
    for _ in 0..2 {
        assert_eq!(receive(&untyped).wait().unwrap(), Outcome::Sender(1));
    }
    assert!(sends.0.wait().is_ok() && sends.1.wait().is_ok());

    let _too_long = typed.send(vec![7, 8, 9], 0, 0);
    assert_eq!(receive(&untyped).wait().unwrap_err().kind(), ErrorKind::Mismatch);
    let (untyped, typed) = pair();
    let _of_another_type = typed.send(vec![7.0_f32], 0, 0);
    assert_eq!(receive(&untyped).wait().unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_timeout_runs_only_once_the_patience_has_ended() {
    let (groups, timeout) = (collectix::local(2).unwrap(), Duration::from_millis(200));
    let (untyped, patience) =
        (Untyped::new(groups[0].with_timeout(timeout), DType::I32, &LINE), Patience::default());
    let work = untyped.recv(vec![bytes(&[0])], Some(1), 0, patience.clone());
    assert!(!work.wait_timeout(5 * timeout));
    patience.end();
    let error = work.wait().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
}
