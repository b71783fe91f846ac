//! In slurmstepd: turns one task of the step into a request to the engine.

use engine::admission::{Place, Progress, Request, Share, Step, Task};
use engine::ledger::{Job, RunNumber};
use engine::{Engine, Objection, Refusal};
use model::grant::Grant;

use super::plan::Plan;
use super::slurm_data::Devices;
use super::spank::Context;
use super::step::{self, Held};
use crate::slurm::SCHEDULER;
use crate::slurm::hold::notes;

/// One task of the step, with what Slurm has given to it and to the step.
pub struct SlurmTask<'a> {
    context: &'a Context,
    plan: &'a Plan,
    devices: Devices,
    /// The units that the task holds, in the form in which it is told of them.
    pub held: Held,
    pub task_grant: Grant<'a>,
    pub step_grant: Grant<'a>,
    /// The task's process. The extern step has no task, so slurmstepd stands in for the logins that it will adopt.
    pub pid: u32,
}

impl<'a> SlurmTask<'a> {
    /// Reads what Slurm has given to the task that the hook is called for. It fails if the step has no device cgroup
    /// or, except for the extern step, if it was not prepared or Slurm gives no process id.
    pub fn current(context: &'a Context, plan: &'a Plan) -> Result<Self, Refusal> {
        let devices = Devices::current();
        let held = step::allocated(plan, &devices)?;
        let task_grant = step::grant(plan, &held);
        let (step_grant, pid) = if context.is_extern_step() {
            (task_grant.clone(), std::process::id())
        } else {
            (step::prepared_grant(plan)?, context.task_pid()?)
        };
        Ok(Self { context, plan, devices, held, task_grant, step_grant, pid })
    }

    /// Whether the task is bound to only a part of its step's units.
    pub fn is_bound(&self) -> bool {
        self.task_grant.units() != self.step_grant.units()
    }

    /// Has the engine check, fence and record the step, if that is still to do, and prove the fence where this task is,
    /// narrowed to its share if it is bound. It also fails if the step has fewer units than it was promised.
    pub fn admit(&self, engine: &Engine) -> Result<(), Refusal> {
        self.require_promised_gpus()?;
        self.ask(engine, self.placed(engine)?, Engine::admit)
    }

    /// Fails if [`Self::admit`] would refuse the task for its GPUs or its cgroup, but makes and proves no fence. A step
    /// with units is recorded as unfenced either way, provided that its cgroup is found.
    pub fn audit(&self, engine: &Engine) -> Result<(), Refusal> {
        let verdict = self.ask(engine, Task::None, Engine::audit);
        self.require_promised_gpus()?;
        self.placed(engine).and(verdict)
    }

    /// Makes the step's request for `task`, and returns what `decide` says to it. It fails before that if slurmstepd is
    /// not in a step's cgroup.
    fn ask(
        &self,
        engine: &Engine,
        task: Task,
        decide: fn(&Engine, &Request) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let (context, grant) = (self.context, &self.step_grant);
        let place = Place::Step(Step {
            name: context.step_name(),
            owner: context.owner(),
            restarts: context.restart_count(),
            cgroup: step::cgroup(engine)?,
            fence: &step::FENCE,
            unit_numbers: grant
                .units()
                .iter()
                .filter_map(|held| self.devices.numbering.index_of(held.unit))
                .collect(),
            objections: &|| self.objections(engine),
        });
        let (job, progress) = (&ledger_job(context), progress(context));
        decide(engine, &Request { node: &self.plan.inventory, job, grant, progress, place, task })
    }

    /// Says where Slurm has put the task, and to which share of the step's units it is bound. It fails if the task's
    /// cgroup cannot be read, or if a bound task is not in a `task_` cgroup of its own.
    fn placed(&self, engine: &Engine) -> Result<Task<'_>, Refusal> {
        let cgroup = engine.kernel().cgroup_of(self.pid)?;
        if !self.is_bound() {
            return Ok(Task::Placed { cgroup, share: None });
        }
        if !cgroup.name().starts_with("task_") {
            return Err(Refusal::blaming_job(format!(
                "the task cannot be bound to its GPUs, because {} is not a task's cgroup",
                cgroup.path.display()
            )));
        }
        let known_to_scheduler = self.devices.numbering.0.keys().copied().collect();
        Ok(Task::Placed { cgroup, share: Some(Share { grant: &self.task_grant, known_to_scheduler }) })
    }

    /// Fails if Slurm's devices give the step fewer units than the controller has promised it. The extern step always
    /// passes.
    fn require_promised_gpus(&self) -> Result<(), Refusal> {
        let promised = if self.context.is_extern_step() { 0 } else { step::facts().promised_gpus };
        if self.step_grant.units().len() as u64 >= promised {
            return Ok(());
        }
        let reason = self
            .plan
            .withdrawn
            .as_deref()
            .unwrap_or("Slurm's list of GPUs does not match the node's hardware; run `gpufence check`");
        Err(Refusal::blaming_node(format!(
            "Slurm gave the step {promised} GPUs, but they cannot be granted: {reason}"
        )))
    }

    /// Lists what speaks against the step's GPUs now: problems in the latest snapshot, if one can be read, drains, what
    /// the configuration bars, and a fault that slurmd met at its start. The plan itself shows all GPUs as healthy.
    fn objections(&self, engine: &Engine) -> Vec<Refusal> {
        let latest = engine.snapshot().ok().flatten().unwrap_or_default();
        let mut objections = Vec::new();
        for gpu in self.step_grant.gpus() {
            let unhealthy = latest.gpus.iter().find(|seen| seen.pci == gpu.pci && seen.problem().is_some());
            objections.extend(unhealthy.and_then(Refusal::of_gpu));
        }
        let drained = engine.drained_gpus();
        for gpu in self.step_grant.gpus() {
            // A job from before the drain may start its first step only now, unless it has been requeued since.
            let is_earlier = || notes::is_earlier_job(engine, gpu.pci, self.context.job_and_step().0);
            let had_it_before_the_drain = || match progress(self.context) {
                Progress::New => self.context.restart_count() == 0 && is_earlier(),
                Progress::CannotBeRequeued => is_earlier(),
                // Until the earlier jobs have been noted, any job that is underway may be one.
                Progress::Underway => is_earlier() || !notes::is_out(engine, gpu.pci),
            };
            if let Some(record) =
                drained.iter().find(|record| record.card.is(gpu) && !had_it_before_the_drain())
            {
                objections.push(
                    Objection::Drained { gpu: gpu.name.clone(), drain: record.drain.to_string() }.into(),
                );
            }
            let bar = self.plan.bar_on(gpu.pci, engine);
            objections
                .extend(bar.map(|reason| Objection::NotOffered { gpu: gpu.name.clone(), reason }.into()));
        }
        objections.extend(self.plan.withdrawn.as_deref().map(Refusal::blaming_node));
        objections
    }
}

/// Returns how far the step's job has got. It is new in the batch or extern step, and underway in an ordinary step
/// above 0. In step 0 or the interactive step it may be new, but cannot be requeued.
pub fn progress(context: &Context) -> Progress {
    if context.is_first_step() {
        Progress::New
    } else if context.is_later_step() {
        Progress::Underway
    } else {
        Progress::CannotBeRequeued
    }
}

/// Returns the name under which the step is in the ledger. The step's id serves as the run number.
pub fn ledger_job(context: &Context) -> Job {
    let (job, step) = context.job_and_step();
    Job::new(SCHEDULER, job, RunNumber(step.into()))
}
