//! Training goes on when a rank goes, and stops when the program is wrong.

use collectix::{ErrorKind, Group, ReduceOp, Result};
use collectix_examples::corpus::Corpus;
use collectix_examples::model::Model;
use collectix_examples::recovery::persist;
use collectix_examples::trainer::{Trainer, diverged_ranks};
use futures::executor::block_on;
use futures::future::join_all;

/// Returns the number of ranks at the end, and those that have diverged.
async fn train(mut group: Group, leaves_at: Option<u32>) -> Result<Option<(usize, Vec<usize>)>> {
    let corpus = Corpus::built_in();
    let mut trainer = Trainer::start(&group, Model::new(corpus.alphabet().len(), 0), 8).await?;
    while trainer.steps() < 6 {
        if leaves_at == Some(trainer.steps()) {
            return Ok(None);
        }
        trainer = persist(&mut group, async |group| {
            let mut next = trainer.clone();
            next.step(group, &corpus).await.map(|_| next)
        })
        .await?;
    }
    Ok(Some((group.size(), diverged_ranks(&group, trainer.model()).await?)))
}

#[test]
fn the_ranks_that_are_left_end_with_identical_weights() {
    let ranks = collectix::local(4).unwrap().into_iter().zip([Some(2), None, Some(4), None]);
    let ends = block_on(join_all(ranks.map(|(group, leaves_at)| train(group, leaves_at))));
    assert_eq!(Vec::from_iter(ends.into_iter().flat_map(Result::unwrap)), [(2, vec![]), (2, vec![])]);
}

#[test]
fn a_mismatch_is_not_tried_again() {
    let attempt = async |group: &Group| group.all_reduce(vec![1; group.rank() + 1], ReduceOp::Sum).await;
    let mut groups = collectix::local(2).unwrap();
    for result in block_on(join_all(groups.iter_mut().map(|group| persist(group, attempt)))) {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
    }
}
