//! The format of a checkpoint, and files that are not good ones.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use collectix_train::{Error, Options, Parameter, Sampler, State, Synchronizer};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use tempfile::{TempDir, tempdir};

use crate::checkpoints::{name, names, run};
use crate::toy::{self, MOMENTUM, Toy, assert_close};
use crate::{on_ranks, parameters};

/// The toy after four steps on three sharded ranks. It must load in every later release.
const GOLDEN: &[u8] = include_bytes!("../golden/checkpoint-v1.safetensors");

fn folder_with(file: &[u8]) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(name(4)), file).unwrap();
    folder
}

/// Why two ranks cannot resume from this file. Both get the same error, and neither's weights change.
fn cause(file: &[u8]) -> String {
    let folder = folder_with(file);
    let mut causes = on_ranks(2, async |group| {
        let mut toy =
            Toy::start(&group, Options::new().checkpoints(folder.path(), 1), MOMENTUM).await.unwrap();
        let Err(Error::Checkpoint { path, cause, .. }) = toy.next_step().await else {
            panic!("it was loaded")
        };
        assert_eq!((path, toy.weights), (folder.path().join(name(4)), toy::initial(0)));
        cause
    });
    assert_eq!(causes[0], causes[1]);
    causes.remove(0)
}

#[test]
fn a_checkpoint_of_version_1_loads() {
    let (first, weights) = run(folder_with(GOLDEN).path(), 2, &Options::new().sharded(true), 8);
    assert_eq!(first, 4);
    assert_close(&weights, &toy::alone_to(8), 1e-6);
}

#[test]
fn a_checkpoint_is_plain_safetensors_with_the_documented_names() {
    let folder = tempdir().unwrap();
    let (_, weights) = run(folder.path(), 3, &Options::new().sharded(true), 4);
    let file = fs::read(folder.path().join(name(4))).unwrap();
    let describe = |file| {
        let tensors = SafeTensors::deserialize(file).unwrap();
        let mut metadata = SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap();
        metadata.remove("crc32").unwrap();
        let kinds =
            tensors.iter().map(|(name, tensor)| (name.to_owned(), (tensor.dtype(), tensor.shape().to_vec())));
        (metadata, HashMap::<_, _>::from_iter(kinds))
    };
    let (metadata, kinds) = describe(&file);
    assert_eq!(
        [&metadata["version"], &metadata["step"], &metadata["sampler"]],
        ["1", "4", "len=20 batch=6 seed=3"]
    );
    assert_eq!(kinds["optimizer/p3/velocity"], (Dtype::F32, vec![40]));
    assert_eq!((metadata, kinds), describe(GOLDEN), "a change of the format needs a new version");
    let bytes = Vec::from_iter(weights[3].iter().flat_map(|weight| weight.to_le_bytes()));
    assert_eq!(SafeTensors::deserialize(&file).unwrap().tensor("weights/p3").unwrap().data(), bytes);
}

#[test]
fn a_truncated_file_is_named_so() {
    for len in (0..10).chain((10..GOLDEN.len()).step_by(61)).chain([GOLDEN.len() - 1]) {
        let cause = cause(&GOLDEN[..len]);
        assert!(cause.starts_with("it is truncated") && cause.contains(&len.to_string()), "{len}: {cause}");
    }
}

#[test]
fn no_file_with_a_flipped_bit_loads() {
    let folder = tempdir().unwrap();
    let header_end = 8 + SafeTensors::read_metadata(GOLDEN).unwrap().0;
    on_ranks(1, async |group| {
        let mut toy =
            Toy::start(&group, Options::new().checkpoints(folder.path(), 1), MOMENTUM).await.unwrap();
        for place in 0..GOLDEN.len() {
            let mut file = GOLDEN.to_vec();
            file[place] ^= 1 << (place % 8);
            fs::write(folder.path().join(name(4)), file).unwrap();
            let Err(Error::Checkpoint { cause, .. }) = toy.next_step().await else { panic!("byte {place}") };
            assert!(place < header_end || cause == "it is damaged: its checksum is wrong", "{cause}");
        }
    });
}

#[test]
fn a_foreign_file_and_a_later_version_are_named_so() {
    assert_eq!(cause(b"PK\x03\x04 this is what PyTorch writes"), "it is not a safetensors file");
    let tensor = TensorView::new(Dtype::U8, vec![1], &[0]).unwrap();
    let foreign = safetensors::serialize([("p0", tensor)], None).unwrap();
    assert_eq!(cause(&foreign), "it is a safetensors file, but not a checkpoint of collectix");
    assert!(cause(&[GOLDEN, b"more"].concat()).starts_with("it is damaged: it has"));

    let (mut later, key) = (GOLDEN.to_vec(), br#""version":""#);
    later[GOLDEN.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = b'2';
    assert_eq!(cause(&later), "its format has version 2, and this release reads 1");
}

#[test]
fn a_checkpoint_of_another_program_is_named_so() {
    let folder = folder_with(GOLDEN);
    on_ranks(1, async |group| {
        let error = async |lengths: &[usize], tensor: &str, seed| {
            let mut weights = Vec::from_iter(lengths.iter().map(|&len| vec![0.0; len]));
            let options =
                Options::new().checkpoints(folder.path(), 1).sampler(Sampler::new(20, 6, seed).unwrap());
            let mut sync = Synchronizer::new(&group, parameters(&mut weights), options).await.unwrap();
            let (pieces, text) = (&mut HashMap::new(), &mut String::new());
            let state = State::new(&mut weights).optimizer(tensor, pieces).value("momentum", text);
            sync.next_step(state).await.unwrap_err().to_string()
        };
        let cases = [
            (
                error(&[5, 0, 1, 40], "velocity", 3).await,
                "it has the parameter \"p4\", which the model lacks",
            ),
            (error(&[5, 0, 1, 40, 7, 1], "velocity", 3).await, "it lacks the parameter \"p5\""),
            (
                error(&[5, 0, 2, 40, 7], "velocity", 3).await,
                "it has \"p2\", [1] × f32, and the model has \"p2\", [2] × f32",
            ),
            (
                error(&toy::LENGTHS, "mean", 3).await,
                "keeps [momentum, velocity], and this program's keeps [mean, momentum]",
            ),
            (
                error(&toy::LENGTHS, "velocity", 4).await,
                "seed=3, and this program's has len=20 batch=6 seed=4",
            ),
            (error(&toy::LENGTHS, "velocity", 3).await, "the value \"momentum\" was saved from another type"),
        ];
        for (error, cause) in cases {
            assert!(error.contains(&name(4)) && error.contains(cause), "{error}");
        }
    });
    assert_eq!(fs::read(folder.path().join(name(4))).unwrap(), GOLDEN);
}

async fn first_error(group: &collectix::Group, folder: &Path) -> String {
    let mut weights = vec![0.0_f32];
    let parameters = [Parameter::new("w", &[1], &mut weights)];
    let mut sync = Synchronizer::new(group, parameters, Options::new().checkpoints(folder, 1)).await.unwrap();
    sync.next_step(State::new([&mut weights])).await.unwrap_err().to_string()
}

#[test]
fn a_folder_that_one_rank_cannot_use_is_named_on_all() {
    let folder = folder_with(b"");
    on_ranks(2, async |group| {
        let error =
            first_error(&group, &folder.path().join(["good".into(), name(4)][group.rank()].clone())).await;
        assert!(error.contains("on rank 1: it cannot be used as a folder"), "{error}");
    });
}

#[test]
fn a_bad_checkpoint_does_not_harm_the_good_one_before_it() {
    let folder = folder_with(GOLDEN);
    let bad = folder.path().join(name(9));
    fs::write(&bad, GOLDEN).unwrap();
    on_ranks(1, async |group| {
        let mut toy =
            Toy::start(&group, Options::new().checkpoints(folder.path(), 1), MOMENTUM).await.unwrap();
        assert!(
            toy.next_step().await.unwrap_err().to_string().ends_with("it holds step 4, and its name says 9")
        );
        assert!(toy.save().await.is_err());
        assert_eq!(names(folder.path()), [name(4), name(9)]);
        fs::remove_file(&bad).unwrap();
        assert_eq!(toy.next_step().await.unwrap(), 4);
    });
}
