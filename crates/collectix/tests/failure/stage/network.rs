//! Hosts as network namespaces on a switch, which is one too, so the machine's own network is untouched.

use std::path::Path;
use std::process::Command;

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

/// Has a host drop in silence whatever comes from the others.
pub fn ignore(host: usize, others: impl Iterator<Item = usize>) {
    let others = others.map(address).collect::<Vec<_>>().join(",");
    let chain = format!("type filter hook input priority 0 ; ip saddr {{ {others} }} drop ;");
    run(&format!("ip netns exec {}-{host} nft table ip cut {{ chain input {{ {chain} }} ; }}", switch()));
}

fn switch() -> String {
    board::folder().file_name().unwrap().to_str().unwrap().to_owned()
}

fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    let status = Command::new(words[0]).args(&words[1..]).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{line}: {status:?}");
}
