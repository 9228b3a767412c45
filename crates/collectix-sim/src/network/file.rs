//! The topology file. Every later release must open version 1.

use std::ops::RangeInclusive;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Ends, Link, Network, Tier, units};
use crate::Error;

const VERSION: usize = 1;
const BUFFER_BYTES: RangeInclusive<usize> = 1 << 10..=1 << 30;

/// What is wrong, and at which byte of the text.
type Outcome<T = ()> = Result<T, (usize, String)>;

/// A key and its value. The key is in lower case, with underscores between its words.
struct Entry<'a> {
    key: String,
    value: &'a Spanned<DeValue<'a>>,
    at: usize,
}

pub fn parse(text: &str) -> Result<Network, Error> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let table = DeTable::parse(&text)
        .map_err(|error| (error.span().map_or(0, |span| span.start), error.message().to_owned()));
    table.and_then(|table| read(table.get_ref())).map_err(|(at, why)| {
        let number = text.bytes().take(at).filter(|&byte| byte == b'\n').count();
        let line: String = text.lines().nth(number).unwrap_or_default().trim().chars().take(80).collect();
        Error::settings(format!("line {}: {why}\n  {line}", number + 1))
    })
}

fn read(table: &DeTable) -> Outcome<Network> {
    let entries = entries(table)?;
    let find = |key| entries.iter().find(|entry| entry.key == key);
    // First, because a later version may have changed all the rest.
    if let Some(entry) = find("version")
        && let newer @ 2.. = entry.count()?
    {
        return entry.refuse(format!("this release reads up to {VERSION}, not {newer}: upgrade collectix"));
    }
    let mut network = match find("preset") {
        Some(entry) => entry.parse(|name| Network::preset(name).map_err(|error| error.to_string()))?,
        None => Network::default(),
    };
    for entry in &entries {
        match &*entry.key {
            "version" | "preset" => {}
            "ranks_per_host" => network.ranks_per_host = entry.count()?,
            "host" => read_tier(entry, &mut network.host)?,
            "network" => read_tier(entry, &mut network.network)?,
            "rack" => read_rack(entry, &mut network)?,
            "device" => read_device(entry, &mut network)?,
            "link" => match entry.value.get_ref() {
                DeValue::Array(links) => links.iter().try_for_each(|value| {
                    read_link(&Entry { key: entry.key.clone(), value, at: value.span().start }, &mut network)
                })?,
                _ => read_link(entry, &mut network)?,
            },
            _ => entry
                .unknown("version, preset, ranks_per_host, [host], [network], [rack], [device], [[link]]")?,
        }
    }
    Ok(network)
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
            _ => entry.unknown("latency, jitter, bandwidth, overhead, connect, buffer")?,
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

fn read_link(section: &Entry, network: &mut Network) -> Outcome {
    let (mut link, mut ends) = (Link::default(), Vec::new());
    for entry in section.entries()? {
        match &*entry.key {
            "ranks" => ends.push(entry.pair(Ends::Ranks)?),
            "hosts" => ends.push(entry.pair(Ends::Hosts)?),
            "latency" => link.latency = Some(entry.parse(units::time)?),
            "jitter" => link.jitter = Some(entry.parse(units::time)?),
            "bandwidth" => link.bandwidth = Some(entry.parse(units::rate)?),
            _ => entry.unknown("ranks, hosts, latency, jitter, bandwidth")?,
        }
    }
    let [ends] = ends[..] else {
        return section.refuse("it needs either ranks or hosts, such as hosts = [0, 1]");
    };
    if network.link_index.insert(ends, network.links.len()).is_some() {
        return section.refuse("an earlier link has the same ends");
    }
    network.links.push(link);
    Ok(())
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
        if entry.key != "link" && entries[..index].iter().any(|earlier| earlier.key == entry.key) {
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

    fn pair(&self, ends: fn(usize, usize) -> Ends) -> Outcome<Ends> {
        let items = self.value.get_ref().as_array().into_iter().flatten();
        match items.map(|item| whole(&scalar(item.get_ref())?)).collect::<Vec<_>>()[..] {
            [Some(one), Some(other)] if one != other => Ok(ends(one.min(other), one.max(other))),
            _ => self.refuse("expected two different numbers, such as [0, 1]"),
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
