//! Parses LSF's configuration files. A table in them is `Begin NAME`, a row of headings, the rows, and
//! `End NAME`.

use std::io;
use std::path::Path;

use kernel::files::ReadError;

use crate::text::lines::{self, Place};

/// The most files that we read for one configuration file, counting all that it includes.
const MAX_FILES: usize = 256;

/// The lines of a configuration file without comments, each with its place.
pub type Lines = Vec<(Place, String)>;

/// One `Begin NAME` ... `End NAME` block of a configuration file.
pub struct Section<'a> {
    /// The lines between `Begin` and `End`. In a table, the first of them holds the headings.
    pub body: &'a [(Place, String)],
    /// The `End` line. A fix adds a row by replacing this line with the row and the line itself.
    pub end: &'a (Place, String),
}

/// How much has been read so far for one configuration file. The limits on it end a loop of includes.
#[derive(Default)]
struct ReadTotals {
    files: usize,
    bytes: u64,
}

/// Reads a configuration file without its comments, with each `#INCLUDE "FILE"` replaced by the included file's lines.
/// Fails if any of the files is missing or unreadable, or if together they are too many or too large.
pub fn read(path: &Path) -> Result<Lines, ReadError> {
    let mut lines = Lines::new();
    read_into(path, &mut lines, &mut ReadTotals::default())?;
    Ok(lines)
}

/// Reads a file that a site need not have, as [`read`] does. It has no lines if it does not exist.
pub fn read_if_any(path: &Path) -> Result<Lines, ReadError> {
    if matches!(path.try_exists(), Ok(false)) { Ok(Lines::new()) } else { read(path) }
}

/// Adds the lines of the file at `path` to `all`, following its `#INCLUDE` lines, whose relative names start from this
/// file's folder. Each file is added to `totals`. Fails if those exceed the limits, or a file is missing or unreadable.
fn read_into(path: &Path, all: &mut Lines, totals: &mut ReadTotals) -> Result<(), ReadError> {
    let text = lines::text(path)?;
    totals.files += 1;
    totals.bytes += text.len() as u64;
    if totals.files > MAX_FILES || totals.bytes > lines::MAX_BYTES {
        let cause = io::Error::other(format!(
            "#INCLUDE goes past the limit of {MAX_FILES} files or {} MiB",
            lines::MAX_BYTES >> 20
        ));
        return Err(ReadError { path: path.to_owned(), cause });
    }
    // Take the `#` off each `#INCLUDE`, or the line would be dropped as a comment.
    let uncommented = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| included_file(rest).is_some()).unwrap_or(line));
    for (place, line) in lines::logical(path, &uncommented.collect::<Vec<_>>().join("\n")) {
        match included_file(&line) {
            Some(name) => read_into(&path.with_file_name("").join(name), all, totals)?,
            None => all.push((place, line)),
        }
    }
    Ok(())
}

/// Returns `FILE` if the line is `INCLUDE "FILE"`.
fn included_file(line: &str) -> Option<&str> {
    line.strip_prefix("INCLUDE")?.trim().strip_prefix('"')?.split('"').next()
}

/// Finds every `Begin NAME` ... `End NAME` section for `name`, ignoring case. A section without an end is
/// left out.
pub fn sections<'a>(mut lines: &'a [(Place, String)], name: &str) -> Vec<Section<'a>> {
    let is_boundary = |line: &str, word: &str| matches!(cells(line)[..], [first, second] if first.eq_ignore_ascii_case(word) && second.eq_ignore_ascii_case(name));
    let mut sections = Vec::new();
    while let Some(begin) = lines.iter().position(|(_, line)| is_boundary(line, "Begin")) {
        lines = &lines[begin + 1..];
        let Some(end) = lines.iter().position(|(_, line)| is_boundary(line, "End")) else { break };
        sections.push(Section { body: &lines[..end], end: &lines[end] });
        lines = &lines[end..];
    }
    sections
}

/// Finds the last `KEY = value` line for `key` in one of the `lsb.*` files, ignoring the key's case. Returns its place
/// and its value, which keeps its quotes, since it may be a shell command.
pub fn parameter<'a>(lines: &'a [(Place, String)], key: &str) -> Option<(&'a Place, &'a str)> {
    lines.iter().rev().find_map(|(place, line)| {
        let (name, value) = line.split_once('=')?;
        name.trim().eq_ignore_ascii_case(key).then(|| (place, value.trim()))
    })
}

/// Splits a table's row into cells at white space. White space inside brackets or parentheses does not end a
/// cell.
pub fn cells(line: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let cells = line.split(|c: char| {
        depth = if "([".contains(c) { depth + 1 } else { depth.saturating_sub(")]".contains(c).into()) };
        depth == 0 && c.is_whitespace()
    });
    cells.filter(|cell| !cell.is_empty()).collect()
}

impl<'a> Section<'a> {
    /// Returns the table's column headings, in upper case. An empty section has none.
    pub fn headings(&self) -> Vec<String> {
        self.body
            .first()
            .map(|(_, line)| cells(line).into_iter().map(str::to_ascii_uppercase).collect())
            .unwrap_or_default()
    }

    /// Returns the place and the cells of each row below the headings.
    pub fn rows(&self) -> impl Iterator<Item = (&'a Place, Vec<&'a str>)> {
        self.body.iter().skip(1).map(|(place, line)| (place, cells(line)))
    }

    /// Returns the cell of `row` under `heading`, which must be in upper case. It is `None` if the table has no such
    /// column, or the row is too short.
    pub fn cell(&self, row: &[&'a str], heading: &str) -> Option<&'a str> {
        row.get(self.headings().iter().position(|own| own == heading)?).copied()
    }

    /// Returns the cells under `heading`, which must be in upper case, from the top down.
    pub fn column(&self, heading: &str) -> impl Iterator<Item = &'a str> {
        self.rows().filter_map(move |(_, row)| self.cell(&row, heading))
    }

    /// Finds the first row whose cell under `heading` is exactly `name`, and returns its place and its cells.
    pub fn row(&self, heading: &str, name: &str) -> Option<(&'a Place, Vec<&'a str>)> {
        self.rows().find(|(_, row)| self.cell(row, heading) == Some(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_read_as_sites_write_it() {
        let folder = tempfile::tempdir().unwrap();
        let main = "\u{feff}# Begin Resource\r\nBEGIN  resource\r\nType\tResourceName DESCRIPTION # keys\r\n#INCLUDE \"rows\"\r\nend Resource\r\n";
        std::fs::write(folder.path().join("main"), main).unwrap();
        std::fs::write(folder.path().join("rows"), "\nNumeric gres_t4 \\\n (a (small) GPU)\n").unwrap();
        let lines = read(&folder.path().join("main")).unwrap();
        let (place, cells) = sections(&lines, "Resource")[0].row("RESOURCENAME", "gres_t4").unwrap();
        assert_eq!(
            (place.line, place.last_line, cells),
            (2, 3, vec!["Numeric", "gres_t4", "(a (small) GPU)"])
        );

        std::fs::write(folder.path().join("rows"), "#INCLUDE \"rows\"").unwrap();
        assert!(read(&folder.path().join("main")).unwrap_err().to_string().contains("limit"));
    }
}
