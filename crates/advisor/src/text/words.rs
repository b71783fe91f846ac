//! Formats lists, counts and shell commands for messages, and suggests spellings.

use std::path::Path;

/// How many names [`some_of`] prints before it only counts the rest.
const MAX_NAMED: usize = 3;

/// Lists the first three names and counts the rest, as in `a, b, c and 97 more`. A fourth and last name is printed
/// instead of `1 more`, and no names give an empty string.
pub fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    some_among(names.iter())
}

/// Lists names as [`some_of`] does, without looking at those that it only counts.
pub fn some_among<T: AsRef<str>>(names: impl ExactSizeIterator<Item = T>) -> String {
    let more = Some(names.len().saturating_sub(MAX_NAMED)).filter(|&more| more > 1);
    let named = names.take(if more.is_some() { MAX_NAMED } else { MAX_NAMED + 1 });
    all_of(named.map(|name| name.as_ref().to_owned()).chain(more.map(|more| format!("{more} more"))))
}

/// Joins all the words into an English list, such as `a, b and c`. No words give an empty string.
pub fn all_of(words: impl IntoIterator<Item = String>) -> String {
    let mut words: Vec<_> = words.into_iter().collect();
    let last = words.pop().unwrap_or_default();
    if words.is_empty() { last } else { format!("{} and {last}", words.join(", ")) }
}

/// Writes a count with the singular `noun`, adding `s` unless the count is 1, as in `1 node` or `2 nodes`.
pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Quotes `text`, if necessary, so that a shell reads it as one word. Control characters become spaces.
pub fn quoted(text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.,:=/@+".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Quotes `path` as [`quoted`] does.
pub fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// Suggests which of the `known` names a misspelt name was meant to be. Returns `None` if none is close. Closeness is
/// by edit distance, ignoring case, with a bonus if one name contains the other. A name of more than 256 bytes matches
/// nothing.
pub fn respelling<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let similarity = |name: &str| {
        let name = name.to_lowercase();
        let one_contains_the_other = name.contains(&typed) || typed.contains(&name);
        strsim::normalized_damerau_levenshtein(&typed, &name) + if one_contains_the_other { 0.5 } else { 0.0 }
    };
    let short_enough = known.into_iter().filter(|name| name.len().max(typed.len()) <= 256);
    let scored = short_enough.map(|name| (similarity(name), name)).filter(|&(score, _)| score >= 0.6);
    scored.max_by(|first, second| first.0.total_cmp(&second.0)).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_word_for_the_shell() {
        assert_eq!(quoted("node0[1]"), "'node0[1]'");
        assert_eq!(quoted("a'; rm x\n"), r"'a'\''; rm x '");
    }

    #[test]
    fn only_a_near_name_is_offered_as_the_right_spelling() {
        let known = ["a100_40gb", "h100", "mi355x_qpx"];
        let respelt = ["H100", "a100", "mi335x_qpx", "t4"].map(|typed| respelling(typed, known));
        assert_eq!(respelt, [Some("h100"), Some("a100_40gb"), Some("mi355x_qpx"), None]);
    }
}
