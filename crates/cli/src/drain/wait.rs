//! `gpufence drain --wait`: waits until no job and no process has the drained GPUs.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use engine::ledger::Entry;
use engine::{Engine, JobState};
use gpufence::machine::Machine;
use gpufence::slurm::controller::Controller;
use gpufence::slurm::{self, hold};
use kernel::files;
use kernel::process::Process;
use model::inventory::Gpu;

use super::{Gpus, say};
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The pause after asking Slurm. It is longer, since that takes one request for each of the node's jobs.
const SLURM_INTERVAL: Duration = Duration::from_secs(5);
/// The daemons that belong to NVIDIA's driver and keep every GPU open for good, as the kernel shortens their names.
const DRIVER_DAEMONS: [&str; 4] = ["nvidia-persiste", "nv-fabricmanage", "nvidia-imex", "nvidia-powerd"];

/// A process that has one of the GPUs open.
struct Opener {
    pid: u32,
    name: String,
}

/// Returns when nothing has the GPUs, and prints what is waited for whenever that changes. The driver's own daemons are
/// only named. The exit status is 1 if somebody resumes one of the GPUs meanwhile.
pub fn until_unused(chosen: &Gpus, machine: &Machine, controller: Option<&Controller>) -> Result<ExitCode> {
    let mut shown = Vec::new();
    loop {
        let inventory = machine.node().for_running_job();
        let gpus = chosen.among(&inventory);
        if let Some(resumed) = gpus.iter().find(|gpu| gpu.drain.is_none()) {
            output::complain(&format!("{} has been resumed, so jobs may get it again", resumed.name));
            return Ok(output::status(false));
        }
        let (mut awaited, mut pause, mut daemons) =
            (jobs_in_ledger(&gpus, &machine.engine), POLL_INTERVAL, Vec::new());
        if awaited.is_empty() {
            let others: Vec<_>;
            (daemons, others) = openers(&gpus).into_iter().partition(Opener::is_of_the_driver);
            awaited.extend(others.iter().map(Opener::describe));
        }
        if let Some(controller) = controller.filter(|_| awaited.is_empty()) {
            (awaited, pause) = (jobs_in_slurm(&gpus, controller), SLURM_INTERVAL);
        }
        if awaited.is_empty() {
            for daemon in daemons {
                say(&format!(
                    "The driver's own {} keeps every GPU open, so gpufence does not wait for it.",
                    daemon.describe()
                ))?;
            }
            let names: Vec<_> = gpus.iter().map(|gpu| gpu.name.as_str()).collect();
            say(&format!("No job has {} now.", names.join(", ")))?;
            return Ok(ExitCode::SUCCESS);
        }
        if awaited != shown {
            say(&format!("Waiting for {}.", awaited.join(", ")))?;
            shown = awaited;
        }
        std::thread::sleep(pause);
    }
}

/// Names the jobs that hold a unit of `gpus`, are being given one, or may start another task on one. A damaged entry of
/// the ledger may be such a job's.
fn jobs_in_ledger(gpus: &[&Gpu], engine: &Engine) -> Vec<String> {
    let entries = engine.ledger().entries();
    let has_one = |entry: &&Entry| {
        let is_on_them = entry.gpus.iter().any(|held| gpus.iter().any(|gpu| gpu.pci == held.pci));
        (is_on_them || entry.may_use_any_unit())
            && (engine.is_holding(entry)
                || engine.ledger().is_starting(&entry.job)
                || engine.state_of(&entry.job) == JobState::Running)
    };
    let jobs: BTreeSet<_> =
        entries.readable.iter().filter(has_one).map(|entry| format!("job {}", entry.job)).collect();
    let unknown = entries
        .damaged
        .iter()
        .map(|error| format!("the unknown job of {}, a damaged entry of the ledger", error.path.display()));
    jobs.into_iter().chain(unknown).collect()
}

/// Names the jobs to which Slurm has given one of `gpus`, or else says that Slurm does not answer.
fn jobs_in_slurm(gpus: &[&Gpu], controller: &Controller) -> Vec<String> {
    match hold::jobs_on(controller, gpus) {
        Ok(ids) => ids.iter().map(|id| format!("job {}:{id}", slurm::SCHEDULER)).collect(),
        Err(error) => vec![format!("an answer from Slurm ({error})")],
    }
}

/// Returns the processes that have a device file of `gpus` open.
fn openers(gpus: &[&Gpu]) -> Vec<Opener> {
    let units = gpus.iter().flat_map(|gpu| &gpu.units);
    let numbers: BTreeSet<_> = units.flat_map(|unit| unit.all_files()).map(|file| file.number()).collect();
    // Only a file in /dev is examined, since that could block for one on a network.
    let leads_to_a_gpu = |descriptor: &Path| {
        fs::read_link(descriptor).is_ok_and(|target| target.starts_with("/dev"))
            && files::device_number(descriptor).is_some_and(|number| numbers.contains(&number))
    };
    let as_opener = |Process { pid, .. }| {
        let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        descriptors.find(|descriptor| leads_to_a_gpu(&descriptor.path()))?;
        let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
        Some(Opener { pid, name: String::from_utf8_lossy(&name).trim_end().to_owned() })
    };
    Process::all().filter_map(as_opener).collect()
}

impl Opener {
    /// Whether it is one of the driver's daemons. Any process can take such a name, so its program must have it too,
    /// and belong to root.
    fn is_of_the_driver(&self) -> bool {
        let program = format!("/proc/{}/exe", self.pid);
        let has_the_name = |path: PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&self.name))
        };
        DRIVER_DAEMONS.contains(&self.name.as_str())
            && fs::read_link(&program).is_ok_and(has_the_name)
            && fs::metadata(&program).is_ok_and(|file| file.uid() == 0)
    }

    /// Returns a text such as `process 812 (nv-hostengine)`.
    fn describe(&self) -> String {
        format!("process {} ({})", self.pid, self.name)
    }
}
