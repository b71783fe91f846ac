//! One record of `scontrol show`, on many lines or on one.

use crate::cluster::input::Outcome;
use crate::cluster::resource::{self, MIB};

/// Their values may hold anything, and each ends its line.
const FREE_TEXT: [&str; 12] = [
    "JobName",
    "Comment",
    "AdminComment",
    "SystemComment",
    "Extra",
    "Command",
    "SubmitLine",
    "WorkDir",
    "StdErr",
    "StdOut",
    "StdIn",
    "OS",
];

#[derive(Default)]
pub struct Record {
    text: String,
    /// Where each key starts, where its value does, and where that ends.
    fields: Vec<[usize; 3]>,
}

impl Record {
    pub fn clear(&mut self) {
        self.text.clear();
        self.fields.clear();
    }

    pub fn add_line(&mut self, line: &str) {
        let (mut at, is_node) = (self.text.len(), self.kind() == "NodeName" || line.starts_with("NodeName="));
        let is_whole_record =
            self.fields.is_empty() && (line.contains(" JobState=") || line.contains(" CPUTot="));
        self.text.push_str(line);
        self.text.push(' ');
        let mut is_in_text = false;
        for word in line.split(' ') {
            let key = word
                .split_once('=')
                .map(|(key, _)| key)
                .filter(|key| key.starts_with(|c: char| c.is_ascii_uppercase()));
            // A job's name comes before all that matters, and on one line only this key ends it.
            let is_in_name =
                || self.fields.last().is_some_and(|&[start, ..]| self.text[start..].starts_with("JobName="));
            match key.filter(|&key| !is_in_text || (is_whole_record && (key == "UserId" || !is_in_name()))) {
                Some(key) => {
                    self.fields.push([at, at + key.len() + 1, at + word.len()]);
                    is_in_text = FREE_TEXT.contains(&key) || (is_node && key == "Reason");
                }
                None if is_in_text => {
                    self.fields.last_mut().into_iter().for_each(|field| field[2] = at + word.len())
                }
                None => {}
            }
            at += word.len() + 1;
        }
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fields
            .iter()
            .map(|&[key, value, end]| (&self.text[key..value - 1], self.text[value..end].trim_end()))
    }

    /// Its first key.
    pub fn kind(&self) -> &str {
        self.pairs().next().map_or("", |(key, _)| key)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs()
            .find(|&(own, _)| own == key)
            .map(|(_, value)| value)
            .filter(|value| !["", "(null)", "N/A"].contains(value))
    }

    /// Of a range such as `2-4`, the start.
    pub fn number(&self, key: &str) -> Outcome<Option<u64>> {
        let parse = |text: &str| {
            text.split('-')
                .next()
                .and_then(|start| start.parse().ok())
                .ok_or_else(|| format!("{key}={text:.40} is no number"))
        };
        self.get(key).map(parse).transpose()
    }

    pub fn bytes(&self, key: &str) -> Outcome<Option<u64>> {
        self.get(key)
            .map(|text| parse_size(text).ok_or_else(|| format!("{key}={text:.40} is no size")))
            .transpose()
    }
}

/// A bare number is in MiB.
fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = resource::split_unit(text);
    let power = ["K", "M", "G", "T", "P"].iter().position(|own| *own == unit);
    resource::scaled(number, if unit.is_empty() { MIB.into() } else { 1 << (10 * (power? + 1)) }, 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_text_forges_no_field() {
        for between in ["\n   ", " "] {
            let mut record = Record::default();
            let lines = [
                "JobId=7 JobName=a b Reason=x",
                "UserId=u(1)",
                "JobState=PENDING Reason=Priority",
                "Comment=NumCPUs=9 z",
            ];
            lines.join(between).lines().for_each(|line| record.add_line(line));
            let values = ["JobName", "Reason", "NumCPUs", "Comment"].map(|key| record.get(key));
            assert_eq!(values, [Some("a b Reason=x"), Some("Priority"), None, Some("NumCPUs=9 z")]);
        }
    }
}
