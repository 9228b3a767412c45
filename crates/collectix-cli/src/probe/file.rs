//! Writes a survey as a topology file.

use std::fmt::Write;

use super::survey::Survey;
use super::units::{rate, time};

/// A sender's time for a frame is not measured. It is taken to be a third of the latency, up to so many seconds.
const MOST_OVERHEAD: f64 = 5e-6;

pub fn text(survey: &Survey) -> String {
    let most_ranks = survey.hosts.iter().map(|host| host.ranks.len()).max().unwrap_or(1);
    let mut text = format!("# Written by `collectix probe`.\nversion = 2\nranks_per_host = {most_ranks}\n");
    let usual = survey.usual();
    for (section, link) in [("network", usual.as_ref().map(|usual| usual.link)), ("host", survey.within_host)]
    {
        let Some(link) = link else { continue };
        let overhead = MOST_OVERHEAD.min(link.latency / 3.0);
        _ = writeln!(text, "\n[{section}]\nbandwidth = \"{}\"", rate(link.rate));
        _ = writeln!(text, "latency = \"{}\"\njitter = 0", time(link.latency - overhead));
        _ = writeln!(text, "overhead = \"{}\"  # an assumed part of the measured latency", time(overhead));
    }
    if let Some(usual) = usual.as_ref().filter(|_| !survey.uplinks.is_empty()) {
        _ = writeln!(text, "\n[rack]\nlatency = \"{}\"", time(usual.rack_latency));
    }
    for (host, rack) in survey.racks.iter().enumerate() {
        let identity = &survey.hosts[host].identity;
        _ = writeln!(text, "\n[[node]]  # host {host}");
        if !identity.name.trim().is_empty() {
            _ = writeln!(text, "name = {}", quoted(&identity.name));
        }
        identity.addresses.iter().take(1).for_each(|address| _ = writeln!(text, "address = \"{address}\""));
        _ = writeln!(text, "rack = {rack}");
        if let Some(own) = usual.as_ref().and_then(|usual| usual.interfaces[host]) {
            _ = writeln!(text, "bandwidth = \"{}\"", rate(own));
        }
    }
    for (rack, &uplink) in survey.uplinks.iter().enumerate() {
        _ = writeln!(text, "\n[[uplink]]\nrack = {rack}\nbandwidth = \"{}\"", rate(uplink));
    }
    for link in survey.slow_links() {
        _ = writeln!(text, "\n[[link]]\nhosts = [{}, {}]", link.hosts.0, link.hosts.1);
        if link.is_narrow() {
            _ = writeln!(text, "bandwidth = \"{}\"", rate(link.found.rate));
        }
        if link.is_long() {
            _ = writeln!(text, "latency = \"{}\"", time(link.found.latency));
        }
    }
    text
}

/// A string of JSON is one of TOML too, but for one character.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
