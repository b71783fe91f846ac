//! The loop that samples the node's GPUs, keeps each job's record and publishes the metrics.
//!
//! It only reads the ledger, and takes none of the locks that a launch takes. So whatever happens to it, no job notices.

pub mod health;
mod keeper;
mod wakeup;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use engine::ledger::Job;
use engine::usage::{Latest, LatestUnit};
use gpufence::machine::Machine;
use kernel::files::WriteError;
use kernel::stored::{self, Readers};
use model::inventory::{Gpu, Inventory, PciAddress};

use crate::accounting::{Accounts, Round};
use crate::export::dcgm::JobMapping;
use crate::export::prometheus;
use crate::holders::Holders;
use crate::sampling::{Choice, GpuFigures, Sampler};
use crate::view::View;
use crate::{Moment, since_boot};
use keeper::Keeper;
use wakeup::{Reasons, Wakeup};

/// The least time between two rounds of samples, however quickly jobs come and go.
const MIN_SECONDS_BETWEEN_ROUNDS: f64 = 0.1;
/// How often a job is looked at while it starts or ends.
const CHANGE_POLL_SECONDS: f64 = 0.25;

/// All that the monitor keeps from one round to the next.
pub struct Monitor<'a> {
    /// Reads the site's configuration anew.
    load_machine: &'a dyn Fn() -> Machine,
    /// Is called for each job that has ended, once its record has been saved.
    on_end: &'a dyn Fn(&Job),
    machine: Machine,
    interval: Duration,
    node: Inventory,
    /// The inode and time of the snapshot that `node` was read from.
    snapshot_version: Option<(u64, i64, i64)>,
    holders: Holders,
    sampler: Sampler,
    accounts: Accounts,
    keeper: Keeper,
    job_mapping: JobMapping,
    wakeup: Wakeup,
    /// The GPUs on which a job has started or ended since they were last sampled.
    changed_gpus: BTreeSet<PciAddress>,
    is_sample_requested: bool,
    /// The times, in seconds since boot, of the next regular round and of the last round of either kind.
    next_regular_round: f64,
    last_round: f64,
    /// Whether anything could not be written in this interval, and in the one before. A lasting failure is logged once.
    has_failed_now: bool,
    has_failed_before: bool,
}

impl<'a> Monitor<'a> {
    /// Takes over the records that an earlier monitor has left. The caller must hold the monitor's lock.
    pub fn new(load_machine: &'a dyn Fn() -> Machine, on_end: &'a dyn Fn(&Job)) -> Self {
        let machine = load_machine();
        let (engine, interval) = (&machine.engine, machine.config.usage.interval());
        let (keeper, inherited) = Keeper::take_over(engine.usage_records());
        stored::remove_drafts(&engine.monitor_folder());
        Self {
            load_machine,
            on_end,
            interval,
            node: Inventory::default(),
            snapshot_version: None,
            holders: Holders::with_exit_signals(),
            sampler: Sampler::new(&machine.config.node.nvidia, interval),
            accounts: Accounts::new(interval.as_secs(), inherited),
            keeper,
            job_mapping: JobMapping::new(engine.folders().run.join("dcgm-jobs")),
            wakeup: Wakeup::new(engine),
            changed_gpus: BTreeSet::new(),
            is_sample_requested: false,
            next_regular_round: since_boot(),
            last_round: 0.0,
            has_failed_now: false,
            has_failed_before: false,
            machine,
        }
    }

    /// Runs until the process is killed.
    pub fn run(&mut self) -> ! {
        let mut reasons = Reasons::default();
        loop {
            self.act(reasons);
            let now = Moment::now();
            let mut wake_at = self.next_regular_round;
            if self.is_sample_requested || !self.changed_gpus.is_empty() {
                wake_at = wake_at.min(self.last_round + MIN_SECONDS_BETWEEN_ROUNDS);
            }
            if self.holders.is_any_changing(now) {
                wake_at = wake_at.min(now.since_boot + CHANGE_POLL_SECONDS);
            }
            let timeout = Duration::from_secs_f64((wake_at - now.since_boot).max(0.0));
            reasons = self.wakeup.wait(self.holders.exit_signals(), timeout);
        }
    }

    /// Notes what has changed on the node, and makes a round of samples if one is due.
    fn act(&mut self, reasons: Reasons) {
        let now = Moment::now();
        let is_regular = now.since_boot >= self.next_regular_round;
        self.is_sample_requested |= reasons.is_sample_requested;
        self.follow_node();
        self.holders.follow_ledger(&self.machine.engine, now);
        if is_regular || reasons.is_sample_requested || reasons.has_process_ended {
            self.holders.look_at_processes(&self.machine.engine, now);
        }
        let earlier_record = |job: &_| self.keeper.records.find(job).ok().flatten();
        self.changed_gpus.extend(self.accounts.follow(self.holders.all(), now, earlier_record));

        let is_wanted = self.is_sample_requested || !self.changed_gpus.is_empty();
        if is_regular || (is_wanted && now.since_boot >= self.last_round + MIN_SECONDS_BETWEEN_ROUNDS) {
            self.make_round(Round { began: now, is_regular });
        }
        if Choice::among(&self.node.gpus, &self.holders, &self.changed_gpus).must_unload_nvml {
            self.sampler.unload_nvml();
        }
    }

    /// Reads the snapshot and the configuration again if the snapshot has been replaced, and the drains in any case.
    fn follow_node(&mut self) {
        let file = std::fs::metadata(self.machine.engine.snapshot_path());
        let version = file.ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()));
        if version != self.snapshot_version {
            (self.snapshot_version, self.machine) = (version, (self.load_machine)());
            // A snapshot that is lost says nothing about the GPUs, so the last one serves until the next discovery.
            if let Ok(Some(snapshot)) = self.machine.engine.snapshot() {
                let node = self.machine.node().configured(snapshot);
                for gpu in
                    self.node.gpus.iter().filter(|gpu| !node.gpus.iter().any(|now| has_same_units(gpu, now)))
                {
                    self.sampler.forget(gpu.pci);
                }
                self.node = node;
            }
        }
        self.machine.engine.mark_drains(&mut self.node);
    }

    /// Samples the GPUs that have changed, or all if the round is regular or was asked for, and saves what follows.
    fn make_round(&mut self, round: Round) {
        let is_of_all = round.is_regular | std::mem::take(&mut self.is_sample_requested);
        let changed_gpus = std::mem::take(&mut self.changed_gpus);
        let is_sampled = |pci| is_of_all || changed_gpus.contains(&pci);
        let mut gpus = Choice::among(&self.node.gpus, &self.holders, &changed_gpus).gpus;
        gpus.retain(|gpu| is_sampled(gpu.pci));
        let figures = self.sampler.sample(&gpus, &self.holders);

        for record in self.accounts.add(&self.node, &figures, round, is_sampled) {
            let outcome = self.keeper.save(&record, round.is_regular);
            self.note(outcome);
            if record.has_ended {
                (self.on_end)(&record.job);
            }
        }
        let outcome = self.job_mapping.update(&self.node, &figures, &self.holders);
        self.note(outcome);
        if round.is_regular {
            let outcome = self.publish(&figures, round.began).and(self.keeper.archive_waiting());
            self.note(outcome);
            self.wakeup.renew_watches();
            self.has_failed_before = std::mem::take(&mut self.has_failed_now);
            // Rounds keep their rhythm, and those that a delay has swallowed are left out.
            let interval = self.interval.as_secs_f64();
            self.next_regular_round +=
                interval * (1.0 + ((since_boot() - self.next_regular_round) / interval).floor());
        }
        self.last_round = since_boot();
    }

    /// Writes the metrics, and each unit's latest figures.
    fn publish(&mut self, figures: &[GpuFigures], now: Moment) -> Result<(), WriteError> {
        // Each minute or so, in case a directory server was down.
        if (now.since_boot % 60.0) < self.interval.as_secs_f64() {
            self.holders.forget_missing_names();
        }
        self.holders.look_up_names();
        let (view, engine) = (View::of(&self.node.gpus, figures, &self.holders, now), &self.machine.engine);
        let metrics =
            prometheus::of_view(&view) + &prometheus::of_jobs(self.accounts.records(), &self.holders);
        let path = engine.monitor_folder().join("gpufence.prom");
        let written = stored::replace(&path, metrics.as_bytes(), Readers::All, false);
        if written.is_err() {
            // Old figures must not pass for new ones.
            let _ = std::fs::remove_file(path);
        }
        let units = view.units.into_iter().map(|unit| LatestUnit {
            name: unit.name,
            type_name: unit.type_name,
            holder: unit.holder,
            busy_percent: unit.busy_percent,
            memory_used_bytes: unit.memory_used_bytes,
            memory_bytes: unit.memory_bytes,
        });
        let latest =
            Latest { taken: now.unix, interval_seconds: self.interval.as_secs(), units: units.collect() };
        written.and(engine.save_latest_usage(&latest))
    }

    /// Logs a failure to write, unless there was another a short while ago.
    fn note(&mut self, outcome: Result<(), WriteError>) {
        if let Err(error) = outcome {
            if !self.has_failed_now && !self.has_failed_before {
                log::error!(
                    "{error}; sampling goes on, but records or metrics may be missing until this is fixed"
                );
            }
            self.has_failed_now = true;
        }
    }
}

/// Whether two descriptions are of the same GPU, divided in the same way.
fn has_same_units(old: &Gpu, new: &Gpu) -> bool {
    let are_same = old.unit_refs().zip(new.unit_refs()).all(|(old, new)| old.is_same_as(new));
    old.pci == new.pci && old.units.len() == new.units.len() && are_same
}
