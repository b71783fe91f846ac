//! The subcommand that queries NVIDIA's library, NVML, prints a report in JSON and exits. Only it and the one
//! in [`usage`] load NVML.

mod device;
mod health;
pub mod usage;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use engine::discover::nvml::{HelperError, Report, SUBCOMMAND};
use engine::discover::{NEEDS_RESET, OFF_THE_BUS};
use kernel::trust::{TrustError, trusted_path};
use model::inventory::PciAddress;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use rustix::fs::{FlockOperation, flock};

use crate::output;

/// A file that a query locks if it timed out. The lock lasts until that process ends, which it cannot do
/// while one of its threads is stuck in the driver.
const STUCK_LOCK: &str = "/run/gpufence/nvml-stuck.lock";
/// The part of the timeout that is kept for printing, so that the caller has the report by its deadline.
const TIME_TO_REPORT: Duration = Duration::from_millis(400);
/// The longest wait for a GPU that has just been started to join its fabric.
const FABRIC_WAIT: Duration = Duration::from_secs(3);
const MAX_GPUS: u32 = 256;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "libnvidia-ml.so.1")]
    library: PathBuf,
    /// Seconds within which the report is printed, whatever NVML is doing
    #[arg(long, default_value_t = 10)]
    timeout: u64,
    /// Ask only about the GPU at this address
    #[arg(long)]
    only: Vec<PciAddress>,
    /// Ask nothing while an earlier query is stuck in the driver
    #[arg(long)]
    unless_stuck: bool,
    /// Leave the work to a new process that nobody has to wait for
    #[arg(long)]
    detach: bool,
}

/// Why NVML gave no list of GPUs.
#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Untrusted(TrustError),
    /// Holds the dynamic loader's error.
    #[error("{} ({}); install it, or set nvidia.library", engine::discover::nvml::CANNOT_LOAD, .0)]
    Load(Box<dyn std::error::Error>),
    #[error("{}: {}", engine::discover::nvml::DOES_NOT_START, .0)]
    Init(NvmlError),
    #[error("NVML cannot count the GPUs: {0}")]
    Count(NvmlError),
}

impl From<TrustError> for StartError {
    fn from(error: TrustError) -> Self {
        match error {
            TrustError::Unreadable { .. } => Self::Load(error.into()),
            TrustError::Changeable { .. } => Self::Untrusted(error),
        }
    }
}

/// A message from one of the threads that query NVML.
enum Finding {
    /// NVML has started, and one more finding will follow for each of this many GPUs.
    Started(usize),
    Gpu(Box<engine::discover::nvml::DeviceReport>),
    Failure(String),
}

/// Queries NVML, prints the report and ends the process with status 0, even if the report has only errors. With
/// `--unless-stuck` it asks nothing while an earlier query is stuck, and marks itself as stuck if it times out. With
/// `--detach`, it starts a new process to do all that and returns at once.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.detach {
        let passed_on = std::env::args_os().skip(2).filter(|argument| argument != "--detach");
        Command::new("/proc/self/exe").arg0("gpufence").arg(SUBCOMMAND).args(passed_on).spawn()?;
        return Ok(ExitCode::SUCCESS);
    }
    // Only root can open the lock file, so that no user can hide the node's GPUs by locking it.
    let open_lock = || {
        kernel::files::create_with(File::options().append(true).create(true).mode(0o600), STUCK_LOCK.as_ref())
    };
    let stuck_lock = arguments.unless_stuck.then(open_lock).and_then(Result::ok);
    let (report, is_complete) = if stuck_lock.as_ref().is_some_and(stays_locked) {
        (Report::failure("the driver does not answer: an earlier query is still stuck in it"), true)
    } else {
        gather(arguments)
    };
    if let Some(stuck_lock) = stuck_lock.as_ref().filter(|_| !is_complete) {
        let _ = flock(stuck_lock, FlockOperation::LockShared);
    }
    output::print(&(serde_json::to_string(&report)? + "\n"))?;
    // This skips the library's destructors, since shutting NVML down can take as long as starting it.
    signal_hook::low_level::exit(0)
}

/// Whether another process keeps `file` locked for 200 ms, which shows that it is stuck in the driver. It waits for up
/// to that long, and any failure to lock counts as locked. A query that merely timed out holds the lock only for the
/// moment that it takes to exit.
fn stays_locked(file: &File) -> bool {
    (0..20).all(|_| {
        let is_held = flock(file, FlockOperation::NonBlockingLockExclusive)
            .and_then(|()| flock(file, FlockOperation::Unlock))
            .is_err();
        if is_held {
            std::thread::sleep(Duration::from_millis(10));
        }
        is_held
    })
}

/// Collects what NVML says about the GPUs until all have answered or the timeout is nearly over. Returns the report,
/// which lists any failures, and whether every call into NVML has returned. Threads that have not are left running.
fn gather(arguments: &Arguments) -> (Report, bool) {
    let deadline = Instant::now() + Duration::from_secs(arguments.timeout).saturating_sub(TIME_TO_REPORT);
    let (sender, findings) = mpsc::channel();
    let (library, only) = (arguments.library.clone(), arguments.only.clone());
    std::thread::spawn(move || {
        start_queries(library, only, deadline, &sender)
            .unwrap_or_else(|error| _ = sender.send(Finding::Failure(error.to_string())))
    });

    let (mut report, mut outstanding) = (Report::default(), 1);
    while outstanding > 0 {
        match findings.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Finding::Started(count)) => outstanding += count,
            Ok(Finding::Gpu(device)) => report.devices.push(*device),
            Ok(Finding::Failure(error)) => report.errors.push(error),
            Err(_) => {
                report.errors.push(HelperError::TimedOut { seconds: arguments.timeout }.to_string());
                break;
            }
        }
        outstanding -= 1;
    }
    report.devices.sort_by_key(|device| device.pci);
    report.errors.sort_unstable();
    report.errors.dedup();
    (report, outstanding == 0)
}

/// Loads NVML and starts a query of each GPU in `only`, or of all GPUs if it is empty, without waiting for them.
/// `sender` gets their number, and then each one's result. Each has its own thread, so that one which blocks hides no
/// other. It fails if the library is not trusted, does not load or start, or cannot count the GPUs. The report is due
/// at `deadline`.
fn start_queries(
    library: PathBuf,
    only: Vec<PciAddress>,
    deadline: Instant,
    sender: &mpsc::Sender<Finding>,
) -> Result<(), StartError> {
    let nvml = Arc::new(std::mem::ManuallyDrop::new(load(library)?));
    let count = match only.len() {
        0 => nvml.device_count().map_err(StartError::Count)?.min(MAX_GPUS) as usize,
        count => count,
    };
    let _ = sender.send(Finding::Started(count));
    for index in 0..count {
        let (nvml, sender, address) = (nvml.clone(), sender.clone(), only.get(index).copied());
        std::thread::spawn(move || {
            let handle = match address {
                Some(address) => nvml.device_by_pci_bus_id(address.to_string()),
                None => nvml.device_by_index(index as u32),
            };
            let now = Instant::now();
            let fabric_deadline = now + FABRIC_WAIT.min(deadline.saturating_duration_since(now) / 2);
            sender.send(match handle.and_then(|handle| device::describe(&handle, fabric_deadline)) {
                Ok(device) => Finding::Gpu(Box::new(device)),
                Err(NvmlError::GpuLost) => Finding::Failure(OFF_THE_BUS.to_owned()),
                Err(NvmlError::ResetRequired) => Finding::Failure(NEEDS_RESET.to_owned()),
                Err(error) => Finding::Failure(format!("NVML cannot describe it: {error}")),
            })
        });
    }
    Ok(())
}

/// Loads NVML and starts it. It fails if the library is not trusted, or does not load or start.
fn load(library: PathBuf) -> Result<Nvml, StartError> {
    // A bare name is looked up by the system's loader, in folders that only root can write.
    let library = if library.is_absolute() { trusted_path(&library)? } else { library };
    Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(cause) => StartError::Load(cause.into()),
        error => StartError::Init(error),
    })
}
