//! The lines of a configuration file, each with its place.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::os::tree::{self, ReadError};

pub const MAX_BYTES: u64 = 64 << 20;
pub const ONLY_CARRIAGE_RETURNS: &str = "its lines end in carriage returns, with no line feed";

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: usize,
    /// It differs if the line is continued.
    pub last_line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// A comment may hold any bytes.
pub fn text(path: &Path) -> Result<String, ReadError> {
    let failure = |cause| ReadError { path: path.to_owned(), cause };
    let bytes = tree::read_bytes(path, MAX_BYTES).map_err(failure)?;
    if bytes.contains(&0) {
        return Err(failure(std::io::Error::other("it has NUL bytes; is it saved as UTF-16?")));
    }
    if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
        return Err(failure(std::io::Error::other(ONLY_CARRIAGE_RETURNS)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn read(path: &Path) -> Result<Vec<(Place, String)>, ReadError> {
    Ok(logical(path, &text(path)?))
}

/// Without comments and blank lines, and joined where they end in a backslash.
pub fn logical(path: &Path, text: &str) -> Vec<(Place, String)> {
    let file = Arc::from(path);
    let mut lines: Vec<(Place, String)> = Vec::new();
    let mut is_continued = false;
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let comment = line.match_indices('#').map(|(at, _)| at).find(|&at| !line[..at].ends_with('\\'));
        let content = line[..comment.unwrap_or(line.len())].trim_end().replace("\\#", "#");
        let part = content.strip_suffix('\\').unwrap_or(&content);
        match lines.last_mut().filter(|_| is_continued) {
            Some((place, start)) => {
                place.last_line = number;
                start.push_str(part);
            }
            None if content.is_empty() => {}
            None => lines
                .push((Place { file: Arc::clone(&file), line: number, last_line: number }, part.to_owned())),
        }
        is_continued = part.len() < content.len();
    }
    let trimmed = lines.into_iter().map(|(place, line)| (place, line.trim().to_owned()));
    trimmed.filter(|(_, line)| !line.is_empty()).collect()
}

/// The last `NAME=value` among `lines`, as pbs.conf and lsf.conf have them.
pub fn setting<'a>(lines: &'a [(Place, String)], name: &str) -> Option<(&'a Place, &'a str)> {
    lines.iter().rev().find_map(|(place, line)| {
        let (key, value) = line.split_once('=')?;
        (key.trim() == name).then(|| (place, value.trim().trim_matches(['"', '\''])))
    })
}
