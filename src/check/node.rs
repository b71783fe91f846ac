//! What must hold on any node, whatever schedules it. No scheduler is asked.

use std::collections::BTreeSet;

use super::Subject;
use super::finding::{Finding, Kind, advice, error, other, run, unchecked};
use crate::config::{self, ConfigError};
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{Cgroup, FenceError, Hierarchy, denial};
use crate::grant::Grant;
use crate::inventory::{DeviceFile, Inventory};
use crate::ledger::{self, Entry, LedgerError, Scheduler, admission};
use crate::node::{self, SNAPSHOT};
use crate::os::tree::Tree;
use crate::slurm::registration::Registration;
use crate::text::words::{quoted, some_of};

const CONFIG: Kind = error("config-malformed", "no GPU is offered, and jobs are refused");
const UNHEALTHY: Kind =
    error("gpu-unhealthy", "Slurm drains the node; PBS and LSF stop offering what is named");
const INCOMPLETE: Kind = advice("gpu-warning", "the units that exist are offered as they are");
const DEVICE_FILE: Kind = error("device-file-missing", "a job that is given the unit is refused");
const STALE: Kind =
    error("snapshot-stale", "the next launch has to discover the node, and running jobs see it wrongly");
const LEDGER: Kind = error("ledger-damaged", "no unit is granted under PBS, LSF or `gpufence run`");
const BROKEN_FENCE: Kind = error("job-fence-broken", "the job can use GPUs that others are given");
const JOB_UNCHECKED: Kind = unchecked("job-fence-unchecked");
const TRIAL: Kind = error("fence-fails", "jobs are refused, and a Slurm node drains");
const TRIAL_UNCHECKED: Kind = unchecked("fence-unchecked");
const SLURMD: Kind = error("slurmd-outdated", "the node drains, or offers no GPU");

pub fn of_config(error: &ConfigError) -> Finding {
    let cure = other("Correct it; docs/configuration.md lists the keys.");
    match error {
        ConfigError::Malformed { path, line, problem } => {
            CONFIG.at(format!("{}:{line}", path.display()), problem, cure)
        }
        ConfigError::Unreadable(error) => CONFIG.at(error.path.display(), &error.cause, cure),
    }
}

pub fn findings(subject: &Subject) -> Vec<Finding> {
    let inventory = &subject.inventory;
    let repair = format!(
        "Reset or repair it once its jobs have ended. To go on without a GPU, name it under `withhold` in {}.",
        config::DEFAULT_PATH
    );
    let mut findings = Vec::from_iter(
        inventory.all_faults().iter().map(|fault| UNHEALTHY.at("hardware", fault, other(&repair))),
    );
    let repartition = || other("If that is not meant, partition the GPU anew.");
    findings
        .extend(inventory.warnings.iter().map(|warning| INCOMPLETE.at("hardware", warning, repartition())));
    findings.extend(device_files(inventory).into_iter().chain(snapshot()));
    let of_slurmd = Registration::trouble().filter(|_| !subject.node.config.slurm.is_audit());
    findings.extend(of_slurmd.map(|trouble| SLURMD.at("slurmd", trouble, run("systemctl restart slurmd"))));
    if inventory.is_empty() {
        return findings;
    }
    let mut entries = Vec::new();
    for entry in ledger::entries() {
        match entry {
            Ok(entry) => entries.push(entry),
            Err(error) => findings.push(
                LEDGER
                    .at(error.path.display(), &error, other("Make sure that its job has ended."))
                    .then(run(format!("rm {}", quoted(&error.path.to_string_lossy())))),
            ),
        }
    }
    if rustix::process::geteuid().is_root() {
        findings.extend(
            entries.iter().filter(|entry| !entry.is_unfenced).filter_map(|entry| job(entry, inventory)),
        );
        findings.extend(trial(inventory).err().map(|error| match error {
            LedgerError::Unwritable(busy) if busy.is_timeout() => TRIAL_UNCHECKED.at("kernel", busy, other("Try again.")),
            error => TRIAL.at("kernel", error, other("Remove the cause. A fence needs a writable /run, and either cgroup v1's devices controller or cgroup v2 with bpf().")),
        }));
    } else {
        findings.push(TRIAL_UNCHECKED.at(
            "kernel",
            "only root can try a fence, or those of running jobs",
            other("Run this as root."),
        ));
    }
    findings
}

fn device_files(inventory: &Inventory) -> Option<Finding> {
    let needed: BTreeSet<_> =
        inventory.offered().iter().flat_map(|held| held.unit.files.iter().copied()).collect();
    let (present, missing): (Vec<DeviceFile>, Vec<_>) = needed.into_iter().partition(|file| file.exists());
    let remake = |&file: &DeviceFile| {
        let (path, number) = (file.path(), file.number());
        let folder = path.rsplit_once('/').unwrap_or_default().0;
        // The site may keep the files to one group.
        let access =
            match present.iter().find(|like| like.number().major == number.major).map(|like| like.path()) {
                Some(like) => format!("chown --reference={like} {path} && chmod --reference={like} {path}"),
                None => format!("chmod 666 {path}"),
            };
        run(format!(
            "mkdir -p {folder} && rm -f {path} && mknod {path} c {} {} && {access}",
            number.major, number.minor
        ))
    };
    let paths: Vec<_> = missing.iter().map(|file| file.path()).collect();
    let problem = format!("missing, or with the wrong device number: {}", some_of(&paths));
    (!missing.is_empty()).then(|| Finding {
        kind: DEVICE_FILE,
        place: "/dev".to_owned(),
        problem,
        cure: missing.iter().map(remake).collect(),
    })
}

fn snapshot() -> Option<Finding> {
    let problem = match node::snapshot() {
        Ok(saved) => saved?.layout.check(&Tree::live()).err()?.to_string(),
        Err(error) => error.to_string(),
    };
    Some(STALE.at(SNAPSHOT, problem, run("gpufence run true")))
}

fn job(entry: &Entry, inventory: &Inventory) -> Option<Finding> {
    let as_granted = entry.as_granted(inventory);
    let grant = Grant::of_all(&as_granted);
    // The fence binds all that is below it alike, so one cgroup stands for all.
    let look = || {
        entry
            .cgroups()
            .filter_map(|seat| seat.inhabited().next())
            .try_for_each(|cgroup| look_inside(&cgroup, &grant))
    };
    // A fence that is being made, or a job that is ending, looks wrong for a moment.
    let error = look().err().and_then(|_| admission::exclusively(look).err()).filter(|_| entry.is_live())?;
    let (job, id) = (&entry.job, quoted(&entry.job.id));
    let LedgerError::Fence(FenceError::DoesNotHold(breaches)) = error else {
        return Some(JOB_UNCHECKED.at(job, format!("{job}: {error}"), other("Try again when it runs.")));
    };
    let end = match job.scheduler {
        Scheduler::Slurm => format!("scancel {id}"),
        Scheduler::Pbs => format!("qrerun {id}"),
        Scheduler::Lsf => format!("brequeue {id}"),
        Scheduler::Run => format!("kill {id}"),
    };
    Some(BROKEN_FENCE.at(job, format!("for {job}, {breaches}"), run(end)))
}

/// A task may hold less than its job, so only what opens counts.
fn look_inside(cgroup: &Cgroup, grant: &Grant) -> Result<(), FenceError> {
    let mut seen = DeviceFiles::find()?.observe_inside(cgroup, grant)?;
    seen.retain(|file| !file.granted);
    verify::require_no_breach(&grant.emptied(), &seen)
}

fn trial(inventory: &Inventory) -> Result<(), LedgerError> {
    admission::try_out(denial::outside(Hierarchy::find()?.own_cgroup()?), inventory)
}
