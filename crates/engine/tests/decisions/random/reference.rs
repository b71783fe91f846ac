//! The reference model: which processes each job has, and what the engine may and must do about them.
//!
//! Its expectations follow from the events and from which processes are alive, and never from what an entry says.

use gpufence_engine::admission::{Place, Task};
use gpufence_engine::ledger::Job;
use gpufence_engine::{Ending, Refusal, Units};
use kernel::fence::{Cgroup, Version, denial};
use kernel::process::Process;

use super::events::Event;
use crate::fake::{Fault, unless_killed};
use crate::host::{Host, RESERVED, end_in_scheduler, job, pin};

/// What the model knows of one job.
pub struct ModelJob {
    job: Job,
    units: Vec<&'static str>,
    scheduler_cgroup: Option<Cgroup>,
    /// Its live processes that have been let into its fence, the oldest first.
    pub processes: Vec<Process>,
    /// Whether the scheduler counts it as over.
    pub is_over: bool,
    /// Whether its entry was ever lost or truncated. A rebuilt entry has no marker, so the job's end can go unseen.
    was_entry_harmed: bool,
    /// Whether one of its processes was ever made unkillable.
    was_stuck: bool,
}

impl ModelJob {
    /// Whether the engine can see by itself that the job is over, and can kill all that it has left.
    fn must_give_way(&self) -> bool {
        self.is_over && self.job.marker.is_some() && !self.was_entry_harmed && !self.was_stuck
    }

    /// Whether the job has a process that can open one of `units`.
    fn uses_any_of(&self, units: &[&str]) -> bool {
        !self.processes.is_empty() && self.units.iter().any(|unit| units.contains(unit))
    }
}

/// A fake host, and the model of the jobs on it.
pub struct World {
    host: Host,
    jobs: Vec<ModelJob>,
}

impl World {
    /// Makes a prepared host with no job.
    pub fn new(version: Version) -> Self {
        Self { host: Host::new(version), jobs: Vec::new() }
    }

    /// Returns the ids of the jobs that `is_wanted` picks.
    pub fn ids(&self, is_wanted: impl Fn(&ModelJob) -> bool) -> Vec<usize> {
        (0..self.jobs.len()).filter(|&id| is_wanted(&self.jobs[id])).collect()
    }

    /// Whether the job has an entry, and a cgroup from which that could be rebuilt.
    pub fn has_entry_and_cgroup(&self, model: &ModelJob) -> bool {
        let has_cgroup = self.host.engine.kernel().inode(&self.host.cgroup_for(&model.job)).is_some();
        has_cgroup && self.host.entry_path(&model.job).exists()
    }

    /// Lets `event` happen while the kernel has `fault`, and checks the engine's answer.
    pub fn apply(&mut self, event: &Event, fault: Option<Fault>) {
        let host = &self.host;
        match *event {
            Event::Start { id, ref units, has_file, has_scheduler_cgroup } => {
                self.jobs.push(ModelJob {
                    job: if has_file { host.job_with_file(id) } else { job(id) },
                    units: units.clone(),
                    scheduler_cgroup: has_scheduler_cgroup
                        .then(|| host.scheduler_cgroup(&format!("job{id}"))),
                    processes: Vec::new(),
                    is_over: false,
                    was_entry_harmed: false,
                    was_stuck: false,
                });
                self.start_task(id, fault, true);
            }
            Event::LaterTask(id) => self.start_task(id, fault, !self.jobs[id].processes.is_empty()),
            Event::Fork(id) => {
                let child = host.machine().fork(&self.jobs[id].processes[0]);
                self.jobs[id].processes.push(child);
            }
            Event::Exit(id) => host.machine().exit(&self.jobs[id].processes.remove(0)),
            Event::GetStuck(id) => {
                host.machine().unkillable.push(self.jobs[id].processes[0].clone());
                self.jobs[id].was_stuck = true;
            }
            Event::TakeBack(id) => {
                let outcome = host.engine.take_back(&self.jobs[id].job, |entry| entry.unit_names().collect());
                assert!(outcome.is_ok() || self.jobs[id].was_entry_harmed, "{outcome:?}");
            }
            Event::ConfirmedEnd(id) => {
                self.end_in_scheduler(id);
                self.release(id, Ending::Confirmed, fault);
            }
            Event::MissedEnd(id) => self.end_in_scheduler(id),
            Event::ReleaseIfVacant(id) => self.release(id, Ending::IfVacant, fault),
            Event::Reconcile => self.tidy_up(fault, || host.engine.reconcile()),
            Event::Prepare => self.tidy_up(fault, || host.prepare()),
            Event::LoseEntry(id) => {
                host.lose_entry(&self.jobs[id].job);
                self.jobs[id].was_entry_harmed = true;
            }
            Event::TruncateEntry(id) => {
                host.damage_entry(&self.jobs[id].job);
                self.jobs[id].was_entry_harmed = true;
            }
        }
    }

    /// Checks what must hold after every event, and forgets the processes that were rightly killed.
    pub fn check(&mut self) {
        let killed = std::mem::take(&mut self.host.machine().killed);
        for victim in killed {
            let has_victim =
                |model: &ModelJob| model.processes.iter().any(|own| own.started == victim.started);
            let is_a_leftover = self.jobs.iter().any(|model| model.is_over && has_victim(model));
            assert!(is_a_leftover, "{victim:?} was killed, and belongs to no job that is over");
        }
        for model in &mut self.jobs {
            model.processes.retain(|process| self.host.is_alive(process));
            model
                .processes
                .iter()
                .for_each(|process| self.host.assert_opens(process, &model.units.join(",")));
        }
        // Each process opens exactly its job's units, so these are the jobs that can open the unit.
        for found in self.host.node.units() {
            let users = self.ids(|model| model.uses_any_of(&[&found.unit.name]));
            assert!(users.len() <= 1, "the jobs {users:?} can all open {}", found.unit.name);
        }
    }

    /// Ends all jobs without telling the engine, and checks that preparing the host removes every trace of them.
    pub fn finish(&mut self) {
        for id in self.ids(|model| !model.is_over) {
            self.end_in_scheduler(id);
        }
        for model in self.jobs.iter().filter(|model| !model.must_give_way() || model.units.is_empty()) {
            model.processes.iter().for_each(|process| self.host.machine().exit(process));
        }
        self.host.prepare().unwrap();
        self.check();
        assert!(self.jobs.iter().all(|model| model.processes.is_empty()), "a leftover is still alive");
        self.host.assert_clean();
    }

    /// Starts a task of a job. If it `is_entitled`, only a fault or another job's process may stop it.
    ///
    /// A job between two tasks is not entitled, since an earlier crash may have left its cgroup without a fence.
    fn start_task(&mut self, id: usize, fault: Option<Fault>, is_entitled: bool) {
        let (host, model, process) = (&self.host, &self.jobs[id], self.host.spawn());
        let rivals = self.ids(|other| other.job != model.job && other.uses_any_of(&model.units));
        let is_free = rivals.iter().all(|&rival| self.jobs[rival].must_give_way());
        let place = model.scheduler_cgroup.clone().map_or(host.below_home(), Place::Existing);
        let admit = || host.admit(&model.job, &model.units.join(","), place, Task::Process(&pin(&process)));
        let is_let_in = match self.call(fault, admit) {
            Some(Ok(())) => true,
            Some(Err(refusal)) => {
                host.assert_opens(&process, "");
                if fault.is_none() && is_entitled {
                    assert!(!is_free, "refused although its units are free: {refusal}");
                    assert_eq!(refusal.blame, RESERVED, "{refusal}");
                }
                false
            }
            None => !denial::is_denied(&host.machine().cgroup_of(&process)),
        };
        if is_let_in {
            self.jobs[id].processes.push(process);
        } else {
            host.machine().exit(&process);
        }
    }

    /// Releases a job, and checks the answer against the processes that are left.
    fn release(&self, id: usize, ending: Ending, fault: Option<Fault>) {
        let model = &self.jobs[id];
        let outcome = self.call(fault, || self.host.engine.release(&model.job, ending));
        if let Some(outcome) = outcome.filter(|_| !model.was_entry_harmed && !model.units.is_empty()) {
            let is_live = model.processes.iter().any(|process| self.host.is_alive(process));
            assert_eq!(outcome.unwrap(), if is_live { Units::StillHeld } else { Units::Free });
            assert!(!is_live || model.was_stuck || ending != Ending::Confirmed, "a leftover was not killed");
        }
    }

    /// Runs a reconciliation or a preparation, which only a fault may stop from killing the leftovers it can see.
    fn tidy_up(&self, fault: Option<Fault>, event: impl FnOnce() -> Result<(), Refusal>) {
        let outcome = self.call(fault, event);
        if fault.is_none() {
            outcome.unwrap().unwrap();
            for model in self.jobs.iter().filter(|model| model.must_give_way() && !model.units.is_empty()) {
                let is_live = model.processes.iter().any(|process| self.host.is_alive(process));
                assert!(!is_live, "a leftover of {} was not killed", model.job);
            }
        }
    }

    /// Has the scheduler count a job as over.
    fn end_in_scheduler(&mut self, id: usize) {
        end_in_scheduler(&self.jobs[id].job);
        self.jobs[id].is_over = true;
    }

    /// Calls the engine while the kernel has `fault`, and returns `None` if the caller was killed.
    fn call<T>(&self, fault: Option<Fault>, event: impl FnOnce() -> T) -> Option<T> {
        match fault {
            Some(fault) => self.host.with_fault(fault, || unless_killed(event)),
            None => Some(event()),
        }
    }
}
