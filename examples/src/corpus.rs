//! The text to learn from, and the examples in it.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

/// How many characters the model sees when it predicts the next.
pub const CONTEXT: usize = 12;

/// A character's place in the alphabet.
pub type Token = u32;

/// Some characters of the text, and the one that follows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Example {
    /// What the model sees.
    pub context: [Token; CONTEXT],
    /// What it should predict.
    pub next: Token,
}

/// Why a text cannot be learned from.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Every rank reads the text for itself, so a pipe will not do.
    #[error("not a regular file")]
    NotAFile,
    /// The bytes from this offset on are not UTF-8.
    #[error("not UTF-8 text: invalid byte at offset {0}")]
    NotUtf8(usize),
    /// This many characters do not make one example.
    #[error("too short: training needs at least {least} characters, and it has {0}", least = CONTEXT + 1)]
    TooShort(usize),
}

/// A text as tokens. It holds at least one [`Example`].
#[derive(Debug)]
pub struct Corpus {
    alphabet: Vec<char>,
    tokens: Vec<Token>,
}

impl Corpus {
    /// A short story, compiled into the program.
    pub fn built_in() -> Self {
        Self::new(include_str!("../story.txt")).expect("the story is long enough")
    }

    /// Reads a UTF-8 file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if !fs::metadata(path)?.is_file() {
            return Err(Error::NotAFile);
        }
        let bytes = fs::read(path)?;
        Self::new(str::from_utf8(&bytes).map_err(|error| Error::NotUtf8(error.valid_up_to()))?)
    }

    /// Ignores a byte-order mark and the style of line endings, which are not part of the text.
    pub fn new(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut alphabet = BTreeSet::new();
        alphabet.extend(text.chars());
        let alphabet = Vec::from_iter(alphabet);
        let token = |char| alphabet.partition_point(|&other| other < char) as Token;
        let tokens: Vec<_> = text.chars().map(token).collect();
        if tokens.len() <= CONTEXT {
            return Err(Error::TooShort(tokens.len()));
        }
        Ok(Self { alphabet, tokens })
    }

    /// The distinct characters, in order.
    pub fn alphabet(&self) -> &[char] {
        &self.alphabet
    }

    /// The whole text.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// The characters that `tokens` stand for.
    pub fn decode(&self, tokens: &[Token]) -> String {
        tokens.iter().map(|&token| self.alphabet[token as usize]).collect()
    }

    /// How many examples the text has.
    pub fn example_count(&self) -> usize {
        self.tokens.len() - CONTEXT
    }

    /// The example whose context begins at the character `start`.
    pub fn example(&self, start: usize) -> Example {
        let (context, rest) = self.tokens[start..].split_first_chunk().expect("a context fits after `start`");
        Example { context: *context, next: rest[0] }
    }
}
