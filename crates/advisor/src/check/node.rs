//! The checks that apply to every node, whichever scheduler it runs. They do not contact a scheduler.

use std::time::Duration;

use engine::config_file::ConfigError;
use engine::ledger::Entry;
use engine::{Blame, Engine};
use gpufence::slurm::registration::Registration;
use gpufence::slurm::{self, cgroups};
use gpufence::{lsf, pbs};
use kernel::fence::proof::{self, Breach, Breaches, DeviceFiles, Prober};
use kernel::fence::{Cgroup, FenceError, Hierarchy, Version, denial};
use model::config;
use model::grant::Grant;
use model::inventory::Inventory;

use super::finding::{Finding, Kind, Severity, error, manual, run, unchecked};
use super::hardware::{self, UNHEALTHY};
use super::{Host, device_files};
use crate::text::words::{quoted, quoted_path};

const CONFIG: Kind = error(
    "config-malformed",
    "gpufence goes on using the last good configuration, and if there is none, no GPU job starts",
);
const STALE: Kind = error(
    "snapshot-stale",
    "the next job's launch has to look for the GPUs again, and `gpufence list` can be wrong inside a job",
);
const LEDGER: Kind = error("ledger-damaged", "no job gets a unit under PBS, LSF or `gpufence run`");
const BROKEN_FENCE: Kind = error("job-fence-broken", "the job can use the GPUs of other jobs");
const JOB_UNCHECKED: Kind = unchecked("job-fence-unchecked");
const TRIAL: Kind = error("fence-fails", "jobs are refused, and a Slurm node drains");
const TRIAL_UNCHECKED: Kind = unchecked("fence-unchecked");
const COMMAND: Kind = error(
    "command-untrusted",
    "PBS offers no NVIDIA GPU, and Slurm can neither drain the node nor requeue a job that is refused",
);
const SLURMD: Kind = error("slurmd-outdated", "the node drains, or offers no GPU");

/// How long we wait before testing a job's fence a second time, after the first test failed.
const RECHECK_DELAY: Duration = Duration::from_millis(100);

/// Turns an error in loading gpufence's own configuration file into a finding.
pub fn config_error(error: &ConfigError) -> Finding {
    let fix = manual("Correct the file. `man gpufence.toml` lists the settings.");
    match error {
        ConfigError::Malformed { path, line, problem } => {
            CONFIG.at(format!("{}:{line}", path.display()), problem, fix)
        }
        ConfigError::Unreadable(error) => CONFIG.at(error.path.display(), &error.cause, fix),
    }
}

/// Checks the GPUs' health and warnings, the device files, the snapshot, what slurmd registered (except in audit mode),
/// the ledger and the fences. The last two are skipped on a node without GPUs. As root it probes running jobs' cgroups
/// and builds a trial fence; any other user gets a finding that the fences are unchecked.
pub fn findings(host: &Host) -> Vec<Finding> {
    let (inventory, engine) = (&host.inventory, &host.machine.engine);
    let mut findings = hardware::faults_and_warnings(inventory, engine);
    findings.extend(device_files::missing(inventory));
    findings.extend(check_snapshot(engine));
    let slurmd_problem =
        Registration::mismatch(engine, inventory).filter(|_| !host.machine.config.slurm.is_audit());
    findings
        .extend(slurmd_problem.map(|problem| SLURMD.at("slurmd", problem, run("systemctl restart slurmd"))));
    if inventory.is_empty() {
        return findings;
    }
    let entries = engine.ledger().entries();
    for error in &entries.damaged {
        let finding = LEDGER.at(
            error.path.display(),
            error,
            manual("Make sure that the job in this file's name has ended."),
        );
        findings.push(finding.then(run(format!("rm {}", quoted_path(&error.path)))));
    }
    if kernel::users::is_root() {
        let fenced_jobs = entries.readable.iter().filter(|entry| !entry.is_unfenced);
        findings.extend(fenced_jobs.filter_map(|entry| check_job_fence(entry, inventory, engine)));
        findings.extend(check_trial_fence(inventory, engine));
    } else {
        findings.push(TRIAL_UNCHECKED.at(
            "kernel",
            "only root can test a new fence, or the fences of running jobs",
            manual("Run `gpufence check` as root."),
        ));
    }
    findings
}

/// Checks how the node is set up, which the regular health check leaves out: the installed command, who can open the
/// GPUs, NVIDIA's driver, and the record of drains.
pub fn set_up_findings(host: &Host) -> Vec<Finding> {
    let mut findings = Vec::from_iter(check_command(host));
    findings.extend(device_files::closed_to_users(&host.inventory));
    findings.extend(hardware::nvidia_set_up(&host.inventory));
    findings.extend(hardware::unreadable_drains(&host.machine.engine));
    findings
}

/// Reports it if the library would refuse to run the installed command as root, because another user could change it or
/// its path. Reports nothing if the command does not exist, or if this process is not root.
fn check_command(host: &Host) -> Option<Finding> {
    let command = host.prefix.join("bin/gpufence");
    let problem = kernel::trust::trusted_path(&command).err().filter(|_| command.exists())?;
    Some(COMMAND.at(command.display(), problem, manual("Change that owner or mode, and check again.")))
}

/// Reports, with the severity `Unchecked`, the problems that the health check takes nothing out of service for: a
/// mistake in the configuration file, and a fault of an offered GPU that counts only if the next check sees it too.
pub fn unconfirmed_problems(host: &Host) -> Vec<Finding> {
    let as_unchecked = |kind| Kind { severity: Severity::Unchecked, ..kind };
    let mut findings = Vec::new();
    if let Some(mistake) = &host.machine.config.node.mistake {
        findings.push(as_unchecked(CONFIG).at(config::DEFAULT_PATH, mistake, manual("Correct the file.")));
    }
    for gpu in host.inventory.gpus.iter().filter(|gpu| gpu.is_offered()) {
        if let Some(suspicion) = &gpu.suspicion {
            let problem = format!("{} fails if the next check sees this too: {suspicion}", gpu.name);
            findings.push(as_unchecked(UNHEALTHY).at("hardware", problem, manual("Check again.")));
        }
    }
    findings
}

/// Reports a snapshot of the node that cannot be read or no longer matches the GPUs' layout. Having no
/// snapshot is not a mistake.
fn check_snapshot(engine: &Engine) -> Option<Finding> {
    let problem = match engine.snapshot() {
        Ok(saved) => engine.check_layout(&saved?.layout).err()?.to_string(),
        Err(error) => error.to_string(),
    };
    Some(STALE.at(engine.snapshot_path().display(), problem, run("gpufence run true")))
}

/// Tests the fence of one running job, and reports it if the fence is broken or cannot be tested. After a failure it
/// sleeps briefly and tests again. It reports nothing if that test passes, or if the job is starting or has ended.
fn check_job_fence(entry: &Entry, inventory: &Inventory, engine: &Engine) -> Option<Finding> {
    let as_granted = entry.as_granted(inventory);
    let test_fence = || verify_job_fence(entry, &Grant::of_all(&as_granted), engine);
    // A fence looks broken for a moment while it is being made, or while its job is ending.
    test_fence().err()?;
    std::thread::sleep(RECHECK_DELAY);
    let error =
        test_fence().err().filter(|_| engine.is_live(entry) && !engine.ledger().is_starting(&entry.job))?;
    let (job, id) = (&entry.job, quoted(&entry.job.id));
    let FenceError::DoesNotHold(breaches) = error else {
        return Some(JOB_UNCHECKED.at(
            job,
            format!("{job}: {error}"),
            manual("Check again when the job is running and not suspended."),
        ));
    };
    let stop_command =
        [(slurm::SCHEDULER, "scancel"), (pbs::SCHEDULER, "qrerun"), (lsf::SCHEDULER, "brequeue")]
            .into_iter()
            .find_map(|(scheduler, command)| (scheduler == job.scheduler).then_some(command))
            .unwrap_or("kill");
    Some(BROKEN_FENCE.at(job, format!("for {job}, {breaches}"), run(format!("{stop_command} {id}"))))
}

/// Verifies that no leading process of the job has left its fence, and that no GPU file outside `grant` opens for a
/// probe that enters the job's cgroups. Empty cgroups are skipped, and granted files need not open. A breach gives
/// `DoesNotHold`, and any other error means that the test could not be made.
fn verify_job_fence(entry: &Entry, grant: &Grant, engine: &Engine) -> Result<(), FenceError> {
    let hierarchy = Hierarchy::find()?;
    if let Some((leader, _)) = engine.lifted_leaders(entry).first() {
        return Err(Breaches(vec![Breach::ProcessOutside(leader.pid)]).into());
    }
    let files = DeviceFiles::find()?;
    let observe = |cgroup: &Cgroup| {
        if cgroup.version == Version::V2 {
            // On cgroup v2 the fence applies equally to all descendants, and only a cgroup that has processes
            // can be entered. So probe the first such cgroup.
            return cgroup
                .with_processes()
                .next()
                .map_or(Ok(Vec::new()), |inside| files.observe_inside(&inside, Prober::Root, grant));
        }
        // Keep Slurm from trying to remove the cgroup while our probe is inside it.
        let slurm_lock =
            (entry.job.scheduler == slurm::SCHEDULER).then(|| cgroups::block_removal(&hierarchy)).transpose();
        let _slurm_lock = slurm_lock.map_err(|cause| FenceError::Kernel {
            action: "lock",
            path: hierarchy.top().path,
            cause,
        })?;
        files.observe_inside(cgroup, Prober::RootLeavingTo(&hierarchy.top()), grant)
    };
    engine.cgroups_of(entry).map(|own| &own.cgroup).filter(|cgroup| cgroup.is_populated()).try_for_each(
        |cgroup| {
            // A task may hold fewer units than its job, so a granted file that does not open is no mistake.
            let foreign: Vec<_> = observe(cgroup)?.into_iter().filter(|file| !file.granted).collect();
            Ok(proof::require_no_breach(&grant.emptied(), &foreign)?)
        },
    )
}

/// Builds and tests a real fence for an imaginary job, and reports it if that fails. A timeout is reported as
/// unchecked, and any other failure as an error.
fn check_trial_fence(inventory: &Inventory, engine: &Engine) -> Option<Finding> {
    let home = engine.kernel().cgroup_of(std::process::id()).map(denial::outside);
    let error = home.map_err(Into::into).and_then(|home| engine.try_fence(&home, inventory)).err()?;
    Some(if error.blame == Blame::NotYetKnown {
        TRIAL_UNCHECKED.at("kernel", error, manual("Check again in a moment."))
    } else {
        let fix = manual(
            "Fix the cause that is named here. A fence needs a writable /run, and either cgroup v1's devices controller or cgroup v2 with bpf().",
        );
        TRIAL.at("kernel", error, fix)
    })
}
