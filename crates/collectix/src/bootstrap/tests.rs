//! Meetings on loopback that the public interface cannot stage: between jobs, and between versions.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde::Serialize;

use super::LongJoin;
use super::master::Master;
use super::settings::Settings;
use super::version::Version;
use super::{Rendezvous, StoreSource};
use crate::platform::environment::Environment;
use crate::secret::{Mac, Nonce, Secret};
use crate::store::{MemoryStore, Store};
use crate::{Builder, codec};

const LIMIT: Duration = Duration::from_secs(60);
/// Long enough for a rank to have taken the wrong turn, if it is going to.
const MOMENT: Duration = Duration::from_millis(300);

/// Takes rank `rank` of 2, in the Slurm step `job`, as far as knowing that all have arrived.
fn arrive(job: usize, rank: usize, source: StoreSource) -> JoinHandle<Result<Rendezvous, String>> {
    let variables = [("SLURM_JOB_ID", job), ("SLURM_PROCID", rank), ("SLURM_NTASKS", 2), ("MASTER_ADDR", 0)];
    let environment = Environment::new(variables.map(|(name, value)| (name.into(), value.to_string())));
    let (config, _) = Settings::default()
        .start(&environment)
        .map(crate::bootstrap::settings::Start::meeting)
        .unwrap()
        .unwrap();
    thread::spawn(move || {
        let long_join = LongJoin::new((config.rank, config.size), &source, None);
        let rendezvous =
            Rendezvous::start(&config, source, LIMIT, long_join).map_err(|error| error.to_string())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(rendezvous.listener()).map_err(|error| error.to_string())?;
        Ok(rendezvous)
    })
}

#[test]
fn two_jobs_with_one_port_take_turns() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |job: usize, rank| {
        let (host, name) = ("127.0.0.1".into(), Some(format!("Slurm step {job}.0")));
        let (prefix, slurm_node, node_addresses) = Default::default();
        let master =
            Master { host, port, prefix, job: name, may_be_local: false, slurm_node, node_addresses };
        let started = arrive(job, rank, StoreSource::Master(master));
        thread::sleep(MOMENT);
        started
    };
    let (first_0, second_1) = (start(1, 0), start(2, 1));
    assert!(!first_0.is_finished() && !second_1.is_finished());
    let second_0 = start(2, 0);
    assert!(!second_0.is_finished());
    for job in [[first_0, start(1, 1)], [second_0, second_1]] {
        drop(job.map(|rank| rank.join().unwrap().unwrap()));
    }
}

#[test]
fn a_rank_of_another_job_is_turned_away_from_a_shared_store() {
    let store = StoreSource::Given(Arc::new(MemoryStore::new()));
    let root = arrive(1, 0, store.clone());
    let refusal = arrive(2, 1, store.clone()).join().unwrap().err().unwrap();
    assert!(refusal.contains("belongs to Slurm step 2.0, and the rank 0 at its store to Slurm step 1.0"));
    drop([root, arrive(1, 1, store)].map(|rank| rank.join().unwrap().unwrap()));
}

/// The format, the run id, the request id and the sender.
type Header = ([u8; 8], Nonce, Nonce, usize);
type Envelope = (Header, Vec<u8>, Mac);

/// A rank of another version. It spells out the bytes that every version must keep.
struct OtherVersion {
    store: Arc<MemoryStore>,
    /// What follows each message.
    version: Vec<u8>,
    name: &'static str,
}

impl OtherVersion {
    const FORMAT: [u8; 8] = *b"cllctx\0\x01";

    fn all() -> [Self; 2] {
        [(Vec::new(), "0.1.0 (protocol 1)"), (codec::encode(&("9.0.0", 77_u32)), "9.0.0 (protocol 77)")]
            .map(|(version, name)| Self { store: Arc::default(), version, name })
    }

    fn seal(&self, purpose: &str, header: Header, message: impl Serialize) -> Vec<u8> {
        let body = [codec::encode(&message), self.version.clone()].concat();
        codec::encode(&(header, &body, Secret::default().sign(purpose, &(header, &body))))
    }

    /// Waits for an envelope under `key`, and removes it.
    fn take(&self, key: &str) -> (Header, Vec<u8>) {
        assert!(self.store.wait(&[key], LIMIT).unwrap());
        let (header, body, _): Envelope =
            codec::decode(&mut &self.store.get(key).unwrap().unwrap()[..]).unwrap();
        self.store.delete(key).unwrap();
        assert_eq!(header.0, Self::FORMAT);
        (header, body)
    }
}

fn answer_key(request_id: Nonce) -> String {
    format!("collectix/answer/{}", hex::encode(request_id))
}

#[test]
fn a_client_of_another_version_is_told_both_versions() {
    for client in OtherVersion::all() {
        let root = Builder::new().store(client.store.clone()).rank(0, 2).timeout(LIMIT).init();
        let ask = |run_id, request_id, message: u32| {
            let envelope =
                client.seal("letter to rank 0", (OtherVersion::FORMAT, run_id, request_id, 1), message);
            client.store.append("collectix/letters", &envelope).unwrap();
            client.take(&answer_key(request_id))
        };
        let ((_, run_id, ..), invitation) = ask([0; 16], [1; 16], 0);
        assert_eq!(codec::decode::<u32>(&mut &invitation[..]).unwrap(), 0);
        let (_, refusal) = ask(run_id, [2; 16], 1);
        let (kind, why, ranks): (u32, String, Vec<usize>) = codec::decode(&mut &refusal[..]).unwrap();
        assert_eq!((kind, ranks), (3, vec![1]));
        assert!(
            why.ends_with(&format!("rank 1 has {} and rank 0 has {}", client.name, Version::own())),
            "{why}"
        );
        assert_eq!(root.wait().unwrap_err().to_string(), format!("cannot join: {why}"));
    }
}

#[test]
fn a_root_of_another_version_is_told_both_versions() {
    for root in OtherVersion::all() {
        let client = Builder::new().store(root.store.clone()).rank(1, 2).timeout(LIMIT).init();
        let answer = || {
            let ((format, run_id, request_id, _), body) = root.take("collectix/letters");
            let reply = root.seal("letter from rank 0", (format, [7; 16], request_id, 0), 0_u32);
            root.store.set(&answer_key(request_id), &reply).unwrap();
            (run_id, body)
        };
        answer();
        let (run_id, complaint) = answer();
        let (kind, why): (u32, String) = codec::decode(&mut &complaint[..]).unwrap();
        assert_eq!((run_id, kind), ([7; 16], 3));
        assert!(
            why.ends_with(&format!("rank 1 has {} and rank 0 has {}", Version::own(), root.name)),
            "{why}"
        );
        assert_eq!(client.wait().unwrap_err().to_string(), format!("cannot join: {why}"));
    }
}
