//! `gpufence lsf test`: submits test jobs to a real cluster, and reports which of gpufence's promises held there.

mod claims;
mod cluster;
mod jobs;
mod probe;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, io};

use claims::Trial;
use cluster::Loads;
use jobs::Workplace;

/// Where the test jobs run, and how long each may take.
pub struct Options {
    /// The queue for the jobs, or `None` for the default one.
    pub queue: Option<String>,
    /// The hosts that the jobs may use. If there are none, LSF chooses.
    pub hosts: Vec<String>,
    /// The resource that the jobs reserve, or `None` for the type that the most hosts have.
    pub resource: Option<String>,
    /// How long each job may take to start and to report.
    pub timeout: Duration,
    /// Whether the service has been stopped on `hosts`, in order to test that no GPU opens without it.
    pub is_service_stopped: bool,
    /// The prefix under which gpufence is installed on the execution hosts.
    pub prefix: PathBuf,
    /// The `lsf.user` setting: the user as whom the service asks LSF, if that is not the owner of lsf.conf.
    pub query_user: Option<String>,
}

/// Why a claim has not been shown to hold.
#[derive(Clone, Debug)]
pub enum Miss {
    /// It does not hold. `fix` says what to do.
    Failed { problem: String, fix: &'static str },
    /// It could not be tested, for this reason.
    NotTried(String),
}

/// What was seen if a claim held, or else why it did not.
pub type Outcome = Result<String, Miss>;

/// Why the test could not be made or finished.
#[derive(Debug, thiserror::Error)]
pub enum TrialError {
    #[error("run this as an ordinary user, since LSF runs no job for root")]
    IsRoot,
    #[error("cannot run {program}: {cause}; run this in LSF's environment")]
    CannotRun { program: &'static str, cause: io::Error },
    #[error("lsload gave no table of hosts: {0}")]
    NoLoads(String),
    #[error("lsload does not list the host {0}")]
    UnknownHost(String),
    #[error("none of the hosts reports a unit of {0}")]
    UnknownResource(String),
    #[error("cannot write to {}: {cause}; run this in a folder that the execution hosts share", path.display())]
    CannotWrite { path: PathBuf, cause: io::Error },
    #[error("the test was interrupted")]
    Interrupted,
}

/// Tests one claim after another, and calls `report` with each claim and its outcome as soon as that is known. It kills
/// each job when it is done with it, and stops early once `is_interrupted` is set.
///
/// The jobs' files are in a new folder below the current one. If a claim has failed, that folder is kept and returned.
pub fn run(
    options: &Options,
    is_interrupted: &AtomicBool,
    mut report: impl FnMut(&str, &Outcome),
) -> Result<Option<PathBuf>, TrialError> {
    if kernel::users::is_root() {
        return Err(TrialError::IsRoot);
    }
    let loads = Loads::ask()?.of_hosts(&options.hosts)?;
    let resource = loads.choose_resource(options.resource.as_deref())?;
    let workplace = Workplace::create(options, is_interrupted)?;
    let mut has_failed = false;
    let mut note = |claim: &str, outcome: Outcome| {
        if !is_interrupted.load(SeqCst) {
            has_failed |= matches!(outcome, Err(Miss::Failed { .. }));
            report(claim, &outcome);
        }
    };
    note(claims::RESOURCES, claims::check_resources(&loads));
    // Without a resource, the claim above has failed.
    if let Some(resource) = resource {
        let hosts = loads.hosts_with(resource);
        Trial { options, workplace: &workplace, resource, hosts }.run(&mut note);
    }
    let left_over = workplace.left_over.take();
    if !left_over.is_empty() {
        has_failed = true;
        let problem = format!("LSF does not show the end of these jobs: {}", left_over.join(" "));
        report("The test leaves no job behind", &failed(problem, "Look at them with bjobs, and kill them."));
    }
    if !has_failed {
        // A folder that cannot be removed is no reason to fail the test.
        let _ = fs::remove_dir_all(&workplace.folder);
    }
    if is_interrupted.load(SeqCst) {
        return Err(TrialError::Interrupted);
    }
    Ok(has_failed.then_some(workplace.folder))
}

/// Makes the outcome of a claim that does not hold.
fn failed<T>(problem: impl Into<String>, fix: &'static str) -> Result<T, Miss> {
    Err(Miss::Failed { problem: problem.into(), fix })
}

/// Makes the outcome of a claim that could not be tested.
fn not_tried<T>(reason: impl Into<String>) -> Result<T, Miss> {
    Err(Miss::NotTried(reason.into()))
}

/// Joins the words of `text` with single spaces, and cuts it to 400 characters, so that it fits into one message.
fn one_line(text: &str) -> String {
    format!("{:.400}", text.split_whitespace().collect::<Vec<_>>().join(" "))
}
