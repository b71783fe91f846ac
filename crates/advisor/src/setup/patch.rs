//! Turns the steps of fixes into a patch for `patch -p1 -d /`. No file is changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kernel::files::{self, ReadError};

use crate::check::Step;
use crate::text::lines::MAX_BYTES;

/// Changes to any number of files. All line numbers count in the files as they are now.
#[derive(Default)]
pub struct Patch(BTreeMap<PathBuf, Changes>);

/// The changes to one file.
#[derive(Default)]
struct Changes {
    prepended: Vec<String>,
    /// For the first of the lines that are replaced, the last of them and what takes their place.
    replaced: BTreeMap<usize, (usize, Vec<String>)>,
    appended: Vec<String>,
}

impl Patch {
    /// Adds `step` if it edits a file, and returns whether it was added. It is not if it replaces a line that an earlier
    /// step has replaced by something else.
    pub fn add(&mut self, step: &Step) -> bool {
        match step {
            Step::Append { file, lines } => self.changes_to(file.as_ref()).appended.extend_from_slice(lines),
            Step::Replace { file, line, last_line, lines } => {
                let (replaced, new) =
                    (&mut self.changes_to(file.as_ref()).replaced, (*last_line, lines.clone()));
                return *replaced.entry(*line).or_insert_with(|| new.clone()) == new;
            }
            Step::Run { .. } | Step::Manual { .. } => return false,
        }
        true
    }

    /// Adds `line` at the start of the file at `path`.
    pub fn prepend(&mut self, path: &Path, line: &str) {
        self.changes_to(path).prepended.push(line.to_owned());
    }

    /// Adds a new file with this `text`, unless there is one at `path` already.
    pub fn create(&mut self, path: &Path, text: &str) {
        if path.symlink_metadata().is_err() {
            self.changes_to(path).appended.extend(text.lines().map(str::to_owned));
        }
    }

    /// Whether it changes no file.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the changes to the file that `path` leads to, since `patch` refuses to follow a link.
    fn changes_to(&mut self, path: &Path) -> &mut Changes {
        let absolute = path.canonicalize().or_else(|_| std::path::absolute(path));
        self.0.entry(absolute.unwrap_or_else(|_| path.to_owned())).or_default()
    }

    /// Reads the files, and returns the patch in the unified format. It is bytes, since a site's comments need not be UTF-8.
    pub fn to_bytes(&self) -> Result<Vec<u8>, ReadError> {
        let mut patch = Vec::new();
        for (path, changes) in &self.0 {
            let old = files::unless_missing(files::read_bytes(path, MAX_BYTES), path)?;
            let old_name = old.as_ref().map_or("/dev/null".to_owned(), |_| format!("a{}", path.display()));
            let old = old.unwrap_or_default();
            let new = changes.applied_to(&old);
            let mut options = diffy::DiffOptions::new();
            options.set_original_filename(old_name).set_modified_filename(format!("b{}", path.display()));
            patch.extend(options.create_patch_bytes(&old, &new).to_bytes());
        }
        Ok(patch)
    }
}

impl Changes {
    /// Returns `old` with these changes. New lines end as the file's first line does.
    fn applied_to(&self, old: &[u8]) -> Vec<u8> {
        let mut lines = old.split_inclusive(|&byte| byte == b'\n').zip(1..).peekable();
        let ending =
            if lines.peek().is_some_and(|(first, _)| first.ends_with(b"\r\n")) { "\r\n" } else { "\n" };
        let as_bytes = |lines: &[String]| {
            Vec::from_iter(lines.iter().flat_map(|line| line.bytes().chain(ending.bytes())))
        };
        let mut new = as_bytes(&self.prepended);
        while let Some((line, number)) = lines.next() {
            let Some((last, replacement)) = self.replaced.get(&number) else {
                new.extend(line);
                continue;
            };
            let mut replaced = vec![line];
            replaced.extend(
                std::iter::from_fn(|| lines.next_if(|(_, number)| number <= last)).map(|(line, _)| line),
            );
            new.extend(in_old_layout(&replaced, replacement).unwrap_or_else(|| {
                let comments = replaced
                    .iter()
                    .map(|line| split_at_comment(line).1)
                    .filter(|comment| !comment.is_empty());
                [comments.collect::<Vec<_>>().concat(), as_bytes(replacement)].concat()
            }));
        }
        if !self.appended.is_empty() && new.last().is_some_and(|&last| last != b'\n') {
            new.extend(ending.bytes());
        }
        new.extend(as_bytes(&self.appended));
        new
    }
}

/// Splits a line of Slurm's files before the first `#` that no backslash escapes.
fn split_at_comment(line: &[u8]) -> (&[u8], &[u8]) {
    let starts_comment = |&index: &usize| line[index] == b'#' && line[..index].last() != Some(&b'\\');
    line.split_at((0..line.len()).find(starts_comment).unwrap_or(line.len()))
}

/// Puts the words of the one `new` line in the places of the words of the `old` lines, and any further ones after the
/// last. So the spacing, the continuations and the comments stay. Returns `None` if the words do not fit in that way.
fn in_old_layout(old: &[&[u8]], new: &[String]) -> Option<Vec<u8>> {
    let [new] = new else { return None };
    let (mut words, mut text, mut end_of_words) = (new.split(' '), Vec::new(), 0);
    for (settings, comment) in old.iter().map(|line| split_at_comment(line)) {
        for part in
            settings.chunk_by(|first, second| first.is_ascii_whitespace() == second.is_ascii_whitespace())
        {
            match part {
                b"\\" => text.extend(part),
                [.., b'\\'] => return None,
                _ if part[0].is_ascii_whitespace() => text.extend(part),
                _ => {
                    text.extend(words.next()?.bytes());
                    end_of_words = text.len();
                }
            }
        }
        text.extend(comment);
    }
    text.splice(end_of_words..end_of_words, words.flat_map(|word| [b' '].into_iter().chain(word.bytes())));
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_lines_keep_their_bytes_and_new_ones_get_the_files_line_ends() {
        let changes = Changes {
            prepended: vec!["first".into()],
            replaced: [(2, (3, vec!["joined".into()]))].into(),
            appended: vec!["last".into()],
        };
        assert_eq!(
            changes.applied_to(b"# caf\xe9\r\na \\\r\nb\r\nc"),
            b"first\r\n# caf\xe9\r\njoined\r\nc\r\nlast\r\n"
        );
    }

    #[test]
    fn a_changed_line_keeps_its_spacing_its_continuation_and_its_comment() {
        let change = |old: &str, new: &str| {
            let changes = Changes {
                replaced: [(1, (old.lines().count(), vec![new.into()]))].into(),
                ..Changes::default()
            };
            String::from_utf8(changes.applied_to(old.as_bytes())).unwrap()
        };
        assert_eq!(
            change("N=a   G=1 \\\n\tC=8  # rack 4\n", "N=a G=2 C=8 F=x"),
            "N=a   G=2 \\\n\tC=8 F=x  # rack 4\n"
        );
        assert_eq!(change("Key = old # why\n", "Key=new"), "# why\nKey=new\n");
    }

    #[test]
    fn a_second_change_to_one_line_is_refused() {
        let step =
            |text: &str| Step::Replace { file: "/a".into(), line: 1, last_line: 1, lines: vec![text.into()] };
        let mut patch = Patch::default();
        assert_eq!(["x", "x", "y"].map(|text| patch.add(&step(text))), [true, true, false]);
    }
}
