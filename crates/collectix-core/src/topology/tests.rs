use super::*;

/// One rank on each of these nodes.
fn on_nodes(nodes: &[u32], file: &str) -> Topology {
    let locations = nodes.iter().map(|&node| Location { node: Some(node), ..Location::on(node.into()) });
    Topology::located(locations, Some(Arc::new(file.parse().unwrap())))
}

fn ring(topology: &Topology) -> Vec<usize> {
    assert!((0..topology.ranks()).all(|rank| topology.rank_at(topology.seat_of(rank)) == rank));
    (0..topology.ranks()).map(|seat| topology.rank_at(seat)).collect()
}

#[test]
fn ranks_that_are_dealt_out_to_hosts_form_a_ring_that_enters_each_once() {
    assert_eq!(ring(&Topology::new([7, 3, 7, 3, 5, 7])), [0, 2, 5, 1, 3, 4]);
    assert!(!Topology::new([7, 7, 3, 5]).is_reordered());
}

#[test]
fn ranks_share_a_machine_even_if_they_share_no_memory() {
    let apart = |machines: [u64; 4]| {
        Topology::located(
            (0..).zip(machines).map(|(memory, it)| Location { memory, ..Location::on(it) }),
            None,
        )
    };
    let two = apart([8, 9, 8, 9]);
    assert_eq!((two.hosts().len(), two.machines().count(), ring(&two)), (4, 2, vec![0, 2, 1, 3]));
    assert!(apart([8; 4]).is_one_machine() && !two.is_one_machine());
}

#[test]
fn the_ring_enters_each_rack_once() {
    assert_eq!(ring(&on_nodes(&[5, 0, 4, 2, 3, 1], "rack.hosts = 3")), [0, 2, 4, 1, 3, 5]);
}

#[test]
fn the_ring_goes_round_slow_links_and_still_enters_each_rack_once() {
    let slow = [(0, 1), (2, 3), (3, 4), (0, 7)];
    let links = slow.map(|(a, b)| format!("[[link]]\nhosts = [{a}, {b}]\nbandwidth = '1 Gbit/s'\n")).concat();
    let ring = ring(&on_nodes(&[0, 1, 2, 3, 4, 5, 6, 7], &format!("rack.hosts = 4\n{links}")));
    let hops = Vec::from_iter((0..8).map(|at| (ring[at], ring[(at + 1) % 8])));
    assert!(hops.iter().all(|&(a, b)| !slow.contains(&(a.min(b), a.max(b)))), "{ring:?}");
    assert_eq!(hops.iter().filter(|(a, b)| a / 4 != b / 4).count(), 2, "{ring:?}");
}

#[test]
fn under_a_file_that_lists_no_hosts_a_new_machine_takes_the_lowest_free_number() {
    let numbered = |machine, node| Location { node: Some(node), ..Location::on(machine) };
    let on_a_known_machine = Location { memory: 1, ..Location::on(12) };
    let ranks = [numbered(10, 0), numbered(12, 2), Location::on(14), on_a_known_machine, Location::on(15)];
    let topology = Topology::located(ranks, Some(Arc::default()));
    assert!((0..5).flat_map(|rank| topology.location_of(rank).node).eq([0, 2, 1, 2, 3]));
}
