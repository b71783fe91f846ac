//! One review of the holds: it compares Slurm's jobs with the GPUs that are out, cancels the holds that are no longer
//! needed and takes the missing ones. A GPU is "out" if it is drained or unhealthy, and its units are then "wanted".

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use engine::Engine;
use engine::events::EventKind;
use engine::node::outage;

use super::comment::{self, GpuNote};
use super::jobs::{Job, Jobs};
use super::notes::{MAX_LOSSES, Notes};
use super::pause::{self, Pause};
use super::take::{Taking, is_a_hold};
use super::{Obstacle, Occasion, OutGpu, Standing, choice, describe, keeper, outage_for};
use crate::slurm::controller::{Controller, ControllerError, is_drained_for_gpus};
use crate::slurm::node_report::NodeReport;
use crate::slurm::release::Release;

/// What a review starts from. Only one review runs at a time.
pub struct Review<'a> {
    pub controller: &'a Controller<'a>,
    pub occasion: Occasion,
    pub jobs: Jobs<'a>,
    /// Whether slurm.conf knows the units' types.
    pub has_types: bool,
    pub out: &'a [OutGpu<'a>],
    /// Slurm's numbers of all units of the GPUs that are out.
    pub wanted: BTreeSet<usize>,
}

impl Review<'_> {
    /// Does all that [`super::settle`] promises.
    pub fn run(&self) -> Result<Standing, Obstacle> {
        let (engine, mut notes) = (self.engine(), Notes::load(self.engine()));
        notes.forget_old_failures(engine.unix_seconds());
        if self.occasion == Occasion::Person || self.out.is_empty() {
            (notes.losses, notes.failure) = (Vec::new(), None);
        }
        notes.is_clean = false;
        let standing = self.hold_or_drain(&mut notes);
        notes.is_clean = self.out.is_empty() && matches!(standing, Ok(Standing::Held));
        self.save(&notes);
        // The pause ends last, when the node has its holds or is drained.
        let ended = self.pause().end();
        standing.and_then(|standing| ended.map(|()| standing))
    }

    /// Saves the notes, and starts the keeper if jobs still have wanted units or a request is open. A failure to start
    /// it is only logged, because the guard requeues the next job that is given such a unit.
    fn save(&self, notes: &Notes) {
        notes.save(self.engine());
        if notes.awaits_jobs || !pause::requests(self.engine()).is_empty() {
            keeper::start(self.engine()).unwrap_or_else(|error| log::warn!("{}", Obstacle::NoKeeper(error)));
        }
    }

    /// Holds the GPUs or drains the node, and then says so in the node's comment.
    fn hold_or_drain(&self, notes: &mut Notes) -> Result<Standing, Obstacle> {
        self.note_new_gpus(notes)?;
        let mut outcome = self.hold(notes);
        // One failed command must not drain a node whose holds are all there, so it gets a second try.
        if matches!(outcome, Err(Obstacle::Controller(_)))
            && notes.failure.is_none()
            && !notes.holds.is_empty()
        {
            outcome = self.hold(notes);
        }
        let standing = match outcome {
            Ok(standing) => standing,
            Err(obstacle) if self.out.is_empty() => return Err(obstacle),
            Err(obstacle) => self.drain_node(obstacle)?,
        };
        // This gives back the jobs that were only taken to get at the wanted units.
        let held =
            if self.out.is_empty() { BTreeSet::new() } else { units_held_by(&self.keep_only_holds(notes)?) };
        notes.awaits_jobs = matches!(standing, Standing::Held | Standing::BeingTaken) && held != self.wanted;
        self.set_comment(&held)?;
        Ok(standing)
    }

    /// Notes the node's jobs for each GPU that was not out at the last review, and forgets those that are back. A fault
    /// that takes a GPU out is recorded as its drain; a person's drain has its event already.
    fn note_new_gpus(&self, notes: &mut Notes) -> Result<(), ControllerError> {
        notes
            .earlier_jobs
            .retain(|address, _| self.out.iter().any(|out| out.gpu.pci.to_string() == *address));
        for out in self.out {
            if let Entry::Vacant(place) = notes.earlier_jobs.entry(out.gpu.pci.to_string()) {
                // One of these jobs may end while this review goes on.
                notes.awaits_jobs |= !place.insert(self.jobs.other_ids()?).is_empty();
                if out.gpu.drain.is_none() {
                    self.engine().record_event(EventKind::Drain, Some(out.gpu), &out.cause());
                }
            }
        }
        self.save(notes);
        Ok(())
    }

    /// Makes sure that Slurm can give out no wanted unit or share of one, and then ends a drain that was only for those.
    fn hold(&self, notes: &mut Notes) -> Result<Standing, Obstacle> {
        self.count_losses(notes)?;
        self.keep_only_holds(notes)?;
        let node = self.jobs.commands.show_node()?;
        if self.out.is_empty() {
            return self.end_drain(&node, "no GPU is drained or unhealthy any more");
        }
        if node.has_state(&["REBOOT_REQUESTED"]) && self.jobs.other_ids()?.is_empty() {
            // Slurm reboots no node that has a job, not even a suspended one.
            let standing = self.drain_node(Obstacle::Reboot)?;
            self.jobs.cancel(&Vec::from_iter(std::mem::take(&mut notes.holds)))?;
            return Ok(standing);
        }
        let partitions = self.allowed_partitions(&node)?;
        if !self.is_any_free(&node)? {
            return self.end_drain(&node, "Slurm can give no new job a drained or unhealthy GPU");
        }
        if !self.may_start_jobs(&node) {
            return Ok(Standing::Postponed(describe(self.out)));
        }
        if notes.losses.len() >= MAX_LOSSES {
            return Err(Obstacle::KeepsGettingLost);
        }
        if let Some((_, failure)) = &notes.failure {
            return Err(Obstacle::Recent(failure.clone()));
        }
        if !node.has_room_for_a_job() {
            return Err(Obstacle::NoRoom);
        }
        let taken = self.take(&node, &partitions);
        taken.inspect_err(|obstacle| {
            notes.failure = Some((self.engine().unix_seconds(), obstacle.to_string()))
        })
    }

    /// Pauses the node, and takes the free units or leaves that to the keeper. If the node was drained for them, it is
    /// drained again after a failure.
    fn take(&self, node: &NodeReport, partitions: &[String]) -> Result<Standing, Obstacle> {
        let (engine, controller) = (self.engine(), self.controller);
        self.pause().begin()?;
        if matches!(self.occasion, Occasion::SoundNode { .. }) {
            pause::request(engine, pause::NO_JOB)?;
            let started =
                keeper::start(engine).inspect_err(|_| pause::withdraw_request(engine, pause::NO_JOB));
            return started.map(|()| Standing::BeingTaken).map_err(Obstacle::NoKeeper);
        }
        let drain_reason = node.outage_reason().filter(|_| is_drained_for_gpus(node));
        if drain_reason.is_some() {
            controller.undrain()?;
        }
        let site_options = &controller.machine.config.slurm.hold_options;
        let taking = Taking {
            jobs: &self.jobs,
            wanted: &self.wanted,
            has_types: self.has_types,
            partitions,
            site_options,
        };
        let taken = taking.run();
        match (drain_reason, &taken) {
            (Some(_), Ok(())) => {
                engine.record_event(EventKind::Return, None, "the drained or unhealthy GPUs are now held")
            }
            (Some(reason), Err(_)) if self.jobs.commands.show_node()?.outage_reason().is_none() => {
                controller.set_reason(reason)?
            }
            _ => {}
        }
        taken.map(|()| Standing::Held)
    }

    /// Returns the Slurm partitions in which a hold could start, the best first. It fails if this node is never to have one.
    fn allowed_partitions(&self, node: &NodeReport) -> Result<Vec<String>, Obstacle> {
        if !self.controller.machine.config.slurm.holds_gpus() {
            return Err(Obstacle::TurnedOff);
        }
        match self.jobs.units.len() {
            0 => return Err(Obstacle::NotLoaded),
            count if count == self.wanted.len() => return Err(Obstacle::NoGpuLeft),
            _ => {}
        }
        let version = self.jobs.commands.run("scontrol", &["--version"])?;
        let release = version.split_whitespace().find_map(|word| word.parse::<Release>().ok());
        if !release.is_some_and(Release::can_hold_gpus) {
            return Err(Obstacle::OldRelease);
        }
        let shown = self.jobs.commands.run("scontrol", &["--all", "--oneliner", "show", "partition"])?;
        let partitions = choice::partitions_for_a_hold(&shown, node.value("Partitions"));
        if partitions.is_empty() { Err(Obstacle::WholeNodes) } else { Ok(partitions) }
    }

    /// Whether Slurm could give a job anything of a wanted unit.
    fn is_any_free(&self, node: &NodeReport) -> Result<bool, Obstacle> {
        let free = self.jobs.usage_of(node)?.free(self.jobs.units.len());
        Ok(self.wanted.iter().any(|number| free.contains_key(number)))
    }

    /// Whether a hold can start on the node now or in a moment, once a drain that is only for its GPUs has ended.
    fn may_start_jobs(&self, node: &NodeReport) -> bool {
        // After a boot the node is down until slurmd has registered it, which then ends a `reboot ASAP` too.
        let may_come_up =
            matches!(self.occasion, Occasion::Keeper | Occasion::SoundNode { is_after_boot: true });
        let is_drained = node.has_state(&["DRAIN", "FAIL"]);
        match self.occasion {
            Occasion::FaultyNode => false,
            _ if node.has_state(&["DOWN"]) => {
                may_come_up && (!is_drained || node.has_state(&["REBOOT_ISSUED"]))
            }
            _ if is_drained => is_drained_for_gpus(node) && !self.controller.is_drain_needed_for_reboot(node),
            _ => true,
        }
    }

    /// Undrains the node if it is drained only for its GPUs, and records that with the explanation `why`.
    fn end_drain(&self, node: &NodeReport, why: &str) -> Result<Standing, Obstacle> {
        if is_drained_for_gpus(node) && !self.controller.is_drain_needed_for_reboot(node) {
            self.controller.undrain()?;
            self.engine().record_event(EventKind::Return, None, why);
        }
        Ok(Standing::Held)
    }

    /// Drains the node, because `obstacle` keeps its GPUs from being held. Only a health check that has found the node
    /// sound knows that the fault behind an earlier drain of ours is over, so nobody else replaces that one's reason.
    fn drain_node(&self, obstacle: Obstacle) -> Result<Standing, ControllerError> {
        let (cause, outage) = outage_for(self.out, &obstacle);
        let has_own_fault = || {
            let node = self.jobs.commands.show_node();
            node.map(|node| node.outage_reason().and_then(outage::passing_cause).is_some())
        };
        match self.occasion {
            Occasion::FaultyNode => {}
            Occasion::SoundNode { .. } => self.controller.drain(&cause, outage)?,
            Occasion::Keeper | Occasion::Person if has_own_fault()? => {}
            Occasion::Keeper | Occasion::Person => self.controller.drain(&cause, outage)?,
        }
        Ok(Standing::NodeDrained(obstacle))
    }

    /// Notes and records it if a hold of the last review is gone, although GPUs are still out.
    fn count_losses(&self, notes: &mut Notes) -> Result<(), ControllerError> {
        if notes.holds.is_empty() {
            return Ok(());
        }
        let present = self.jobs.our_ids()?;
        if let Some(lost) =
            notes.holds.iter().find(|id| !present.contains(id)).filter(|_| !self.out.is_empty())
        {
            let text = format!(
                "job {lost}, which held a drained or unhealthy GPU, has been cancelled or preempted; leave gpufence-hold jobs alone"
            );
            self.engine().record_event(EventKind::Warning, None, &text);
            notes.losses.push(self.engine().unix_seconds());
        }
        notes.holds.retain(|id| present.contains(id));
        Ok(())
    }

    /// Cancels each of our jobs that has anything but wanted units, makes the others last, and notes and returns those.
    fn keep_only_holds(&self, notes: &mut Notes) -> Result<Vec<Job>, Obstacle> {
        let (holds, others): (Vec<_>, Vec<_>) =
            self.jobs.ours()?.into_iter().partition(|job| is_a_hold(&job.usage, &self.wanted));
        // A job can hold two GPUs of which only one is back. Nobody else may get the other meanwhile.
        if others.iter().any(|job| job.usage.units().any(|number| self.wanted.contains(&number))) {
            self.pause().begin()?;
        }
        self.jobs.cancel(&Vec::from_iter(others.iter().map(|job| job.id)))?;
        notes.holds = holds.iter().map(|job| job.id).collect();
        holds.iter().try_for_each(|job| self.jobs.keep(job))?;
        Ok(holds)
    }

    /// Has the node's comment say which GPUs are out, why, and which of their units are `held`.
    fn set_comment(&self, held: &BTreeSet<usize>) -> Result<(), ControllerError> {
        let note = |out: &OutGpu| {
            let mut counts = BTreeMap::new();
            for &number in out.numbers.intersection(held) {
                *counts.entry(self.jobs.units[number].unit.type_name.clone()).or_default() += 1;
            }
            GpuNote { gpu: out.gpu.name.clone(), held: counts.into_iter().collect(), cause: out.cause() }
        };
        let node = self.jobs.commands.show_node()?;
        let comment = comment::with_notes(node.comment(), &Vec::from_iter(self.out.iter().map(note)));
        if comment != node.comment() {
            self.jobs.commands.update_node(&[&format!("comment={comment}")])?;
        }
        Ok(())
    }

    /// Returns this machine's engine.
    fn engine(&self) -> &Engine {
        &self.controller.machine.engine
    }

    /// Returns the node's pause.
    fn pause(&self) -> Pause<'_> {
        Pause { engine: self.engine(), commands: self.jobs.commands }
    }
}

/// Returns the units that `holds` have to themselves: whole, or with all of their shares.
fn units_held_by(holds: &[Job]) -> BTreeSet<usize> {
    let mut shares_held = BTreeMap::<usize, u64>::new();
    let mut held: BTreeSet<_> = holds.iter().flat_map(|job| &job.usage.whole).copied().collect();
    for (&number, shares) in holds.iter().flat_map(|job| &job.usage.shared) {
        let sum = shares_held.entry(number).or_default();
        *sum += shares.used;
        if *sum == shares.total {
            held.insert(number);
        }
    }
    held
}
