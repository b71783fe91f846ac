//! Lists and commands, for people.

const MAX_NAMED: usize = 3;

/// Such as `a, b, c and 97 more`.
pub fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    let mut named: Vec<_> = names.iter().take(MAX_NAMED).map(|name| name.as_ref().to_owned()).collect();
    match names.len().saturating_sub(MAX_NAMED) {
        0 => {}
        1 => named.push(names[MAX_NAMED].as_ref().to_owned()),
        more => named.push(format!("{more} more")),
    }
    all_of(named)
}

/// Such as `a, b and c`.
pub fn all_of(words: impl IntoIterator<Item = String>) -> String {
    let mut words: Vec<_> = words.into_iter().collect();
    let last = words.pop().unwrap_or_default();
    if words.is_empty() { last } else { format!("{} and {last}", words.join(", ")) }
}

pub fn counted(count: impl ToString, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// As one word of a shell command.
pub fn quoted(text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.,:=/@+".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// The one of `known` that `typed` was probably meant to be.
pub fn respelling<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let is_part = name.contains(&typed) || typed.contains(&name);
        strsim::normalized_damerau_levenshtein(&typed, &name) + if is_part { 0.5 } else { 0.0 }
    };
    let short = known.into_iter().filter(|name| name.len().max(typed.len()) <= 256);
    let scored = short.map(|name| (likeness(name), name)).filter(|&(score, _)| score >= 0.6);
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
