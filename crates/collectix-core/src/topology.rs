//! Which ranks of a group share memory. Every rank knows the same topology, so it may steer the
//! choice of algorithm.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The ranks of a group, sorted into hosts. Hosts are numbered in the order of their first rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<usize>,
    hosts: Vec<Vec<usize>>,
    /// One for each host. A newcomer is placed by these.
    labels: Vec<u64>,
    smallest_host: usize,
    largest_host: usize,
    is_oversubscribed: bool,
}

impl Topology {
    /// Takes one key for each rank; ranks with equal keys share a host.
    pub fn new<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Self {
        let mut labels = FxHashMap::default();
        Self::labelled(keys.into_iter().zip(0..).map(|(key, rank)| *labels.entry(key).or_insert(rank)))
    }

    /// Takes the label of each rank's host. Unlike a key, a label is kept.
    pub fn labelled(labels: impl IntoIterator<Item = u64>) -> Self {
        let mut numbers = FxHashMap::default();
        let mut topology = Self {
            host_of: Vec::new(),
            hosts: Vec::new(),
            labels: Vec::new(),
            smallest_host: 0,
            largest_host: 0,
            is_oversubscribed: false,
        };
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert_with(|| {
                topology.labels.push(label);
                topology.hosts.push(Vec::new());
                topology.hosts.len() - 1
            });
            topology.host_of.push(host);
            topology.hosts[host].push(rank);
        }
        let sizes = topology.hosts.iter().map(Vec::len);
        topology.smallest_host = sizes.clone().min().unwrap_or(0);
        topology.largest_host = sizes.max().unwrap_or(0);
        topology
    }

    /// All ranks on one host.
    pub fn one_host(ranks: usize) -> Self {
        Self::new((0..ranks).map(|_| ()))
    }

    /// Says whether the ranks of a host outnumber its cores.
    pub fn oversubscribed(self, is_oversubscribed: bool) -> Self {
        Self { is_oversubscribed, ..self }
    }

    /// Whether the ranks of a host outnumber its cores.
    pub fn is_oversubscribed(&self) -> bool {
        self.is_oversubscribed
    }

    /// The number of ranks.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.host_of.len()
    }

    /// The host that runs `rank`.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The label of the host that runs `rank`.
    pub fn label_of(&self, rank: usize) -> u64 {
        self.labels[self.host_of[rank]]
    }

    /// The ranks of each host, in ascending order.
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// The fewest ranks on any host.
    pub fn smallest_host(&self) -> usize {
        self.smallest_host
    }

    /// The most ranks on any host.
    pub fn largest_host(&self) -> usize {
        self.largest_host
    }

    /// How many bytes of a vector one run of a plan covers. Longer vectors take several rounds.
    ///
    /// This bounds scratch memory. Within a host it also keeps a round in the cache between its
    /// steps, whereas a network needs long messages to hide its latency. A round is cut into a chunk for each rank, so a
    /// small group can do with shorter rounds. Those overlap better with a device's copies, which go a round at a time.
    pub fn round_bytes(&self) -> usize {
        const CHUNK_BYTES: usize = 512 << 10;
        if self.hosts.len() == 1 { CHUNK_BYTES } else { self.ranks().clamp(4, 8) * CHUNK_BYTES }
    }
}
