//! Keeps what matters of the jobs other than the one that is explained: what the running ones hold, and the rank and
//! the planned start of the pending ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use gpufence::slurm::gres::Gres;

use super::accounts::split_bracket;
use super::record::Record;
use super::time::{Moment, parse_minutes};
use super::{count_in_list, gres_amounts};
use crate::cluster::model::{Holder, Lifetime};
use crate::cluster::resource::{Amounts, CPU, MIB, Resource};

/// The prefix of the names of gpufence's holds. We skip those jobs, because the node's comment describes them.
const HOLD_NAME: &str = "gpufence-hold-";
/// How many started jobs we use to work out the present time, from their start and run time. Every job that has never
/// been suspended gives the same time.
const MAX_CLOCKS: usize = 100;

/// A job that has resources.
pub struct Started {
    pub id: u64,
    pub user: u32,
    pub account: Rc<str>,
    pub qos: Rc<str>,
    pub partition: Rc<str>,
    /// The id of its array, if it is a task of one.
    pub array: Option<u64>,
    pub has_gpus: bool,
}

/// A job that waits.
pub struct Pending {
    pub priority: u64,
    /// Its partitions, with commas between them.
    pub partitions: Box<str>,
    pub reason: Box<str>,
    pub dependency: Box<str>,
    /// When and on which nodes the backfill scheduler plans to start it.
    pub plan: Option<(Moment, Box<str>)>,
}

/// The jobs that have been read. One that is in several inputs counts once.
#[derive(Default)]
pub struct Others {
    pub started: Vec<Started>,
    pub pending: HashMap<u64, Pending>,
    pub holders: Vec<Holder>,
    /// The latest time that any record shows to have passed, which stands for the present in saved output.
    pub latest_time: Option<Moment>,
    seen: BTreeSet<u64>,
    /// One copy of the name of each account, QOS and partition, for all the jobs that have it.
    names: BTreeSet<Rc<str>>,
    /// The amounts for each text of GRES that has been parsed. Very many jobs have the same few.
    gres: BTreeMap<String, Amounts>,
}

/// The fields that we use of each job, found in one pass, because a cluster can have very many jobs.
#[derive(Default)]
struct Fields<'a> {
    id: &'a str,
    array: &'a str,
    name: &'a str,
    user: &'a str,
    priority: &'a str,
    account: &'a str,
    qos: &'a str,
    state: &'a str,
    reason: &'a str,
    dependency: &'a str,
    run_time: &'a str,
    start: &'a str,
    last_considered: &'a str,
    partition: &'a str,
    planned_nodes: &'a str,
}

impl<'a> Fields<'a> {
    /// Takes the first value of each field. One that the record lacks is empty.
    fn of(job: &'a Record) -> Self {
        let mut fields = Self::default();
        // All of them come before the job's size.
        for (key, value) in job.pairs().take_while(|&(key, _)| key != "NumNodes") {
            let field = match key {
                "JobId" => &mut fields.id,
                "ArrayJobId" => &mut fields.array,
                "JobName" => &mut fields.name,
                "UserId" => &mut fields.user,
                "Priority" => &mut fields.priority,
                "Account" => &mut fields.account,
                "QOS" => &mut fields.qos,
                "JobState" => &mut fields.state,
                "Reason" => &mut fields.reason,
                "Dependency" => &mut fields.dependency,
                "RunTime" => &mut fields.run_time,
                "StartTime" => &mut fields.start,
                "LastSchedEval" => &mut fields.last_considered,
                "Partition" => &mut fields.partition,
                "SchedNodeList" => &mut fields.planned_nodes,
                _ => continue,
            };
            if field.is_empty() && value != "(null)" {
                *field = value;
            }
        }
        fields
    }
}

/// Returns the number in a job's `UserId`, such as `ann(1001)`.
pub fn user_number(user_id: &str) -> Option<u32> {
    split_bracket(user_id).1.parse().ok()
}

impl Others {
    /// Stores what matters of a job, unless it has been read before.
    pub fn add(&mut self, job: &Record) {
        let fields = Fields::of(job);
        let Some(id) = fields.id.parse().ok().filter(|&id| self.seen.insert(id)) else { return };
        match fields.state {
            state if super::reasons::is_pending(state) => self.add_pending(id, &fields),
            "RUNNING" | "SUSPENDED" | "COMPLETING" | "CONFIGURING" => self.add_started(id, &fields, job),
            _ => {}
        }
    }

    /// Returns how many different jobs have been read, in any state.
    pub fn count(&self) -> usize {
        self.seen.len()
    }

    /// Stores a pending job.
    fn add_pending(&mut self, id: u64, fields: &Fields) {
        self.latest_time = self.latest_time.max(Moment::parse(fields.last_considered));
        let start = Moment::parse(fields.start).filter(|_| !fields.planned_nodes.is_empty());
        let job = Pending {
            priority: fields.priority.parse().unwrap_or(0),
            partitions: fields.partition.into(),
            reason: fields.reason.into(),
            dependency: fields.dependency.into(),
            plan: start.map(|start| (start, fields.planned_nodes.into())),
        };
        self.pending.insert(id, job);
    }

    /// Stores a job that has resources, unless it is one of gpufence's holds.
    fn add_started(&mut self, id: u64, fields: &Fields, job: &Record) {
        let user = user_number(fields.user).unwrap_or(u32::MAX);
        if user == 0 && fields.name.starts_with(HOLD_NAME) {
            return;
        }
        if self.started.len() < MAX_CLOCKS {
            let present = Moment::parse(fields.start).zip(parse_minutes(fields.run_time));
            self.latest_time =
                self.latest_time.max(present.map(|(start, minutes)| start.plus_minutes(minutes)));
        }
        let first_holder = self.holders.len();
        self.add_holders(fields, job);
        let mut held = self.holders[first_holder..].iter().flat_map(|holder| &holder.amounts);
        // Without `--details` we see nothing of what it holds, so it may have GPUs.
        let has_gpus = first_holder == self.holders.len() || held.any(|(resource, _)| resource.is_gpu());
        let [account, qos, partition] =
            [fields.account, fields.qos, fields.partition].map(|name| self.share(name));
        self.started.push(Started {
            id,
            user,
            account,
            qos,
            partition,
            array: fields.array.parse().ok(),
            has_gpus,
        });
    }

    /// Returns the shared copy of a name.
    fn share(&mut self, name: &str) -> Rc<str> {
        self.names.get(name).cloned().unwrap_or_else(|| {
            let shared = Rc::from(name);
            self.names.insert(Rc::clone(&shared));
            shared
        })
    }

    /// Records what a job holds on each of its nodes, without changing the nodes' usage. This comes from the lines that
    /// `--details` adds, such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=100 GRES=gpu:2(IDX:0-1)`; without them nothing is
    /// recorded. A suspended job holds no CPUs, and memory that is not a number counts as zero.
    fn add_holders(&mut self, fields: &Fields, job: &Record) {
        let mut shares = Vec::<(&str, Vec<(Resource, u64)>)>::new();
        for (key, value) in job.pairs().take_while(|&(key, _)| key != "MinCPUsNode") {
            match (key, shares.last_mut()) {
                ("Nodes", _) => shares.push((value, Vec::new())),
                ("CPU_IDs", Some((_, amounts))) if fields.state != "SUSPENDED" => {
                    amounts.push((Resource::Cpu, count_in_list(value).saturating_mul(CPU)))
                }
                ("Mem", Some((_, amounts))) => {
                    amounts.push((Resource::Memory, value.parse().unwrap_or(0u64).saturating_mul(MIB)))
                }
                ("GRES", Some((_, amounts))) => {
                    if !self.gres.contains_key(value) {
                        self.gres.insert(value.to_owned(), gres_amounts(&Gres::parse_list(value)));
                    }
                    amounts.extend(
                        self.gres[value].iter().map(|(resource, &amount)| (resource.clone(), amount)),
                    );
                }
                _ => {}
            }
        }
        let lifetime = if fields.state == "COMPLETING" { Lifetime::Ending } else { Lifetime::Finite };
        self.holders.extend(shares.into_iter().map(|(nodes, amounts)| Holder {
            name: ["job ", fields.id].concat(),
            location: nodes.to_owned(),
            amounts: amounts.into(),
            lifetime,
        }));
    }
}
