//! Makes a job to explain from a Slurm record, or from a request that has not been submitted.

use std::collections::{BTreeMap, BTreeSet};

use gpufence::slurm::gres::Gres;

use super::accounts::split_bracket;
use super::advice::{Adviser, MAX_TRIALS};
use super::assess::{Assessment, Prospect, Situation};
use super::record::Record;
use super::site::Site;
use super::time::Moment;
use super::{node, reasons};
use crate::cluster::access::Caller;
use crate::cluster::error::{Error, Result, SlurmError};
use crate::cluster::model::BarKind;
use crate::cluster::policy::{Hindrance, Outlook, Policy};
use crate::cluster::request::{Change, Fix, FixWriter, Job};
use crate::text::words::{counted, quoted, some_of};

/// How many of the caller's jobs are explained when none is named.
const MAX_OWN_JOBS: usize = 10;

/// How much is worked out for a job.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only its verdict and the causes.
    Brief,
    /// Also the changes that would help it.
    Advice,
    /// The same for a job that has not been submitted.
    Imaginary,
}

/// Writes the command that resumes a node. Changes to the job come from the [`Adviser`].
struct NodeResumer {
    /// The nodes that the command would not bring back, in the order of their names.
    stuck: Vec<String>,
}

impl FixWriter for NodeResumer {
    /// Writes the command only for a node that an administrator can resume with it. It would change nothing on a node
    /// that does not answer or is reserved, and gpufence would drain a node again for a fault that has not passed.
    fn fix_for(&self, change: &Change) -> Option<Fix> {
        let Change::RemoveBar(node, bar) = change else { return None };
        let command = format!("scontrol update {} state=resume", quoted(&format!("nodename={node}")));
        ([BarKind::Drained, BarKind::Down].contains(&bar.kind)
            && !bar.was_set_by_gpufence()
            && self.stuck.binary_search_by(|name| name.as_str().cmp(node)).is_err())
        .then(|| Fix::new("As an administrator, when the node is ready", command))
    }
}

/// Converts a job's record, and calls the job `name`. Fails if the state is
/// missing, or a number, size or node list is invalid.
pub fn make_job(record: &Record, name: &str, situation: Situation, depth: Depth) -> Result<Job> {
    let not_waiting = match record.get("JobState").ok_or(SlurmError::NoJobState)? {
        state if reasons::is_pending(state) => None,
        state => {
            let on_nodes = record.get("NodeList").map(|list| format!(" on {list}")).unwrap_or_default();
            Some(format!("is {}{on_nodes}", state.to_lowercase()))
        }
    };
    record.check_list_lengths().map_err(|error| error.in_job(name))?;
    let assessment =
        situation.assess(record, depth == Depth::Imaginary).map_err(|error| error.in_job(name))?;
    let pending_reason = reasons::classify(record.get("Reason").unwrap_or_default());
    let (request, policy) = (
        assessment.request.clone(),
        not_waiting.is_none().then(|| policy_for(record, assessment, situation, depth)),
    );
    let (name, policy) = (name.to_owned(), policy.unwrap_or_default());
    let stuck =
        situation.nodes.iter().filter(|node| node.parts[0].label_values(node::STUCK).next().is_some());
    let fix_writer = Box::new(NodeResumer { stuck: stuck.map(|node| node.name.clone()).collect() });
    Ok(Job { name, not_waiting, request, pending_reason, policy, fix_writer })
}

/// Gathers the hindrances of a pending job, its expected start and the advice.
fn policy_for(record: &Record, mut assessment: Assessment, situation: Situation, depth: Depth) -> Policy {
    let site = situation.site;
    let lasting = reasons::lasting_hindrances(record, site);
    let unexplained = unexplained_reason(record, &assessment, site);
    let expected_start =
        record.get("StartTime").and_then(Moment::parse).filter(|&start| Some(start) > site.now);

    // We cannot tell what a change would do to a hindrance that we know only by Slurm's word for it.
    let is_kept_waiting =
        !lasting.is_empty() || unexplained.as_ref().is_some_and(|reason| reason.outlook > Outlook::Queued);
    let is_beyond_advice =
        lasting.iter().chain(&unexplained).any(|hindrance| hindrance.outlook == Outlook::Never);
    let mut policy = Policy::of(lasting.into_iter().chain(unexplained));
    if depth != Depth::Brief && !is_beyond_advice {
        let is_submitted = depth != Depth::Imaginary;
        let original = &assessment;
        let adviser = Adviser {
            situation,
            record,
            original,
            is_submitted,
            is_kept_waiting,
            expected_start,
            trials_left: MAX_TRIALS,
        };
        policy.advice = adviser.advise();
    }
    policy.hindrances.append(&mut assessment.findings.hindrances);
    policy.notes.extend(situation.note_on_whole_nodes(&assessment.request));
    let will_start = assessment.prospect < Prospect::Stalls
        && policy.gravest().is_none_or(|gravest| gravest.outlook <= Outlook::Passes);
    policy.expected_start = expected_start.filter(|_| will_start).map(Moment::in_full);
    policy
}

/// Returns what Slurm's reason means, unless the assessment has found the same with its figures.
fn unexplained_reason(record: &Record, assessment: &Assessment, site: &Site) -> Option<Hindrance> {
    let reason = record.get("Reason").unwrap_or_default();
    let mut meaning = reasons::meaning(reason)?;
    let is_rule = reasons::is_about_accounting(reason) || reasons::is_about_partition(reason);
    let least = if meaning.outlook == Outlook::Never { Outlook::Never } else { Outlook::Passes };
    let has_figures = |hindrance: &Hindrance| {
        hindrance.outlook >= least
            && assessment
                .short_window
                .as_ref()
                .is_none_or(|window| !hindrance.cause.starts_with(&window.cause))
    };
    if is_rule && assessment.findings.hindrances.iter().any(has_figures) {
        return None;
    }
    let has_partition = site
        .partitions
        .get(&assessment.partition)
        .is_some_and(|partition| partition.get("MaxTime").is_some());
    let is_worked_out = match reason {
        "PartitionTimeLimit" | "PartitionDown" | "PartitionInactive" => has_partition,
        _ => reasons::is_about_accounting(reason) && !assessment.findings.may_meet_limit,
    };
    // The reason is about one of the job's partitions, and we do not know which.
    let is_of_several = record.get("Partition").is_some_and(|list| list.contains(','));
    if is_of_several && is_worked_out {
        return None;
    } else if is_worked_out {
        return Some(Hindrance::new(
            Outlook::Unclear,
            "the reason that Slurm gives does not match the limits as they are now",
        ));
    } else if is_of_several && meaning.outlook > Outlook::Passes {
        meaning.outlook = Outlook::Unclear;
    } else if reason == "PartitionTimeLimit" {
        let what = "Lower its time limit to the partition's maximum. A user cannot raise the limit again once the job runs";
        meaning = meaning.with_fix(what, reasons::time_limit_of_partition(record, &assessment.partition));
    }
    Some(meaning)
}

/// Makes the record of a job that asks for `gres` and one CPU on one node, as the caller would submit it to `partition`
/// or else to the default one. This stands in for a job that `sbatch` would refuse. Fails if `gres` has white space or no valid entry, or if the partitions are known and that is
/// none of them.
pub fn imagine(gres: &str, partition: Option<&str>, site: &Site) -> Result<Record> {
    if gres.contains(char::is_whitespace) || Gres::parse_list(gres).is_empty() {
        return Err(SlurmError::InvalidGres(gres.to_owned()).into());
    }
    if let Some(name) =
        partition.filter(|&name| !site.partitions.is_empty() && !site.partitions.contains_key(name))
    {
        let known = site.partitions.keys().cloned().collect();
        return Err(Error::NoSuchRoute { noun: "partition", name: name.to_owned(), known });
    }
    let partition = partition.or(site.default_partition()).unwrap_or_default();
    let caller = site.caller();
    let user = caller.map(|caller| format!("{}({})", caller.name, caller.id)).unwrap_or_default();
    let default =
        caller.and_then(|caller| site.accounts.of_user(caller.id).find(|association| association.is_default));
    let account = default.map_or("", |association| &association.account);
    let qos_access = site
        .accounts
        .qos_access
        .iter()
        .filter(|access| access.account == account && ["", partition].contains(&&*access.partition));
    let qos =
        qos_access.max_by_key(|access| &access.partition).and_then(|access| access.default_qos.as_deref());
    Ok(Record::default().with_fields(&[
        ("JobId", "new"),
        ("UserId", &user),
        ("Account", account),
        ("QOS", qos.unwrap_or_default()),
        ("JobState", "PENDING"),
        ("Partition", partition),
        ("NumNodes", "1-1"),
        ("NumCPUs", "1"),
        ("TresPerNode", gres),
    ]))
}

/// The caller's pending jobs.
pub struct OwnJobs {
    caller: Caller,
    /// The records of the first few, by their ids.
    first: BTreeMap<u64, Record>,
    /// The ids of the rest.
    rest: BTreeSet<u64>,
}

impl OwnJobs {
    /// Starts with no job of the `caller`.
    pub fn of(caller: Caller) -> Self {
        Self { caller, first: BTreeMap::new(), rest: BTreeSet::new() }
    }

    /// Takes note of a job if it is pending and the caller's. Names are compared, since output may come from a machine
    /// that numbers its users differently.
    pub fn add(&mut self, job: &Record) {
        let (owner, number) = split_bracket(job.get("UserId").unwrap_or_default());
        let is_own =
            owner == self.caller.name || (self.caller.name == number && number == self.caller.id.to_string());
        let id = job
            .number("JobId")
            .ok()
            .flatten()
            .filter(|_| is_own && job.get("JobState").is_some_and(reasons::is_pending));
        let Some(id) = id else { return };
        if self.first.len() < MAX_OWN_JOBS || self.first.last_key_value().is_some_and(|(&last, _)| id <= last)
        {
            self.first.entry(id).or_insert_with(|| job.clone());
        } else {
            self.rest.insert(id);
        }
        if self.first.len() > MAX_OWN_JOBS {
            self.rest.extend(self.first.pop_last().map(|(id, _)| id));
        }
    }

    /// Returns the oldest jobs, and a note that counts the rest by Slurm's reasons. Fails if one cannot be understood.
    pub fn finish(self, situation: Situation) -> Result<(Vec<Job>, Vec<String>)> {
        let jobs = self
            .first
            .values()
            .map(|job| make_job(job, &reasons::id_for_commands(job), situation, Depth::Brief));
        let mut counts = BTreeMap::<&str, usize>::new();
        for job in self.rest.iter().filter_map(|id| situation.site.others.pending.get(id)) {
            *counts.entry(&job.reason).or_default() += 1;
        }
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let counts: Vec<_> =
            counts.into_iter().map(|(reason, count)| format!("{reason:.60} ({count})")).collect();
        let note = format!(
            "Not shown: {}, for which Slurm says {}.",
            counted(self.rest.len(), "later job"),
            some_of(&counts)
        );
        Ok((jobs.collect::<Result<_>>()?, Vec::from_iter((!self.rest.is_empty()).then_some(note))))
    }
}
