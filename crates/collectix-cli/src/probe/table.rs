//! Prints a survey.

use std::fmt::Write;

use super::survey::{Matrix, SLOW, SlowLink, Survey};
use super::units::{digits, rate, time};

/// With more hosts, a row of figures would not fit a terminal.
const MOST_COLUMNS: usize = 16;

pub fn text(survey: &Survey) -> String {
    let (hosts, ranks) =
        (survey.hosts.len(), survey.hosts.iter().map(|host| host.ranks.len()).sum::<usize>());
    let mut text = format!("ranks: {ranks}, and every pair connects\nhosts: {hosts}\n");
    if let Some(link) = survey.within_host {
        _ = writeln!(text, "within a host: {}, {}", rate(link.rate), time(link.latency));
    }
    let Some(usual) = survey.usual() else { return text };
    _ = writeln!(text, "between hosts: {}, {}", rate(usual.link.rate), time(usual.link.latency));
    if hosts <= MOST_COLUMNS {
        let (scale, unit) = if usual.link.rate >= 1.25e9 { (8e-9, "Gbit/s") } else { (8e-6, "Mbit/s") };
        _ = writeln!(text, "\nbandwidth in {unit}, from row to column; * is slow");
        text += &grid(survey, &survey.rates, scale, |rate| rate < SLOW * usual.link.rate);
        text += "\nlatency in us\n";
        text += &grid(survey, &survey.latencies, 1e6, |_| false);
    }
    let findings = findings(survey);
    text += if findings.is_empty() { "\nno slow link was found\n" } else { "\n" };
    findings.iter().for_each(|finding| _ = writeln!(text, "{finding}"));
    text
}

fn grid(survey: &Survey, figures: &Matrix, scale: f64, is_slow: impl Fn(f64) -> bool) -> String {
    let hosts = survey.by_rack();
    let width = hosts.iter().map(|&host| survey.label(host).chars().count()).max().unwrap_or(0);
    let mut text = format!("rack host {:width$}", "");
    hosts.iter().for_each(|host| _ = write!(text, " {host:>6} "));
    for &from in &hosts {
        text.truncate(text.trim_end().len());
        _ = write!(text, "\n{:>4} {from:>4} {:width$}", survey.racks[from], survey.label(from));
        for &to in &hosts {
            let figure = figures[(from, to)];
            let (cell, is_slow) =
                if from == to { ("-".into(), false) } else { (digits(figure * scale), is_slow(figure)) };
            _ = write!(text, " {cell:>6}{}", if is_slow { '*' } else { ' ' });
        }
    }
    text.trim_end().to_owned() + "\n"
}

/// A line for each uplink, slow interface, slow link, and link that is twice as slow one way.
pub fn findings(survey: &Survey) -> Vec<String> {
    let (Some(usual), mut lines) = (survey.usual(), Vec::new()) else { return Vec::new() };
    for (rack, &uplink) in survey.uplinks.iter().enumerate() {
        let members = (0..survey.hosts.len()).filter(|&host| survey.racks[host] == rack);
        let members = Vec::from_iter(members.map(|host| survey.label(host))).join(", ");
        lines.push(format!("shared uplink: {} for rack {rack} ({members})", rate(uplink)));
    }
    for (host, own) in usual.interfaces.iter().enumerate() {
        if let Some(own) = own.filter(|&own| own < usual.link.rate) {
            lines.push(format!(
                "slow host: {} has {}, not {}",
                survey.label(host),
                rate(own),
                rate(usual.link.rate)
            ));
        }
    }
    for link @ SlowLink { hosts: (one, other), found, expected } in &survey.slow_links() {
        let narrow = link.is_narrow().then(|| format!("{}, not {}", rate(found.rate), rate(expected.rate)));
        let long = link.is_long().then(|| format!("{}, not {}", time(found.latency), time(expected.latency)));
        let how = Vec::from_iter(narrow.into_iter().chain(long)).join("; ");
        lines.push(format!("slow link: {} and {} have {how}", survey.label(*one), survey.label(*other)));
    }
    for (from, to) in survey.rates.flows() {
        let (there, back) = (survey.rates[(from, to)], survey.rates[(to, from)]);
        if there < back / 2.0 {
            let (from, to) = (survey.label(from), survey.label(to));
            lines.push(format!("slow direction: {from} sends {to} {}, and gets {}", rate(there), rate(back)));
        }
    }
    lines
}
