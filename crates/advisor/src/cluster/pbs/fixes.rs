//! Writes the `qmgr` and `qalter` commands that would let a PBS job start.

use super::job::BINDINGS;
use crate::cluster::model::BarKind;
use crate::cluster::request::{Change, Chunk, Fix, FixWriter, Test};
use crate::cluster::resource::{CPU, Resource};
use crate::text::words::quoted;

/// What we need to know about a job and its server in order to write commands for them.
pub struct PbsFixWriter {
    pub job_id: String,
    /// The name of the resource that counts GPUs, such as `ngpus`.
    pub count_resource: String,
    /// The settings in the job's `select` that its chunk leaves out, such as `mpiprocs=4`. A new `select` keeps them.
    pub kept_settings: Vec<String>,
    /// Whether scheduling is turned on. If it is off, a fix must not turn it on.
    pub is_scheduling: bool,
}

impl FixWriter for PbsFixWriter {
    /// Writes a command that brings an offline vnode back, labels vnodes, or changes the job's `select`. Returns `None`
    /// for any other change, for a vnode that the hook would take offline again, or if a name or value cannot be written safely for `qmgr`.
    fn fix_for(&self, change: &Change) -> Option<Fix> {
        match change {
            Change::RemoveBar(vnode, bar) if bar.kind == BarKind::Offline && !bar.was_set_by_gpufence() => {
                let command = self.set_node_command(&[vnode], "state -=", "offline")?;
                Some(Fix::new("As a manager, when the vnode is ready", command))
            }
            Change::AddLabel { key, value, parts } => {
                let names: Vec<_> = parts.iter().map(|part| part.name.as_str()).collect();
                let attribute = if BINDINGS.contains(key) {
                    (*key).to_owned()
                } else {
                    format!("resources_available.{key}")
                };
                let has_other_values = parts.iter().any(|part| part.label_values(key).next().is_some());
                let operator = if has_other_values { "+=" } else { "=" };
                let command = self.set_node_command(&names, &format!("{attribute} {operator}"), value)?;
                Some(Fix::new("As a manager, label the vnodes", command))
            }
            Change::Request(chunk) => {
                let select = quoted(&format!("select={}", self.format_select(chunk)));
                Some(Fix::new("Change its request", format!("qalter -l {select} {}", quoted(&self.job_id))))
            }
            _ => None,
        }
    }
}

impl PbsFixWriter {
    /// Returns the `qmgr` command that sets an attribute on vnodes and, if scheduling is on, starts a scheduling cycle.
    /// `assignment` is the attribute and its operator, such as `state -=`. Returns `None` if any argument has
    /// characters of `qmgr`'s syntax, or a vnode or the value has a space, since `qmgr` cannot escape them.
    fn set_node_command(&self, vnodes: &[&str], assignment: &str, value: &str) -> Option<String> {
        let is_syntax = |c: char| "\"';,#\\".contains(c) || c.is_control();
        if assignment.contains(is_syntax)
            || vnodes.iter().chain([&value]).any(|text| text.contains(is_syntax) || text.contains(' '))
        {
            return None;
        }
        let directive = quoted(&format!("set node {} {assignment} {value}", vnodes.join(",")));
        // Start a scheduling cycle at once. The scheduler would otherwise look again only after ten minutes.
        let then_schedule = if self.is_scheduling { " && qmgr -c 'set server scheduling=true'" } else { "" };
        Some(format!("qmgr -c {directive}{then_schedule}"))
    }

    /// Writes a chunk as the value of `select`, such as `1:ngpus=1:ncpus=4`, followed by its conditions, except that on
    /// the queue, and the job's other settings. CPUs are rounded down to whole ones, and memory to KiB.
    fn format_select(&self, chunk: &Chunk) -> String {
        let mut words = vec![chunk.count.to_string()];
        words.extend(chunk.amounts.iter().map(|(resource, amount)| match resource {
            Resource::Cpu => format!("ncpus={}", amount / CPU),
            Resource::Memory => format!("mem={}kb", amount >> 10),
            other => format!("{}={amount}", other.name().unwrap_or(&self.count_resource)),
        }));
        // We added the conditions on the queue and its partition ourselves.
        for condition in chunk.conditions.iter().filter(|condition| !BINDINGS.contains(&&*condition.key)) {
            let value = match &condition.test {
                Test::AtLeast(_, text) => text,
                _ => condition.value().unwrap_or("False"),
            };
            words.push(format!("{}={value}", condition.key));
        }
        words.extend(self.kept_settings.iter().cloned());
        words.join(":")
    }
}
