//! Lists of names with ranges in them, such as `gpu[01-16,20],login1` or `/dev/nvidia[0-3]`.

use std::str::FromStr;

/// Far more than any cluster has nodes.
const MAX_NAMES: u64 = 1 << 20;
const MAX_BRACKETS_IN_A_NAME: usize = 4;

#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct HostList(Vec<Vec<Part>>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Numbers(Vec<Range>),
}

#[derive(Clone, Debug)]
struct Range {
    first: u32,
    last: u32,
    width: usize,
}

impl HostList {
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|parts| matches(parts, name))
    }

    pub fn names(&self) -> Vec<String> {
        let extend = |starts: Vec<String>, part: &Part| -> Vec<String> {
            let ends = match part {
                Part::Text(text) => vec![text.clone()],
                Part::Numbers(ranges) => ranges.iter().flat_map(Range::numbers).collect(),
            };
            starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}"))).collect()
        };
        self.0.iter().flat_map(|parts| parts.iter().fold(vec![String::new()], extend)).collect()
    }

    fn count(&self) -> u64 {
        let of_part = |part: &Part| match part {
            Part::Text(_) => 1,
            Part::Numbers(ranges) => ranges.iter().map(|range| u64::from(range.last - range.first) + 1).sum(),
        };
        let of_entries = self.0.iter().map(|parts| parts.iter().map(of_part).fold(1, u64::saturating_mul));
        of_entries.fold(0, u64::saturating_add)
    }
}

impl Range {
    fn numbers(&self) -> impl Iterator<Item = String> {
        (self.first..=self.last).map(|number| format!("{number:00$}", self.width))
    }

    fn contains(&self, digits: &str) -> bool {
        let is_padded_alike =
            digits.len() == self.width || (digits.len() > self.width && !digits.starts_with('0'));
        is_padded_alike && digits.parse().is_ok_and(|number| (self.first..=self.last).contains(&number))
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = Self { first: first.parse().ok()?, last: last.parse().ok()?, width: first.len() };
        (range.first <= range.last && range.width <= 10).then_some(range)
    }
}

fn matches(parts: &[Part], name: &str) -> bool {
    match parts {
        [] => name.is_empty(),
        [Part::Text(text), rest @ ..] => name.strip_prefix(text).is_some_and(|name| matches(rest, name)),
        [Part::Numbers(ranges), rest @ ..] => {
            let digits = name.bytes().take(10).take_while(u8::is_ascii_digit).count();
            let mut splits = (1..=digits).map(|length| name.split_at(length));
            splits.any(|(number, name)| {
                ranges.iter().any(|range| range.contains(number)) && matches(rest, name)
            })
        }
    }
}

fn parse_entry(mut text: &str) -> Option<Vec<Part>> {
    let mut parts = Vec::new();
    while let Some((before, rest)) = text.split_once('[') {
        let (ranges, after) = rest.split_once(']')?;
        let ranges = ranges.split(',').map(|range| Range::parse(range.trim())).collect::<Option<_>>()?;
        parts.extend([Part::Text(before.to_owned()), Part::Numbers(ranges)]);
        text = after;
    }
    parts.push(Part::Text(text.to_owned()));
    (!text.contains(']') && parts.len() / 2 <= MAX_BRACKETS_IN_A_NAME).then_some(parts)
}

impl FromStr for HostList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_brackets = false;
        let entries = text.split(|c: char| {
            is_in_brackets = c == '[' || (is_in_brackets && c != ']');
            !is_in_brackets && (c == ',' || c.is_whitespace())
        });
        let entries: Option<_> = entries.filter(|entry| !entry.is_empty()).map(parse_entry).collect();
        let list = Self(entries.ok_or_else(|| format!("`{text:.80}` is not a list such as gpu[01-16,20]"))?);
        if list.count() > MAX_NAMES {
            return Err(format!("`{text:.80}` has more than the limit of {MAX_NAMES} names"));
        }
        Ok(list)
    }
}

impl TryFrom<String> for HostList {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The reverse of [`HostList::names`], for names that end in their number.
pub fn fold(names: &[String]) -> String {
    fn split(name: &str) -> (&str, &str) {
        name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len())
    }
    let follows = |low: &String, high: &String| {
        let (stem, digits) = split(low);
        let next = digits.parse::<u32>().ok().and_then(|number| number.checked_add(1));
        next.is_some_and(|next| *high == format!("{stem}{next:00$}", digits.len()))
    };
    let runs = names.chunk_by(follows).map(|run| match run {
        [first, .., last] => format!("{}[{}-{}]", split(first).0, split(first).1, split(last).1),
        _ => run.concat(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// This machine's name, without its domain.
pub fn short_host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_contains_its_names_and_no_other_spelling() {
        let list: HostList = "gpu[08-10,7], r[1-2]n[9-10]x,login".parse().unwrap();
        let names = "gpu08 gpu09 gpu10 gpu7 r1n9x r1n10x r2n9x r2n10x login";
        assert_eq!(list.names().join(" "), names);
        assert_eq!(fold(&list.names()), "gpu[08-10],gpu7,r1n9x,r1n10x,r2n9x,r2n10x,login");
        assert!(names.split(' ').all(|name| list.contains(name)));
        assert!(
            !["gpu8", "gpu07", "gpu010", "r1n09x", "r1n9", "login1", ""]
                .iter()
                .any(|name| list.contains(name))
        );
    }

    #[test]
    fn a_broken_or_endless_list_is_refused() {
        for text in ["n[1-", "n[2-1]", "n[a]", "n]", "n[]"] {
            assert!(text.parse::<HostList>().unwrap_err().contains("is not a list"), "{text}");
        }
        assert!("n[0-99999][0-99999]".parse::<HostList>().unwrap_err().contains("limit"));
    }
}
