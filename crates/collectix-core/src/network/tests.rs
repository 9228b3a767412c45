use super::*;

const CLEAN: &str = r#"version = 1
preset = "infiniband"
ranks_per_host = 4

[network]
bandwidth = "100 Gbit/s"
latency = "5 us"

[rack]
hosts = 2
oversubscription = "3:1"

[[link]]
hosts = [0, 3]
latency = "1 ms"
"#;

const LISTED: &str = r#"version = 2
network.bandwidth = "8 Gbit/s"
rack.oversubscription = 4

[[node]]
name = "Alpha"
rack = "left"

[[node]]
name = "twin"
address = "192.0.2.2"
rack = "right"
bandwidth = "800 Mbit/s"

[[node]]
name = "twin"
address = "192.0.2.3"
rack = "left"

[[uplink]]
rack = "right"
bandwidth = "80 Mbit/s"

[[link]]
hosts = ["192.0.2.3", "alpha"]
latency = "1 ms"
"#;

fn problem(text: &str) -> String {
    text.parse::<Network>().unwrap_err()
}

#[test]
fn a_file_changes_its_preset_only_where_it_speaks() {
    let (network, preset) = (CLEAN.parse::<Network>().unwrap(), Network::preset("infiniband").unwrap());
    assert_eq!(network.network, Tier { bandwidth: Rate(12.5e9), latency: 5_000, ..preset.network });
    assert_eq!((network.host, network.device), (preset.host, preset.device));
    assert_eq!(network.uplink(1), Rate(25e9 / 3.0));
}

#[test]
fn every_preset_is_found_and_a_file_that_says_nothing_is_refused() {
    assert!(Network::PRESETS.iter().all(|name| Network::preset(&name.to_uppercase()).is_ok()));
    assert!(
        ["", "\u{feff}", "# nothing\r\n"]
            .iter()
            .all(|text| problem(text).starts_with("the file says nothing"))
    );
    assert_eq!("version = 1".parse(), Ok(Network::default()));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{CLEAN}").encode_utf16().flat_map(unit).collect();
    let saved: [Vec<u8>; 9] = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.to_uppercase().into(),
        CLEAN.to_lowercase().trim_end().into(),
        CLEAN.replace("100 Gbit/s", "100Gbps").replace("5 us", "5µs").replace("\"3:1\"", "3").into(),
        CLEAN.replace("ranks_per_host = 4", "Ranks-Per-Host = \"4\"").replace("[[link]]", "[link]").into(),
        [b"# r\xe9seau\n", CLEAN.as_bytes()].concat(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    let clean: Network = CLEAN.parse().unwrap();
    for bytes in saved {
        let network = Network::decode(&bytes).unwrap();
        assert_eq!((network.digest(), &network), (clean.digest(), &clean));
    }
    assert_ne!(CLEAN.replace("1 ms", "2 ms").parse::<Network>().unwrap().digest(), clean.digest());
    assert_eq!(LISTED.to_uppercase().replace('\n', "\r\n").parse(), Ok(LISTED.parse::<Network>().unwrap()));
}

/// The file has every key of version 1, and must never be edited.
#[test]
fn a_file_of_version_1_keeps_its_meaning() {
    let tier = |[latency, jitter, overhead, connect]: [Nanos; 4], rate, buffer, packet| Tier {
        latency,
        jitter,
        bandwidth: Rate(rate),
        overhead,
        connect,
        buffer,
        burst: 0,
        packet,
    };
    let expected = Network {
        ranks_per_host: 3,
        host: tier([300, 40, 60, 0], 5e9, 512 << 10, usize::MAX),
        network: tier([7_000, 1_000, 1_500, 100_000], 1.25e9, 2 << 20, OFFLOADED_PACKET),
        rack: Rack { hosts: 2, oversubscription: 2.5, latency: 3_000 },
        device: DeviceRates { to_host: Rate(12e9), to_device: Rate(11e9), latency: 8_000 },
        nodes: Vec::new(),
        uplinks: Vec::new(),
        links: vec![
            (Ends::Ranks(3, 9), Link { latency: Some(1_000_000), jitter: Some(5_000), bandwidth: None }),
            (Ends::Hosts(0, 1), Link { bandwidth: Some(Rate(1.25e8)), ..Link::default() }),
        ],
    };
    assert_eq!(
        Network::decode(include_bytes!("../../tests/golden/topology-v1.toml")).as_ref(),
        Ok(&expected)
    );
    assert_eq!(
        ([0, 1, 2, 5].map(|host| expected.rack_of(host)), expected.uplink(2)),
        ([0, 0, 1, 2], Rate(1e9))
    );
}

#[test]
fn listed_hosts_have_their_own_racks_interfaces_and_uplinks() {
    let network: Network = LISTED.parse().unwrap();
    assert_eq!([0, 1, 2].map(|host| network.rack_of(host)), [0, 1, 0]);
    assert_eq!([0, 1].map(|host| network.interface(host)), [Rate(1e9), Rate(1e8)]);
    assert_eq!([0, 1].map(|rack| network.uplink(rack)), [Rate(5e8), Rate(1e7)]);
    assert_eq!(network.find_link(Ends::Hosts(0, 2)), Some(0));
}

#[test]
fn a_host_is_found_by_its_name_or_else_by_an_address() {
    let find = |text: &str, name, last: u8| {
        text.parse::<Network>().unwrap().find_host(name, &[[127, 0, 0, 1].into(), [192, 0, 2, last].into()])
    };
    assert_eq!(find(LISTED, "ALPHA", 3), Ok(Some(0)));
    assert_eq!(find(LISTED, "twin", 3), Ok(Some(2)));
    assert_eq!(find(LISTED, "renamed", 2), Ok(Some(1)));
    assert!(find(LISTED, "twin", 9).unwrap_err().contains("this host (twin, 127.0.0.1, 192.0.2.9)"));
    assert_eq!(find(CLEAN, "any", 9), Ok(None));
}

#[test]
fn a_link_to_a_host_or_rank_that_the_job_lacks_is_refused() {
    let check = |text: &str, ranks, hosts| text.parse::<Network>().unwrap().check_ends(ranks, hosts);
    assert_eq!(check(CLEAN, 12, 3).unwrap_err(), "a [[link]] names host 3, but the last host is 2");
    assert_eq!(
        check("link.ranks = [0, 4]", 4, 1).unwrap_err(),
        "a [[link]] names rank 4, but the last rank is 3"
    );
    assert_eq!([check(CLEAN, 13, 4), check(LISTED, 1, 1)], [Ok(()), Ok(())]);
}

#[test]
fn units_mean_the_same_in_any_case() {
    for text in
        ["100Gbps", "100 GBPS", "100 gbit/s", "0.1 Tbit/s", "1e5 Mbit", "12.5 GByte/s", "100\u{a0}Gbit / s"]
    {
        assert_eq!(units::rate(text), Ok(Rate(12.5e9)), "{text}");
    }
    assert_eq!(["2 GiB/s", "2 gib/s"].map(units::rate), [Ok(Rate(2147483648.0)), Ok(Rate(2147483648.0))]);
    assert_eq!(
        ["1.5ms", "1500 US", "1500 ΜS", "0"].map(|text| units::time(text).unwrap() / 1000),
        [1500, 1500, 1500, 0]
    );
    assert_eq!(["4 MiB", "4096"].map(units::bytes), [Ok(4 << 20), Ok(4096)]);
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    let cases = [
        ("bandwidth", "bandwith", "line 6: unknown key \"bandwith\"; the keys here are latency"),
        ("100 Gbit/s", "100 GB/s", "line 6: bandwidth: \"GB/s\" could mean bits or bytes"),
        ("100 Gbit/s", "100 gb/s", "line 6: bandwidth: \"gb/s\" could mean bits or bytes"),
        ("100 Gbit/s", "100GBps", "line 6: bandwidth: \"GBps\" could mean bits or bytes"),
        ("100 Gbit/s", "100 Gib/s", "line 6: bandwidth: \"Gib/s\" could mean bits or bytes"),
        ("100 Gbit/s", "2,5 Gbit/s", "line 6: bandwidth: write the number with a decimal point"),
        ("100 Gbit/s", "0 Gbit/s", "line 6: bandwidth: a rate must be"),
        ("\"100 Gbit/s\"", "100", "line 6: bandwidth: it needs a unit"),
        ("\"100 Gbit/s\"", "100Gbps", "line 6: "),
        ("5 us", "-5 us", "line 7: latency: expected a number of zero or more"),
        ("5 us", "5 m", "line 7: latency: \"m\" is no unit here"),
        ("latency = \"5 us\"", "Bandwidth = \"1Gbps\"", "line 7: bandwidth: it is given twice"),
        ("latency = \"5 us\"", "buffer = \"4 MB\"", "line 7: buffer: \"MB\" could count in 1000s or 1024s"),
        ("[rack]", "[racks]", "line 9: unknown key \"racks\""),
        ("hosts = 2", "hosts = 0", "line 10: hosts: expected a whole number, 1 or more"),
        ("3:1", "1:3", "line 11: oversubscription: expected 1 or more"),
        ("[0, 3]", "[3, 3]", "line 14: hosts: expected two different ends"),
        ("hosts = [0, 3]", "", "line 13: link: it needs either ranks or hosts"),
        ("infiniband", "omnipath", "line 2: preset: there is no preset \"omnipath\"; there are ethernet"),
        ("version = 1", "version = 3", "line 1: version: this release reads up to 2, not 3"),
        ("[[link]]", "[[node]]", "line 13: node: it needs version = 2"),
    ];
    for (right, wrong, expected) in cases {
        let problem = problem(&CLEAN.replacen(right, wrong, 1));
        assert!(problem.starts_with(expected), "{problem}");
    }
}

#[test]
fn a_mistake_among_the_hosts_is_refused_with_its_line() {
    let cases = [
        ("name = \"Alpha\"", "", "line 5: node: it needs a name or an address"),
        ("192.0.2.2", "node2", "line 11: address: expected an IP address"),
        ("192.0.2.2", "192.0.2.3", "line 15: node: an earlier node has the same address"),
        ("address = \"192.0.2.3\"", "", "line 15: node: an earlier node has the same name"),
        ("rack = \"left\"", "", "line 9: node: either every node names its rack"),
        ("\"right\"", "\"middle\"", "line 21: rack: no [[node]] is in rack \"right\""),
        ("bandwidth = \"80 Mbit/s\"", "", "line 20: uplink: it needs a rack and a bandwidth"),
        ("\"alpha\"", "\"be\\u001bta\"", "line 25: hosts: there is no [[node]] \"be\\u{1b}ta\""),
        ("\"alpha\"", "99", "line 25: hosts: there is no [[node]] \"99\""),
        ("\"alpha\"", "\"twin\"", "line 25: hosts: several nodes are called \"twin\""),
    ];
    for (right, wrong, expected) in cases {
        let problem = problem(&LISTED.replacen(right, wrong, 1));
        assert!(problem.starts_with(expected), "{problem}");
    }
}
