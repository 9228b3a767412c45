//! The files that a command is asked to write.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// The path of a plot. Its name must not promise another format.
pub fn svg_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    match path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg")) {
        true => Ok(path),
        false => Err("a plot is an SVG file, so its name should end in .svg".to_owned()),
    }
}

/// Finds a bad path before the work is done, and changes no file.
pub fn check_writable(path: &Path) -> io::Result<()> {
    let checked = match File::create_new(path).map(drop) {
        Ok(()) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().append(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    };
    checked.map_err(|error| named(path, &error))
}

/// Writes a file. If that fails, an earlier file of that name stays as it was.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    let written = match fs::canonicalize(path) {
        Ok(earlier) if earlier.is_file() => {
            let mut draft = earlier.clone().into_os_string();
            draft.push(format!(".{}.new", std::process::id()));
            let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, earlier));
            written.inspect_err(|_| _ = fs::remove_file(&draft))
        }
        _ => fs::write(path, text),
    };
    written.map_err(|error| named(path, &error))
}

/// The error with the file's name in front.
pub fn named(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
