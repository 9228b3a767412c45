//! Quantities as people write them. Letter case never changes what one means, so a unit that only its
//! case would decide is refused.

use super::{Nanos, Rate};

/// Such as `15us` or `1.5 ms`.
pub fn time(text: &str) -> Result<Nanos, String> {
    let (number, unit) = split(text)?;
    let scale = match &*unit.to_lowercase() {
        "" if number == 0.0 => 0.0,
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1.0,
        "us" | "µs" | "μs" | "usec" | "µsec" | "μsec" | "microsecond" | "microseconds" => 1e3,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e6,
        "s" | "sec" | "second" | "seconds" => 1e9,
        _ => return Err(unknown(&unit, "ns, us, ms or s")),
    };
    Ok((number * scale).round() as Nanos)
}

/// Such as `100Gbps`, `100 Gbit/s`, `25 GByte/s` or `2 GiB/s`.
pub fn rate(text: &str) -> Result<Rate, String> {
    const CHOICES: &str = "Gbit/s for bits, or GByte/s or GiB/s for bytes";
    let (number, unit) = split(text)?;
    let lower = unit.to_lowercase();
    let (scale, rest) = prefix(&lower);
    let is_binary = lower.len() - rest.len() == 2;
    // `GBps` is how some write bytes, and `Gib/s` how some write bits.
    let is_contrary = unit.ends_with("Bps") || (unit.ends_with("ib/s") && unit != lower);
    let bytes = match rest {
        _ if is_contrary => None,
        "bps" | "bit" | "bit/s" | "bits/s" | "bit/sec" | "bits/sec" => Some(1.0 / 8.0),
        "byte/s" | "bytes/s" | "byte/sec" | "bytes/sec" => Some(1.0),
        "b/s" | "b/sec" => is_binary.then_some(1.0),
        "b" => None,
        _ => return Err(unknown(&unit, CHOICES)),
    };
    match bytes.map(|bytes| (number * scale * bytes).round()) {
        None => Err(format!("\"{unit}\" could mean bits or bytes; write {CHOICES}")),
        Some(..1.0) => Err("a rate must be at least a byte a second".to_owned()),
        Some(rate) => Ok(Rate(rate)),
    }
}

/// Such as `65536` or `4 MiB`.
pub fn bytes(text: &str) -> Result<usize, String> {
    const CHOICES: &str = "bytes, KiB, MiB or GiB";
    let (number, unit) = split(text)?;
    match &*unit.to_lowercase() {
        "" | "b" | "byte" | "bytes" => Ok(number as usize),
        binary @ ("kib" | "mib" | "gib") => Ok((number * prefix(binary).0) as usize),
        "k" | "m" | "g" | "kb" | "mb" | "gb" => {
            Err(format!("\"{unit}\" could count in 1000s or 1024s; write {CHOICES}"))
        }
        _ => Err(unknown(&unit, CHOICES)),
    }
}

/// Such as `3` or `3:2`.
pub fn ratio(text: &str) -> Result<f64, String> {
    let (over, under) = text.split_once(':').unwrap_or((text, "1"));
    let ratio = over.trim().parse::<f64>().ok().zip(under.trim().parse::<f64>().ok()).map(|(a, b)| a / b);
    ratio
        .filter(|ratio| (1.0..=1e6).contains(ratio))
        .ok_or_else(|| "expected 1 or more, such as 2 or \"3:1\"".into())
}

/// The number, and the unit without its spaces.
fn split(text: &str) -> Result<(f64, String), String> {
    let text = text.trim();
    let mut ends = text.char_indices().map(|(at, _)| at).chain([text.len()]).rev();
    let (number, unit) = ends
        .find_map(|end| Some((text[..end].parse::<f64>().ok()?, &text[end..])))
        .filter(|(number, _)| number.is_finite() && *number >= 0.0)
        .ok_or("expected a number of zero or more, and its unit")?;
    if unit.trim_start().starts_with(|next: char| matches!(next, ',' | '.' | '\'' | '_' | '0'..='9')) {
        return Err("write the number with a decimal point and no separators, as in 1250.5".to_owned());
    }
    Ok((number, unit.split_whitespace().collect()))
}

/// The value of a lower-case unit's prefix, and the rest of it.
fn prefix(unit: &str) -> (f64, &str) {
    let Some(power) = unit.chars().next().and_then(|first| "kmgt".find(first)) else { return (1.0, unit) };
    let (base, rest) = unit[1..].strip_prefix('i').map_or((1000_u64, &unit[1..]), |rest| (1024, rest));
    (base.pow(power as u32 + 1) as f64, rest)
}

fn unknown(unit: &str, choices: &str) -> String {
    match unit {
        "" => format!("it needs a unit: {choices}"),
        _ => format!("\"{unit}\" is no unit here; write {choices}"),
    }
}
