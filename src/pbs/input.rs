//! Reads the file in which MoM describes an event to `pbs_python`.
//!
//! The `pbs` module's view of that file cannot be trusted. MoM writes users' text into it with its
//! line ends, so a job's argument can add a line that replaces the job's id or `exec_vnode`. It
//! cannot take the true line away, so we read the file ourselves and refuse a key that comes twice.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use engine::Refusal;

/// What is wrong with an event's description of its job.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InputError {
    #[error("MoM's description of the event has no {0}")]
    Missing(String),
    #[error("the event's {0} is malformed, so gpufence cannot tell what the job is to get")]
    Malformed(String),
    #[error(
        "the event's {0} is imitated by the job's own text; remove any line that starts with pbs.event() from the \
         job's arguments and variables"
    )]
    Imitated(String),
}

impl From<InputError> for Refusal {
    fn from(error: InputError) -> Self {
        Self::blaming_job(error)
    }
}

/// The content of an event's file, which is lines of `KEY=VALUE`.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// Returns the value on the last line with this `key`. That is the true one for the keys which MoM writes after
    /// all of the users' text.
    pub fn last(self, key: &str) -> Option<String> {
        self.values(key).last()
    }

    /// Parses an attribute of the event, or returns `None` if it is absent. It fails if the attribute is malformed or
    /// is given twice.
    pub fn optional<T: FromStr>(self, attribute: &str) -> Result<Option<T>, InputError> {
        match &self.values(&format!("pbs.event().{attribute}")).take(2).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [value] => value.parse().map(Some).map_err(|_| InputError::Malformed(attribute.to_owned())),
            _ => Err(InputError::Imitated(attribute.to_owned())),
        }
    }

    /// Parses an attribute of the event. It fails unless the attribute is given exactly once and is well formed.
    pub fn required<T: FromStr>(self, attribute: &str) -> Result<T, InputError> {
        self.optional(attribute)?.ok_or_else(|| InputError::Missing(attribute.to_owned()))
    }

    /// Returns the `exec_vnode` of each job in a round's list, without the jobs for which it is given twice.
    pub fn listed_jobs(self) -> BTreeMap<String, String> {
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for (id, _, exec_vnode) in self.entries_of("job_list").filter(|(_, name, _)| name == "exec_vnode") {
            jobs.entry(id).or_default().push(exec_vnode);
        }
        let only_value = |(id, values)| Some((id, <[String; 1]>::try_from(values).ok()?));
        jobs.into_iter().filter_map(only_value).map(|(id, [exec_vnode])| (id, exec_vnode)).collect()
    }

    /// Returns the names in the event's list of vnodes. The text of a job in the event can add to them.
    pub fn listed_vnodes(self) -> BTreeSet<String> {
        self.entries_of("vnode_list").map(|(vnode, _, _)| vnode).collect()
    }

    /// Returns the `sharing` of each listed vnode that has one. The text of a job in the event can add to them.
    pub fn listed_sharing(self) -> BTreeMap<String, String> {
        let sharing = self.entries_of("vnode_list").filter(|(_, name, _)| name == "sharing");
        sharing.map(|(vnode, _, value)| (vnode, value)).collect()
    }

    /// Returns the item, attribute and value of each line `pbs.event().LIST["ITEM"].ATTRIBUTE=VALUE`.
    fn entries_of(self, list: &str) -> impl Iterator<Item = (String, String, String)> {
        let prefix = format!("pbs.event().{list}[\"");
        self.0.split(|&byte| byte == b'\n').filter_map(move |line| {
            let rest = String::from_utf8_lossy(line.strip_prefix(prefix.as_bytes())?);
            let (item, setting) = rest.split_once("\"].")?;
            let (attribute, value) = setting.split_once('=')?;
            Some((item.to_owned(), attribute.to_owned(), value.to_owned()))
        })
    }

    /// Returns the value of each line `key=value`, without the white space around it.
    fn values(self, key: &str) -> impl Iterator<Item = String> {
        let lines = self.0.split(|&byte| byte == b'\n');
        let values = lines.filter_map(move |line| line.strip_prefix(key.as_bytes())?.strip_prefix(b"="));
        values.map(|value| String::from_utf8_lossy(value).trim().to_owned())
    }
}
