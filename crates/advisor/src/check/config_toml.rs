//! Makes the fixes that add settings to gpufence's own config.toml.

use std::io::ErrorKind;
use std::path::Path;

use model::config::DEFAULT_PATH;

use super::finding::{Step, append};
use crate::text::lines;

/// Makes the step that adds `new_lines` at the end of config.toml. Returns `None` if they could clash with the site's
/// settings or the file cannot be read, so that a person must merge them.
pub fn append_step(new_lines: &[String]) -> Option<Step> {
    let path = Path::new(DEFAULT_PATH);
    let settings = match lines::read(path) {
        Err(error) if error.cause.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.ok()?.into_iter().map(|(_, line)| line).collect(),
    };
    can_follow(&settings, new_lines).then(|| append(path, new_lines))
}

/// Whether `new_lines` keep their meaning after the `settings`, which are a file's lines without its comments. They do
/// not if the file mentions one of their tables or top-level keys, or if such a key would end up inside a table.
fn can_follow(settings: &[String], new_lines: &[String]) -> bool {
    let is_table = |line: &&String| line.starts_with('[');
    let keys: Vec<_> = new_lines
        .iter()
        .take_while(|line| !is_table(line))
        .filter_map(|line| line.split(' ').next())
        .collect();
    let tables = new_lines.iter().filter(is_table).map(|line| line.trim_matches(['[', ']']));
    let is_mentioned = |name: &str| settings.iter().any(|line| line.contains(name));
    let has_misplaced_key = !keys.is_empty() && settings.iter().any(|line| is_table(&line));
    !has_misplaced_key && !keys.into_iter().chain(tables).any(is_mentioned)
}

#[cfg(test)]
mod tests {
    use super::can_follow;

    #[test]
    fn settings_are_appended_only_where_they_keep_their_meaning() {
        let (types, both) = ("[types];'k80' = 'tesla'", "withhold = ['gpu1'];[types];'k80' = 'tesla'");
        let split = |text: &str| Vec::from_iter(text.split_terminator(';').map(str::to_owned));
        for (settings, new_lines, expected) in [
            ("", both, true),
            ("slurm.audit = true", both, true),
            ("[slurm];audit = true", types, true),
            ("[slurm];audit = true", both, false),
            ("types.t4 = 'small'", types, false),
            ("withhold = []", both, false),
        ] {
            assert_eq!(can_follow(&split(settings), &split(new_lines)), expected, "{settings}");
        }
    }
}
