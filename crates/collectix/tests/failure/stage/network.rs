//! Hosts as network namespaces on a switch, which is one too, so the machine's own network is untouched.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::board;

pub(super) struct Network {
    /// The switch, and then each host.
    namespaces: Vec<String>,
}

impl Network {
    pub fn build(switch: &str, hosts: &[usize]) -> Self {
        let mut network = Self { namespaces: Vec::new() };
        network.add(switch);
        run(&format!("ip -n {switch} link add br0 up type bridge"));
        for host in 0..=*hosts.iter().max().unwrap() {
            let name = format!("{switch}-{host}");
            network.add(&name);
            run(&format!("ip -n {switch} link add port{host} type veth peer name eth0 netns {name}"));
            run(&format!("ip -n {switch} link set port{host} master br0 up"));
            run(&format!("ip -n {name} address add {}/24 dev eth0", address(host)));
            run(&format!("ip -n {name} link set eth0 up"));
            run(&format!("ip -n {name} link set lo up"));
        }
        network
    }

    pub fn command(&self, host: usize, program: &Path) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespaces[host + 1]]).arg(program);
        command
    }

    fn add(&mut self, name: &str) {
        run(&format!("ip netns add {name}"));
        self.namespaces.push(name.to_owned());
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in &self.namespaces {
            let _ = Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

pub(super) fn address(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}

/// Pulls a host's cable out of the switch.
pub fn unplug(host: usize) {
    run(&format!("ip -n {} link set port{host} down", switch()));
}

pub fn plug(host: usize) {
    run(&format!("ip -n {} link set port{host} up", switch()));
}

/// Joins hosts 0 and 1 by a cable of their own, between interfaces called `eth1`.
pub fn add_cable() {
    run_on(0, &format!("ip link add eth1 type veth peer name eth1 netns {}-1", switch()));
    for host in [0, 1] {
        run_on(host, &format!("ip address add 10.77.1.{}/24 dev eth1", host + 1));
        set_link(host, "eth1", true);
    }
}

pub fn set_link(host: usize, interface: &str, is_up: bool) {
    run_on(host, &format!("ip link set {interface} {}", if is_up { "up" } else { "down" }));
}

pub fn limit_rate(host: usize, interface: &str, rate: &str) {
    run_on(host, &format!("tc qdisc add dev {interface} root tbf rate {rate} burst 128kb latency 100ms"));
}

/// Resets a host's connections to one other host, or else all that it has, including those on loopback.
pub fn reset(host: usize, other: Option<usize>) {
    run_on(host, &format!("ss -tK state established{}", only_to(other)));
}

/// Has a host drop for good what arrives on the chosen ones of its present connections.
pub fn forget_flows(host: usize, other: Option<usize>, mut is_chosen: impl FnMut() -> bool) {
    let flows = run_on(host, &format!("ss -Htn state established{}", only_to(other)));
    let port = |end: &str| end.rsplit(':').next().unwrap().to_owned();
    let ports = flows.lines().map(|flow| flow.split_whitespace().skip(2).map(port).collect::<Vec<_>>());
    let rules = ports
        .filter(|_| is_chosen())
        .map(|ports| format!("tcp dport {} tcp sport {} drop ;", ports[0], ports[1]));
    std::mem::forget(Rule::add(host, &rules.collect::<Vec<_>>().join(" ")));
}

/// What a host does to the packets that reach it, until this is dropped.
pub struct Rule {
    host: usize,
    table: String,
}

impl Rule {
    pub fn drop_incoming(host: usize, other: Option<usize>) -> Self {
        Self::add(host, &format!("{} drop ;", tcp_from(other)))
    }

    /// Lets a handshake through and no data, as a link with too small an MTU does.
    pub fn drop_long_packets(host: usize, interface: &str) -> Self {
        Self::add(host, &format!("iifname {interface} ip length > 1000 drop ;"))
    }

    /// Answers with resets, as if nothing listened.
    pub fn reject_incoming(host: usize, other: Option<usize>) -> Self {
        let tcp = tcp_from(other);
        Self::add(host, &format!("{tcp} tcp flags rst accept ; {tcp} reject with tcp reset ;"))
    }

    /// Flips one bit of the TCP payload, in one packet in `one_in`. TCP checks no sum on a virtual link.
    pub fn flip_bits(host: usize, other: Option<usize>, bit: usize, one_in: u32) -> Self {
        const IP_HEADER: usize = 20;
        // That is the header's length with timestamps. A SYN's is longer, and is left alone.
        let offset = 32 + bit / 8;
        let byte = format!("@th,{},8", 8 * offset);
        let chosen = format!("tcp doff 8 ip length > {} numgen random mod {one_in} == 0", IP_HEADER + offset);
        Self::add(host, &format!("{} {chosen} {byte} set {byte} ^ {} ;", tcp_from(other), 1 << (bit % 8)))
    }

    fn add(host: usize, rules: &str) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let table = format!("rule{}x{}", board::me(), SERIAL.fetch_add(1, Relaxed));
        run_on(
            host,
            &format!(
                "nft table ip {table} {{ chain input {{ type filter hook input priority 0 ; {rules} }} ; }}"
            ),
        );
        Self { host, table }
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        run_on(self.host, &format!("nft delete table ip {}", self.table));
    }
}

fn only_to(other: Option<usize>) -> String {
    other.map(|other| format!(" dst {}", address(other))).unwrap_or_default()
}

fn tcp_from(other: Option<usize>) -> String {
    let source = other.map(|other| format!("ip saddr {}", address(other))).unwrap_or_default();
    format!("iifname eth0 {source} meta l4proto tcp")
}

/// Has a host drop in silence whatever comes from the others.
pub fn ignore(host: usize, others: impl Iterator<Item = usize>) {
    let others = others.map(address).collect::<Vec<_>>().join(",");
    std::mem::forget(Rule::add(host, &format!("ip saddr {{ {others} }} drop ;")));
}

fn switch() -> String {
    board::folder().file_name().unwrap().to_str().unwrap().to_owned()
}

fn run_on(host: usize, line: &str) -> String {
    run(&format!("ip netns exec {}-{host} {line}", switch()))
}

/// Returns the command's output.
fn run(line: &str) -> String {
    let words: Vec<_> = line.split_whitespace().collect();
    let output = Command::new(words[0]).args(&words[1..]).output();
    assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{line}: {output:?}");
    String::from_utf8(output.unwrap().stdout).unwrap()
}
