//! Makes text from files, file names and peers safe to print, and to put in an SVG file.

/// `text` with an escape such as `\u{1b}` in place of each character that a terminal would obey or XML forbids.
/// Line breaks and tabs stay.
pub fn printable(text: &str) -> String {
    let is_unsafe = |character: char| match character {
        '\n' | '\t' => false,
        // The first two ranges reorder the text around them.
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}' => true,
        other => other.is_control(),
    };
    let mut safe = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        if is_unsafe(character) { safe.extend(character.escape_default()) } else { safe.push(character) }
    }
    safe
}
