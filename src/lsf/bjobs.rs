//! Runs `bjobs` to ask LSF's master daemon, mbatchd, about jobs. It is the only authority on what a job reserved.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use engine::Engine;
use kernel::host_name::short_host_name;
use kernel::users;
use serde::Deserialize;

use super::commands::{CommandError, Commands, Printed};
use super::protocol::JobId;
use super::record::Record;
use super::{COMMAND_TIMEOUT, volclava};

/// The fields that a grant depends on.
const FIELDS: &str = "user stat exec_host effective_resreq";
/// How `bjobs` ends its message about a job that LSF does not know.
const NOT_FOUND: &str = "is not found";

/// LSF's answer about each of several jobs, which is `None` if it does not know the job.
pub type Answers = BTreeMap<JobId, Option<Record>>;

/// The output of `bjobs -json`.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Listing {
    records: Vec<Record>,
}

impl Commands {
    /// Asks LSF about the job `id`, within the deadline of `engine`. Returns `None` if LSF does not know the job. It
    /// fails if `bjobs` cannot be run, is late or gives no usable record, or if `id` names a whole array.
    pub fn job(&self, id: JobId, engine: &Engine) -> Result<Option<Record>, CommandError> {
        let (id, timeout) = (id.to_string(), engine.time_for(COMMAND_TIMEOUT));
        if self.is_volclava {
            self.job_from_volclava(&id, timeout)
        } else {
            self.record(FIELDS, &id, timeout)
        }
    }

    /// Asks LSF about several jobs, in one query except under volclava, whose output could not be split safely. A job
    /// about which there is no usable answer is left out, and the cause is logged.
    pub fn jobs(&self, ids: &BTreeSet<JobId>, engine: &Engine) -> Answers {
        if self.is_volclava || ids.len() < 2 {
            let answer = |&id: &JobId| {
                let record = self
                    .job(id, engine)
                    .inspect_err(|error| log::warn!("cannot ask LSF about job {id}: {error}"));
                Some((id, record.ok()?))
            };
            return ids.iter().filter_map(answer).collect();
        }
        let names: Vec<_> = ids.iter().map(JobId::to_string).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let listed = self.list(&format!("jobid jobindex {FIELDS}"), &names, engine.time_for(COMMAND_TIMEOUT));
        let Ok((records, printed)) =
            listed.inspect_err(|error| log::warn!("cannot ask LSF about this host's jobs: {error}"))
        else {
            return Answers::new();
        };
        let (found, failed): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.error.is_empty());
        let messages: String =
            failed.iter().map(|record| record.error.as_str()).chain([&*printed.stderr]).collect();
        let unknown = ids.iter().filter(|id| messages.contains(&format!("<{id}> {NOT_FOUND}")));
        let known = found.into_iter().filter_map(|record| Some((self.id_in(&record)?, Some(record))));
        let answers: Answers = unknown.map(|&id| (id, None)).chain(known).collect();
        if let Some(missing) = ids.iter().find(|id| !answers.contains_key(id)) {
            log::warn!(
                "cannot ask LSF about this host's jobs: {}",
                printed.lacking(format!("job {missing}"))
            );
        }
        answers
    }

    /// Returns the unfinished jobs that the user `owner` has on this host. There are none if `bjobs` lists none, for
    /// whatever reason.
    pub fn jobs_here(&self, owner: u32, engine: &Engine) -> Result<Vec<JobId>, CommandError> {
        let fields = if self.is_volclava { "jobid job_name user" } else { "jobid jobindex user" };
        let (records, _) =
            self.list(fields, &["-u", "all", "-m", &short_host_name()], engine.time_for(COMMAND_TIMEOUT))?;
        let mut names: BTreeSet<_> = records.iter().map(|record| &record.user).collect();
        names.retain(|name| users::find(name).is_ok_and(|user| user.id == owner));
        Ok(records
            .iter()
            .filter(|record| names.contains(&record.user))
            .filter_map(|record| self.id_in(record))
            .collect())
    }

    /// Whether it is certain that the job `id` has no application profile. volclava has no profiles.
    pub fn has_no_profile(&self, id: JobId) -> bool {
        let is_plain = |record: Record| ["", "-"].contains(&record.application.as_str());
        self.is_volclava
            || self
                .record("application", &id.to_string(), COMMAND_TIMEOUT)
                .is_ok_and(|found| found.is_some_and(is_plain))
    }

    /// Returns the id of the job that `record` is about. volclava gives an array's index only at the end of the job's name.
    fn id_in(&self, record: &Record) -> Option<JobId> {
        let in_name = || Some(record.job_name.strip_suffix(']')?.rsplit_once('[')?.1);
        let index = if self.is_volclava { in_name().unwrap_or_default() } else { &record.jobindex };
        Some(JobId { index: index.parse().unwrap_or(0), ..record.jobid.parse().ok()? })
    }

    /// Asks volclava about the job `id`. Its JSON output lacks the requirement and the later hosts, so those come from
    /// `bjobs -UF`, which runs at the same time. Returns `None` for an unknown job, and fails if those are missing or
    /// may be forged.
    fn job_from_volclava(&self, id: &str, timeout: Duration) -> Result<Option<Record>, CommandError> {
        let (record, long_form) = std::thread::scope(|scope| {
            let long_form = scope.spawn(|| self.run("bjobs", &["-UF", id], timeout));
            (self.record("user stat", id, timeout), long_form.join())
        });
        let Some(record) = record? else { return Ok(None) };
        let long_form = long_form.map_err(|_| CommandError::Panicked)??.stdout;
        let (exec_host, requirement) = volclava::hosts(&long_form)
            .zip(volclava::requirement(&long_form))
            .ok_or(CommandError::NoRequirement)?;
        Ok(Some(Record {
            exec_host,
            effective_resreq: volclava::with_unit_of_duration(requirement),
            ..record
        }))
    }

    /// Returns the given output `fields` of one job, or `None` if LSF does not know it. It fails if the answer has
    /// several records, as for an array, or no usable one.
    pub(super) fn record(
        &self,
        fields: &str,
        id: &str,
        timeout: Duration,
    ) -> Result<Option<Record>, CommandError> {
        let (records, printed) = self.list(fields, &[id], timeout)?;
        match <[Record; 1]>::try_from(records) {
            Ok([record]) if record.error.is_empty() => Ok(Some(record)),
            Ok([record]) if record.error.contains(NOT_FOUND) => Ok(None),
            Err(records) if records.len() > 1 => Err(CommandError::IsArray(id.to_owned())),
            _ if printed.stderr.contains(NOT_FOUND) => Ok(None),
            _ => Err(printed.lacking(format!("job {id}"))),
        }
    }

    /// Runs `bjobs -json` for the given output `fields` of the jobs that `selection` picks. Returns their records, of
    /// which there are none if the output is no listing, and all that it printed.
    fn list(
        &self,
        fields: &str,
        selection: &[&str],
        timeout: Duration,
    ) -> Result<(Vec<Record>, Printed), CommandError> {
        // Without -X, IBM's bjobs prints the name of a condensed host group in place of the host's.
        let expanded: &[&str] = if self.is_volclava { &[] } else { &["-X"] };
        let printed =
            self.run("bjobs", &[expanded, &["-json", "-o", fields], selection].concat(), timeout)?;
        let records = serde_json::from_str(&printed.stdout).map(|listing: Listing| listing.records);
        Ok((records.unwrap_or_default(), printed))
    }
}
