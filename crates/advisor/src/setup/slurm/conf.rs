//! Parses the `Key=value` syntax that slurm.conf, gres.conf and cgroup.conf share.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use gpufence::slurm::hostlist::HostListError;
use kernel::files::ReadError;

use crate::text::lines::{self, MAX_BYTES, Place};

/// The most files that we read for one configuration file, counting all that it includes. `MAX_BYTES` limits
/// their total size.
const MAX_FILES: usize = 4096;
/// How deeply `Include` lines may be nested.
const MAX_DEPTH: usize = 16;

/// The reason why one of Slurm's configuration files could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{0}: {1}")]
    Malformed(Place, SyntaxError),
}

/// What is wrong with one line of a Slurm configuration file.
#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    /// Holds the rest of the line, from where a pair was expected.
    #[error("expected Key=value at `{0:.40}`")]
    ExpectedPair(String),
    #[error("Include goes past the limit of {MAX_DEPTH} levels, {MAX_FILES} files or {} MiB", MAX_BYTES >> 20)]
    IncludeLimit,
    #[error(transparent)]
    UnreadableInclude(ReadError),
    #[error(transparent)]
    HostList(#[from] HostListError),
    #[error("expected `required`, `optional` or `include`, in lower case, and a path")]
    ExpectedPlugstackKeyword,
    #[error(transparent)]
    PlugstackPattern(#[from] glob::PatternError),
    #[error("include goes past the limit of {limit} files")]
    TooManyPlugstackFiles { limit: usize },
}

/// One line of a configuration file, as its `Key=value` pairs in order. It has at least one pair.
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
    /// Returns the line's value for `key`, ignoring the key's case. If the key is repeated, the last value
    /// wins.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs
            .iter()
            .rev()
            .find(|(own, _)| own.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    /// Returns a copy of the line in which the last pair for `key`, ignoring case, has `value`. The pair is added at
    /// the end if the line lacks it.
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut line = self.clone();
        match line.pairs.iter_mut().rfind(|(own, _)| own.eq_ignore_ascii_case(key)) {
            Some((_, own)) => value.clone_into(own),
            None => line.pairs.push((key.to_owned(), value.to_owned())),
        }
        line
    }

    /// Returns a copy of the line without its pairs for `key`, ignoring case, or `None` if it has no others.
    pub fn without(&self, key: &str) -> Option<Self> {
        let mut line = self.clone();
        line.pairs.retain(|(own, _)| !own.eq_ignore_ascii_case(key));
        (!line.pairs.is_empty()).then_some(line)
    }

    /// Whether the line's first key is `key`, ignoring case. The first key tells what the line describes, as
    /// `NodeName` does.
    pub fn starts_with(&self, key: &str) -> bool {
        self.pairs[0].0.eq_ignore_ascii_case(key)
    }

    /// Returns the value of the line's first key, which names what the line describes, as in `PartitionName=gpu`.
    pub fn name(&self) -> &str {
        &self.pairs[0].1
    }

    /// Whether the line sets the defaults for later lines of its kind, as `NodeName=DEFAULT` does.
    pub fn sets_defaults(&self) -> bool {
        self.name().eq_ignore_ascii_case("DEFAULT")
    }

    /// Makes an error that points to this line.
    pub fn malformed(&self, problem: impl Into<SyntaxError>) -> ConfError {
        ConfError::Malformed(self.place.clone(), problem.into())
    }
}

/// Reads a configuration file, with each `Include` replaced by the included file's lines. Returns `None` if `path` does
/// not exist. A missing included file is an error, as is a malformed line or any other failure to read.
pub fn read(path: &Path) -> Result<Option<Vec<Line>>, ConfError> {
    let folder = path.parent().unwrap_or(path).to_owned();
    let mut reader = Reader { folder, lines: Vec::new(), bytes_read: 0, files_read: 0 };
    match reader.read(path, 0) {
        Err(ConfError::Unreadable(error)) if error.cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(|()| Some(reader.lines)),
    }
}

/// Collects the lines of a configuration file and of the files that it includes.
struct Reader {
    /// The main file's folder. Slurm resolves every relative `Include` from here, even one in an included
    /// file.
    folder: PathBuf,
    lines: Vec<Line>,
    bytes_read: u64,
    files_read: usize,
}

impl Reader {
    /// Adds the lines of the file at `path`, following its `Include` lines. `depth` is the number of includes that led
    /// here. Only a failure to read this file is `Unreadable`. An include that cannot be read, or that goes past the
    /// limits, is `Malformed` at its `Include` line.
    fn read(&mut self, path: &Path, depth: usize) -> Result<(), ConfError> {
        let text = lines::text(path)?;
        self.bytes_read += text.len() as u64;
        self.files_read += 1;
        for (place, text) in lines::logical(path, &text) {
            let malformed = |problem| ConfError::Malformed(place.clone(), problem);
            let include =
                text.split_once(char::is_whitespace).filter(|(word, _)| word.eq_ignore_ascii_case("include"));
            let Some((_, name)) = include else {
                self.lines.push(Line { pairs: parse_pairs(&text).map_err(malformed)?, place });
                continue;
            };
            if depth == MAX_DEPTH || self.files_read > MAX_FILES || self.bytes_read > MAX_BYTES {
                return Err(malformed(SyntaxError::IncludeLimit));
            }
            match self.read(&self.include_path(name.trim()), depth + 1) {
                Err(ConfError::Unreadable(error)) => {
                    return Err(malformed(SyntaxError::UnreadableInclude(error)));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Returns the path of the file that `Include NAME` refers to, taking a relative name from the main file's folder.
    /// `%c` stands for the cluster's name in lower case, and stays as it is if no `ClusterName` has been read yet.
    fn include_path(&self, name: &str) -> PathBuf {
        let cluster =
            || self.lines.iter().find_map(|line| line.get("ClusterName")).unwrap_or("%c").to_lowercase();
        self.folder.join(if name.contains("%c") { name.replace("%c", &cluster()) } else { name.to_owned() })
    }
}

/// Splits a trimmed line into its `Key=value` pairs. A value ends at white space, unless it is in double quotes, which
/// are removed. White space around `=` is skipped. Fails at the first text that is not such a pair.
fn parse_pairs(mut text: &str) -> Result<Vec<(String, String)>, SyntaxError> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let is_key =
            |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let pair = text.split_once('=').map(|(key, rest)| (key.trim_end(), rest.trim_start()));
        let (key, rest) =
            pair.filter(|(key, _)| is_key(key)).ok_or_else(|| SyntaxError::ExpectedPair(text.to_owned()))?;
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

    /// Writes `files` into a temporary folder and reads the first of them.
    fn read_files(files: &[(&str, &[u8])]) -> Result<Vec<Line>, ConfError> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
        read(&folder.path().join(files[0].0)).map(Option::unwrap)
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
            let error = read_files(&[("slurm.conf", text)]).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
