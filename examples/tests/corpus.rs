//! Any file is either learned from or refused with a reason.

use std::fs;
use std::path::Path;

use collectix_examples::corpus::{CONTEXT, Corpus, Error};

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Corpus, Error> {
    let path = Path::new(SCRATCH).join(name);
    fs::write(&path, bytes).unwrap();
    Corpus::read(&path)
}

#[test]
fn a_byte_order_mark_and_line_endings_make_no_difference() {
    let corpus = read("windows.txt", "\u{feff}naïve café\r\n灯台\r\n").unwrap();
    assert_eq!(corpus.decode(corpus.tokens()), "naïve café\n灯台\n");
}

#[test]
fn the_shortest_text_has_one_example() {
    let corpus = Corpus::new(&("é".repeat(CONTEXT) + "!")).unwrap();
    let example = corpus.example(0);
    assert_eq!((corpus.example_count(), example.context, example.next), (1, [1; CONTEXT], 0));
}

#[test]
fn a_bad_file_is_refused_with_its_reason() {
    assert!(matches!(read("empty.txt", ""), Err(Error::TooShort(0))));
    assert!(matches!(read("tiny.txt", "é".repeat(CONTEXT)), Err(Error::TooShort(CONTEXT))));
    assert!(matches!(read("latin-1.txt", b"caf\xe9 au lait, twice"), Err(Error::NotUtf8(3))));
    assert!(matches!(Corpus::read(&Path::new(SCRATCH).join("missing.txt")), Err(Error::Io(_))));
    assert!(matches!(Corpus::read(Path::new(SCRATCH)), Err(Error::NotAFile)));
}
