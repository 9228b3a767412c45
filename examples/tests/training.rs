//! The model learns, and learns the same on any number of ranks.

use std::iter::zip;

use collectix::Group;
use collectix_examples::corpus::{Corpus, Example};
use collectix_examples::model::Model;
use collectix_examples::report::check_identical;
use collectix_examples::trainer::Trainer;
use collectix_train::{Options, Result, block_on};
use futures::future::try_join_all;

/// Two and three ranks get unequal shares of it, and of eight ranks one gets nothing.
const BATCH: usize = 7;
const RANKS: [usize; 3] = [2, 3, 8];

fn on_ranks<T>(ranks: usize, run: impl AsyncFn(&Group) -> Result<T>) -> Vec<T> {
    block_on(try_join_all(collectix::local(ranks).unwrap().iter().map(|group| run(group)))).unwrap()
}

fn model(corpus: &Corpus, seed: usize) -> Model {
    Model::new(corpus.alphabet().len(), seed as u64)
}

/// Each rank's model after training from different weights.
fn train(corpus: &Corpus, ranks: usize, batch: usize, steps: usize) -> Vec<Model> {
    on_ranks(ranks, async |group| {
        let mut trainer =
            Trainer::start(group, model(corpus, group.rank()), corpus, batch, Options::new()).await?;
        for _ in 0..steps {
            trainer.step().await?;
        }
        Ok(trainer.model().clone())
    })
}

fn batch(corpus: &Corpus, size: usize) -> Vec<Example> {
    (0..corpus.example_count())
        .step_by(corpus.example_count() / size)
        .map(|start| corpus.example(start))
        .collect()
}

fn bits(model: &Model) -> Vec<u32> {
    model.layers().flatten().map(|weight| weight.to_bits()).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    let error = zip(actual, expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let norm = expected.iter().map(|b| b * b).sum::<f32>().sqrt();
    assert!(error < tolerance * norm, "the relative error is {:e}", error / norm);
}

#[test]
fn the_gradient_matches_finite_differences() {
    const NUDGE: f32 = 0.03;
    let corpus = Corpus::built_in();
    let (model, batch) = (model(&corpus, 0), batch(&corpus, 3));
    for (layer, gradient) in model.forward(&batch).1 {
        let loss_at = |index: usize, nudge| {
            let mut model = model.clone();
            model.layers_mut().nth(layer).unwrap()[index] += nudge;
            model.forward(&batch).0
        };
        // The biases come first. The stride is prime, so that it visits different columns.
        let indices = (0..20).chain((20..gradient.len()).step_by(97));
        let (computed, measured): (Vec<_>, Vec<_>) = indices
            .map(|index| (gradient[index], (loss_at(index, NUDGE) - loss_at(index, -NUDGE)) / (2.0 * NUDGE)))
            .unzip();
        assert_close(&computed, &measured, 0.01);
    }
}

#[test]
fn many_ranks_match_one_to_rounding_and_each_other_to_the_bit() {
    let corpus = Corpus::built_in();
    let expected = train(&corpus, 1, BATCH, 10).remove(0);
    for ranks in RANKS {
        let models = train(&corpus, ranks, BATCH, 10);
        assert!(models.iter().all(|model| bits(model) == bits(&models[0])), "{ranks} ranks diverged");
        for (actual, expected) in zip(models[0].layers(), expected.layers()) {
            assert_close(actual, expected, 1e-5);
        }
    }
}

#[test]
fn the_loss_falls() {
    let corpus = Corpus::built_in();
    let batch = batch(&corpus, 256);
    let before = model(&corpus, 0).forward(&batch).0;
    let after = train(&corpus, 2, 32, 100)[0].forward(&batch).0;
    assert!(after < 0.65 * before, "the loss went from {before} to {after}");
}

#[test]
fn a_rank_that_is_one_bit_off_is_named() {
    let verdicts = on_ranks(3, async |group| {
        let mut model = Model::new(2, 0);
        if group.rank() == 2 {
            let weight = model.layers_mut().flatten().last().unwrap();
            *weight = weight.next_up();
        }
        Ok(check_identical(group, model.layers().flatten()).await.unwrap_err().to_string())
    });
    assert_eq!(verdicts, ["the weights of rank 2 differ from those of rank 0"; 3]);
}
