//! Parses the output of `scontrol --details show node`, `job`, `partition`, `reservation`, `config` and `assoc_mgr`.
//!
//! `node` turns a node into a part, and `job` turns a job into a request. `assess` adds what the `rules` and `backfill`
//! say about it, `advice` assesses changed forms of it, and `explain` makes the job that `why` gets. `usable` narrows
//! the cluster for `avail`.

mod accounts;
mod advice;
mod amend;
mod assess;
mod backfill;
mod explain;
mod job;
mod limits;
mod live;
mod node;
mod others;
mod partition;
mod reasons;
mod record;
mod reservation;
mod rules;
mod site;
mod time;
mod unmodelled;
mod usable;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gpufence::slurm::gres::Gres;
use gpufence::slurm::hostlist::HostList;

use super::access::Caller;
use super::error::{Error, ExpectedHeading, Result, SlurmError};
use super::input::{Input, Query};
use super::model::{Cluster, Node, Part, Scheduler};
use super::read::Wanted;
use super::request::Job;
use super::resource::{self, Amounts, Resource};
use assess::Situation;
use explain::{Depth, OwnJobs};
use record::Record;
use reservation::Reservation;
use time::Moment;

/// The environment in which we run Slurm's commands. A length of 0 keeps them from cutting long lists of tasks short.
pub const ENVIRONMENT: [(&str, &str); 2] = [("SLURM_TIME_FORMAT", time::FORMAT), ("SLURM_BITSTR_LEN", "0")];

/// The texts with which a record of `scontrol show`, or its message that there are none, begins.
const RECORD_STARTS: [&str; 10] = [
    "NodeName=",
    "JobId=",
    "PartitionName=",
    "ReservationName=",
    "Configuration data as of",
    accounts::HEADING,
    "No jobs in the system",
    "No partitions in",
    "No nodes in",
    NO_RESERVATIONS,
];
const NO_RESERVATIONS: &str = "No reservations in";

/// What has been read so far from Slurm's output.
pub struct Reports<'a> {
    wanted: Wanted<'a>,
    /// The id of the wanted job, in the form that `scontrol show job` accepts.
    plain_id: Option<String>,
    nodes: BTreeMap<String, Part>,
    /// The record of the wanted job, once it has been found.
    job: Option<Record>,
    /// The caller's pending jobs, if those are wanted.
    own_jobs: Option<OwnJobs>,
    site: site::Site,
}

/// Whether `start` is the beginning of what `scontrol show` prints: a node, job or partition, the configuration, or a
/// message that there are none.
pub fn recognises(start: &[u8]) -> bool {
    // Most lines are indented, and this spares them the comparisons.
    !start.starts_with(b" ") && RECORD_STARTS.iter().any(|known| start.starts_with(known.as_bytes()))
}

/// Fails if `line`, which is outside the output of `scontrol show assoc_mgr`, begins one of that output's records.
pub fn refuse_accounts_without_heading(line: &str) -> Result<()> {
    if accounts::starts_record(line) {
        return Err(SlurmError::DamagedAccountsHeading(ExpectedHeading::Output).into());
    }
    Ok(())
}

/// Returns whether `line` ends the record `current` and starts another, with the line as it is to be read. Its
/// indentation cannot tell, since people's copies add or lose that.
fn find_start_of_record<'a>(line: &'a str, current: &Record) -> (&'a str, bool) {
    let text = line.trim_ascii_start();
    if text.starts_with("ReservationName=") {
        // A reserved node names its reservation on a line like this, too.
        (text, text.contains(" StartTime="))
    } else if current.kind() == "ReservationName" && text.contains(" CoreIDs=") {
        // A reservation of cores has a line for each of its nodes.
        (line, false)
    } else {
        let line = if text == accounts::HEADING { text } else { record::unindent_first_line(line) };
        (line, recognises(line.as_bytes()))
    }
}

impl<'a> Reports<'a> {
    /// Starts with nothing read.
    pub fn new(wanted: Wanted<'a>) -> Self {
        let plain_id = if let Wanted::Job(id) = wanted { Some(record::plain_job_id(id)) } else { None };
        let own_jobs = matches!(wanted, Wanted::OwnJobs).then(|| OwnJobs::of(Caller::of_this_process()));
        Self { wanted, plain_id, nodes: BTreeMap::new(), job: None, own_jobs, site: site::Site::default() }
    }

    /// Returns the commands to run. They are the same few however many jobs there are. `avail` needs no jobs.
    pub fn queries(&self) -> Vec<Query> {
        let show = |what| format!("scontrol --all --details show {what}");
        let mut queries = vec![Query::required(&show("node"), None)];
        // Ask for the job by itself first, so that text in another job's name cannot pass for its record.
        queries.extend(self.plain_id.as_deref().map(|id| Query::required(&show("job --"), Some(id))));
        match self.wanted {
            Wanted::None => {}
            Wanted::OwnJobs => queries.push(Query::required(&show("job"), None)),
            _ => queries.push(Query::optional(&show("job"))),
        }
        let listings = ["partition", "reservation", "config", "assoc_mgr flags=assoc,qos"];
        queries.extend(listings.map(|what| Query::optional(&show(what))));
        queries
    }

    /// Notes that the input has come from the commands in `folder`, and asks the database for what they do not show.
    /// `has_all_listings` says that none of them has failed.
    pub fn use_live_commands(&mut self, folder: &Path, timeout: Duration, has_all_listings: bool) {
        let live = live::Live::new(folder, timeout, has_all_listings);
        live.ask_database(&mut self.site);
        self.site.live = Some(live);
    }

    /// Parses and stores all the records and settings in one file or command output. Fails if a node cannot be
    /// understood, or if any other kind of record follows a job, because a job's name could have forged it.
    pub fn read(&mut self, input: &mut Input) -> Result<()> {
        let mut record = Record::default();
        let found_in_earlier_input = self.job.is_some();
        let (mut is_among_jobs, mut is_among_accounts) = (false, false);
        input.for_each_line(|line| {
            if record.continue_free_text(line)? {
                return Ok(());
            }
            let (line, starts_record) = find_start_of_record(line, &record);
            if starts_record {
                // A job's name can contain line ends, and so pass for a node. Only jobs may follow a job.
                let starts_job = line.starts_with("JobId=");
                if is_among_jobs && !starts_job {
                    return Err(SlurmError::RecordAfterJobs.into());
                }
                (is_among_jobs, is_among_accounts) = (starts_job, line == accounts::HEADING);
                self.add_record(&mut record, found_in_earlier_input)?;
                if line.starts_with(NO_RESERVATIONS) {
                    self.site.reservations.get_or_insert_default();
                }
            }
            if is_among_accounts {
                return Ok(self.site.accounts.add_line(line).map_err(SlurmError::DamagedAccountsHeading)?);
            }
            refuse_accounts_without_heading(line)?;
            match record.kind().is_empty().then(|| line.split_once(" = ")).flatten() {
                Some((key, value)) => _ = self.site.settings.insert(key.trim().to_owned(), value.to_owned()),
                _ => record.add_line_of_output(line)?,
            }
            Ok(())
        })?;
        self.add_record(&mut record, found_in_earlier_input)
    }

    /// Stores a complete record as a node, a partition, a reservation or a job, drops any other, and empties
    /// `record`. If an earlier input had the wanted job, that record of it is kept. Otherwise its first pending record
    /// wins, or else its last. Fails only if a node or a reservation cannot be understood.
    fn add_record(&mut self, record: &mut Record, found_in_earlier_input: bool) -> Result<()> {
        let name = record.get(record.kind()).unwrap_or_default().to_owned();
        let in_record = |cause: Error| Error::InSlurmRecord { name: name.clone(), cause: cause.into() };
        record.check_is_whole().map_err(in_record)?;
        let outcome = match record.kind() {
            "NodeName" => self.add_node(record, &name),
            "PartitionName" => {
                self.site.partitions.insert(name.clone(), std::mem::take(record));
                Ok(())
            }
            "ReservationName" => Reservation::parse(record).map(|reservation| {
                self.site.reservations.get_or_insert_default().insert(name.clone(), reservation);
            }),
            "JobId" => {
                self.add_job(record, found_in_earlier_input);
                Ok(())
            }
            _ => Ok(()),
        };
        record.clear();
        outcome.map_err(in_record)
    }

    /// Stores what matters of a job, and takes its whole record if it is wanted. `avail` needs nothing of it.
    fn add_job(&mut self, record: &mut Record, found_in_earlier_input: bool) {
        if matches!(self.wanted, Wanted::None) {
            return;
        }
        self.site.others.add(record);
        if let Some(own_jobs) = &mut self.own_jobs {
            own_jobs.add(record);
        } else if !found_in_earlier_input && self.is_wanted(record) {
            // An array has several records. Prefer the first that is pending.
            if self.job.as_ref().is_none_or(|known| !known.get("JobState").is_some_and(reasons::is_pending)) {
                self.job = Some(std::mem::take(record));
            }
        }
    }

    /// Stores a node, replacing any earlier one of that name, and notes the most threads per core of any node for
    /// working out the memory of jobs.
    fn add_node(&mut self, record: &Record, name: &str) -> Result<()> {
        self.nodes.insert(name.to_owned(), node::parse_node(record, name)?);
        self.site.max_threads = self.site.max_threads.max(record.number("ThreadsPerCore")?.unwrap_or(1));
        Ok(())
    }

    /// Whether this is a record of the wanted job. The user may name a job or a whole array (`7`), one task
    /// of an array (`7_3`), or one component of a heterogeneous job (`7+1`).
    fn is_wanted(&self, job: &Record) -> bool {
        let Some(wanted) = self.plain_id.as_deref() else { return false };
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

    /// Builds the cluster, with its nodes sorted by name, and the wanted jobs. `partition` is the one to which `avail`
    /// keeps, or that of an imaginary job. Fails if no node was read, if there is no such partition, or if the job was
    /// not found or cannot be understood.
    pub fn finish(self, partition: Option<&str>) -> Result<(Cluster, Vec<Job>)> {
        let Self { wanted, nodes, job, own_jobs, mut site, .. } = self;
        if nodes.is_empty() {
            return Err(SlurmError::NoNodes.into());
        }
        let mut nodes: Vec<_> = nodes.into_values().map(Node::from_part).collect();
        let submitted = job.as_ref().and_then(|job| job.get("SubmitTime")).and_then(Moment::parse);
        site.set_present(submitted);
        reservation::mark_nodes(&mut nodes, &site);

        let situation = Situation { nodes: &nodes, site: &site };
        let (jobs, caveats) = match (wanted, own_jobs) {
            (_, Some(own_jobs)) => own_jobs.finish(situation)?,
            (Wanted::Job(id), _) => {
                let record = job.ok_or(Error::NoSuchJob(id.to_owned()))?;
                (vec![explain::make_job(&record, id, situation, Depth::Advice)?], Vec::new())
            }
            (Wanted::Gres(gres), _) => {
                let record = explain::imagine(gres, partition, &site)?;
                (
                    vec![explain::make_job(&record, &format!("--gres={gres}"), situation, Depth::Imaginary)?],
                    Vec::new(),
                )
            }
            _ => (Vec::new(), usable::narrow(&mut nodes, partition, &site)?),
        };
        Ok((Cluster { scheduler: Scheduler::Slurm, nodes, holders: site.others.holders, caveats }, jobs))
    }
}

/// Converts a list of GRES to amounts. A GRES with a type counts both under its type and under its name
/// alone.
fn gres_amounts(list: &[Gres]) -> Amounts {
    let mut amounts = Amounts::new();
    for Gres { name, type_name, count, .. } in list {
        let (any, typed) = match name.as_str() {
            "gpu" => (Resource::AnyGpu, type_name.clone().map(Resource::Gpu)),
            _ => (
                Resource::Gres(name.clone()),
                type_name.as_ref().map(|kind| Resource::Gres(format!("{name}:{kind}"))),
            ),
        };
        typed.into_iter().chain([any]).for_each(|resource| resource::add(&mut amounts, resource, *count));
    }
    amounts
}

/// Counts the numbers in a list of ranges. For example, `0-3,8` has five. An entry that is malformed or runs backwards
/// counts as zero.
fn count_in_list(list: &str) -> u64 {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? as u64 + 1)
    };
    list.split(',').filter_map(length).sum()
}
