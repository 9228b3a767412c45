//! A coalesced call does what one call for each buffer would.

use collectix::ReduceOp::{Avg, Max};
use collectix::bf16;

use crate::cluster::on_every_link;
use crate::reference::message;

const LISTS: [&[usize]; 4] = [&[], &[0], &[3, 0, 1, 0, 0, 250], &[1, 8191, 0, 140_001, 7]];

/// A rank's buffers, each `scale` times the length in the list.
fn buffers(rank: usize, lengths: &[usize], scale: usize) -> Vec<Vec<u32>> {
    lengths.iter().enumerate().map(|(index, len)| message(10 * rank + index, len * scale)).collect()
}

fn borrow(buffers: &[Vec<u32>]) -> Vec<&[u32]> {
    buffers.iter().map(Vec::as_slice).collect()
}

fn borrow_mut(buffers: &mut [Vec<u32>]) -> Vec<&mut [u32]> {
    buffers.iter_mut().map(Vec::as_mut_slice).collect()
}

#[test]
fn all_reduce_and_broadcast_work_on_each_buffer() {
    on_every_link(3, |group| {
        for lengths in LISTS {
            // The middle rank's data is the mean of the three.
            let (own, middle) = (|| buffers(group.rank(), lengths, 1), buffers(1, lengths, 1));
            assert!(group.all_reduce_coalesced(own(), Avg).wait().unwrap() == middle);
            assert!(group.broadcast_coalesced(own(), 1).wait().unwrap() == middle);
            let (mut reduced, mut copied) = (own(), own());
            group.blocking().all_reduce_coalesced(&mut borrow_mut(&mut reduced), Avg).unwrap();
            group.blocking().broadcast_coalesced(&mut borrow_mut(&mut copied), 1).unwrap();
            assert!(reduced == middle && copied == middle);
        }
    });
}

#[test]
fn all_gather_fills_each_whole_from_its_own_parts() {
    on_every_link(3, |group| {
        for lengths in LISTS {
            let all = [0, 1, 2].map(|rank| buffers(rank, lengths, 1));
            let expected: Vec<_> =
                (0..lengths.len()).map(|at| all.each_ref().map(|parts| &parts[at][..]).concat()).collect();
            let (parts, mut wholes) = (&all[group.rank()], buffers(9, lengths, 3));
            assert!(group.all_gather_coalesced(parts.clone(), wholes.clone()).wait().unwrap().1 == expected);
            group.blocking().all_gather_coalesced(&borrow(parts), &mut borrow_mut(&mut wholes)).unwrap();
            assert!(wholes == expected);
        }
    });
}

#[test]
fn reduce_scatter_fills_each_part_from_its_own_whole() {
    on_every_link(3, |group| {
        for lengths in LISTS {
            let (me, greatest) = (group.rank(), buffers(2, lengths, 3));
            let expected: Vec<_> =
                greatest.iter().zip(lengths).map(|(whole, &len)| &whole[me * len..][..len]).collect();
            let (wholes, mut parts) = (buffers(me, lengths, 3), buffers(9, lengths, 1));
            assert!(
                group.reduce_scatter_coalesced(wholes.clone(), parts.clone(), Max).wait().unwrap().1
                    == expected
            );
            group
                .blocking()
                .reduce_scatter_coalesced(&borrow(&wholes), &mut borrow_mut(&mut parts), Max)
                .unwrap();
            assert!(parts == expected);
        }
    });
}

#[test]
fn thousands_of_tiny_narrow_buffers_average() {
    let layers = |rank: usize| -> Vec<_> {
        (0..3000).map(|at| vec![bf16::from_f32((at % 100 + rank) as f32); at % 4]).collect()
    };
    on_every_link(3, |group| {
        assert!(group.all_reduce_coalesced(layers(group.rank()), Avg).wait().unwrap() == layers(1))
    });
}
