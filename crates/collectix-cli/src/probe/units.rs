//! Rates and times to three digits, as people and the topology file read them.

/// Takes bytes a second.
pub fn rate(bytes: f64) -> String {
    scaled(8.0 * bytes, &[(1e9, "Gbit/s"), (1e6, "Mbit/s"), (1e3, "kbit/s")])
}

pub fn time(seconds: f64) -> String {
    scaled(seconds, &[(1e-3, "ms"), (1e-6, "us")])
}

/// Takes the units from the largest down.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let (scale, unit) = units.iter().find(|(scale, _)| value >= *scale).unwrap_or(&units[units.len() - 1]);
    format!("{} {unit}", digits(value / scale))
}

pub fn digits(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 99.95) + usize::from(value < 9.995))
}
