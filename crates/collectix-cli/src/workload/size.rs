//! Sizes as people type and read them.

const UNITS: [(&str, u32); 4] = [("G", 30), ("M", 20), ("K", 10), ("", 0)];

/// Reads `4096`, `4K`, `4 KiB` or `4kb`, all of which are 4096 bytes.
pub fn parse(text: &str) -> Result<usize, String> {
    let upper = text.trim().to_ascii_uppercase();
    let (digits, unit) = upper.split_at(upper.find(|c: char| !c.is_ascii_digit()).unwrap_or(upper.len()));
    let unit = unit.trim_start();
    let unit =
        unit.strip_suffix("IB").filter(|unit| !unit.is_empty()).or(unit.strip_suffix('B')).unwrap_or(unit);
    let shift = UNITS.iter().find(|(name, _)| *name == unit).map(|&(_, shift)| shift);
    let bytes =
        digits.parse::<usize>().ok().zip(shift).and_then(|(count, shift)| count.checked_mul(1 << shift));
    bytes.ok_or_else(|| "expected a whole number of bytes, such as 16, 1K or 64M".to_owned())
}

/// The largest unit that loses nothing.
pub fn show(bytes: usize) -> String {
    match UNITS.iter().find(|&&(_, shift)| bytes > 0 && bytes.trailing_zeros() >= shift) {
        Some((name, shift)) if *shift > 0 => format!("{} {name}iB", bytes >> shift),
        _ => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shown_reads_back() {
        for bytes in [0, 16, 1000, 1024, 3 << 20, (1 << 30) + 1024, 2 << 30] {
            assert_eq!(parse(&show(bytes)), Ok(bytes));
        }
        assert_eq!([" 4k", "4KB", "4 kib"].map(parse), [Ok(4096), Ok(4096), Ok(4096)]);
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "K", "-1", "1.5M", "4T", "4iB", "99999999999999999G"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
