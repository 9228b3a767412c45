//! Collectives on serde values.

use collectix::ErrorKind;
use serde_json::{Value, json};

use crate::cluster::on_every_link;
use crate::reference::{assert_error, assert_healthy};

fn document(rank: usize) -> Value {
    json!({ "rank": rank, "loss": -0.25, "tags": [null, true, { "é": [] }], "log": "x".repeat(rank * 300_000) })
}

#[test]
fn documents_of_different_sizes_arrive_whole() {
    on_every_link(3, |group| {
        let (own, all) = (document(group.rank()), [0, 1, 2].map(document));
        assert!(group.all_gather_value(&own).wait().unwrap() == all);
        for (root, expected) in all.iter().enumerate() {
            let is_root = root == group.rank();
            let (copied, gathered) =
                (group.broadcast_value(is_root.then_some(&own), root), group.gather_value(&own, root));
            assert!(gathered.wait().unwrap() == if is_root { &all[..] } else { &[] });
            assert!(copied.wait().unwrap() == *expected);
        }
    });
}

#[test]
fn a_struct_arrives_whole() {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Progress {
        step: u128,
        best: Option<(String, f64)>,
    }
    let of = |rank: usize| Progress {
        step: u128::MAX - rank as u128,
        best: (rank == 1).then(|| ("a".into(), 0.1)),
    };
    on_every_link(2, |group| {
        assert_eq!(group.all_gather_value(&of(group.rank())).wait().unwrap(), [of(0), of(1)])
    });
}

#[test]
fn a_value_of_the_wrong_type_names_its_sender_and_harms_nothing() {
    on_every_link(3, |group| {
        if group.rank() == 1 {
            group.broadcast_value(Some(&"text".to_owned()), 1).wait().unwrap();
        } else {
            let error = group.broadcast_value::<u32>(None, 1).wait().unwrap_err();
            assert_error(&error, ErrorKind::InvalidData, &["rank 1", "u32"]);
            assert_eq!(error.ranks(), [1]);
        }
        assert_healthy(&group);
    });
}
