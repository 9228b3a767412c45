#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| collectix_core::fuzz::flight_record(input));
