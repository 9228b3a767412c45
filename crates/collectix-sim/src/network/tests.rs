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

fn problem(text: &str) -> String {
    text.parse::<Network>().unwrap_err().to_string()
}

#[test]
fn a_file_changes_its_preset_only_where_it_speaks() {
    let (network, preset) = (CLEAN.parse::<Network>().unwrap(), Network::preset("infiniband").unwrap());
    assert_eq!(network.network, Tier { bandwidth: Rate(12.5e9), latency: 5_000, ..preset.network });
    assert_eq!((network.host, network.device), (preset.host, preset.device));
    assert_eq!(network.uplink(), Rate(25e9 / 3.0));
    let latencies = [1, 4, 8, 12].map(|to| network.path(to, 0).latency);
    assert_eq!(latencies, [200, 5_000, 5_500, 1_000_000]);
}

#[test]
fn every_preset_is_found_and_an_empty_file_is_the_default() {
    assert!(Network::PRESETS.iter().all(|name| Network::preset(&name.to_uppercase()).is_ok()));
    assert_eq!("# nothing\n".parse(), Ok(Network::default()));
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
    let file = std::env::temp_dir().join(format!("collectix-topology-{}.toml", std::process::id()));
    let loaded = saved.map(|bytes| {
        std::fs::write(&file, bytes).unwrap();
        Network::load(&file)
    });
    std::fs::remove_file(file).unwrap();
    loaded.into_iter().for_each(|network| assert_eq!(network, CLEAN.parse()));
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
        ("[0, 3]", "[3, 3]", "line 14: hosts: expected two different numbers"),
        ("hosts = [0, 3]", "", "line 13: link: it needs either ranks or hosts"),
        ("infiniband", "omnipath", "line 2: preset: there is no preset \"omnipath\"; there are ethernet"),
        ("version = 1", "version = 2", "line 1: version: this release reads up to 1, not 2"),
    ];
    for (right, wrong, expected) in cases {
        let problem = problem(&CLEAN.replacen(right, wrong, 1));
        assert!(problem.starts_with(expected), "{problem}");
    }
}

#[test]
fn a_missing_file_is_named() {
    let error = Network::load("no-such-topology.toml").unwrap_err();
    assert!(error.to_string().starts_with("no-such-topology.toml: "), "{error}");
}
