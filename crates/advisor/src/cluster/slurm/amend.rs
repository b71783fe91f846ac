//! Changes a copy of a Slurm job's record, and writes the command that would make the same change.

use super::job::{self, parse_tres};
use super::reasons::update_command;
use super::record::Record;
use super::time::{describe_minutes, format_minutes, parse_minutes};
use crate::cluster::request::Chunk;
use crate::cluster::resource::{self, Amounts, CPU, MIB, Resource};
use crate::text::words::{all_of, counted, quoted};

/// A job with some changes.
#[derive(Clone)]
pub struct Amended {
    /// The record that the job would then have, without a reason for waiting.
    pub record: Record,
    /// The partition to which it would move, if it would.
    pub new_partition: Option<String>,
    /// Its new time limit, if that changes.
    pub new_minutes: Option<u64>,
    is_resized: bool,
    /// The arguments of `scontrol update` that change its size, or `None` if it must be submitted again.
    size_arguments: Option<Vec<String>>,
}

impl Amended {
    /// Starts with no change to the job that has this record, other than keeping it in one of its partitions.
    pub fn new(record: &Record, partition: &str) -> Self {
        let record = record.with_fields(&[("Reason", "None"), ("Partition", partition)]);
        Self {
            record,
            new_partition: None,
            new_minutes: None,
            is_resized: false,
            size_arguments: Some(Vec::new()),
        }
    }

    /// Whether anything is changed.
    pub fn is_changed(&self) -> bool {
        self.new_partition.is_some() || self.new_minutes.is_some() || self.is_resized
    }

    /// Whether `scontrol update` can make the change.
    pub fn is_in_place(&self) -> bool {
        self.size_arguments.is_some()
    }

    /// Returns the job with a shorter time limit. Returns `None` for no time at all, or if the job has a minimum time,
    /// which it would not go below.
    pub fn with_minutes(&self, minutes: u64) -> Option<Self> {
        let record = self.record.with_fields(&[("TimeLimit", &format_minutes(minutes))]);
        let is_possible = minutes > 0 && self.record.get("TimeMin").and_then(parse_minutes).is_none();
        is_possible.then(|| Self { record, new_minutes: Some(minutes), ..self.clone() })
    }

    /// Returns the job in another partition.
    pub fn in_partition(&self, name: &str) -> Self {
        let record = self.record.with_fields(&[("Partition", name)]);
        Self { record, new_partition: Some(name.to_owned()), ..self.clone() }
    }

    /// Returns the job with the size `new` in place of `old`. Returns `None` if that is the same size, if it has none of
    /// something or only part of a CPU, or if the size has been changed already.
    pub fn with_size(&self, old: &Chunk, new: &Chunk) -> Option<Self> {
        let is_same = (old.count, &old.amounts, &old.whole) == (new.count, &new.amounts, &new.whole);
        let amount = |resource| new.amounts.get(&resource).copied();
        let cpus = amount(Resource::Cpu)? / CPU;
        if is_same
            || self.is_resized
            || new.count == 0
            || cpus == 0
            || new.amounts.values().any(|&amount| amount == 0)
        {
            return None;
        }
        let (record, size_arguments) = match self.changes_in_place(old, new) {
            Some(changes) => {
                let fields: Vec<_> =
                    changes.iter().map(|change| (change.field, change.shown.as_str())).collect();
                let arguments = changes.iter().map(|change| change.argument.clone());
                (self.record.with_fields(&fields), Some(arguments.collect()))
            }
            None => (self.resubmitted(new, cpus), None),
        };
        Some(Self { record, is_resized: true, size_arguments, ..self.clone() })
    }

    /// Returns the changes of fields that give the job the size `new`, or `None` if its options depend on each other so
    /// that we cannot tell what Slurm would make of them.
    fn changes_in_place(&self, old: &Chunk, new: &Chunk) -> Option<Vec<FieldChange>> {
        let record = &self.record;
        let has_gres = |key| !parse_tres(record, key).is_empty();
        let is_tied = ["TresPerTask", "TresPerSocket", "CpusPerTres", "MemPerTres"].into_iter().any(has_gres)
            || (has_gres("TresPerJob") && (has_gres("TresPerNode") || old.count > 1));
        if is_tied || old.whole != new.whole {
            return None;
        }
        let differs = |resource| old.amounts.get(&resource) != new.amounts.get(&resource);
        let (nodes, cpus) = (new.count, new.amounts.get(&Resource::Cpu)? / CPU);
        let mut changes = Vec::new();
        if nodes != old.count || differs(Resource::Cpu) {
            // With several tasks on a node, fewer CPUs could mean fewer tasks or smaller ones.
            record.number("NumTasks").ok()?.is_none_or(|tasks| tasks <= old.count).then_some(())?;
            changes.push(FieldChange::new("CPUs/Task", "cpuspertask", cpus));
            // If this kept the old number, the two would disagree in the job's environment, and its `srun` would fail.
            if let Some(start) = record
                .get("TresPerTask")
                .filter(|tres| tres.starts_with("cpu"))
                .and_then(|tres| tres.get(..4))
            {
                changes.push(FieldChange::new("TresPerTask", "trespertask", format!("{start}{cpus}")));
            }
            changes.push(FieldChange::new("MinCPUsNode", "mincpusnode", cpus));
            changes.push(FieldChange::new("NumCPUs", "numcpus", cpus.saturating_mul(nodes)));
        }
        if nodes != old.count {
            changes.push(FieldChange::new("NumNodes", "numnodes", format!("{nodes}-{nodes}")));
            changes.push(FieldChange::new("NumTasks", "numtasks", nodes));
        }
        if differs(Resource::Memory) {
            let mib = new.amounts.get(&Resource::Memory)? / MIB;
            changes.extend(match record.bytes("MinMemoryCPU").ok()? {
                Some(per_cpu) if per_cpu / MIB <= mib / cpus => None,
                Some(_) => Some(FieldChange::new(
                    "MinMemoryCPU",
                    "minmemorycpu",
                    Some(mib / cpus).filter(|&mib| mib > 0)?,
                )),
                None => Some(FieldChange::new("MinMemoryNode", "minmemorynode", mib)),
            });
        }
        let gres = gres_list(&new.amounts);
        if gres != gres_list(&old.amounts) {
            changes.push(match record.get("TresPerJob").filter(|_| has_gres("TresPerJob")) {
                Some(shown) => {
                    let prefix = ["gres/", "gres:"]
                        .into_iter()
                        .find(|prefix| shown.starts_with(prefix))
                        .unwrap_or_default();
                    FieldChange::new("TresPerJob", "tresperjob", format!("{prefix}{gres}"))
                }
                None => FieldChange::new("TresPerNode", "gres", gres),
            });
        }
        Some(changes)
    }

    /// Returns the record that the job would have if it were submitted with the options for `size`, and so came last.
    fn resubmitted(&self, size: &Chunk, cpus: u64) -> Record {
        let (nodes, all_cpus) = (size.count.to_string(), cpus.saturating_mul(size.count).to_string());
        let memory = size.amounts.get(&Resource::Memory).map_or(0, |bytes| bytes / MIB);
        let sharing = if size.whole.contains(&Resource::Cpu) { "NODE" } else { "NO" };
        let (range, cpus, memory, gres) =
            (format!("{nodes}-{nodes}"), cpus.to_string(), memory.to_string(), gres_list(&size.amounts));
        let mut fields = vec![
            ("JobId", "new"),
            ("Priority", "0"),
            ("Exclusive", sharing),
            ("NumNodes", &range),
            ("NumTasks", &nodes),
        ];
        fields.extend([
            ("NumCPUs", &*all_cpus),
            ("CPUs/Task", &cpus),
            ("MinCPUsNode", &cpus),
            ("MinMemoryNode", &memory),
            ("TresPerNode", &gres),
        ]);
        let unset = [
            "MinMemoryCPU",
            "TresPerJob",
            "TresPerTask",
            "TresPerSocket",
            "CpusPerTres",
            "MemPerTres",
            "NtasksPerN:B:S:C",
        ];
        fields.extend(unset.map(|key| (key, "")));
        self.record.with_fields(&fields)
    }

    /// Returns the command that makes the change to the submitted job `original`, or `None` if there is none.
    pub fn command(&self, original: &Record) -> Option<String> {
        let partition = self.new_partition.iter().map(|name| format!("partition={name}"));
        let time = self.new_minutes.iter().map(|&minutes| format!("timelimit={}", format_minutes(minutes)));
        let arguments =
            partition.chain(time).chain(self.size_arguments.clone()?).map(|argument| quoted(&argument));
        Some(format!("{} {}", update_command(original), Vec::from_iter(arguments).join(" ")))
    }

    /// Returns the options of `sbatch` for a new job like this one, whose `size` has one task on each node.
    pub fn submit_options(&self, size: &Chunk) -> Vec<String> {
        let kept = [
            ("Partition", "partition"),
            ("Account", "account"),
            ("QOS", "qos"),
            ("Reservation", "reservation"),
            ("ReqNodeList", "nodelist"),
            ("ExcNodeList", "exclude"),
            ("Features", "constraint"),
        ];
        let option = |(key, name): (&str, &str)| Some(format!("--{name}={}", self.record.get(key)?));
        let mut options: Vec<_> = kept.into_iter().filter_map(option).collect();
        options.extend(
            option(("TimeLimit", "time"))
                .filter(|_| self.record.get("TimeLimit").and_then(parse_minutes).is_some()),
        );
        options.extend([format!("--nodes={}", size.count), "--ntasks-per-node=1".to_owned()]);
        options.extend(
            size.amounts.get(&Resource::Cpu).map(|amount| format!("--cpus-per-task={}", amount / CPU)),
        );
        options.extend(size.amounts.get(&Resource::Memory).map(|amount| format!("--mem={}M", amount / MIB)));
        options.extend(size.whole.contains(&Resource::Memory).then(|| "--mem=0".to_owned()));
        options.extend((job::exclusivity(&self.record) == Some("NODE")).then(|| "--exclusive".to_owned()));
        options.extend(
            Some(gres_list(&size.amounts))
                .filter(|list| !list.is_empty())
                .map(|list| format!("--gres={list}")),
        );
        options
    }

    /// Words the changes to follow "with", such as `the partition short and a time limit of 2 hours`. `size` is
    /// what the changed job asks for.
    pub fn describe(&self, size: &Chunk) -> String {
        let size = self.is_resized.then(|| {
            let nodes = if size.count > 1 {
                format!(" on each of {}", counted(size.count, "node"))
            } else {
                String::new()
            };
            resource::describe_all(&size.amounts) + &nodes
        });
        let partition = self.new_partition.as_ref().map(|name| format!("the partition {name}"));
        let time = self.new_minutes.map(|minutes| format!("a time limit of {}", describe_minutes(minutes)));
        all_of([partition, time, size].into_iter().flatten())
    }
}

/// A new value for one field of a job.
struct FieldChange {
    /// The field's key in the job's record.
    field: &'static str,
    shown: String,
    /// The argument of `scontrol update` that sets it.
    argument: String,
}

impl FieldChange {
    /// Makes the change of the `field` that `scontrol update` knows as `name`.
    fn new(field: &'static str, name: &str, value: impl ToString) -> Self {
        let shown = value.to_string();
        Self { field, argument: format!("{name}={shown}"), shown }
    }
}

/// Writes the GRES among `amounts` as a list such as `gpu:h100:2,shard:1`. A typed GRES is in the amounts with and
/// without its type, and is written once.
fn gres_list(amounts: &Amounts) -> String {
    let has_type = |name: &str| {
        amounts.keys().filter_map(Resource::name).any(|other| other.starts_with(&format!("{name}:")))
    };
    let entries = amounts.iter().filter_map(|(resource, &amount)| match resource {
        Resource::AnyGpu if resource::typed_gpus(amounts) == 0 => Some(format!("gpu:{amount}")),
        Resource::Gpu(name) => Some(format!("gpu:{name}:{amount}")),
        Resource::Gres(name) if !has_type(name) => Some(format!("{name}:{}", resource::with_suffix(amount))),
        _ => None,
    });
    Vec::from_iter(entries).join(",")
}
