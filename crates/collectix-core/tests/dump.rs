//! The flight record's file format.

use collectix_core::dump::{CallRecord, CallState, Dump, DumpError, FaultRecord, GroupRecord, PeerRecord};

/// Never edit this file: it stands for the dumps that users already have.
const V1: &str = include_str!("golden/flight-record-v1.json");

fn sample() -> Dump {
    let done = CallRecord {
        group: "0".into(),
        seq: Some(41),
        call: "all_reduce(sum, 1000 × f32)".into(),
        algorithm: Some("ring".into()),
        peer: None,
        origin: "src/train.rs:88".into(),
        made_ns: 10,
        ended_ns: Some(20),
        state: CallState::Done,
        waiting_for: vec![],
    };
    let failed = CallRecord {
        seq: Some(42),
        made_ns: 30,
        ended_ns: Some(40),
        state: CallState::Failed,
        waiting_for: vec![0, 2],
        ..done.clone()
    };
    let pending = CallRecord {
        group: "9c".into(),
        seq: None,
        call: "recv(8 × u8, tag 0)".into(),
        algorithm: None,
        peer: Some(3),
        origin: "src/train.rs:95".into(),
        made_ns: 50,
        ended_ns: None,
        state: CallState::Pending,
        waiting_for: vec![3],
    };
    let fault = Some(FaultRecord { message: "rank 2 died".into(), ranks: vec![2] });
    let departure = Some("died".into());
    Dump {
        job: "7f3a".into(),
        rank: 1,
        world_size: 4,
        written_ns: 1_790_000_000_900_000_001,
        groups: vec![
            GroupRecord { id: "0".into(), name: "world".into(), members: None, calls_made: 42, fault },
            GroupRecord { id: "9c".into(), name: "pair".into(), members: Some(vec![1, 3]), ..<_>::default() },
        ],
        calls: vec![done, failed, pending],
        peers: vec![PeerRecord {
            rank: 2,
            bytes_sent: 4000,
            bytes_received: 3000,
            waited_ns: 7,
            departure,
            link: None,
        }],
    }
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn version_1_still_opens() {
    assert_eq!(Dump::from_json(V1.as_bytes()), Ok(sample()));
}

#[test]
fn what_is_written_opens_with_its_format_and_reads_back() {
    let json = sample().to_json();
    assert!(json.starts_with(br#"{"format":"collectix-flight-record","version":"#));
    assert_eq!(Dump::from_json(&json), Ok(sample()));
}

#[test]
fn a_file_saved_again_by_other_tools_reads_the_same() {
    let sorted_and_pretty = format!("{:#}", V1.parse::<serde_json::Value>().unwrap());
    let text = sorted_and_pretty.replace('{', r#"{"note": [1, {}],"#).replace('\n', "\r\n");
    for text in [format!("\u{feff}{text}"), text] {
        for bytes in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), text.into_bytes()] {
            assert_eq!(Dump::from_json(&bytes), Ok(sample()));
        }
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    for bytes in [V1.trim_end().as_bytes(), &utf16(V1.trim_end(), u16::to_le_bytes)] {
        for len in 0..bytes.len() {
            assert_eq!(Dump::from_json(&bytes[..len]), Err(DumpError::Truncated), "{len} bytes");
        }
    }
}

#[test]
fn other_kinds_and_versions_are_told_apart() {
    let others: [&[u8]; 5] = [b"{}", b"[]", b"a,b", b"\x89PNG", br#"{"format":"x","version":9}"#];
    for other in others {
        assert_eq!(Dump::from_json(other), Err(DumpError::Foreign));
    }
    let newer = br#"{"format":"collectix-flight-record","version":2,"rank":"of another shape"}"#;
    assert_eq!(Dump::from_json(newer), Err(DumpError::Newer(2)));
}

#[test]
fn damage_is_named() {
    let error = |bytes: &[u8]| Dump::from_json(bytes).unwrap_err().to_string();
    assert!(error(V1.replace("world_size", "size").as_bytes()).contains("missing field `world_size`"));
    let latin1: Vec<u8> = V1.chars().map(|char| char as u8).collect();
    assert!(error(&latin1).contains("neither UTF-8 nor UTF-16"));
}
