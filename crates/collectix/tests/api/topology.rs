//! All ranks of a job have the same topology file, or are told why not. The simulator's tests cover what it changes.

use std::sync::Arc;

use collectix::store::MemoryStore;
use collectix::{Builder, ErrorKind, ReduceOp};
use tempfile::TempDir;

use crate::cluster::{TIMEOUT, finish};

struct Job {
    builder: Builder,
    folder: TempDir,
}

impl Job {
    fn new() -> Self {
        let builder = Builder::new().store(Arc::new(MemoryStore::new())).timeout(TIMEOUT).dump_dir(None);
        Self { builder, folder: tempfile::tempdir().unwrap() }
    }

    /// A process that has a file of its own with this text, or none.
    fn process(&self, text: Option<&str>) -> Builder {
        let write = |text| {
            let file =
                tempfile::NamedTempFile::new_in(&self.folder).unwrap().into_temp_path().keep().unwrap();
            std::fs::write(&file, text).unwrap();
            file
        };
        self.builder.clone().topology(text.map(write))
    }
}

/// A file that lists this host and another.
fn listing_this_host() -> String {
    let name = Builder::new().host_identity().unwrap().name;
    format!("version = 2\n[[node]]\nname = 'elsewhere'\n[[node]]\nname = '{name}'\n")
}

#[test]
fn files_that_say_the_same_let_ranks_and_newcomers_join() {
    let (job, text) = (Job::new(), listing_this_host());
    let resaved = format!("\u{feff}# a copy\n{}", text.to_uppercase()).replace('\n', "\r\n");
    let groups =
        finish([(0, &text), (1, &resaved)].map(|(rank, text)| job.process(Some(text)).rank(rank, 2).init()));
    let newcomer = job.process(Some(&resaved)).join_running();
    let groups = finish(groups.iter().map(|group| group.grow_to(3..)).chain([newcomer]));
    assert_eq!(finish(groups.iter().map(|group| group.all_reduce([1], ReduceOp::Sum))), [[3]; 3]);
}

#[test]
fn ranks_whose_files_differ_or_do_not_fit_are_all_told() {
    let (gigabit, far) = (Some("preset = 'gigabit'"), Some("link.hosts = [0, 99]"));
    for (texts, complaint) in [
        ([gigabit, None], "rank 0 has COLLECTIX_TOPOLOGY set, and rank 1 has not"),
        ([gigabit, Some("preset = 'ethernet'")], "rank 0 and rank 1 have different files"),
        ([far, far], "a [[link]] names host 99, but the last host is 0"),
    ] {
        let job = Job::new();
        for work in [0, 1].map(|rank| job.process(texts[rank]).rank(rank, 2).init()) {
            let error = work.wait().unwrap_err();
            assert!(error.kind() == ErrorKind::Join && error.to_string().contains(complaint), "{error}");
        }
    }
}

#[test]
fn a_newcomer_with_another_file_is_turned_away_before_it_applies() {
    let job = Job::new();
    let groups = finish((0..2).map(|rank| job.process(Some("preset = 'gigabit'")).rank(rank, 2).init()));
    let newcomers = [
        (job.process(None).join_running(), "the job has COLLECTIX_TOPOLOGY set, and this process has not"),
        (
            job.process(Some("preset = 'ethernet'")).join_running(),
            "the job and this process have different files",
        ),
    ];
    for (newcomer, complaint) in newcomers {
        let error = newcomer.wait().unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert!(finish(groups.iter().map(|group| group.grow())).iter().all(|group| group.size() == 2));
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let job = Job::new();
    for (builder, complaint) in [
        (job.process(Some("")), "the file says nothing"),
        (job.process(Some("version = 2\n[[node]]\nname = 'elsewhere'")), "no [[node]] is this host ("),
        (job.builder.clone().topology(Some(job.folder.path().join("absent.toml"))), "absent.toml: "),
    ] {
        let error = builder.rank(0, 2).init().wait().unwrap_err();
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::Settings && text.contains("COLLECTIX_TOPOLOGY="), "{text}");
        assert!(text.contains(complaint), "{text}");
    }
}
