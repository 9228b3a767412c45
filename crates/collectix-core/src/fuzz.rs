//! What the fuzz targets run. Each function takes any bytes, and panics only on a bug.

use crate::dump::Dump;
pub use crate::engine::fuzz::engine;

const RECORD: &[u8] = include_bytes!("../tests/golden/flight-record-v1.json");

/// Reads the input as a flight record, and then as edits to a good one.
pub fn flight_record(input: &[u8]) {
    let mut edited = RECORD.to_vec();
    for &[low, high, how, byte] in input.as_chunks().0.iter().take(8) {
        let at = usize::from(u16::from_le_bytes([low, high])) % edited.len();
        match how % 3 {
            0 => edited[at] = byte,
            1 => edited.insert(at, byte),
            _ => drop(edited.remove(at)),
        }
    }
    let wide: Vec<u8> = String::from_utf8_lossy(&edited).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [input, &edited, &wide] {
        match Dump::from_json(bytes) {
            Ok(dump) => assert_eq!(Dump::from_json(&dump.to_json()), Ok(dump)),
            Err(error) => assert!(!error.to_string().is_empty()),
        }
    }
}

#[cfg(test)]
mod tests {
    fn seeded(target: fn(&[u8]), runs: u64, longest: usize) {
        for seed in 0..runs {
            let mut rng = fastrand::Rng::with_seed(seed);
            let input: Vec<u8> = (0..rng.usize(..longest)).map(|_| rng.u8(..)).collect();
            assert!(std::panic::catch_unwind(|| target(&input)).is_ok(), "seed {seed} fails");
        }
    }

    #[test]
    fn engines_withstand_any_schedule_and_any_traffic() {
        seeded(super::engine, 2000, 1500);
    }

    #[test]
    fn any_flight_record_is_read_or_refused() {
        seeded(super::flight_record, 2000, 16);
    }
}
