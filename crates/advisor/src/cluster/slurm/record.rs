//! Splits one record of `scontrol show` into its `Key=value` fields, whether it spans many lines or one.

use crate::cluster::error::{Result, SlurmError};
use crate::cluster::resource::{self, MIB};

/// The keys whose values a user can set to anything, even to text that looks like further fields. In output
/// with several lines to a record, each of these values runs to the end of its line.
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

/// The fields of one node, job or partition.
#[derive(Default)]
pub struct Record {
    /// The record's lines, each followed by a space.
    text: String,
    fields: Vec<Field>,
}

/// The position of one `Key=value` in a record's text, as byte offsets.
struct Field {
    key_start: usize,
    value_start: usize,
    value_end: usize,
}

impl Record {
    /// Empties the record but keeps its memory, so that it can be reused for the next one.
    pub fn clear(&mut self) {
        self.text.clear();
        self.fields.clear();
    }

    /// Adds the fields on one line to the record. A value ends at a space, but free text such as a job's name or
    /// comment runs to the end of the line, so that it cannot forge a field. In a record of one line, a job's name ends
    /// at `UserId`, and other free text at the next key.
    pub fn add_line(&mut self, line: &str) {
        let is_node = self.kind() == "NodeName" || line.starts_with("NodeName=");
        let is_one_line_record =
            self.fields.is_empty() && (line.contains(" JobState=") || line.contains(" CPUTot="));
        let mut word_start = self.text.len();
        self.text.push_str(line);
        self.text.push(' ');
        let mut is_in_free_text = false;
        for word in line.split(' ') {
            let word_end = word_start + word.len();
            let key = word
                .split_once('=')
                .map(|(key, _)| key)
                .filter(|key| key.starts_with(|c: char| c.is_ascii_uppercase()));
            // With `--oneliner`, free text has to end at the next key. A job's name comes before all the
            // fields that matter, so it ends only at `UserId`, which always follows it.
            let ends_free_text =
                |key: &str| is_one_line_record && (key == "UserId" || !self.ends_with_job_name());
            match key.filter(|key| !is_in_free_text || ends_free_text(key)) {
                Some(key) => {
                    self.fields.push(Field {
                        key_start: word_start,
                        value_start: word_start + key.len() + 1,
                        value_end: word_end,
                    });
                    is_in_free_text = FREE_TEXT.contains(&key) || (is_node && key == "Reason");
                }
                None if is_in_free_text => {
                    if let Some(field) = self.fields.last_mut() {
                        field.value_end = word_end;
                    }
                }
                None => {}
            }
            word_start = word_end + 1;
        }
    }

    /// Whether the last field added so far is `JobName`.
    fn ends_with_job_name(&self) -> bool {
        self.fields.last().is_some_and(|field| self.text[field.key_start..].starts_with("JobName="))
    }

    /// Returns the key and value of every field, in order. A key may occur more than once.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fields.iter().map(|&Field { key_start, value_start, value_end }| {
            (&self.text[key_start..value_start - 1], self.text[value_start..value_end].trim_end())
        })
    }

    /// Returns the record's first key, such as `NodeName` or `JobId`, or an empty string if it has no fields.
    pub fn kind(&self) -> &str {
        self.pairs().next().map_or("", |(key, _)| key)
    }

    /// Returns the first value of `key`. Slurm's ways of writing "unset", such as `(null)`, give `None`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs()
            .find(|&(name, _)| name == key)
            .map(|(_, value)| value)
            .filter(|value| !["", "(null)", "N/A"].contains(value))
    }

    /// Parses the value of `key` as a number. For a range such as `2-4`, returns its start. Returns `None` if the key
    /// is missing or unset, and fails if the value is not a number.
    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let number = value.split('-').next().and_then(|start| start.parse().ok());
        let invalid = || SlurmError::InvalidNumber { key: key.to_owned(), value: value.to_owned() };
        Ok(Some(number.ok_or_else(invalid)?))
    }

    /// Parses the value of `key` as a size, such as `4G`, and returns it in bytes. A number without a unit is in MiB.
    /// Returns `None` if the key is missing or unset, and fails if the value is not a size.
    pub fn bytes(&self, key: &str) -> Result<Option<u64>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let invalid = || SlurmError::InvalidSize { key: key.to_owned(), value: value.to_owned() };
        Ok(Some(parse_size(value).ok_or_else(invalid)?))
    }
}

/// Converts a size in Slurm's notation to bytes. A number without a unit is in MiB.
fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = resource::split_unit(text);
    let power = ["K", "M", "G", "T", "P"].iter().position(|known| *known == unit);
    resource::parse_scaled(number, if unit.is_empty() { MIB.into() } else { 1 << (10 * (power? + 1)) }, 1)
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
