//! What must hold on any node, whatever schedules it. No scheduler is asked.

use std::collections::BTreeSet;
use std::time::Duration;

use super::finding::{Finding, Kind, Severity, Step, advice, error, other, run, unchecked};
use super::{Subject, jobs_first};
use crate::config::{self, ConfigError};
use crate::fence::verify::{self, DeviceFiles};
use crate::fence::{Cgroup, FenceError, Hierarchy, Version, denial};
use crate::grant::Grant;
use crate::inventory::{DeviceFile, Gpu, Inventory, Outlook};
use crate::ledger::{self, Entry, LedgerError, Scheduler, admission, lifted};
use crate::node::{self, SNAPSHOT};
use crate::slurm::cgroups;
use crate::slurm::registration::Registration;
use crate::text::words::{quoted, some_of};

const CONFIG: Kind =
    error("config-malformed", "the last good configuration stays in use; with none, no GPU job starts");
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

const SECOND_LOOK_DELAY: Duration = Duration::from_millis(100);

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
    let mut findings = unhealthy(inventory);
    let repartition = || other("If that is not meant, partition the GPU anew.");
    findings
        .extend(inventory.warnings.iter().map(|warning| INCOMPLETE.at("hardware", warning, repartition())));
    findings.extend(device_files(inventory).into_iter().chain(snapshot()));
    let of_slurmd = Registration::trouble(inventory).filter(|_| !subject.node.config.slurm.is_audit());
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
            busy if busy.is_timeout() => TRIAL_UNCHECKED.at("kernel", busy, other("Try again.")),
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

/// What the health check has seen but takes nothing out of service for.
pub fn doubts(subject: &Subject) -> Vec<Finding> {
    let unchecked = |kind| Kind { severity: Severity::Unchecked, ..kind };
    let of_config = subject.node.config.mistake.iter();
    let of_config =
        of_config.map(|mistake| unchecked(CONFIG).at(config::DEFAULT_PATH, mistake, other("Correct it.")));
    let of_gpus = subject.inventory.gpus.iter().filter(|gpu| gpu.is_offered()).filter_map(|gpu| {
        let problem =
            format!("{} fails if the next check sees this too: {}", gpu.name, gpu.suspicion.as_ref()?);
        Some(unchecked(UNHEALTHY).at("hardware", problem, other("Check again.")))
    });
    of_config.chain(of_gpus).collect()
}

fn unhealthy(inventory: &Inventory) -> Vec<Finding> {
    let of_node =
        inventory.faults.iter().map(|fault| UNHEALTHY.at("hardware", fault, other("Remove the cause.")));
    let of_gpus = inventory.gpus_by_fault().into_iter().map(|(problem, gpus)| Finding {
        kind: UNHEALTHY,
        place: "hardware".to_owned(),
        problem,
        cure: repair_or_withhold(&gpus),
    });
    of_node.chain(of_gpus).collect()
}

/// The steps come in an order that costs no running job.
fn repair_or_withhold(gpus: &[&Gpu]) -> Vec<Step> {
    let is_on_them = |entry: &Entry| entry.gpus.iter().any(|held| gpus.iter().any(|gpu| gpu.pci == held.pci));
    let wait =
        jobs_first::names(is_on_them).map(|jobs| other(format!("Before you reset it, wait for {jobs}.")));
    let names: Vec<_> = gpus.iter().map(|gpu| gpu.name.as_str()).collect();
    let repair = match gpus[0].outlook {
        Outlook::Damaged => format!(
            "Repair it. Then resume the node under Slurm, or run `gpufence resume {}` under PBS and LSF.",
            names.join(" ")
        ),
        Outlook::MayPass => "If it does not pass, mend the cooling or reset the GPU.".to_owned(),
        Outlook::NeedsSetUp => "Remove the cause.".to_owned(),
    };
    // A name or an address would withhold a healthy GPU on each other node that shares the file.
    let selectors: Vec<_> = gpus.iter().map(|gpu| format!("{:?}", gpu.uuid_or_address())).collect();
    let scope = if gpus.iter().all(|gpu| gpu.uuid.is_some()) { "" } else { " on this node alone" };
    let withhold = format!(
        "To go on without it, add {} to `withhold` in {}{scope}, and check again. Under Slurm, do not lower Gres= before that check says how: Slurm would kill the node's GPU jobs.",
        selectors.join(", "),
        config::DEFAULT_PATH
    );
    wait.into_iter().chain([other(repair), other(withhold)]).collect()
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
        Ok(saved) => saved?.layout.check_live().err()?.to_string(),
        Err(error) => error.to_string(),
    };
    Some(STALE.at(SNAPSHOT, problem, run("gpufence run true")))
}

fn job(entry: &Entry, inventory: &Inventory) -> Option<Finding> {
    let as_granted = entry.as_granted(inventory);
    let look = || look_at_fence(entry, &Grant::of_all(&as_granted));
    // A fence that is being made, or a job that is ending, looks wrong for a moment.
    look().err()?;
    std::thread::sleep(SECOND_LOOK_DELAY);
    let error = look().err().filter(|_| entry.is_live() && !ledger::is_starting(&entry.job))?;
    let (job, id) = (&entry.job, quoted(&entry.job.id));
    let FenceError::DoesNotHold(breaches) = error else {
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

/// Checks that the job's processes are inside its fence, and that no foreign file opens there.
fn look_at_fence(entry: &Entry, grant: &Grant) -> Result<(), FenceError> {
    let hierarchy = Hierarchy::find()?;
    if let Some((leader, _)) = lifted::leaders_outside(&hierarchy, entry).first() {
        return Err(FenceError::DoesNotHold(format!("process {} is outside its fence", leader.pid)));
    }
    let files = DeviceFiles::find()?;
    let observe = |seat: &Cgroup| {
        if seat.version == Version::V2 {
            // The fence binds all that is below it alike, and only a cgroup with processes can be entered.
            return seat
                .inhabited()
                .next()
                .map_or(Ok(Vec::new()), |inside| files.observe_inside(&inside, grant));
        }
        let still =
            (entry.job.scheduler == Scheduler::Slurm).then(|| cgroups::hold_still(&hierarchy)).transpose();
        let _still = still.map_err(|cause| FenceError::Kernel {
            action: "lock",
            path: hierarchy.top().path,
            cause,
        })?;
        files.observe_in_passing(seat, &hierarchy.top(), grant)
    };
    entry.cgroups().filter(|seat| seat.is_populated()).try_for_each(|seat| {
        // A task may hold less than its job, so only what opens counts.
        let foreign: Vec<_> = observe(seat)?.into_iter().filter(|file| !file.granted).collect();
        verify::require_no_breach(&grant.emptied(), &foreign)
    })
}

fn trial(inventory: &Inventory) -> Result<(), LedgerError> {
    admission::try_out(&denial::outside(Hierarchy::find()?.own_cgroup()?), inventory)
}
