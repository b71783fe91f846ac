//! Holds what LSF says about the cluster apart from its hosts' load and its jobs: the queues, the host groups of
//! `bmgroup -r -w`, the fixed facts of `lshosts -w`, and a few settings from `lsid`, `bparams` and LSF's files.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use gpufence::lsf::requirement::Method;

use super::hosts::{self, Host, Size};
use super::queues::Queues;
use crate::cluster::error::LsfError;
use crate::cluster::resource::MIB;
use crate::setup::lsf::reservation_methods;
use crate::text::lines;

/// The setting in lsf.conf for the unit in which jobs ask for memory.
const UNIT_SETTING: &str = "LSF_UNIT_FOR_LIMITS";
/// The width of the column of names in `lshosts -w`. Without `-w` it is narrower, and names and types are cut short.
const WIDE_NAME_COLUMN: usize = 25;

/// What does not change about a host.
pub struct Facts {
    /// LSF's name for the kind of machine, such as `X86_64`.
    pub host_type: String,
    pub model: String,
    /// The installed memory, if LSF knows it.
    pub memory: Option<Size>,
    /// The names of the host's Boolean resources. One that starts with `!` keeps off jobs that do not ask for it.
    pub resources: Vec<String>,
}

/// What has been read about the cluster's configuration.
#[derive(Default)]
pub struct Site {
    pub queues: Queues,
    /// The facts about each host, including those that only submit jobs.
    pub hosts: HashMap<String, Facts>,
    /// The members of each host group.
    groups: HashMap<String, Vec<String>>,
    /// The value of `RESOURCE_RESERVE_PER_TASK`, if it has been read.
    reserves_per_task: Option<bool>,
    /// The method that lsb.resources gives each resource, if that file has been looked for and could be read.
    methods: Option<BTreeMap<String, Method>>,
    /// Whether `lsid` has named volclava.
    is_volclava: bool,
    /// The number of bytes in the unit of `rusage[mem=N]`, if lsf.conf has been read.
    pub memory_unit: Option<u64>,
    /// This host's name without its domain, unless the input is saved output that may come from anywhere.
    pub local_host: Option<String>,
}

impl Site {
    /// Reads a row of `bmgroup -r -w`, which is a group's name and its members. The heading is skipped.
    pub fn add_group_row(&mut self, line: &str) {
        let (name, members) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let members = if members.trim().starts_with("all hosts") { "all" } else { members };
        if name != "GROUP_NAME" {
            self.groups.insert(name.to_owned(), members.split_whitespace().map(str::to_owned).collect());
        }
    }

    /// Reads a line of `lshosts -w`. Fails if it is the heading of another table, or a row with too few columns.
    pub fn add_host_row(&mut self, line: &str) -> Result<(), LsfError> {
        let cells: Vec<_> = line.split_whitespace().collect();
        match cells[..] {
            ["HOST_NAME", "type", ..] if line.find("type") > Some(WIDE_NAME_COLUMN) => Ok(()),
            ["HOST_NAME", ..] => Err(LsfError::ShortForm),
            [name, host_type, model, _factor, _cpus, memory, _swap, _is_server, ref resources @ ..] => {
                let resources = resources.iter().map(|name| name.trim_matches(['(', ')']).to_owned());
                let facts = Facts {
                    host_type: host_type.to_owned(),
                    model: model.to_owned(),
                    memory: hosts::parse_size(memory),
                    resources: resources.filter(|name| !name.is_empty()).collect(),
                };
                self.hosts.insert(name.to_owned(), facts);
                Ok(())
            }
            _ => Err(LsfError::UnevenRow),
        }
    }

    /// Reads a line of `lsid`, `bparams` or lsf.conf, and keeps it if it is one of the few that matter.
    pub fn add_setting(&mut self, line: &str) {
        self.is_volclava |= line.to_ascii_lowercase().starts_with("volclava ");
        let Some((name, value)) = line.split_once('=') else { return };
        let value = value.trim().trim_matches(['"', '\'']);
        match name.trim() {
            "RESOURCE_RESERVE_PER_TASK" => self.reserves_per_task = Some(value.starts_with(['Y', 'y'])),
            UNIT_SETTING => self.memory_unit = hosts::parse_unit(value),
            _ => {}
        }
    }

    /// Takes the unit of memory from lsf.conf, which is in `LSF_ENVDIR` or else in /etc, and the methods of reservation
    /// from lsb.resources. The unit is megabytes unless it is set. Whatever cannot be read stays unknown.
    pub fn read_files(&mut self) {
        let folder = PathBuf::from(std::env::var_os("LSF_ENVDIR").unwrap_or("/etc".into()));
        if let Ok(conf) = lines::read(&folder.join("lsf.conf")) {
            let unit = lines::setting(&conf, UNIT_SETTING);
            self.memory_unit = unit.map_or(Some(MIB), |(_, unit)| hosts::parse_unit(unit));
        }
        self.methods = reservation_methods(&folder).ok();
    }

    /// Returns what an amount of the resource `name` applies to if it has no suffix such as `/host`, or `None` if we
    /// cannot tell. In IBM's LSF, lsb.resources overrides the cluster's parameter. volclava has only the parameter.
    pub fn method_of(&self, name: &str) -> Option<Method> {
        let own = if self.is_volclava { None } else { self.methods.as_ref()?.get(name).copied() };
        own.or(self
            .reserves_per_task
            .map(|is_per_task| if is_per_task { Method::Task } else { Method::Host }))
    }

    /// Returns the names of the `hosts` that a `list` of a queue or of `bsub -m` allows. The list has hosts, groups,
    /// `all` and `others`, each perhaps with a preference such as `+2`. Returns `None` if it has anything else, such
    /// as an exclusion or a group that has not been read.
    pub fn expand<'a>(&'a self, list: &[&'a str], hosts: &'a [Host]) -> Option<BTreeSet<String>> {
        let known: HashSet<_> = hosts.iter().map(|host| host.name.as_str()).collect();
        let (mut allowed, mut seen) = (BTreeSet::new(), HashSet::new());
        let mut entries = list.to_vec();
        while let Some(entry) = entries.pop() {
            let name = entry.split('+').next().unwrap_or_default().trim_end_matches('/');
            if !seen.insert(name) {
                continue;
            }
            match name {
                "all" | "others" => allowed.extend(known.iter().map(|&host| host.to_owned())),
                _ if known.contains(name) => _ = allowed.insert(name.to_owned()),
                _ => entries.extend(self.groups.get(name)?.iter().map(String::as_str)),
            }
        }
        Some(allowed)
    }
}
