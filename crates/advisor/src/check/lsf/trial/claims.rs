//! The claims that `gpufence lsf test` tests, and the jobs with which it tests each.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use gpufence::lsf::resources::{LOAD, MEMORY, NATIVE, TEMPERATURE, TYPE_PREFIX};
use kernel::users;

use super::cluster::{self, Loads};
use super::jobs::{Job, Work, Workplace};
use super::probe::{self, Report};
use super::{Miss, Options, Outcome, failed, not_tried, one_line};
use crate::setup::lsf::site;
use crate::text::words::{counted, some_of};

pub const RESOURCES: &str = "LSF has a value for each of gpufence's resources";
const LSRUN: &str = "An lsrun outside any job opens no GPU";
const ONE_UNIT: &str = "A job opens the unit that it reserved and no other, and has the right variables";
const OTHER_USER: &str = "The service can look up another user's job";
const SUSPENDED: &str = "A suspended job keeps its reservation";
const NO_RESERVATION: &str = "A job that reserves nothing opens no GPU";
const NATIVE_REQUEST: &str = "A job that asks for one of LSF's own GPUs, as with -gpu, gets a fenced unit";
const TASKS: &str = "The tasks of a job on two hosts open its units, with the right variables and arguments";
const TASKS_WITHOUT_UNITS: &str = "The tasks of a job on two hosts that reserves nothing open no GPU";
const SERVICE_STOPPED: &str = "With the service stopped, a job that reserves a unit does not run";

const RUN_CHECK: &str = "Run `gpufence check lsf` as root on that host.";
/// How long the reservation of a suspended job is watched. volclava adds the reservations up anew at its first
/// scheduling round after each 15 s, and shows a release only then.
pub const RELEASE_DELAY: Duration = Duration::from_secs(30);

/// Tests that some host reports a unit, and that each such host has a value for all of our resources. The temperature
/// and the monitor's readings are left out, since they may be unknown.
pub fn check_resources(loads: &Loads) -> Outcome {
    let counts = loads.names.iter().filter(|name| name.starts_with(TYPE_PREFIX));
    let hosts: std::collections::BTreeSet<_> = counts.flat_map(|name| loads.hosts_with(name)).collect();
    if hosts.is_empty() {
        return failed(
            "lsload shows no unit on any of the hosts",
            "Run `gpufence check lsf` as root on a host with GPUs. After a new type, restart LIM and wait a minute.",
        );
    }
    for host in &hosts {
        let is_unknown = |name: &&String| {
            ![TEMPERATURE, LOAD, MEMORY].contains(&name.as_str()) && !loads.hosts[*host].contains_key(*name)
        };
        if let Some(name) = loads.names.iter().find(is_unknown) {
            return failed(
                format!("{host} has no value for {name}"),
                "Give the resource the location [default] in the ResourceMap. If it has that already, read LIM's log on that host.",
            );
        }
    }
    Ok(format!("{} on {}", counted(loads.names.len(), "resource"), counted(hosts.len(), "host")))
}

/// The claims that need jobs, with what those jobs ask for.
pub struct Trial<'a> {
    pub options: &'a Options,
    pub workplace: &'a Workplace<'a>,
    /// The resource that the jobs reserve.
    pub resource: &'a str,
    /// The hosts that have it. There is at least one.
    pub hosts: Vec<&'a str>,
}

impl Trial<'_> {
    /// Tests the claims that apply, and passes each to `note` with its outcome. Only one job exists at a time, since an
    /// `lsrun` joins the job that its user has on a host.
    pub fn run(&self, note: &mut impl FnMut(&str, Outcome)) {
        note(LSRUN, self.lsrun_alone());
        note(NO_RESERVATION, self.job_without_reservation());
        if self.options.is_service_stopped {
            return note(SERVICE_STOPPED, self.job_without_service());
        }
        let has_got_its_unit = self.job_with_one_unit(note);
        let if_units_work =
            |test: fn(&Self) -> Outcome| if has_got_its_unit { test(self) } else { after_first_failure() };
        note(NATIVE_REQUEST, if_units_work(Self::native_request));
        note(TASKS, if_units_work(Self::tasks_with_units));
        note(TASKS_WITHOUT_UNITS, if_units_work(Self::tasks_without_units));
        let how =
            "as root, stop gpufence-lsf on one host, and run this again with --service-stopped --host HOST";
        note(SERVICE_STOPPED, not_tried(how));
    }

    /// Returns the requirement that reserves one unit.
    fn one_unit(&self) -> String {
        format!("rusage[{}=1]", self.resource)
    }

    /// Returns the requirement that selects a host with units, and reserves none.
    fn beside_units(&self) -> String {
        format!("select[{}>0]", self.resource)
    }

    /// Runs the probe with `lsrun` on the first host. That is not tried if the user has a job there, or if `lsrun` does
    /// not start it, as at a site that has turned `lsrun` off.
    fn lsrun_alone(&self) -> Outcome {
        let host = self.hosts[0];
        let own_jobs = cluster::ask("bjobs", &["-m", host]).unwrap_or_default();
        if own_jobs.split_whitespace().any(|word| ["RUN", "USUSP", "SSUSP"].contains(&word)) {
            return not_tried(format!("you have a job on {host}, which the task might join"));
        }
        self.workplace.stop_if_interrupted()?;
        let mut lsrun = self.workplace.command("lsrun");
        lsrun.args(["-m", host, "sh", &format!("./{}", probe::FILE)]);
        let printed = cluster::printed_by(&mut lsrun, self.options.timeout);
        let printed = printed.unwrap_or_else(|error| error.to_string());
        match Report::parse(host, &printed) {
            Ok(report) => self.require_nothing_open(&[report]),
            Err(_) => not_tried(format!("lsrun gave no result on {host}: {}", one_line(&printed))),
        }
    }

    /// Runs a job that reserves nothing on a host with units.
    fn job_without_reservation(&self) -> Outcome {
        let job = self.workplace.submit("nothing", Work::Probe, &["-R", &self.beside_units()])?;
        self.require_nothing_open(&job.reports()?)
    }

    /// Submits a job that reserves a unit, and waits until a hook has sent it back to pending.
    fn job_without_service(&self) -> Outcome {
        let job = self.workplace.submit("refused", Work::Probe, &["-R", &self.one_unit()])?;
        let is_decided = || (job.output().is_some() || job.is_sent_back()).then_some(());
        match self.workplace.wait(self.options.timeout, is_decided)? {
            _ if job.output().is_some() => failed(
                format!("job {} has run", job.id),
                "Stop gpufence-lsf on the host. If it is stopped, run `gpufence check lsf` as root there.",
            ),
            Some(()) => Ok(format!("job {} went back to pending", job.id)),
            None => not_tried(format!("LSF has not dispatched job {} in time", job.id)),
        }
    }

    /// Runs a job with one unit, and notes the three claims that it tests. Returns whether it got its unit. If it does
    /// not run at all, that is a failure, since the test then shows next to nothing.
    fn job_with_one_unit(&self, note: &mut impl FnMut(&str, Outcome)) -> bool {
        let start = || {
            let job = self.workplace.submit("one-unit", Work::ProbeAndStay, &["-R", &self.one_unit()])?;
            let reports = job.reports()?;
            Ok((require_units(&reports)?, job, reports[0].host.clone()))
        };
        let started = start().or_else(|miss| match miss {
            Miss::NotTried(reason) => failed(
                reason,
                "Name a queue, host or resource that has a free unit, or give a longer --timeout.",
            ),
            failure => Err(failure),
        });
        note(ONE_UNIT, started.as_ref().map(|(seen, ..)| seen.clone()).map_err(Miss::clone));
        let running = || started.as_ref().or(after_first_failure());
        note(OTHER_USER, running().and_then(|_| self.require_another_query_user()));
        note(SUSPENDED, running().and_then(|(_, job, host)| self.keeps_reservation(job, host)));
        started.is_ok()
    }

    /// Says whether the unit that our job has got shows that the service can look up another user's job. It does unless
    /// the service asks LSF as this very user.
    fn require_another_query_user(&self) -> Outcome {
        let owner_of = |path: &std::path::Path| Some(std::fs::metadata(path).ok()?.uid());
        let query_user = match &self.options.query_user {
            Some(name) => users::find(name).ok().map(|user| user.id),
            None => owner_of(&site::lsf_conf_path()),
        };
        match query_user {
            None => not_tried("the test cannot tell which user the service runs bjobs as"),
            Some(id) if Some(id) == owner_of(&self.workplace.folder) => {
                not_tried("the service runs bjobs as you; run this test as another user")
            }
            Some(id) => {
                Ok(format!("the service runs bjobs as the user with id {id}, and has found your job"))
            }
        }
    }

    /// Tests that `job` keeps its reservation on `host` while it is suspended. The amount also falls when another job ends
    /// there, such as one of this test's own, so a fall counts only if it happens again after the job has been resumed.
    fn keeps_reservation(&self, job: &Job, host: &str) -> Outcome {
        self.suspend(job, host).or_else(|first_result| {
            let is_running = || job.state().filter(|state| state == "RUN");
            let is_resumed = cluster::ask("bresume", &[&job.id]).is_ok()
                && self.workplace.wait(self.options.timeout, is_running)?.is_some();
            if is_resumed { self.suspend(job, host) } else { Err(first_result) }
        })
    }

    /// Suspends `job`, and compares how much of the resource is reserved on `host` before and afterwards.
    fn suspend(&self, job: &Job, host: &str) -> Outcome {
        let (resource, timeout) = (self.resource, self.options.timeout);
        let reserved = || cluster::reserved(host, resource);
        let Some(before) = self.workplace.wait(timeout, || reserved().filter(|amount| *amount >= 1.0))?
        else {
            return not_tried(format!("`bhosts -l {host}` shows no reservation of {resource}"));
        };
        let answer = cluster::ask("bstop", &[&job.id]).unwrap_or_else(|error| error.to_string());
        if self.workplace.wait(timeout, || job.state().filter(|state| state == "USUSP"))?.is_none() {
            return not_tried(format!("LSF has not suspended job {}: {}", job.id, one_line(&answer)));
        }
        match self.workplace.wait(RELEASE_DELAY, || reserved().filter(|amount| *amount < before))? {
            Some(after) => failed(
                format!("the reserved {resource} on {host} fell from {before} to {after}"),
                "Set its RELEASE to N in lsf.shared. If other jobs kept ending there, run this again.",
            ),
            None => Ok(format!(
                "{before} of {resource} stayed reserved on {host} for {} s",
                RELEASE_DELAY.as_secs()
            )),
        }
    }

    /// Runs a job that asks for a GPU with `-gpu`, or with `-R` if `bsub` does not take that. It is not tried if the job
    /// is refused because the site gives no partitions to such jobs.
    fn native_request(&self) -> Outcome {
        let selection = self.beside_units();
        let job = (self.workplace.submit("native", Work::Probe, &["-gpu", "num=1", "-R", &selection]))
            .or_else(|_| {
                self.workplace.submit(
                    "native",
                    Work::Probe,
                    &["-R", &format!("{selection} rusage[{NATIVE}=1]")],
                )
            })?;
        match job.reports() {
            Err(Miss::Failed { problem, .. }) if problem.contains("gpu_types") => not_tried(problem),
            reports => require_units(&reports?),
        }
    }

    /// Runs a job with one unit on each of two hosts, and checks the task that it starts on each.
    fn tasks_with_units(&self) -> Outcome {
        let reports = self.run_on_two_hosts("tasks", &self.one_unit())?;
        if let Some(report) = reports.iter().find(|report| report.arguments != probe::ARGUMENTS) {
            return failed(
                format!(
                    "the task on {} got {:?} in place of {:?}",
                    report.host,
                    report.arguments,
                    probe::ARGUMENTS
                ),
                "Check whether blaunch or lsrun keeps such arguments on a host without gpufence. If it does, please report this.",
            );
        }
        require_units(&reports)
    }

    /// Runs a job on two hosts that reserves nothing, and checks the task that it starts on each.
    fn tasks_without_units(&self) -> Outcome {
        self.require_nothing_open(&self.run_on_two_hosts("tasks-without-units", &self.beside_units())?)
    }

    /// Runs a job with this `requirement` and one task on each of two hosts, and returns the reports of both tasks.
    fn run_on_two_hosts(&self, name: &str, requirement: &str) -> Result<Vec<Report>, Miss> {
        if self.hosts.len() < 2 {
            return not_tried(format!(
                "this needs two hosts, and only {} has {}",
                self.hosts[0], self.resource
            ));
        }
        let requirement = format!("{requirement} span[ptile=1]");
        let job = self.workplace.submit(name, Work::ProbeInTasks, &["-n", "2", "-R", &requirement])?;
        let reports = job.reports()?;
        if reports.len() < 2 {
            not_tried(format!("LSF gave job {} only one host", job.id))
        } else {
            Ok(reports)
        }
    }

    /// Fails unless each report comes from a host that has GPU files, and none of those opened. If the service is meant
    /// to be stopped, it must not be running there.
    fn require_nothing_open(&self, reports: &[Report]) -> Outcome {
        let check = |Report { host, verified, is_service_running, .. }: &Report| {
            if !verified.open.is_empty() {
                failed(format!("on {host} the probe opens {}", some_of(&verified.open)), RUN_CHECK)
            } else if verified.closed.is_empty() {
                not_tried(format!("the probe saw no GPU file on {host}"))
            } else if self.options.is_service_stopped && *is_service_running {
                failed(format!("the service is running on {host}"), "Stop gpufence-lsf there first.")
            } else {
                Ok(format!("{} closed on {host}", counted(verified.closed.len(), "GPU file")))
            }
        };
        Ok(reports.iter().map(check).collect::<Result<Vec<_>, _>>()?.join(", "))
    }
}

/// Fails unless each report shows exactly one unit, with files and variables that match it.
fn require_units(reports: &[Report]) -> Outcome {
    let check = |Report { host, verified, .. }: &Report| match (&verified.units[..], &verified.findings[..]) {
        ([unit], []) => Ok(format!("{unit} on {host}")),
        (_, [first, ..]) => failed(format!("on {host}, {first}"), RUN_CHECK),
        (units, []) => failed(
            format!("the job has {} on {host}, and asked for one", counted(units.len(), "unit")),
            "Read the service's log on that host, and see whether the queue or an esub changes the request.",
        ),
    };
    Ok(reports.iter().map(check).collect::<Result<Vec<_>, _>>()?.join(", "))
}

/// Returns the outcome of a claim that makes sense only once a job has got its unit.
fn after_first_failure<T>() -> Result<T, Miss> {
    not_tried("this can be tested only once a job with one unit has worked")
}
