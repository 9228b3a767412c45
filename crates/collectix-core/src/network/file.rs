//! The topology file. Every later release must open versions 1 and 2. Version 2 adds `[[node]]` and `[[uplink]]`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rustc_hash::FxHashSet;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Ends, Link, Network, Node, Tier, units};
use crate::text;

const VERSION: usize = 2;
/// The sections that a file may have any number of.
const LISTS: [&str; 3] = ["node", "uplink", "link"];
const BUFFER_BYTES: RangeInclusive<usize> = 1 << 10..=1 << 30;
const NOT_A_PAIR: &str = "expected two different numbers, such as [0, 1]";

/// What is wrong, and at which byte of the text.
type Outcome<T = ()> = Result<T, (usize, String)>;

/// A key and its value. The key is in lower case, with underscores between its words.
struct Entry<'a> {
    key: String,
    value: &'a Spanned<DeValue<'a>>,
    at: usize,
}

impl Network {
    /// Reads the bytes of a topology file, in UTF-8 or UTF-16.
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        text::decode(bytes).0.parse()
    }
}

/// Reads the text of a topology file.
impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let network = match DeTable::parse(&text) {
            Ok(table) if table.get_ref().is_empty() => {
                return Err(
                    "the file says nothing; it needs at least a line like preset = \"ethernet\"".into()
                );
            }
            Ok(table) => read(table.get_ref()),
            Err(error) => Err((error.span().map_or(0, |span| span.start), error.message().to_owned())),
        };
        network.map_err(|(at, why)| {
            let number = text.bytes().take(at).filter(|&byte| byte == b'\n').count();
            let line: String = text.lines().nth(number).unwrap_or_default().trim().chars().take(80).collect();
            format!("line {}: {}\n  {}", number + 1, escape_controls(&why), escape_controls(&line))
        })
    }
}

/// A terminal would obey a control character that an error quotes.
fn escape_controls(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

fn read(table: &DeTable) -> Outcome<Network> {
    let entries = entries(table)?;
    let find = |key| entries.iter().find(|entry| entry.key == key);
    // First, because a later version may have changed all the rest.
    let version = find("version").map_or(Ok(1), |entry| match entry.count()? {
        known @ ..=VERSION => Ok(known),
        newer => entry.refuse(format!("this release reads up to {VERSION}, not {newer}: upgrade collectix")),
    })?;
    let mut network = match find("preset") {
        Some(entry) => entry.parse(Network::preset)?,
        None => Network::default(),
    };
    for entry in &entries {
        match &*entry.key {
            "node" | "uplink" if version < 2 => entry.refuse("it needs version = 2 at the top of the file")?,
            "version" | "preset" | "node" | "uplink" | "link" => {}
            "ranks_per_host" => network.ranks_per_host = entry.count()?,
            "host" => read_tier(entry, &mut network.host)?,
            "network" => read_tier(entry, &mut network.network)?,
            "rack" => read_rack(entry, &mut network)?,
            "device" => read_device(entry, &mut network)?,
            _ => entry.unknown(
                "version, preset, ranks_per_host, [host], [network], [rack], [device], [[node]], [[uplink]], [[link]]",
            )?,
        }
    }
    // Each list refers to what has been read before it.
    let list = |key| Vec::from_iter(entries.iter().filter(|entry| entry.key == key).flat_map(Entry::items));
    let racks = read_nodes(&list("node"), &mut network)?;
    read_uplinks(&list("uplink"), &racks, &mut network)?;
    let mut links = BTreeMap::new();
    for section in list("link") {
        let (ends, link) = read_link(&section, &network.nodes)?;
        if links.insert(ends, link).is_some() {
            return section.refuse("an earlier link has the same ends");
        }
    }
    Ok(Network { links: links.into_iter().collect(), ..network })
}

fn read_tier(section: &Entry, tier: &mut Tier) -> Outcome {
    for entry in section.entries()? {
        match &*entry.key {
            "latency" => tier.latency = entry.parse(units::time)?,
            "jitter" => tier.jitter = entry.parse(units::time)?,
            "bandwidth" => tier.bandwidth = entry.parse(units::rate)?,
            "overhead" => tier.overhead = entry.parse(units::time)?,
            "connect" => tier.connect = entry.parse(units::time)?,
            "buffer" => match entry.parse(units::bytes)? {
                bytes if BUFFER_BYTES.contains(&bytes) => tier.buffer = bytes,
                _ => entry.refuse("expected 1 KiB to 1 GiB")?,
            },
            "burst" => tier.burst = entry.parse(units::bytes)?,
            _ => entry.unknown("latency, jitter, bandwidth, overhead, connect, buffer, burst")?,
        }
    }
    Ok(())
}

fn read_rack(section: &Entry, Network { rack, .. }: &mut Network) -> Outcome {
    for entry in section.entries()? {
        match &*entry.key {
            "hosts" => rack.hosts = entry.count()?,
            "oversubscription" => rack.oversubscription = entry.parse(units::ratio)?,
            "latency" => rack.latency = entry.parse(units::time)?,
            _ => entry.unknown("hosts, oversubscription, latency")?,
        }
    }
    Ok(())
}

fn read_device(section: &Entry, Network { device, .. }: &mut Network) -> Outcome {
    for entry in section.entries()? {
        match &*entry.key {
            "to_host" => device.to_host = entry.parse(units::rate)?,
            "to_device" => device.to_device = entry.parse(units::rate)?,
            "latency" => device.latency = entry.parse(units::time)?,
            _ => entry.unknown("to_host, to_device, latency")?,
        }
    }
    Ok(())
}

/// Returns the names of the racks, in the order of their numbers.
fn read_nodes(sections: &[Entry], network: &mut Network) -> Outcome<Vec<String>> {
    let (mut racks, mut has_racks) = (Vec::new(), None);
    let (mut names, mut addresses) = (FxHashSet::default(), FxHashSet::default());
    for section in sections {
        let (mut node, mut rack) = (Node::default(), None);
        for entry in section.entries()? {
            match &*entry.key {
                "name" => node.name = Some(entry.name()?),
                "address" => {
                    let address =
                        |text: &str| text.trim().parse().map_err(|_| "expected an IP address".into());
                    node.address = Some(entry.parse(address)?);
                }
                "rack" => rack = Some(entry.name()?),
                "bandwidth" => node.bandwidth = Some(entry.parse(units::rate)?),
                _ => entry.unknown("name, address, rack, bandwidth")?,
            }
        }
        let is_name_new = node.name.clone().map(|name| names.insert(name));
        match (is_name_new, node.address.map(|address| addresses.insert(address))) {
            (None, None) => return section.refuse("it needs a name or an address"),
            (_, Some(false)) => return section.refuse("an earlier node has the same address"),
            (Some(false), None) => {
                return section.refuse("an earlier node has the same name, so it needs an address");
            }
            _ => {}
        }
        if *has_racks.get_or_insert(rack.is_some()) != rack.is_some() {
            return section.refuse("either every node names its rack, or none does");
        }
        let rack = rack.unwrap_or_else(|| (network.nodes.len() / network.rack.hosts).to_string());
        node.rack = racks.iter().position(|known| *known == rack).unwrap_or(racks.len());
        racks.extend((node.rack == racks.len()).then_some(rack));
        network.nodes.push(node);
    }
    Ok(racks)
}

fn read_uplinks(sections: &[Entry], racks: &[String], network: &mut Network) -> Outcome {
    let mut given = vec![None; racks.len()];
    for section in sections {
        let (mut rack, mut bandwidth) = (None, None);
        for entry in section.entries()? {
            match &*entry.key {
                "rack" => {
                    let name = entry.name()?;
                    let Some(number) = racks.iter().position(|known| *known == name) else {
                        return entry.refuse(format!("no [[node]] is in rack \"{name}\""));
                    };
                    rack = Some(number);
                }
                "bandwidth" => bandwidth = Some(entry.parse(units::rate)?),
                _ => entry.unknown("rack, bandwidth")?,
            }
        }
        let Some((rack, bandwidth)) = rack.zip(bandwidth) else {
            return section.refuse("it needs a rack and a bandwidth");
        };
        if given[rack].replace(bandwidth).is_some() {
            return section.refuse("an earlier uplink has the same rack");
        }
    }
    let usual = |rack| network.usual_uplink(network.nodes.iter().filter(|node| node.rack == rack).count());
    network.uplinks =
        given.iter().enumerate().map(|(rack, rate)| rate.unwrap_or_else(|| usual(rack))).collect();
    Ok(())
}

fn read_link(section: &Entry, nodes: &[Node]) -> Outcome<(Ends, Link)> {
    let (mut link, mut ends) = (Link::default(), Vec::new());
    let number = |text: &str| whole(text).ok_or_else(|| NOT_A_PAIR.to_owned());
    for entry in section.entries()? {
        match &*entry.key {
            "ranks" => ends.push(entry.pair(Ends::Ranks, number)?),
            "hosts" if nodes.is_empty() => ends.push(entry.pair(Ends::Hosts, number)?),
            "hosts" => ends.push(entry.pair(Ends::Hosts, |text| find_node(text, nodes))?),
            "latency" => link.latency = Some(entry.parse(units::time)?),
            "jitter" => link.jitter = Some(entry.parse(units::time)?),
            "bandwidth" => link.bandwidth = Some(entry.parse(units::rate)?),
            _ => entry.unknown("ranks, hosts, latency, jitter, bandwidth")?,
        }
    }
    match ends[..] {
        [ends] => Ok((ends, link)),
        _ => section.refuse("it needs either ranks or hosts, such as hosts = [0, 1]"),
    }
}

/// The node that has this name or address, or else this place in the list.
fn find_node(text: &str, nodes: &[Node]) -> Result<usize, String> {
    let (name, address) = (Some(text.trim().to_lowercase()), text.trim().parse().ok());
    let mut found = (0..nodes.len())
        .filter(|&host| nodes[host].name == name || address.is_some() && nodes[host].address == address);
    match (found.next().or(whole(text).filter(|&host| host < nodes.len())), found.next()) {
        (Some(host), None) => Ok(host),
        (None, _) => Err(format!("there is no [[node]] \"{text}\"")),
        _ => Err(format!("several nodes are called \"{text}\"; give the address of one")),
    }
}

/// In the order of the file.
fn entries<'a>(table: &'a DeTable<'a>) -> Outcome<Vec<Entry<'a>>> {
    let entry = |(key, value): (&Spanned<toml::de::DeString>, _)| Entry {
        key: key.get_ref().to_lowercase().replace(['-', ' '], "_"),
        value,
        at: key.span().start,
    };
    let mut entries: Vec<Entry> = table.iter().map(entry).collect();
    entries.sort_by_key(|entry| entry.at);
    for (index, entry) in entries.iter().enumerate() {
        if !LISTS.contains(&&*entry.key) && entries[..index].iter().any(|earlier| earlier.key == entry.key) {
            return entry.refuse("it is given twice");
        }
    }
    Ok(entries)
}

impl<'a> Entry<'a> {
    fn entries(&self) -> Outcome<Vec<Entry<'a>>> {
        match self.value.get_ref() {
            DeValue::Table(table) => entries(table),
            _ => self.refuse(format!("expected a section, begun with [{}]", self.key)),
        }
    }

    /// The sections of a list. A single one may be written `[link]` for `[[link]]`.
    fn items(&self) -> Vec<Entry<'a>> {
        let item = |value, at| Entry { key: self.key.clone(), value, at };
        match self.value.get_ref() {
            DeValue::Array(values) => values.iter().map(|value| item(value, value.span().start)).collect(),
            _ => vec![item(self.value, self.at)],
        }
    }

    /// Letter case makes no difference to a name.
    fn name(&self) -> Outcome<String> {
        self.parse(|text| {
            Some(text.trim().to_lowercase()).filter(|it| !it.is_empty()).ok_or("it is empty".into())
        })
    }

    fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Outcome<T> {
        let Some(text) = scalar(self.value.get_ref()) else {
            return self.refuse("expected a number or a string");
        };
        parse(&text).or_else(|why| self.refuse(why))
    }

    fn count(&self) -> Outcome<usize> {
        let count = scalar(self.value.get_ref()).and_then(|text| whole(&text)).filter(|&count| count > 0);
        count.map_or_else(|| self.refuse("expected a whole number, 1 or more"), Ok)
    }

    fn pair(
        &self,
        ends: fn(usize, usize) -> Ends,
        end: impl Fn(&str) -> Result<usize, String>,
    ) -> Outcome<Ends> {
        let items = self.value.get_ref().as_array().into_iter().flatten();
        let items = items.map(|item| end(&scalar(item.get_ref()).ok_or(NOT_A_PAIR)?));
        match items.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[one, other]) if one != other => Ok(ends(one.min(other), one.max(other))),
            Ok(&[_, _]) => self.refuse("expected two different ends"),
            Ok(_) => self.refuse(NOT_A_PAIR),
            Err(why) => self.refuse(why),
        }
    }

    fn unknown(&self, known: &str) -> Outcome {
        Err((self.at, format!("unknown key \"{}\"; the keys here are {known}", self.key)))
    }

    fn refuse<T>(&self, why: impl AsRef<str>) -> Outcome<T> {
        Err((self.at, format!("{}: {}", self.key, why.as_ref())))
    }
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        _ => None,
    }
}

fn whole(text: &str) -> Option<usize> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
