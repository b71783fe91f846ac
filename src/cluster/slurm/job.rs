//! A pending Slurm job as a request.

use std::collections::BTreeMap;

use super::record::Record;
use super::{RESERVATION, gres_amounts};
use crate::cluster::input::Outcome;
use crate::cluster::model::BarKind;
use crate::cluster::request::{
    Arrangement, Chunk, Condition, Cure, Dialect, Fix, Job, Leeway, Objection, Request, Test, Toleration,
};
use crate::cluster::resource::{Amounts, CPU, MIB, Resource};
use crate::slurm::gres::Gres;
use crate::text::hostlist::HostList;
use crate::text::words::quoted;

const REASONS_OF_ROOM: [&str; 4] = ["Resources", "ReqNodeNotAvail", "Nodes_required", "BadConstraints"];

/// What a job's own record does not show.
#[derive(Default)]
pub struct Site {
    pub partitions: BTreeMap<String, Record>,
    /// By the keys of `scontrol show config`.
    pub settings: BTreeMap<String, String>,
    pub max_threads: u64,
}

/// A job's figures, of which those of a node follow from its number of tasks.
struct Sizes {
    cpus_per_task: u64,
    least_cpus: u64,
    per_node: Amounts,
    per_task: Amounts,
    cpus_per_gpu: u64,
    memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Unstated,
    All,
    PerNode(u64),
    PerCpu(u64),
    PerGpu(u64),
}

struct Options;

impl Site {
    fn setting(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }
}

pub fn job(record: &Record, site: &Site, wanted: Option<&str>) -> Outcome<Job> {
    let not_waiting = match record.get("JobState").ok_or("the job has no JobState")? {
        "PENDING" => None,
        state => Some(format!(
            "is {}{}",
            state.to_lowercase(),
            record.get("NodeList").map(|list| format!(" on {list}")).unwrap_or_default()
        )),
    };
    let objection = record.get("Reason").filter(|&reason| reason != "None").map(|reason| {
        let is_of_room = REASONS_OF_ROOM.iter().any(|start| reason.starts_with(start));
        (if is_of_room { Objection::Room } else { Objection::Policy })(reason.to_owned())
    });
    let name = wanted.or(record.get("JobId")).unwrap_or_default().to_owned();
    let request = request(record, site).map_err(|problem| format!("job {name}: {problem}"))?;
    Ok(Job { name, not_waiting, request, objection, dialect: Box::new(Options) })
}

fn request(record: &Record, site: &Site) -> Outcome<Request> {
    let partitions: Vec<_> = record.get("Partition").into_iter().flat_map(|list| list.split(',')).collect();
    let of_partitions = |key| partitions.iter().filter_map(move |&name| site.partitions.get(name)?.get(key));
    let defaults = of_partitions("JobDefaults").next().or(site.setting("JobDefaults")).unwrap_or_default();
    let (mut sizes, per_job) = (Sizes::of(record, defaults)?, tres(record, "TresPerJob"));
    let is_memory_uncounted = site.setting("SelectTypeParameters").is_some_and(|how| !how.contains("MEMORY"));
    if is_memory_uncounted && sizes.memory == Memory::All {
        sizes.memory = Memory::Unstated;
    }
    let nodes = record.number("NumNodes")?.unwrap_or(1).max(1);
    let tasks = record.number("NumTasks")?.unwrap_or(nodes).max(nodes);
    let cpus = record.number("NumCPUs")?.unwrap_or(tasks);

    let divided = |share: &dyn Fn(u64) -> u64| {
        per_job.iter().map(|(resource, &count)| (resource.clone(), share(count))).collect()
    };
    let even = sizes.of_node(
        tasks.div_ceil(nodes),
        cpus.div_ceil(nodes),
        divided(&|count| count.div_ceil(nodes)),
        site.max_threads,
    );
    // For a job with neither of these, Slurm may show its own estimate as both ends of the range.
    let is_range_sure = sizes.cpus_per_task > 1
        || record.get("NtasksPerN:B:S:C").is_some_and(|counts| !counts.starts_with('0'));
    let stated_max = record.get("NumNodes").and_then(|range| range.split_once('-')?.1.parse().ok());
    let stated_max = stated_max.filter(|&max| max > nodes || is_range_sure);
    let max_nodes = stated_max.unwrap_or(per_job.values().copied().fold(tasks, u64::max));
    let least_per_node = match max_nodes {
        1 => sizes.of_node(tasks, cpus, per_job.clone(), 1),
        _ => sizes.of_node(1, 1, divided(&|_| (per_job.len() <= 2).into()), 1),
    };
    let mut total = sizes.of_node(tasks, cpus, per_job.clone(), 1);
    total.retain(|resource, _| *resource != Resource::Memory);
    let leeway = (least_per_node != even).then_some(Leeway { least_per_node, total, max_nodes });

    let is_exclusive = exclusivity(record) == Some("NODE");
    let whole = [(is_exclusive, Resource::Cpu), (sizes.memory == Memory::All, Resource::Memory)];
    let whole = whole.into_iter().filter_map(|(is_whole, resource)| is_whole.then_some(resource)).collect();
    let mut unmodelled = unmodelled(record, &even);
    let conditions = conditions(record, &partitions, nodes, &mut unmodelled)?;
    let reservation = record
        .get("Reservation")
        .map(|_| Toleration { key: RESERVATION.to_owned(), ..Toleration::default() });
    let may_share_cpus = of_partitions("OverSubscribe").any(|how| how.starts_with("FORCE"))
        || record.get("OverSubscribe") == Some("YES");
    Ok(Request {
        chunks: vec![Chunk { count: nodes, amounts: even, whole, conditions, ..Chunk::default() }],
        arrangement: Arrangement::NodeEach,
        tolerations: Vec::from_iter(reservation),
        leeway,
        unmodelled,
        may_overbook: may_share_cpus.then(|| "its partition may oversubscribe".to_owned()),
        exclusivity: None,
    })
}

/// Before 26.05 `OverSubscribe` told this, and `NO` meant a whole node. Since then `NO` is its default.
fn exclusivity(record: &Record) -> Option<&str> {
    let as_before = || record.get("OverSubscribe").map(|how| if how == "NO" { "NODE" } else { how });
    record.get("Exclusive").or_else(as_before)
}

/// Slurm has written `gpu:2`, `gres:gpu:2`, `gres/gpu:2` and `gres/gpu=2`.
fn tres(record: &Record, key: &str) -> Amounts {
    let text =
        record.get(key).unwrap_or_default().replace("gres/", "").replace("gres:", "").replace('=', ":");
    let mut list = Gres::parse_list(&text);
    list.retain(|gres| gres.name != "cpu" && !gres.name.starts_with("license"));
    gres_amounts(&list)
}

impl Sizes {
    fn of(record: &Record, defaults: &str) -> Outcome<Self> {
        let per_gpu = |key, default: &str| {
            let by_default = || {
                defaults
                    .split(',')
                    .find_map(|pair| pair.strip_prefix(default)?.strip_prefix('=')?.parse().ok())
            };
            tres(record, key).get(&Resource::AnyGpu).copied().or_else(by_default)
        };
        let [per_node, per_task, per_job] =
            ["TresPerNode", "TresPerTask", "TresPerJob"].map(|key| tres(record, key));
        let has_gpus =
            [&per_node, &per_task, &per_job].iter().any(|amounts| amounts.contains_key(&Resource::AnyGpu));
        let memory_per_gpu =
            per_gpu("MemPerTres", "DefMemPerGPU").filter(|_| has_gpus).map(|mib| mib.saturating_mul(MIB));
        let memory = match (record.bytes("MinMemoryNode")?, record.bytes("MinMemoryCPU")?, memory_per_gpu) {
            (Some(bytes @ 1..), ..) if record.get("MemPerTres").is_none() => Memory::PerNode(bytes),
            (_, _, Some(bytes)) => Memory::PerGpu(bytes),
            (_, Some(bytes), _) => Memory::PerCpu(bytes),
            (Some(_), ..) => Memory::All,
            _ => Memory::Unstated,
        };
        Ok(Self {
            cpus_per_task: record.number("CPUs/Task")?.unwrap_or(1),
            least_cpus: record.number("MinCPUsNode")?.unwrap_or(1),
            cpus_per_gpu: per_gpu("CpusPerTres", "DefCpuPerGPU").unwrap_or(0),
            per_node,
            per_task,
            memory,
        })
    }

    /// Memory by the CPU is charged for whole cores of `threads` each.
    fn of_node(&self, tasks: u64, cpus: u64, mut amounts: Amounts, threads: u64) -> Amounts {
        let of_tasks = self.per_task.iter().map(|(resource, count)| (resource, count.saturating_mul(tasks)));
        for (resource, count) in
            of_tasks.chain(self.per_node.iter().map(|(resource, &count)| (resource, count)))
        {
            let amount = amounts.entry(resource.clone()).or_default();
            *amount = count.max(*amount);
        }
        let gpus = amounts.get(&Resource::AnyGpu).copied().unwrap_or(0);
        let cpus = [
            self.least_cpus,
            tasks.saturating_mul(self.cpus_per_task),
            gpus.saturating_mul(self.cpus_per_gpu),
        ]
        .into_iter()
        .fold(cpus, u64::max);
        amounts.insert(Resource::Cpu, cpus.saturating_mul(CPU));
        let memory = match self.memory {
            Memory::Unstated | Memory::All => return amounts,
            Memory::PerNode(bytes) => bytes,
            Memory::PerCpu(bytes) => {
                bytes.saturating_mul(cpus.checked_next_multiple_of(threads).unwrap_or(cpus))
            }
            Memory::PerGpu(bytes) => bytes.saturating_mul(gpus),
        };
        amounts.insert(Resource::Memory, memory);
        amounts
    }
}

fn unmodelled(record: &Record, amounts: &Amounts) -> Vec<String> {
    let is_set = |key| record.get(key).is_some_and(|value| value.contains(|c: char| !"0*:".contains(c)));
    let shares_gpus =
        ["shard", "mps"].iter().any(|name| amounts.contains_key(&Resource::Other((*name).to_owned())));
    let has_shape = record.get("NtasksPerN:B:S:C").is_some_and(|counts| !counts.ends_with(":*:*"));
    let uses = [
        (is_set("Reservation"), "a reservation"),
        (is_set("Licenses"), "licences"),
        (is_set("HetJobId"), "the other parts of a heterogeneous job"),
        (is_set("Contiguous") || is_set("Switches") || is_set("SegmentSize"), "the network's topology"),
        (is_set("MinTmpDiskNode"), "temporary disk"),
        (
            is_set("ReqB:S:C:T")
                || is_set("TresPerSocket")
                || has_shape
                || record.get("GresEnforceBind") == Some("Yes"),
            "sockets and cores",
        ),
        (shares_gpus, "which GPUs can be shared"),
        (matches!(exclusivity(record), Some("USER" | "MCS" | "TOPO")), "who else uses a node"),
    ];
    uses.into_iter().filter(|&(is_used, _)| is_used).map(|(_, what)| what.to_owned()).collect()
}

fn conditions(
    record: &Record,
    partitions: &[&str],
    nodes: u64,
    unmodelled: &mut Vec<String>,
) -> Outcome<Vec<Condition>> {
    let mut conditions = Vec::from_iter(
        (!partitions.is_empty()).then(|| Condition::one_of("partition", partitions.iter().copied())),
    );
    let names =
        |key| record.get(key).map(|list| list.parse::<HostList>().map(|list| list.names())).transpose();
    conditions.extend(
        names("ExcNodeList")?.map(|names| Condition::new("name", Test::NotIn(names.into_iter().collect()))),
    );
    match names("ReqNodeList")? {
        Some(names) if names.len() as u64 >= nodes => {
            conditions.push(Condition::one_of("name", names.iter().map(String::as_str)))
        }
        Some(_) => unmodelled.push("a list of nodes that it must include".to_owned()),
        None => {}
    }
    match record.get("Features") {
        Some(text) if text.contains(['[', '(', '*']) || (text.contains('|') && text.contains(['&', ','])) => {
            unmodelled.push(format!("the constraint {text}"));
        }
        Some(text) => {
            conditions.extend(text.split(['&', ',']).map(|any| Condition::one_of("feature", any.split('|'))))
        }
        None => {}
    }
    Ok(conditions)
}

impl Dialect for Options {
    fn cure(&self, fix: &Fix) -> Option<Cure> {
        match fix {
            Fix::Lift(node, bar) if bar.kind != BarKind::Reserved => {
                let command = format!("scontrol update {} state=resume", quoted(&format!("nodename={node}")));
                Cure::new("As an administrator, when the node is ready", command)
            }
            Fix::Ask(chunk) => Cure::new("Submit it with these options instead", options(chunk)),
            _ => None,
        }
    }
}

fn options(chunk: &Chunk) -> String {
    let has_type = |name: &str| {
        chunk
            .amounts
            .keys()
            .any(|other| other.name().is_some_and(|other| other.starts_with(&format!("{name}:"))))
    };
    let has_gpu_type = chunk.amounts.keys().any(|resource| matches!(resource, Resource::Gpu(_)));
    let (mut options, mut gres) = (vec![format!("--nodes={}", chunk.count)], Vec::new());
    for (resource, amount) in &chunk.amounts {
        match resource {
            Resource::AnyGpu if !has_gpu_type => gres.push(format!("gpu:{amount}")),
            Resource::Gpu(name) => gres.push(format!("gpu:{name}:{amount}")),
            Resource::Other(name) if !has_type(name) => gres.push(format!("{name}:{amount}")),
            Resource::Cpu => options
                .extend(["--ntasks-per-node=1".to_owned(), format!("--cpus-per-task={}", amount / CPU)]),
            Resource::Memory => options.push(format!("--mem={}M", amount / MIB)),
            _ => {}
        }
    }
    options.extend(chunk.whole.contains(&Resource::Cpu).then(|| "--exclusive".to_owned()));
    options.extend((!gres.is_empty()).then(|| format!("--gres={}", gres.join(","))));
    let features =
        chunk.conditions.iter().filter(|condition| condition.key == "feature").map(Condition::value);
    let features = features.collect::<Option<Vec<_>>>().filter(|features| !features.is_empty());
    options.extend(features.map(|features| format!("--constraint={}", features.join("&"))));
    options.iter().map(|option| quoted(option)).collect::<Vec<_>>().join(" ")
}
