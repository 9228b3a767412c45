//! The probe runs in the simulator, on networks whose racks and links are known.

use std::time::Duration;

use collectix::HostIdentity;
use collectix_core::network::{Ends, Network, Rate};
use collectix_sim::{Fault, Simulation};

use super::meter::Clock;
use super::pairs::Greetings;
use super::survey::Survey;
use super::{file, plot, table};

/// Hosts of 100 Mbit/s in these racks. `more` may add sections, and its first lines belong to the last host.
fn cluster(racks: &[usize], more: &str) -> String {
    let nodes: String = racks
        .iter()
        .zip(0..)
        .map(|(rack, host)| format!("[[node]]\nname = 'n{host}'\nrack = {rack}\n"))
        .collect();
    format!(
        "version = 2\npreset = 'gigabit'\nnetwork = {{ bandwidth = '100 Mbit/s', buffer = '32 KiB' }}\n{nodes}{more}"
    )
}

fn uplinks(megabits: &[u32]) -> String {
    let uplink = |(rate, rack)| format!("[[uplink]]\nrack = {rack}\nbandwidth = '{rate} Mbit/s'\n");
    megabits.iter().zip(0..).map(uplink).collect()
}

fn probe(network: &str, ranks: usize, name: impl Fn(usize) -> String) -> Survey {
    let ranks_per_host = network.parse::<Network>().unwrap().ranks_per_host;
    let report = Simulation::new(ranks).network(network.parse().unwrap()).run(async |group| {
        let host = group.rank() / ranks_per_host;
        let addresses = vec![[172, 17, 0, 1].into(), [192, 0, 2, host as u8].into()];
        let identity = HostIdentity { machine: host as u64, name: name(host), addresses };
        let clock = Clock { now: &collectix_sim::now, transfer_time: Duration::from_millis(20) };
        Survey::take(&group, &identity, clock).await.unwrap()
    });
    report.unwrap().into_results().remove(0).unwrap()
}

/// What a job would read from the probe's file.
fn probed(network: &str, ranks: usize) -> Network {
    file::text(&probe(network, ranks, |host| format!("n{host}"))).parse().unwrap()
}

fn racks_of(network: &Network) -> Vec<usize> {
    (0..network.listed_hosts().unwrap()).map(|host| network.rack_of(host)).collect()
}

#[track_caller]
fn assert_near(Rate(bytes): Rate, megabits: u32) {
    assert!((0.85..1.05).contains(&(bytes * 8e-6 / f64::from(megabits))), "{bytes} is not {megabits} Mbit/s");
}

#[test]
fn a_flat_network_has_one_rack_and_no_slow_link() {
    let found = probed(&cluster(&[0; 5], "").replace("preset", "ranks_per_host = 2\npreset"), 10);
    assert_eq!((racks_of(&found), found.links(), found.ranks_per_host), (vec![0; 5], &[][..], 2));
    assert_near(found.network.bandwidth, 100);
    assert_near(found.host.bandwidth, 80_000);
    assert!((50_000..62_000).contains(&(found.network.latency + found.network.overhead)));
}

#[test]
fn racks_are_found_whether_or_not_one_pair_can_fill_their_uplinks() {
    let racks = [0, 1, 1, 0, 1, 0, 0, 1];
    for megabits in [25, 100, 200] {
        let found = probed(&cluster(&racks, &uplinks(&[megabits; 2])), 8);
        assert_eq!((racks_of(&found), found.links()), (racks.to_vec(), &[][..]), "{megabits} Mbit/s");
        (0..2).for_each(|rack| assert_near(found.uplink(rack), megabits));
    }
}

#[test]
fn three_racks_are_told_apart_by_their_shared_uplinks() {
    let racks = [0, 1, 2, 2, 0, 1, 1, 0, 2];
    assert_eq!(racks_of(&probed(&cluster(&racks, &uplinks(&[100; 3])), 9)), racks);
}

#[test]
fn a_slow_host_and_slow_links_are_not_taken_for_racks() {
    let links =
        "[[link]]\nhosts = [0, 1]\nbandwidth = '20 Mbit/s'\n[[link]]\nhosts = [2, 3]\nlatency = '200 us'";
    let survey =
        probe(&cluster(&[0; 6], &format!("bandwidth = '10 Mbit/s'\n{links}")), 6, |host| format!("n{host}"));
    let found: Network = file::text(&survey).parse().unwrap();
    assert_eq!(racks_of(&found), [0; 6]);
    assert_near(found.interface(5), 10);
    let [(Ends::Hosts(0, 1), narrow), (Ends::Hosts(2, 3), long)] = found.links() else { panic!("{found:?}") };
    assert_near(narrow.bandwidth.unwrap(), 20);
    assert!((200_000..220_000).contains(&long.latency.unwrap()));
    for report in [table::text(&survey), plot::svg(&survey).unwrap()] {
        assert!(
            report.contains("slow host: n5 has 9.") && report.contains("slow link: n0 and n1 have 19."),
            "{report}"
        );
    }
}

#[test]
fn names_stay_text_and_hosts_of_one_name_are_known_by_their_addresses() {
    let names = ["a\u{1b}[2J<b>&\"\n\u{7f}", "twin", "twin"];
    let survey = probe(&cluster(&[0; 3], ""), 3, |host| names[host].into());
    let (table, svg) = (table::text(&survey), plot::svg(&survey).unwrap());
    assert!(table.contains(r#"a\u{1b}[2J<b>&\"\n\u{7f}"#) && table.contains("192.0.2.2"), "{table}");
    assert!(svg.contains(r"a\u{1b}[2J&lt;b&gt;&amp;") && !svg.contains(['\u{1b}', '\u{7f}']), "{svg}");
    let found: Network = file::text(&survey).parse().unwrap();
    assert_eq!(found.find_host(names[0], &[]), Ok(Some(0)));
    assert_eq!(found.find_host("twin", &[[172, 17, 0, 1].into(), [192, 0, 2, 2].into()]), Ok(Some(2)));
}

#[test]
fn every_rank_learns_of_a_pair_that_cannot_connect() {
    let simulation = Simulation::new(6).timeout(Duration::from_secs(4)).fault(Fault::slow_link(3, 5, 1e9));
    let report = simulation.run(async |group| {
        let host = HostIdentity { machine: 0, name: format!("n{}", group.rank()), addresses: Vec::new() };
        Greetings::exchange(&group, &host).await.unwrap().complaint().unwrap()
    });
    for text in report.unwrap().into_results().into_iter().map(Option::unwrap) {
        let expected = "1 of 15 pairs of ranks cannot connect\n  rank 3 (n3) and rank 5 (n5): ";
        assert!(text.starts_with(expected), "{text}");
    }
}

#[test]
fn a_pair_that_is_slow_in_one_direction_is_named() {
    let mut survey = probe(&cluster(&[0; 2], ""), 2, |host| format!("n{host}"));
    survey.rates[(1, 0)] /= 10.0;
    let text = table::text(&survey);
    assert!(text.contains("slow direction: n1 sends n0 9."), "{text}");
}
