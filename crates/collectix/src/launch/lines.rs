//! Cuts a stream of bytes into whole, prefixed lines.

/// A longer line is broken, which bounds the memory that a rank can tie up.
const LONGEST_LINE: usize = 1 << 20;

pub(super) struct Lines {
    prefix: String,
    unfinished: Vec<u8>,
}

impl Lines {
    pub(super) fn new(prefix: String) -> Self {
        Self { prefix, unfinished: Vec::new() }
    }

    /// Returns the lines that `bytes` completes.
    pub(super) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let text = piece.strip_suffix(b"\n");
            self.unfinished.extend_from_slice(text.unwrap_or(piece));
            while self.unfinished.len() > LONGEST_LINE {
                self.emit(character_start(&self.unfinished, LONGEST_LINE), &mut lines);
            }
            if text.is_some() {
                self.emit(self.unfinished.len(), &mut lines);
            }
        }
        lines
    }

    /// Returns the last line, if the stream ended in the middle of one.
    pub(super) fn finish(mut self) -> Vec<u8> {
        if self.unfinished.is_empty() { Vec::new() } else { self.push(b"\n") }
    }

    fn emit(&mut self, len: usize, lines: &mut Vec<u8>) {
        lines.extend_from_slice(self.prefix.as_bytes());
        lines.extend(self.unfinished.drain(..len));
        lines.push(b'\n');
    }
}

/// Steps back over UTF-8 continuation bytes, so that valid text stays valid when it is broken.
fn character_start(text: &[u8], at: usize) -> usize {
    (at - 3..=at).rfind(|&index| text[index] & 0xC0 != 0x80).unwrap_or(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relay(input: &[u8], read_size: usize) -> Vec<u8> {
        let mut lines = Lines::new("> ".into());
        let mut output: Vec<u8> = input.chunks(read_size).flat_map(|bytes| lines.push(bytes)).collect();
        output.extend(lines.finish());
        output
    }

    #[test]
    fn lines_do_not_depend_on_how_the_bytes_arrive() {
        for read_size in 1..16 {
            assert_eq!(relay(b"one\n\n\xff\r\nlast", read_size), b"> one\n> \n> \xff\r\n> last\n");
        }
    }

    #[test]
    fn an_endless_line_is_broken_between_characters() {
        let input = "€".repeat(LONGEST_LINE);
        let output = String::from_utf8(relay(input.as_bytes(), 8192)).unwrap();
        let pieces: Vec<_> = output.lines().map(|line| line.strip_prefix("> ").unwrap()).collect();
        assert!(pieces.iter().all(|piece| piece.len() <= LONGEST_LINE));
        assert!(pieces.concat() == input);
    }
}
