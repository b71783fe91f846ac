//! Reads a configuration file as lines, each with its file name and line number.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use kernel::files::{self, ReadError};

/// The size of the largest configuration file that we read.
pub const MAX_BYTES: u64 = 64 << 20;
/// The error message for a file with old Mac line endings, which would otherwise be read as one long line.
pub const ONLY_CARRIAGE_RETURNS: &str = "its lines end in carriage returns, with no line feed";

/// The position of a line in a file. It prints as `FILE:LINE`, and lines count from 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: usize,
    /// The number of the line's last part. It is greater than `line` if backslashes continue the line.
    pub last_line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// Reads a whole configuration file as text. Bytes that are not UTF-8 are replaced, because a comment may hold any. It
/// is an error if the file is missing, unreadable or larger than [`MAX_BYTES`], has NUL bytes, or has only carriage
/// returns for line endings.
pub fn text(path: &Path) -> Result<String, ReadError> {
    let failure = |cause| ReadError { path: path.to_owned(), cause };
    let bytes = files::read_bytes(path, MAX_BYTES).map_err(failure)?;
    if bytes.contains(&0) {
        return Err(failure(std::io::Error::other("it has NUL bytes; is it saved as UTF-16?")));
    }
    if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
        return Err(failure(std::io::Error::other(ONLY_CARRIAGE_RETURNS)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Reads a configuration file and splits it into lines as [`logical`] does. Fails where [`text`] does, which includes a
/// missing file.
pub fn read(path: &Path) -> Result<Vec<(Place, String)>, ReadError> {
    Ok(logical(path, &text(path)?))
}

/// Splits `text`, the contents of the file `path`, into trimmed lines, each with its place. Comments and blank lines
/// are dropped, and a line that ends in a backslash is joined to the next one. A `#` starts a comment anywhere, even
/// inside quotes, and `\#` stands for a plain `#`.
pub fn logical(path: &Path, text: &str) -> Vec<(Place, String)> {
    let file = Arc::from(path);
    let mut lines: Vec<(Place, String)> = Vec::new();
    let mut is_continued = false;
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let comment_start = line.match_indices('#').map(|(at, _)| at).find(|&at| !line[..at].ends_with('\\'));
        let content = line[..comment_start.unwrap_or(line.len())].trim_end().replace("\\#", "#");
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

/// Finds the last `NAME=value` line for `name`, as in pbs.conf and lsf.conf; case matters. Returns its place, and its
/// value without the white space and quotes at either end.
pub fn setting<'a>(lines: &'a [(Place, String)], name: &str) -> Option<(&'a Place, &'a str)> {
    lines.iter().rev().find_map(|(place, line)| {
        let (key, value) = line.split_once('=')?;
        (key.trim() == name).then(|| (place, value.trim().trim_matches(['"', '\''])))
    })
}
