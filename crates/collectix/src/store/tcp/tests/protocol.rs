use crate::store::tcp::protocol::{
    Error, MAX_KEY_BYTES, MAX_KEYS, MAX_MESSAGE_BYTES, MAX_VALUE_BYTES, Query, encode_values,
};

#[test]
fn every_query_has_its_known_bytes_and_is_incomplete_without_the_last() {
    let (key, value): (&[u8], &[u8]) = (b"k", b"vw");
    let [k, v, one]: [&[u8]; 3] = [b"\x01\0\0\0\0\0\0\0k", b"\x02\0\0\0\0\0\0\0vw", b"\x01\0\0\0\0\0\0\0"];
    let cases: [(Query, &[&[u8]]); 18] = [
        (Query::Set { key, value }, &[&[1], k, v]),
        (Query::CompareSet { key, expected: value, desired: key }, &[&[2], k, v, k]),
        (Query::Get { key }, &[&[3], k]),
        (Query::Add { key, delta: 1 }, &[&[4], k, one]),
        (Query::Check { keys: vec![key] }, &[&[5], one, k]),
        (Query::Wait { keys: vec![key] }, &[&[6], one, k]),
        (Query::CountKeys, &[&[7]]),
        (Query::Delete { key }, &[&[8], k]),
        (Query::Append { key, value }, &[&[9], k, v]),
        (Query::MultiGet { keys: vec![key] }, &[&[10], one, k]),
        (Query::MultiSet { entries: vec![(key, value)] }, &[&[11], one, k, v]),
        (Query::CancelWait, &[&[12]]),
        (Query::Ping { nonce: 0x0403_0201 }, &[&[13, 1, 2, 3, 4]]),
        (Query::QueuePush { key, value }, &[&[14], k, v]),
        (Query::QueuePop { key }, &[&[15], k]),
        (Query::QueueLen { key }, &[&[16], k]),
        (Query::ListKeys, &[&[17]]),
        (Query::Barrier { key, size: 1 }, &[&[18], k, one]),
    ];
    for (query, fields) in cases {
        let bytes = fields.concat();
        assert_eq!(query.encode().unwrap(), bytes);
        for cut in 0..bytes.len() {
            assert_eq!(Query::decode(&bytes[..cut]), Err(Error::Incomplete), "{query:?} cut at {cut}");
        }
        assert_eq!(Query::decode(&[&bytes[..], b"next"].concat()), Ok((query, bytes.len())));
    }
}

#[test]
fn a_length_over_its_limit_is_refused_before_its_bytes_arrive() {
    let set_of_empty_key = [1, 0, 0, 0, 0, 0, 0, 0, 0];
    for (start, limit) in [(&[3][..], MAX_KEY_BYTES), (&set_of_empty_key, MAX_VALUE_BYTES), (&[6], MAX_KEYS)]
    {
        let claim = |count: u64| Query::decode(&[start, &count.to_le_bytes()].concat()).unwrap_err();
        assert_eq!(claim(limit as u64), Error::Incomplete);
        assert!(matches!(claim(limit as u64 + 1), Error::TooLarge { .. }));
        assert!(matches!(claim(u64::MAX), Error::TooLarge { .. }));
    }
}

#[test]
fn fields_within_their_limits_cannot_add_up_to_a_boundless_message() {
    let value = vec![0; MAX_VALUE_BYTES];
    let entries = vec![(&b"k"[..], &value[..]); MAX_MESSAGE_BYTES / MAX_VALUE_BYTES];
    assert!(Query::MultiSet { entries }.encode().is_err());
    assert!(encode_values(std::iter::repeat(&value[..])).is_err());
}
