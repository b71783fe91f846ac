//! LSF's tables: `Begin NAME`, a row of headings, rows, and `End NAME`.

use std::io;
use std::path::Path;

use crate::os::tree::ReadError;
use crate::text::lines::{self, Place};

const MAX_FILES: usize = 256;

pub type Lines = Vec<(Place, String)>;

pub struct Section<'a> {
    pub body: &'a [(Place, String)],
    pub end: &'a (Place, String),
}

/// With the lines of `#INCLUDE "FILE"` in their place.
pub fn read(path: &Path) -> Result<Lines, ReadError> {
    let mut lines = Lines::new();
    read_into(path, &mut lines, &mut (0, 0))?;
    Ok(lines)
}

fn read_into(path: &Path, all: &mut Lines, read: &mut (usize, u64)) -> Result<(), ReadError> {
    let text = lines::text(path)?;
    let (files, bytes) = (read.0 + 1, read.1 + text.len() as u64);
    *read = (files, bytes);
    if files > MAX_FILES || bytes > lines::MAX_BYTES {
        let cause = io::Error::other(format!(
            "#INCLUDE goes past the limit of {MAX_FILES} files or {} MiB",
            lines::MAX_BYTES >> 20
        ));
        return Err(ReadError { path: path.to_owned(), cause });
    }
    let uncommented = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| included(rest).is_some()).unwrap_or(line));
    for (place, line) in lines::logical(path, &uncommented.collect::<Vec<_>>().join("\n")) {
        match included(&line) {
            Some(name) => read_into(&path.with_file_name("").join(name), all, read)?,
            None => all.push((place, line)),
        }
    }
    Ok(())
}

fn included(line: &str) -> Option<&str> {
    line.strip_prefix("INCLUDE")?.trim().strip_prefix('"')?.split('"').next()
}

pub fn sections<'a>(mut lines: &'a [(Place, String)], name: &str) -> Vec<Section<'a>> {
    let is = |line: &str, word: &str| matches!(cells(line)[..], [first, second] if first.eq_ignore_ascii_case(word) && second.eq_ignore_ascii_case(name));
    let mut sections = Vec::new();
    while let Some(begin) = lines.iter().position(|(_, line)| is(line, "Begin")) {
        lines = &lines[begin + 1..];
        let Some(end) = lines.iter().position(|(_, line)| is(line, "End")) else { break };
        sections.push(Section { body: &lines[..end], end: &lines[end] });
        lines = &lines[end..];
    }
    sections
}

/// White space within brackets does not end a cell.
pub fn cells(line: &str) -> Vec<&str> {
    let mut depth = 0usize;
    let cells = line.split(|c: char| {
        depth = if "([".contains(c) { depth + 1 } else { depth.saturating_sub(")]".contains(c).into()) };
        depth == 0 && c.is_whitespace()
    });
    cells.filter(|cell| !cell.is_empty()).collect()
}

impl<'a> Section<'a> {
    /// In upper case.
    pub fn headings(&self) -> Vec<String> {
        self.body
            .first()
            .map(|(_, line)| cells(line).into_iter().map(str::to_ascii_uppercase).collect())
            .unwrap_or_default()
    }

    /// The row whose `RESOURCENAME` is `name`.
    pub fn row(&self, name: &str) -> Option<(&'a Place, Vec<&'a str>)> {
        let column = self.headings().iter().position(|heading| heading == "RESOURCENAME")?;
        self.body
            .iter()
            .skip(1)
            .map(|(place, line)| (place, cells(line)))
            .find(|(_, cells)| cells.get(column) == Some(&name))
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
        let (place, cells) = sections(&lines, "Resource")[0].row("gres_t4").unwrap();
        assert_eq!(
            (place.line, place.last_line, cells),
            (2, 3, vec!["Numeric", "gres_t4", "(a (small) GPU)"])
        );

        std::fs::write(folder.path().join("rows"), "#INCLUDE \"rows\"").unwrap();
        assert!(read(&folder.path().join("main")).unwrap_err().to_string().contains("limit"));
    }
}
