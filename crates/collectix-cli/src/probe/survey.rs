//! What the probe measures, in what order, and what it concludes.

use std::ops::{Index, IndexMut};

use collectix::{Group, HostIdentity, Result};

use super::meter::{Clock, Flow, Meter};
use super::racks;

/// A rate below this share of the expected one is slow.
pub const SLOW: f64 = 0.8;
/// A flow that reaches this share of the best rate beside other flows is not measured alone.
const FULL: f64 = 0.9;
/// A hiccup must not go into the file, so a link that seems slow gets so many more chances.
const RETRIES: usize = 3;
/// A latency is long if it exceeds twice the expected one by so many seconds.
const LATENCY_SLACK: f64 = 50e-6;

/// Rates are in bytes a second, and latencies in seconds.
pub struct Survey {
    /// In the order of their first ranks.
    pub hosts: Vec<Host>,
    /// Of each flow by itself.
    pub rates: Matrix,
    pub latencies: Matrix,
    /// The rack of each host.
    pub racks: Vec<usize>,
    /// One for each rack, if there are several.
    pub uplinks: Vec<f64>,
    /// Between two ranks of the first host that has several.
    pub within_host: Option<Link>,
}

pub struct Host {
    /// With only the addresses that no other host has.
    pub identity: HostIdentity,
    pub ranks: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Link {
    pub rate: f64,
    pub latency: f64,
}

/// What most hosts and pairs are like. The rest are exceptions.
pub struct Usual {
    /// Within a rack.
    pub link: Link,
    /// What leaving a rack adds.
    pub rack_latency: f64,
    /// The rate of each host whose interface differs.
    pub interfaces: Vec<Option<f64>>,
}

/// A pair that is slower than its interfaces and uplinks explain.
pub struct SlowLink {
    pub hosts: Flow,
    pub found: Link,
    pub expected: Link,
}

impl Survey {
    pub async fn take(group: &Group, identity: &HostIdentity, clock: Clock<'_>) -> Result<Self> {
        let hosts = into_hosts(group.all_gather_value(identity).await?);
        let meter = Meter { group, clock, hosts: hosts.iter().map(|host| host.ranks.clone()).collect() };
        let latencies = latencies(&meter).await?;
        let (rates, loaded) = rates(&meter).await?;
        let mut survey =
            Self { racks: Vec::new(), hosts, rates, latencies, uplinks: Vec::new(), within_host: None };
        survey.racks =
            racks::split(&meter, &survey.rates, &loaded, racks::of_single_pairs(&survey.rates)).await?;
        survey.uplinks = racks::uplinks(&meter, &survey.rates, &survey.racks).await?;
        for _ in 0..RETRIES {
            survey.retry_slow_links(&meter).await?;
        }
        if let Some(ranks) = meter.hosts.iter().find(|ranks| ranks.len() > 1) {
            let meter = Meter { group, clock, hosts: vec![vec![ranks[0]], vec![ranks[1]]] };
            let (rate, latency) = (meter.rates(&[(0, 1)]).await?[0], meter.latencies(&[(0, 1)]).await?[0]);
            survey.within_host = Some(Link { rate, latency });
        }
        Ok(survey)
    }

    /// Measures the links that seem slow again, and keeps their best figures.
    async fn retry_slow_links(&mut self, meter: &Meter<'_>) -> Result<()> {
        for link @ SlowLink { hosts: (one, other), .. } in self.slow_links() {
            let latency = link.found.latency.min(meter.latencies(&[link.hosts]).await?[0]);
            for flow in [(one, other), (other, one)] {
                self.latencies[flow] = latency;
                if self.rates[flow] < SLOW * link.expected.rate {
                    self.rates[flow] = self.rates[flow].max(meter.rates(&[flow]).await?[0]);
                }
            }
        }
        Ok(())
    }

    /// Returns nothing if there is one host.
    pub fn usual(&self) -> Option<Usual> {
        let latency = |within: bool| {
            let pairs =
                self.rates.pairs().filter(|&(one, other)| (self.racks[one] == self.racks[other]) == within);
            median(pairs.map(|pair| self.latencies[pair]))
        };
        let (near, far) = (latency(true).or(latency(false))?, latency(false));
        let interfaces = (0..self.hosts.len()).map(|host| self.rates.best(host));
        let rate = median(interfaces.clone())?;
        Some(Usual {
            link: Link { rate, latency: near },
            rack_latency: far.map_or(0.0, |far| (far - near).max(0.0)),
            interfaces: interfaces
                .map(|own| (own < SLOW * rate || rate < SLOW * own).then_some(own))
                .collect(),
        })
    }

    /// The slowest comes first.
    pub fn slow_links(&self) -> Vec<SlowLink> {
        let Some(usual) = self.usual() else { return Vec::new() };
        let judge = |hosts @ (one, other): Flow| {
            let interface = |host: usize| usual.interfaces[host].unwrap_or(usual.link.rate);
            let mut expected = Link { rate: interface(one).min(interface(other)), ..usual.link };
            let (from, to) = (self.racks[one], self.racks[other]);
            if from != to {
                expected.rate = expected.rate.min(self.uplinks[from]).min(self.uplinks[to]);
                expected.latency += usual.rack_latency;
            }
            let found = Link { rate: self.rates.lower(one, other), latency: self.latencies[hosts] };
            Some(SlowLink { hosts, found, expected }).filter(|link| link.is_narrow() || link.is_long())
        };
        let mut links = Vec::from_iter(self.rates.pairs().filter_map(judge));
        links.sort_by(|one, other| one.found.rate.total_cmp(&other.found.rate));
        links
    }

    /// The hosts, rack by rack.
    pub fn by_rack(&self) -> Vec<usize> {
        let mut hosts = Vec::from_iter(0..self.hosts.len());
        hosts.sort_by_key(|&host| self.racks[host]);
        hosts
    }

    /// What tells a host from the others: its name, or its address if the name does not. It is safe to print.
    pub fn label(&self, host: usize) -> String {
        let HostIdentity { name, addresses, .. } = &self.hosts[host].identity;
        match addresses.first() {
            Some(address) if !self.has_own_name(host) => address.to_string(),
            _ => name.escape_debug().to_string(),
        }
    }

    pub fn has_own_name(&self, host: usize) -> bool {
        let name = self.hosts[host].identity.name.trim().to_lowercase();
        let namesakes = self.hosts.iter().filter(|other| other.identity.name.trim().to_lowercase() == name);
        !name.is_empty() && namesakes.count() == 1
    }
}

impl Link {
    pub fn longest_usual_latency(self) -> f64 {
        2.0 * self.latency + LATENCY_SLACK
    }
}

impl SlowLink {
    pub fn is_narrow(&self) -> bool {
        self.found.rate < SLOW * self.expected.rate
    }

    pub fn is_long(&self) -> bool {
        self.found.latency > self.expected.longest_usual_latency()
    }
}

/// Takes the identity of each rank.
fn into_hosts(identities: Vec<HostIdentity>) -> Vec<Host> {
    let mut hosts = Vec::<Host>::new();
    for (rank, identity) in identities.into_iter().enumerate() {
        match hosts.iter_mut().rfind(|host| host.identity.machine == identity.machine) {
            Some(host) => host.ranks.push(rank),
            None => hosts.push(Host { identity, ranks: vec![rank] }),
        }
    }
    // Such as that of a container bridge, which is the same everywhere.
    let all = Vec::from_iter(hosts.iter().map(|host| host.identity.addresses.clone()));
    let is_own = |address: &_| all.iter().filter(|addresses| addresses.contains(address)).count() == 1;
    hosts.iter_mut().for_each(|host| host.identity.addresses.retain(is_own));
    hosts
}

/// The hosts meet as in a round-robin tournament.
async fn latencies(meter: &Meter<'_>) -> Result<Matrix> {
    let hosts = meter.hosts.len();
    let mut matrix = Matrix::new(hosts);
    for round in 0..hosts {
        let partners = (0..hosts).map(|host| (host, (round + hosts - host) % hosts));
        let pairs = Vec::from_iter(partners.filter(|(one, other)| one < other));
        for (&(one, other), latency) in pairs.iter().zip(meter.latencies(&pairs).await?) {
            (matrix[(one, other)], matrix[(other, one)]) = (latency, latency);
        }
    }
    Ok(matrix)
}

/// The rate of each flow alone, and while all hosts send. Only the flows that are slow under load are run alone, so a
/// healthy network without racks takes a time in proportion to its hosts, and not to their square.
async fn rates(meter: &Meter<'_>) -> Result<(Matrix, Matrix)> {
    let hosts = meter.hosts.len();
    let mut loaded = Matrix::new(hosts);
    for flows in (1..hosts).map(|distance| racks::shift(hosts, distance)) {
        flows.iter().zip(meter.rates(&flows).await?).for_each(|(&flow, rate)| loaded[flow] = rate);
    }
    let mut flows = Vec::from_iter(loaded.flows());
    flows.sort_by(|&one, &other| loaded[other].total_cmp(&loaded[one]));
    // The quickest runs alone in any case, which shows whether the load has slowed all of them.
    let (mut alone, mut best) = (loaded.clone(), None);
    for flow in flows {
        if best.is_none_or(|best| loaded[flow] < FULL * best) {
            alone[flow] = loaded[flow].max(meter.rates(&[flow]).await?[0]);
            best.get_or_insert(alone[flow]);
        }
    }
    Ok((alone, loaded))
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// A figure for each flow.
#[derive(Clone)]
pub struct Matrix(Vec<Vec<f64>>);

impl Matrix {
    fn new(hosts: usize) -> Self {
        Self(vec![vec![0.0; hosts]; hosts])
    }

    pub fn hosts(&self) -> usize {
        self.0.len()
    }

    pub fn flows(&self) -> impl Iterator<Item = Flow> + use<> {
        self.pairs().flat_map(|(one, other)| [(one, other), (other, one)])
    }

    /// Every two hosts, the lower first.
    pub fn pairs(&self) -> impl Iterator<Item = Flow> + use<> {
        let hosts = self.hosts();
        (0..hosts).flat_map(move |one| (one + 1..hosts).map(move |other| (one, other)))
    }

    /// The lower figure of the two directions.
    pub fn lower(&self, one: usize, other: usize) -> f64 {
        self[(one, other)].min(self[(other, one)])
    }

    /// The highest figure that a host reaches with any other in both directions.
    pub fn best(&self, host: usize) -> f64 {
        (0..self.hosts()).map(|other| self.lower(host, other)).fold(0.0, f64::max)
    }
}

impl Index<Flow> for Matrix {
    type Output = f64;

    fn index(&self, (from, to): Flow) -> &f64 {
        &self.0[from][to]
    }
}

impl IndexMut<Flow> for Matrix {
    fn index_mut(&mut self, (from, to): Flow) -> &mut f64 {
        &mut self.0[from][to]
    }
}
