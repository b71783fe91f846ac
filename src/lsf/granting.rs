//! Asks LSF what a job has reserved on this host, and has the engine choose those units and admit the job or its task.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use engine::admission::{Place, Progress, Request, Task};
use engine::ledger::{Entry, Job, Reservation};
use engine::{Blame, Ending, Engine, GpuProblem, Refusal};
use kernel::fence::{Hierarchy, denial};
use model::grant::Grant;
use model::inventory::Inventory;

use super::audit::audit;
use super::claim::{Claim, ClaimError, Role, require_owner};
use super::protocol::Refused;
use super::record::{Part, Record};
use super::share::Share;
use super::{
    INTERNAL_ERROR, earlier, is_run_of, lacks_a_first_process, ledger_job, ledger_share, requirement,
};
use crate::ffi;

/// The number of grants so far. Its lock keeps two jobs from choosing among the same free units, and the number
/// tells a job whether the ledger that it read during its query is still current.
static GRANTS: Mutex<u64> = Mutex::new(0);

/// The entries that hold units, with the number of grants when they were read.
type Holders = (u64, Vec<Entry>);

/// LSF's answer about a job, and what was read of the node meanwhile.
struct Inquiry {
    record: Record,
    time: Duration,
    node: Inventory,
    holders: Option<Holders>,
}

impl Claim<'_> {
    /// Admits the starter to the job's units on this host. The first call for a job asks LSF what it has reserved, and
    /// chooses the units. A later task of the job's owner joins those without a question to LSF.
    ///
    /// It may call `go_ahead` before it returns `Ok`, once only work is left that the job need not wait for.
    pub fn grant(&self, hierarchy: &Hierarchy, go_ahead: &dyn Fn()) -> Result<(), Refused> {
        // PRE_EXEC calls after eexec has. LSF may have moved the job meanwhile, or the first proof may have failed.
        if let Some(entry) = self.engine().admitted(&self.as_start()).filter(|_| self.role != Role::Task) {
            self.enter(&entry)?;
            return entry.refusal.map_or(Ok(()), |reason| Err(Refused::Never(reason)));
        }
        self.require_no_other_fence(hierarchy)?;
        let owners_run = || {
            self.held_run().filter(|entry| entry.owner == Some(self.caller.user) || self.lsf_cgroup.is_some())
        };
        if let Some(entry) = (self.role == Role::Task).then(owners_run).flatten() {
            return self.join(&entry);
        }
        let _quick_move = self.lsf_cgroup.is_none().then(|| hierarchy.speed_up_next_move());
        self.grant_by_lsf(self.inquire()?, go_ahead)
    }

    /// Asks LSF about the job, waiting for an answer that is not out of date, and reads the node meanwhile. It fails if LSF
    /// does not answer or does not know the job.
    fn inquire(&self) -> Result<Inquiry, Refused> {
        let (engine, grants_before) = (self.engine(), *ffi::lock(&GRANTS));
        let read_node = || {
            engine.kernel().prepare_probe();
            (self.machine.node().for_new_job(), engine.live_entries())
        };
        let is_current = |record: &Record| match self.role {
            // A task may well name a job that has finished or runs elsewhere.
            Role::Task => !record.may_be_out_of_date(),
            role => role.part_in(record).is_ok(),
        };
        let (record, time, read_meanwhile) = std::thread::scope(|scope| {
            let (reader, asked) = (scope.spawn(read_node), Instant::now());
            let (cluster, lag) = (self.cluster, self.machine.config.lsf.lag());
            (
                cluster.waiting.record(self.id, is_current, lag, &cluster.commands, engine),
                asked.elapsed(),
                reader.join(),
            )
        });
        let (node, holders) = read_meanwhile.map_err(|_| Refusal::blaming_node(INTERNAL_ERROR))?;
        let record =
            record.map_err(Refusal::from)?.ok_or_else(|| self.role.refuse(ClaimError::UnknownJob))?;
        Ok(Inquiry {
            record,
            time,
            node: node.map_err(Refusal::from)?,
            holders: holders.ok().map(|holders| (grants_before, holders)),
        })
    }

    /// Admits the starter to what LSF has reserved here, and tries once more if that is refused. It fails unless LSF
    /// has the job running here and the caller may speak for it.
    ///
    /// A job whose reservation can never be granted is admitted to no unit, with a note that its job starter shows.
    /// A task of such a job is ended.
    fn grant_by_lsf(
        &self,
        Inquiry { record, time, node, holders }: Inquiry,
        go_ahead: &dyn Fn(),
    ) -> Result<(), Refused> {
        let engine = self.engine();
        let part = self.role.part_in(&record).map_err(|error| self.role.refuse(error))?;
        let role = self.role_with(part);
        let owner = require_owner(&record, role, self.caller.user, self.lsf_cgroup.is_some())?;
        if role == Role::Start {
            earlier::forget(engine, &self.as_start())?;
        } else if let Some(entry) = self.held_run() {
            return self.join(&entry);
        }
        let (reservations, share) = match self.share_of(&record, part, &node) {
            Err(Refused::Never(reason)) if role == Role::Start => {
                self.admit(&self.as_start(), &node, &Grant::of_nothing(&node))?;
                engine.record_refusal(&self.as_start(), &Refusal::blaming_job(reason.as_str()))?;
                return Err(Refused::Never(reason));
            }
            Err(Refused::Never(reason)) if self.is_named_by_eexec => {
                // LSF would start the task whatever eexec does, and the rest of its job must run on.
                self.starter.kill();
                return Err(Refused::Never(reason));
            }
            found => found?,
        };
        if role == Role::Task && share.is_empty() {
            return Ok(());
        }
        let job =
            &if role == Role::Start { self.as_start() } else { ledger_share(self.id, &self.starter.process) };
        let grant = self.choose_and_admit(job, &node, &share, holders).or_else(|refusal| {
            self.prepare_second_try(refusal, &node)?;
            self.choose_and_admit(job, &node, &share, None)
        })?;
        let Some(grant) = grant else { return Ok(()) };
        go_ahead();
        if !share.is_empty() {
            // The job may run without this note, which the next audit makes.
            engine
                .record_reservations(job, reservations, owner)
                .unwrap_or_else(|error| log::warn!("{error}"));
        }
        log::info!("job {} holds {grant}; LSF answered in {:.1} ms", self.id, 1000.0 * time.as_secs_f64());
        Ok(())
    }

    /// Returns whether the starter is to become the job or one of its tasks, given the job's `part` here. What sbatchd starts
    /// is a task on a later host, and on the first host while a fenced run of the job still has its first process.
    fn role_with(&self, part: Part) -> Role {
        let has_started = |entry: &Entry| !entry.is_unfenced && !lacks_a_first_process(&entry.job);
        match self.role {
            Role::StartOrTask if !part.is_first_host || self.runs().iter().any(has_started) => Role::Task,
            Role::StartOrTask => Role::Start,
            role => role,
        }
    }

    /// Returns what LSF has reserved here for the job of `record`, and what that asks of `node`. The error is `Never` for a
    /// requirement whose form is refused, or that this host can never meet.
    fn share_of(
        &self,
        record: &Record,
        part: Part,
        node: &Inventory,
    ) -> Result<(Vec<Reservation>, Share), Refused> {
        let amounts = requirement::amounts(&record.effective_resreq)
            .map_err(|error| Refused::Never(error.to_string()))?;
        let reservations = self.cluster.reservations(&amounts, part, self.engine())?;
        let config = &self.machine.config;
        match Share::new(&reservations, node, &config.lsf.gpu_types) {
            Ok(share) => Ok((reservations, share)),
            // The setting may be in the part of the file that cannot be read.
            Err(error) if config.node.mistake.is_some() => Err(Refused::NotNow(error.to_string())),
            Err(error) => Err(Refused::Never(error.to_string())),
        }
    }

    /// Under the lock on grants, chooses free units for `share`, admits the starter to them as `job` and returns the grant.
    /// `read_earlier` saves a reading of the ledger if there has been no grant since.
    ///
    /// If another task of the job has got the share meanwhile, a task enters that instead, and the result is `None`. A job
    /// that wants any unit first ends its earlier runs, and fails if one still runs.
    fn choose_and_admit<'n>(
        &self,
        job: &Job,
        node: &'n Inventory,
        share: &Share,
        read_earlier: Option<Holders>,
    ) -> Result<Option<Grant<'n>>, Refusal> {
        let mut grants = ffi::lock(&GRANTS);
        let mut holders = match read_earlier {
            _ if share.is_empty() => Vec::new(),
            Some((grants_then, holders)) if grants_then == *grants => holders,
            _ => self.engine().live_entries()?,
        };
        let other_runs: Vec<_> = holders
            .iter()
            .filter(|holder| {
                is_run_of(&holder.job, self.id) && (holder.job != *job || job.lasts_until_released())
            })
            .collect();
        if let Some(run) = other_runs.first().filter(|_| job.lasts_until_released()) {
            return self.enter(run).map(|()| None);
        }
        if !other_runs.is_empty() {
            self.end_earlier_runs(&other_runs)?;
            holders = self.engine().live_entries()?;
        }
        let grant = share.choose(node, &holders)?;
        *grants += 1;
        self.admit(job, node, &grant).map(|()| Some(grant))
    }

    /// Removes what may have caused `refusal`, so that a second try can succeed: it rebuilds lost entries and audits
    /// every job, ignoring failures. If a GPU is damaged or has changed, it instead discovers the node anew, records
    /// any damage and returns the refusal.
    fn prepare_second_try(&self, refusal: Refusal, node: &Inventory) -> Result<(), Refusal> {
        let engine = self.engine();
        if matches!(refusal.blame, Blame::Gpu(GpuProblem::Damaged | GpuProblem::Changed)) {
            // The elim then stops counting that GPU, and the job gets other units when LSF tries it again.
            self.machine.node().renew_snapshot();
            return Err(refusal);
        }
        // An entry that stays damaged stops the second try with its cause.
        let _ = engine.recover(&denial::outside(self.current.clone()), node);
        audit(&engine.ledger().entries().readable, self.cluster, engine);
        Ok(())
    }

    /// Ends the job's earlier `runs`, killing what they left running. It fails if one may still have its first process,
    /// since a job is granted only once. That holds even for one that got no units, because `bmod` may have raised its
    /// reservation since.
    fn end_earlier_runs(&self, runs: &[&Entry]) -> Result<(), Refusal> {
        for earlier in runs {
            if !lacks_a_first_process(&earlier.job) {
                return Err(Refusal::blaming_job(ClaimError::AlreadyStarted));
            }
            self.engine().release(&earlier.job, Ending::Confirmed)?;
        }
        Ok(())
    }

    /// Admits a task to the units of a `run` of its job. If the run has none, the task stays where it is.
    fn join(&self, run: &Entry) -> Result<(), Refused> {
        if run.is_unfenced {
            return Err(Role::Task.refuse(ClaimError::Unfenced));
        }
        if run.holds_units() { Ok(self.enter(run)?) } else { Ok(()) }
    }

    /// Admits the starter to the units that `run` has been granted.
    fn enter(&self, run: &Entry) -> Result<(), Refusal> {
        let node = self.machine.node().for_running_job();
        self.admit(&run.job, &node, &Grant::of_all(&run.as_granted(&node)))
    }

    /// Has the engine admit the starter to `grant` as `job`: in the cgroup that LSF has put it in, or else in that run's own
    /// cgroup beside the denial or the fence that it is in now.
    fn admit(&self, job: &Job, node: &Inventory, grant: &Grant) -> Result<(), Refusal> {
        let above_fence = Job::of_cgroup(&self.current).and_then(|_| self.current.parent());
        let home = above_fence.unwrap_or_else(|| denial::outside(self.current.clone()));
        for process in [&self.starter].into_iter().chain(&self.misplaced_parent) {
            let place = self.lsf_cgroup.clone().map_or_else(|| Place::Below(home.clone()), Place::Existing);
            let task = Task::Process(process);
            self.engine().admit(&Request { node, job, grant, progress: Progress::New, place, task })?;
        }
        Ok(())
    }

    /// Returns the name that the job has in the ledger if the starter is its first process.
    fn as_start(&self) -> Job {
        ledger_job(self.id, &self.starter.process)
    }

    /// Returns the readable entries of the job's runs.
    fn runs(&self) -> Vec<Entry> {
        self.engine().ledger().runs_of(&self.as_start()).readable
    }

    /// Returns the latest of the job's runs that still holds what it was granted.
    fn held_run(&self) -> Option<Entry> {
        self.runs()
            .into_iter()
            .filter(|entry| self.engine().is_holding(entry))
            .max_by_key(|entry| entry.job.run)
    }

    /// Returns the engine of this call.
    fn engine(&self) -> &Engine {
        &self.machine.engine
    }
}
