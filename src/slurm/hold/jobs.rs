//! Starts, lists and ends the jobs that hold units for gpufence, and asks which units other jobs have.
//!
//! Such a job is root's allocation without a step, so nothing runs in it. Once it is suspended, it keeps its units but
//! has no CPU, runs into no time limit and is charged for nothing.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use model::inventory::UnitRef;

use super::Obstacle;
use super::usage::{Unreadable, Usage};
use crate::slurm::commands::{Commands, ControllerError};
use crate::slurm::hostlist::HostList;
use crate::slurm::node_report::{NodeReport, value};

/// How long a job may wait to start. Only a controller that defers its scheduling needs any time.
const START_SECONDS: u64 = 30;
/// How long `salloc` may take, which also waits for the site's Prolog.
const SALLOC_TIMEOUT: Duration = Duration::from_secs(START_SECONDS + 30);
/// The time limit with which a job starts, so that it ends by itself if this process is killed.
const FIRST_TIME_LIMIT: &str = "--time=2";
const COMMENT: &str = "--comment=keeps other jobs off a GPU; the node's comment says why";

/// One job that has, or waits for, a part of this node.
pub struct Job {
    pub id: u32,
    pub usage: Usage,
    is_suspended: bool,
    /// Whether it still has its first time limit or its reservation.
    is_provisional: bool,
}

/// The jobs of this node.
pub struct Jobs<'a> {
    pub commands: &'a Commands<'a>,
    /// The node's units, in the order of Slurm's numbers.
    pub units: &'a [UnitRef<'a>],
}

/// Returns the name of the node's holding jobs, and of the reservation in which they start.
pub fn name(commands: &Commands) -> String {
    format!("gpufence-hold-{}", commands.node_name())
}

impl Jobs<'_> {
    /// Returns our jobs that have not ended.
    pub fn ours(&self) -> Result<Vec<Job>, Obstacle> {
        self.our_ids()?.into_iter().map(|id| self.show_own(id)).collect()
    }

    /// Returns the ids of our jobs that have not ended.
    pub fn our_ids(&self) -> Result<Vec<u32>, ControllerError> {
        self.ids(&["--user=root", &format!("--name={}", name(self.commands))])
    }

    /// Returns the ids of the jobs on this node that are not ours, and have not ended.
    pub fn other_ids(&self) -> Result<Vec<u32>, ControllerError> {
        let (ours, mut ids) = (self.our_ids()?, self.ids_on_node()?);
        ids.retain(|id| !ours.contains(id));
        Ok(ids)
    }

    /// Returns the ids of all jobs on this node that have not ended.
    fn ids_on_node(&self) -> Result<Vec<u32>, ControllerError> {
        self.ids(&[&format!("--nodelist={}", self.commands.node_name())])
    }

    /// Returns the ids of the jobs that `filters` pick among those that have not ended.
    fn ids(&self, filters: &[&str]) -> Result<Vec<u32>, ControllerError> {
        let options =
            ["--all", "--noheader", "--format=%A", "--states=pending,running,suspended,configuring"];
        let listed = self.commands.run("squeue", &[&options, filters].concat())?;
        Ok(listed.lines().filter_map(|id| id.trim().parse().ok()).collect())
    }

    /// Asks what the job `id`, which may be any user's, has of this node.
    pub fn show(&self, id: u32) -> Result<Job, Obstacle> {
        // `scontrol` prints a job's name as it is, so the name could pass for further lines of the record. We ask for it
        // apart, followed by a mark that no user can guess, and take it out.
        let mark = format!("<{}>", RandomState::new().hash_one(id));
        let options =
            ["--all", "--noheader", "--states=all", &format!("--jobs={id}"), &format!("--format=%j{mark}")];
        let names = self.commands.run("squeue", &options)?;
        let mut shown = self.record_of(id)?;
        for name in names.split(&format!("{mark}\n")).map(|name| name.trim_end_matches(&mark)) {
            shown = shown.replace(&format!(" JobName={name}\n"), "\n");
        }
        self.parse(id, &shown)
    }

    /// Asks what our own job `id` has of this node.
    fn show_own(&self, id: u32) -> Result<Job, Obstacle> {
        self.parse(id, &self.record_of(id)?)
    }

    /// Returns what `scontrol` prints about the job `id`.
    fn record_of(&self, id: u32) -> Result<String, ControllerError> {
        self.commands.run("scontrol", &["--all", "--details", "show", "job", &id.to_string()])
    }

    /// Reads the job `id` from what `scontrol` has `shown`.
    fn parse(&self, id: u32, shown: &str) -> Result<Job, Obstacle> {
        // The id of an array's last task also brings the records of its other tasks.
        let record = shown.split("\n\n").find(|record| value(record, "JobId") == Some(&id.to_string()));
        let (record, node) = (record.unwrap_or_default(), self.commands.node_name());
        let is_of_this_node = |line: &&str| {
            let nodes = line.trim_start().strip_prefix("Nodes=").and_then(|rest| rest.split(' ').next());
            nodes.is_some_and(|nodes| nodes.parse().is_ok_and(|nodes: HostList| nodes.contains(node)))
        };
        let gres = record.lines().find(is_of_this_node).and_then(|line| value(line, "GRES"));
        Ok(Job {
            id,
            usage: Usage::parse(gres.unwrap_or_default(), self.units)?,
            is_suspended: value(record, "JobState") == Some("SUSPENDED"),
            is_provisional: value(record, "TimeLimit") != Some("UNLIMITED")
                || value(record, "Reservation").is_some(),
        })
    }

    /// Returns what all jobs together have of the node. If the node's own list is cut short, each job is asked.
    pub fn usage_of(&self, node: &NodeReport) -> Result<Usage, Obstacle> {
        let text = node.value("GresUsed");
        let mut usage = Usage::parse(text, self.units)?;
        if !usage.is_complete() {
            for id in self.ids_on_node()? {
                usage.whole.extend(self.show(id)?.usage.whole);
            }
        }
        // We may find fewer units than the node has counted, if a job has ended since, but never more.
        let is_believable = usage.whole.len() as u64 <= usage.whole_count && text.contains("gpu");
        if is_believable { Ok(usage) } else { Err(Unreadable(text.to_owned()).into()) }
    }

    /// Starts a job with `gres` in our reservation, in the first of `partitions` that takes it without preempting
    /// another job. `site_options` are added to the request.
    pub fn start(&self, gres: &str, partitions: &[String], site_options: &[String]) -> Result<Job, Obstacle> {
        let name = name(self.commands);
        let options = [
            format!("--job-name={name}"),
            format!("--reservation={name}"),
            format!("--nodelist={}", self.commands.node_name()),
            format!("--gres={gres}"),
        ];
        let size = ["--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mem=1M", FIRST_TIME_LIMIT, COMMENT];
        let mut first_obstacle = None;
        for partition in partitions {
            let partition = format!("--partition={partition}");
            let mut request: Vec<_> = options.iter().chain([&partition]).map(String::as_str).collect();
            request.extend(size.into_iter().chain(site_options.iter().map(String::as_str)));
            match self.test_request(&request) {
                Ok(()) => return self.allocate(&request),
                Err(obstacle) => _ = first_obstacle.get_or_insert(obstacle),
            }
        }
        Err(first_obstacle.unwrap_or(Obstacle::WholeNodes))
    }

    /// Asks Slurm what it would do with `request`, and fails if it would refuse it or preempt a job for it.
    fn test_request(&self, request: &[&str]) -> Result<(), Obstacle> {
        let arguments = [&["--test-only", "--wrap=true"], request].concat();
        let answer = self.commands.run_within(SALLOC_TIMEOUT, "sbatch", &arguments)?;
        if answer.errors.contains("Preempts:") { Err(Obstacle::WouldPreempt) } else { Ok(()) }
    }

    /// Has Slurm allocate `request`, and returns the job.
    fn allocate(&self, request: &[&str]) -> Result<Job, Obstacle> {
        let start_timeout = format!("--immediate={START_SECONDS}");
        let arguments = [&["--no-shell", &start_timeout], request].concat();
        let said = self.commands.run_within(SALLOC_TIMEOUT, "salloc", &arguments)?.errors;
        let id =
            said.split_once("Granted job allocation ").and_then(|(_, rest)| rest.split_whitespace().next());
        let unclear = || ControllerError::Failed { program: "salloc", message: said.trim().to_owned() };
        self.show_own(id.and_then(|id| id.parse().ok()).ok_or_else(unclear)?)
    }

    /// Makes `job` last until it is cancelled, and suspends it. A job that cannot be suspended holds its units just as
    /// well, so that failure is only logged.
    pub fn keep(&self, job: &Job) -> Result<(), ControllerError> {
        if job.is_provisional {
            if job.is_suspended {
                // Slurm changes only a running job. This one was left by a process that was killed.
                self.commands.run("scontrol", &["resume", &job.id.to_string()])?;
            }
            // Slurm's planning would count on the units of a job whose time is up, even if that job is suspended.
            let id = format!("jobid={}", job.id);
            self.commands.run("scontrol", &["update", &id, "timelimit=unlimited", "reservationname="])?;
        }
        if job.is_provisional || !job.is_suspended {
            self.suspend(job.id).unwrap_or_else(|error| {
                log::warn!("cannot suspend the hold, so it takes up one CPU: {error}")
            });
        }
        Ok(())
    }

    /// Suspends the job `id`, which frees its CPU but not its units.
    pub fn suspend(&self, id: u32) -> Result<(), ControllerError> {
        self.commands.run("scontrol", &["suspend", &id.to_string()]).map(drop)
    }

    /// Ends the jobs with these ids.
    pub fn cancel(&self, ids: &[u32]) -> Result<(), ControllerError> {
        let ids: Vec<_> = ids.iter().map(u32::to_string).collect();
        if !ids.is_empty() {
            self.commands.run("scancel", &Vec::from_iter(ids.iter().map(String::as_str)))?;
        }
        Ok(())
    }
}
