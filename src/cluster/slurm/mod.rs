//! Reads `scontrol --details show node`, `job`, `partition` and `config`.

mod job;
mod record;

use std::collections::BTreeMap;

use super::input::{Input, Outcome, Query};
use super::model::{Bar, BarKind, Cluster, Gpus, Holder, Node, Part, Scheduler, Taint};
use super::request::Job;
use super::resource::{self, Amounts, CPU, MIB, Resource};
use crate::slurm::gres::Gres;
use crate::text::hostlist::HostList;
use record::Record;

const STARTS: [&str; 7] = [
    "NodeName=",
    "JobId=",
    "PartitionName=",
    "Configuration data as of",
    "No jobs in the system",
    "No partitions in",
    "No nodes in",
];
/// The key of the taint that only a job with a reservation tolerates.
const RESERVATION: &str = "reservation";

#[derive(Default)]
pub struct Reports<'a> {
    wanted: Option<&'a str>,
    nodes: BTreeMap<String, Part>,
    holders: Vec<Holder>,
    job: Option<Record>,
    site: job::Site,
}

pub fn recognises(start: &[u8]) -> bool {
    STARTS.iter().any(|known| start.starts_with(known.as_bytes()))
}

impl<'a> Reports<'a> {
    pub fn new(wanted: Option<&'a str>) -> Self {
        Self { wanted, ..Self::default() }
    }

    pub fn queries(&self) -> Vec<Query> {
        let mut queries = vec![Query::needed("scontrol --all --details show node", None)];
        if self.wanted.is_some() {
            // The job comes by itself first, so that no other job's name can pose as it.
            queries.push(Query::needed("scontrol --all --details show job --", self.wanted));
            queries.extend(
                ["job", "partition", "config"]
                    .map(|what| Query::optional(&format!("scontrol --all --details show {what}"))),
            );
        }
        queries
    }

    pub fn read(&mut self, input: &mut Input) -> Outcome<()> {
        let mut record = Record::default();
        let was_found = self.job.is_some();
        let mut has_jobs = false;
        input.for_lines(|line| {
            if recognises(line.as_bytes()) {
                // A job's name can hold line ends, and so pose as a node.
                if std::mem::replace(&mut has_jobs, line.starts_with("JobId=")) && !has_jobs {
                    return Err("something else follows the jobs; save them last, or in a file of their own"
                        .to_owned());
                }
                self.take(&mut record, was_found)?;
            }
            match line.split_once(" = ").filter(|_| record.kind().is_empty()) {
                Some((key, value)) => _ = self.site.settings.insert(key.trim().to_owned(), value.to_owned()),
                _ => record.add_line(line),
            }
            Ok(())
        })?;
        self.take(&mut record, was_found)
    }

    fn take(&mut self, record: &mut Record, was_found: bool) -> Outcome<()> {
        let name = record.get(record.kind()).unwrap_or_default().to_owned();
        let taken = match record.kind() {
            "NodeName" => self.take_node(record, &name),
            "PartitionName" => {
                self.site.partitions.insert(name.clone(), std::mem::take(record));
                Ok(())
            }
            "JobId" if record.get("JobState") == Some("RUNNING") && !self.is_wanted(record) => {
                self.take_holder(record, &name);
                Ok(())
            }
            "JobId" if self.is_wanted(record) && !was_found => {
                // Of an array, the tasks that wait.
                if self.job.as_ref().is_none_or(|known| known.get("JobState") != Some("PENDING")) {
                    self.job = Some(std::mem::take(record));
                }
                Ok(())
            }
            _ => Ok(()),
        };
        record.clear();
        taken.map_err(|problem| format!("in the record of {name:.64} before here, {problem}"))
    }

    fn is_wanted(&self, job: &Record) -> bool {
        let Some(wanted) = self.wanted else { return false };
        match wanted.split_once(['_', '+']) {
            None => ["JobId", "ArrayJobId"].iter().any(|key| job.get(key) == Some(wanted)),
            Some((leader, offset)) if wanted.contains('+') => {
                (job.get("HetJobId"), job.get("HetJobOffset")) == (Some(leader), Some(offset))
            }
            Some((array, task)) => {
                let tasks = || {
                    format!("[{}]", job.get("ArrayTaskId")?.split(['%', ':']).next()?)
                        .parse::<HostList>()
                        .ok()
                };
                job.get("ArrayJobId") == Some(array) && tasks().is_none_or(|tasks| tasks.contains(task))
            }
        }
    }

    /// In place of a job that `sbatch` would refuse.
    pub fn suppose(&mut self, gres: &str) -> Outcome<()> {
        if gres.contains(char::is_whitespace) || Gres::parse_list(gres).is_empty() {
            return Err(format!("{gres:?} is not like gpu:h100:2"));
        }
        let line = format!("JobId=--gres={gres} JobState=PENDING NumNodes=1-1 NumCPUs=1 TresPerNode={gres}");
        self.job.insert(Record::default()).add_line(&line);
        Ok(())
    }

    fn take_node(&mut self, record: &Record, name: &str) -> Outcome<()> {
        let mut part = Part { name: name.to_owned(), ..Part::default() };
        part.label("name", name);
        for (key, field) in [("partition", "Partitions"), ("feature", "AvailableFeatures")] {
            record
                .get(field)
                .into_iter()
                .flat_map(|list| list.split(','))
                .for_each(|value| part.label(key, value));
        }
        let cpus = record.number("CPUEfctv")?.or(record.number("CPUTot")?).ok_or("CPUTot is missing")?;
        let memory = record
            .bytes("RealMemory")?
            .unwrap_or(0)
            .saturating_sub(record.bytes("MemSpecLimit")?.unwrap_or(0));
        let gres = Gres::parse_list(record.get("Gres").unwrap_or_default());
        let mut totals = gres_amounts(&gres);
        totals.extend([(Resource::Cpu, cpus.saturating_mul(CPU)), (Resource::Memory, memory)]);
        part.set_totals(totals);
        part.use_up(&Resource::Cpu, record.number("CPUAlloc")?.unwrap_or(0).saturating_mul(CPU), false);
        part.use_up(&Resource::Memory, record.bytes("AllocMem")?.unwrap_or(0), false);
        self.site.max_threads = self.site.max_threads.max(record.number("ThreadsPerCore")?.unwrap_or(1));

        let typed = part
            .stock
            .keys()
            .filter_map(|resource| Some((resource.name().filter(|_| resource.is_gpu())?, resource)));
        part.gpus = typed
            .map(|(name, resource)| Gpus {
                type_name: name.to_owned(),
                resource: resource.clone(),
                unhealthy: 0,
            })
            .collect();
        if part.gpus.is_empty() && gres.iter().any(Gres::is_gpu) {
            part.gpus.push(Gpus { type_name: "gpu".to_owned(), resource: Resource::AnyGpu, unhealthy: 0 });
        }
        if !gres.is_empty() {
            use_gres(&mut part, record)?;
        }
        part.bars = bars(record);
        self.nodes.insert(name.to_owned(), part);
        Ok(())
    }

    /// `--details` adds lines such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=100 GRES=gpu:2(IDX:0-1)`.
    fn take_holder(&mut self, job: &Record, id: &str) {
        let mut shares = Vec::<(&str, Amounts)>::new();
        for (key, value) in job.pairs() {
            match (key, shares.last_mut()) {
                ("Nodes", _) => shares.push((value, Amounts::new())),
                ("CPU_IDs", Some((_, amounts))) => {
                    _ = amounts.insert(Resource::Cpu, count_in_list(value).saturating_mul(CPU))
                }
                ("Mem", Some((_, amounts))) => {
                    _ = amounts.insert(Resource::Memory, value.parse().unwrap_or(0u64).saturating_mul(MIB))
                }
                ("GRES", Some((_, amounts))) => amounts.extend(gres_amounts(&Gres::parse_list(value))),
                _ => {}
            }
        }
        self.holders.extend(shares.into_iter().map(|(place, amounts)| Holder {
            name: format!("job {id}"),
            place: place.to_owned(),
            amounts: amounts.into_iter().collect(),
            is_lasting: false,
        }));
    }

    pub fn finish(self) -> Outcome<(Cluster, Option<Job>)> {
        if self.nodes.is_empty() {
            return Err(
                "there is no node in the input; add the output of `scontrol --details show node`".to_owned()
            );
        }
        if let (Some(wanted), None) = (self.wanted, &self.job) {
            return Err(format!("there is no job {wanted} in the input"));
        }
        let job = self.job.map(|record| job::job(&record, &self.site, self.wanted)).transpose()?;
        let nodes = self.nodes.into_values().map(Node::whole).collect();
        Ok((Cluster { scheduler: Scheduler::Slurm, nodes, holders: self.holders, gaps: Vec::new() }, job))
    }
}

/// A GRES with a type counts for its name as well.
fn gres_amounts(list: &[Gres]) -> Amounts {
    let mut amounts = Amounts::new();
    for Gres { name, type_name, count, .. } in list {
        let (any, typed) = match name.as_str() {
            "gpu" => (Resource::AnyGpu, type_name.clone().map(Resource::Gpu)),
            _ => (
                Resource::Other(name.clone()),
                type_name.as_ref().map(|kind| Resource::Other(format!("{name}:{kind}"))),
            ),
        };
        typed.into_iter().chain([any]).for_each(|resource| resource::add(&mut amounts, resource, *count));
    }
    amounts
}

fn use_gres(part: &mut Part, record: &Record) -> Outcome<()> {
    let Some(text) = record.get("GresUsed") else {
        let is_idle = part.stock_of(&Resource::Cpu).used == 0;
        return if is_idle {
            Ok(())
        } else {
            Err("GresUsed is missing; run scontrol with --details".to_owned())
        };
    };
    let mut used = Gres::parse_list(text);
    // A GPU that serves shards or MPS is lost to jobs that want it whole.
    for (share, detail) in Gres::with_details(text).filter(|(gres, _)| gres.is_shared()) {
        let count = match detail.strip_prefix("IDX:") {
            Some(list) => count_in_list(list),
            None => detail.split(',').filter(|load| !load.starts_with("0/")).count() as u64,
        };
        used.push(Gres { name: "gpu".to_owned(), count, ..share });
    }
    if let [only] = &part.gpus[..] {
        used.iter_mut()
            .filter(|gres| gres.is_gpu())
            .for_each(|gres| gres.type_name = only.resource.name().map(str::to_owned));
    }
    gres_amounts(&used).iter().for_each(|(resource, &amount)| part.use_up(resource, amount, false));
    Ok(())
}

/// Of the numbers in `0-3,8`.
fn count_in_list(list: &str) -> u64 {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? as u64 + 1)
    };
    list.split(',').filter_map(length).sum()
}

fn bars(record: &Record) -> Vec<Bar> {
    let state = record.get("State").unwrap_or_default();
    let has = |flags: &[&str]| {
        state.split('+').any(|own| flags.contains(&own.trim_end_matches(['*', '~', '#', '%', '$', '@', '!'])))
    };
    // Slurm adds who set it, and when.
    let reason = record.get("Reason").map(|reason| reason.rsplit_once(" [").map_or(reason, |(text, _)| text));
    let mut bars = Vec::new();
    if has(&["DRAIN", "DRAINED", "DRAINING", "FAIL", "INVALID_REG"]) {
        bars.push(Bar::new(BarKind::Drained, reason));
    } else if has(&[
        "DOWN",
        "NOT_RESPONDING",
        "UNKNOWN",
        "FUTURE",
        "REBOOT_ISSUED",
        "POWERING_DOWN",
        "BLOCKED",
    ]) && !has(&["POWERING_UP"])
    {
        bars.push(Bar::new(BarKind::Down, reason.or(Some(state))));
    }
    if has(&["RESERVED", "MAINT", "MAINTENANCE"]) {
        let taint = Some(Taint { key: RESERVATION.to_owned(), ..Taint::default() });
        bars.push(Bar { taint, ..Bar::new(BarKind::Reserved, record.get("ReservationName")) });
    }
    bars
}
