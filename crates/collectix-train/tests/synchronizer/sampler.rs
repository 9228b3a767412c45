//! Dealing out a data set.

use collectix_train::Sampler;

fn epoch(sampler: &Sampler, epoch: usize, ranks: usize) -> Vec<usize> {
    collectix::local(ranks).unwrap().iter().flat_map(|group| sampler.epoch(epoch, group)).collect()
}

#[test]
fn an_epoch_has_every_sample_once_in_the_same_batches_on_any_number_of_ranks() {
    for (len, batch) in [(1, 1), (2, 5), (255, 16), (256, 16), (257, 16), (5000, 999)] {
        let sampler = Sampler::new(len, batch, 3).unwrap();
        let order = epoch(&sampler, 1, 1);
        let mut sorted = order.clone();
        sorted.sort_unstable();
        assert_eq!(sorted, Vec::from_iter(0..len));

        for ranks in [2, 7] {
            assert_eq!(epoch(&sampler, 1, ranks), order);
            let groups = collectix::local(ranks).unwrap();
            for (step, expected) in (sampler.steps_per_epoch()..).zip(order.chunks(batch)) {
                let shares = Vec::from_iter(groups.iter().map(|group| sampler.batch(step, group)));
                assert_eq!(shares.concat(), expected);
                assert!(shares.iter().all(|share| share.len().abs_diff(shares[0].len()) <= 1));
            }
        }
    }
}

#[test]
fn seeds_and_epochs_give_different_orders() {
    let mut orders = Vec::new();
    for seed in 0..4 {
        orders.extend((0..4).map(|index| epoch(&Sampler::new(50, 1, seed).unwrap(), index, 1)));
    }
    orders.sort();
    orders.dedup();
    assert_eq!(orders.len(), 16);
}

#[test]
fn each_sample_is_as_likely_in_each_place() {
    const LEN: usize = 10;
    const EPOCHS: usize = 5000;
    let (sampler, group) = (Sampler::new(LEN, 1, 0).unwrap(), &collectix::local(1).unwrap()[0]);
    let mut counts = [[0_usize; LEN]; LEN];
    for epoch in 0..EPOCHS {
        sampler.epoch(epoch, group).enumerate().for_each(|(place, sample)| counts[place][sample] += 1);
    }
    // Five standard deviations.
    assert!(counts.as_flattened().iter().all(|count| count.abs_diff(EPOCHS / LEN) < 106), "{counts:?}");
}

#[test]
fn the_largest_data_set_needs_no_memory() {
    let sampler = Sampler::new(usize::MAX, 4, 0).unwrap();
    assert_eq!(sampler.batch(sampler.steps_per_epoch() - 1, &collectix::local(1).unwrap()[0]).len(), 3);
}

#[test]
fn nothing_to_draw_is_refused() {
    assert!(Sampler::new(0, 1, 0).is_err() && Sampler::new(1, 0, 0).is_err());
}
