//! The syntax that slurm.conf, gres.conf and cgroup.conf share.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use crate::os::tree::ReadError;
use crate::text::lines::{self, MAX_BYTES, Place};

/// This and `MAX_BYTES` are for a file together with all that it includes.
const MAX_FILES: usize = 4096;
const MAX_DEPTH: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{0}: {1}")]
    Malformed(Place, String),
}

/// A line of `Key=value` pairs, of which there is at least one.
#[derive(Clone, Debug)]
pub struct Line {
    pub place: Place,
    pub pairs: Vec<(String, String)>,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = |(key, value): &(String, String)| {
            let quote = if value.is_empty() || value.contains(char::is_whitespace) { "\"" } else { "" };
            format!("{key}={quote}{}{quote}", value.replace('#', "\\#"))
        };
        f.write_str(&self.pairs.iter().map(pair).collect::<Vec<_>>().join(" "))
    }
}

impl Line {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs
            .iter()
            .rev()
            .find(|(own, _)| own.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    /// The same line with another value for `key`.
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut line = self.clone();
        match line.pairs.iter_mut().rfind(|(own, _)| own.eq_ignore_ascii_case(key)) {
            Some((_, own)) => value.clone_into(own),
            None => line.pairs.push((key.to_owned(), value.to_owned())),
        }
        line
    }

    pub fn starts_with(&self, key: &str) -> bool {
        self.pairs[0].0.eq_ignore_ascii_case(key)
    }

    pub fn malformed(&self, problem: impl Into<String>) -> ConfError {
        ConfError::Malformed(self.place.clone(), problem.into())
    }
}

/// With the lines of included files in their place. `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<Line>>, ConfError> {
    let folder = path.parent().unwrap_or(path).to_owned();
    let mut reader = Reader { folder, lines: Vec::new(), bytes: 0, files: 0 };
    match reader.read(path, 0) {
        Err(ConfError::Unreadable(error)) if error.cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(|()| Some(reader.lines)),
    }
}

struct Reader {
    /// Included files are found from the main file's folder, whichever file names them.
    folder: PathBuf,
    lines: Vec<Line>,
    bytes: u64,
    files: usize,
}

impl Reader {
    fn read(&mut self, path: &Path, depth: usize) -> Result<(), ConfError> {
        let text = lines::text(path)?;
        (self.bytes, self.files) = (self.bytes + text.len() as u64, self.files + 1);
        for (place, text) in lines::logical(path, &text) {
            let malformed = |problem: String| ConfError::Malformed(place.clone(), problem);
            match text
                .split_once(char::is_whitespace)
                .filter(|(word, _)| word.eq_ignore_ascii_case("include"))
            {
                Some(_) if depth == MAX_DEPTH || self.files > MAX_FILES || self.bytes > MAX_BYTES => {
                    return Err(malformed(format!(
                        "Include goes past the limit of {MAX_DEPTH} levels, {MAX_FILES} files or {} MiB",
                        MAX_BYTES >> 20
                    )));
                }
                Some((_, name)) => match self.read(&self.included(name.trim()), depth + 1) {
                    Err(ConfError::Unreadable(error)) => return Err(malformed(error.to_string())),
                    outcome => outcome?,
                },
                None => self.lines.push(Line { pairs: pairs(&text).map_err(malformed)?, place }),
            }
        }
        Ok(())
    }

    fn included(&self, name: &str) -> PathBuf {
        let cluster =
            || self.lines.iter().find_map(|line| line.get("ClusterName")).unwrap_or("%c").to_lowercase();
        self.folder.join(if name.contains("%c") { name.replace("%c", &cluster()) } else { name.to_owned() })
    }
}

fn pairs(mut text: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let is_key =
            |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let pair = text.split_once('=').map(|(key, rest)| (key.trim_end(), rest.trim_start()));
        let (key, rest) = pair
            .filter(|(key, _)| is_key(key))
            .ok_or_else(|| format!("expected Key=value at `{text:.40}`"))?;
        let quoted = rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
        let (value, rest) = quoted.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
        pairs.push((key.to_owned(), value.to_owned()));
        text = rest.trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_files(files: &[(&str, &[u8])]) -> Result<Vec<Line>, String> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
        read(&folder.path().join(files[0].0)).map(Option::unwrap).map_err(|error| error.to_string())
    }

    #[test]
    fn files_are_read_as_sites_write_them() {
        let main = b"\xef\xbb\xbfClusterName = Big # caf\xe9\r\n\r\n  INCLUDE %c.conf\r\n";
        let nodes = b"# Nodes\nnodename=n1 \\ # why\n\tReason=\"a \\# b\" GRES=gpu:\\\n4\n";
        let lines = read_files(&[("slurm.conf", main), ("big.conf", nodes)]).unwrap();
        assert_eq!((lines.len(), lines[0].get("clustername")), (2, Some("Big")));
        assert_eq!((lines[1].get("Gres"), lines[1].get("Reason")), (Some("gpu:4"), Some("a # b")));
        assert!(lines[1].starts_with("NodeName") && lines[1].place.to_string().ends_with("/big.conf:2"));
        assert_eq!(lines[1].place.last_line, 4);
        assert_eq!(lines[1].with("Gres", "gpu:2").to_string(), r#"nodename=n1 Reason="a \# b" GRES=gpu:2"#);
    }

    #[test]
    fn mistakes_name_their_place() {
        for (text, expected) in [
            (&b"A=1\nB=2 oops C=3"[..], "slurm.conf:2: expected Key=value at `oops C=3`"),
            (b"\nInclude gone.conf", "slurm.conf:2: cannot read "),
            (b"Include slurm.conf", "slurm.conf:1: Include goes past the limit"),
            (b"\xff\xfeA\0=\0", "UTF-16"),
            (b"# A\rA=1\r", "carriage returns"),
        ] {
            let error = read_files(&[("slurm.conf", text)]).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
