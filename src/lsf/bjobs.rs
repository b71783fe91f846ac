//! Runs `bjobs` to ask LSF's master daemon, mbatchd, about a job. It is the only authority on what a job
//! reserved.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use engine::{Blame, Engine, Refusal};
use kernel::command;
use kernel::files::ReadError;
use kernel::process::Process;
use kernel::users::{self, User, UserError};
use serde::Deserialize;

use super::protocol::JobId;
use super::{COMMAND_TIMEOUT, volclava};
use crate::config::LsfConfig;

const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// The environment variables that say where LSF is installed. `bjobs` is given no others.
const FOLDER_VARIABLES: [&str; 4] = ["LSF_ENVDIR", "LSF_SERVERDIR", "LSF_BINDIR", "LSF_LIBDIR"];

/// Why `bjobs` could not be found or run, or gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum BjobsError {
    #[error("lsf.user cannot be used: {0}")]
    BadUser(#[from] UserError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("cannot tell where LSF's commands are")]
    CommandsNotFound,
    #[error("LSF_BINDIR is not set")]
    BindirNotSet,
    #[error("cannot ask {}: {cause}", program.display())]
    CannotRun { program: PathBuf, cause: io::Error },
    #[error("{0} is an array, not a job")]
    IsArray(String),
    /// `message` is the first line that `bjobs` wrote to standard error.
    #[error("bjobs gave no record of job {id}: {message}")]
    NoRecord { id: String, message: String },
    #[error("its resource requirement is missing from bjobs -UF, or imitated there")]
    NoRequirement,
    #[error("internal error")]
    Panicked,
}

impl From<BjobsError> for Refusal {
    fn from(error: BjobsError) -> Self {
        Self::new(Blame::NotYetKnown, error)
    }
}

/// What `bjobs` reports about one job. The fields have the names of its output columns.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
pub struct Record {
    pub user: String,
    /// The job's state, such as `RUN` or `PEND`.
    pub stat: String,
    pub exec_host: String,
    /// The resource requirement that LSF dispatched the job with.
    pub effective_resreq: String,
    /// The message that `bjobs` gives instead of the other fields if the query failed.
    error: String,
}

/// The output of `bjobs -json`.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Listing {
    records: Vec<Record>,
}

/// Whether a host on which LSF runs a job is this host.
#[derive(Debug, PartialEq)]
pub enum Location {
    Here,
    Elsewhere,
    /// The name cannot be resolved. It may be this host's, or that of a group of hosts.
    Unknown,
}

impl Record {
    /// Returns the host names in `exec_host`, which is a list such as `4*a.example:b`, with any repeats. An empty list
    /// gives one empty name.
    fn hosts(&self) -> impl Iterator<Item = &str> {
        self.exec_host.split([':', ' ']).filter_map(|entry| entry.rsplit('*').next())
    }

    /// Whether the job runs on more than one host.
    pub fn spans_hosts(&self) -> bool {
        self.hosts().any(|host| Some(host) != self.hosts().next())
    }

    /// Returns whether the job's first host, on which LSF starts it, is this host.
    pub fn location(&self) -> Location {
        self.hosts().next().map_or(Location::Unknown, Location::of)
    }

    /// Whether any of the job's hosts is this host, or has a name that is empty or cannot be resolved.
    pub fn may_include_this_host(&self) -> bool {
        self.hosts().any(|host| Location::of(host) != Location::Elsewhere)
    }
}

impl Location {
    /// Decides whether `host` names this host. It does if it matches the kernel's host name, ignoring case and domain,
    /// or if it resolves to an address that a socket here can be bound to. It is elsewhere only if binding says that
    /// the address is not local, and otherwise unknown. Resolving has no timeout of ours.
    fn of(host: &str) -> Self {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
        if host.is_empty() {
            return Self::Unknown;
        }
        if short(host) == short(&rustix::system::uname().nodename().to_string_lossy()) {
            return Self::Here;
        }
        let addresses = (host, 0).to_socket_addrs().into_iter().flatten();
        let bind_errors: Vec<_> =
            addresses.map(|address| UdpSocket::bind(address).err().map(|error| error.kind())).collect();
        if bind_errors.contains(&None) {
            Self::Here
        } else if bind_errors.contains(&Some(ErrorKind::AddrNotAvailable)) {
            Self::Elsewhere
        } else {
            Self::Unknown
        }
    }
}

/// The `bjobs` command of one LSF installation, and how to run it.
#[derive(Clone)]
pub struct Bjobs {
    program: PathBuf,
    /// The values of `FOLDER_VARIABLES`.
    folders: BTreeMap<&'static str, PathBuf>,
    /// The user to run it as, or `None` for that of this process.
    user: Option<User>,
    is_volclava: bool,
}

impl Bjobs {
    /// Finds the `bjobs` of the installation that `sbatchd` runs from, for use by the service, and runs `bjobs -V` to
    /// recognise volclava. It fails if the user or the folder cannot be found, or if that command cannot be run.
    ///
    /// It will run as `lsf.user`, or else as the owner of lsf.conf, who is LSF's administrator. IBM's LSF
    /// refuses root, and the job's owner could tamper with a process that ran as them.
    pub fn beside(sbatchd: &Process, config: &LsfConfig) -> Result<Self, BjobsError> {
        let mut folders: BTreeMap<_, PathBuf> = FOLDER_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, sbatchd.variable(name)?.into())))
            .collect();
        folders.extend(sbatchd.argument_after("-d").map(|folder| ("LSF_ENVDIR", folder.into())));

        let lsf_conf = folders.get("LSF_ENVDIR").map_or(Path::new("/etc"), PathBuf::as_path).join("lsf.conf");
        let user = match &config.user {
            Some(name) => users::find(name)?,
            None => fs::metadata(&lsf_conf)
                .map(|file| User { id: file.uid(), group: file.gid() })
                .map_err(|cause| ReadError { path: lsf_conf, cause })?,
        };
        let beside_sbatchd = || Some(sbatchd.program()?.parent()?.with_file_name("bin"));
        let folder =
            folders.get("LSF_BINDIR").cloned().or_else(beside_sbatchd).ok_or(BjobsError::CommandsNotFound)?;
        Self { program: folder.join("bjobs"), folders, user: Some(user), is_volclava: false }
            .detect_volclava()
    }

    /// Finds `bjobs` through this process's `LSF_BINDIR` for a job's own hook, and runs `bjobs -V`. It fails if the
    /// variable is unset or that cannot be run. The job controls the environment, but can only mislead itself.
    pub fn from_environment() -> Result<Self, BjobsError> {
        let found = FOLDER_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, PathBuf::from(std::env::var_os(name)?))));
        let folders: BTreeMap<_, _> = found.collect();
        let program = folders.get("LSF_BINDIR").ok_or(BjobsError::BindirNotSet)?.join("bjobs");
        Self { program, folders, user: None, is_volclava: false }.detect_volclava()
    }

    /// Runs `bjobs -V`, and notes whether the installation is volclava rather than IBM's LSF.
    fn detect_volclava(self) -> Result<Self, BjobsError> {
        let (stdout, stderr) = self.run(&["-V"], COMMAND_TIMEOUT)?;
        Ok(Self { is_volclava: volclava::is_named_in(&(stdout + &stderr)), ..self })
    }

    /// Asks LSF about the job `id`, within the deadline of `engine`. Returns `None` if LSF does not know the job. It
    /// fails if `bjobs` cannot be run, is late or gives no usable record, or if `id` names a whole array.
    pub fn job(&self, id: JobId, engine: &Engine) -> Result<Option<Record>, BjobsError> {
        let (id, timeout) = (id.to_string(), engine.time_for(COMMAND_TIMEOUT));
        if self.is_volclava {
            return self.job_from_volclava(&id, timeout);
        }
        // Without -X, bjobs prints the name of a condensed host group in place of the host's.
        self.record(&["-X"], "user stat exec_host effective_resreq", &id, timeout)
    }

    /// Asks volclava about the job `id`. Its JSON output lacks the requirement and the later hosts, so those come from
    /// `bjobs -UF`, which runs at the same time. Returns `None` for an unknown job, and fails if the requirement is
    /// missing or may be forged.
    fn job_from_volclava(&self, id: &str, timeout: Duration) -> Result<Option<Record>, BjobsError> {
        let (record, long_form) = std::thread::scope(|scope| {
            let long_form = scope.spawn(|| self.run(&["-UF", id], timeout));
            (self.record(&[], "user stat exec_host", id, timeout), long_form.join())
        });
        let Some(mut record) = record? else { return Ok(None) };
        let (long_form, _) = long_form.map_err(|_| BjobsError::Panicked)??;
        record.effective_resreq =
            volclava::requirement(&long_form).ok_or(BjobsError::NoRequirement)?.to_owned();
        record.exec_host.extend(volclava::hosts(&long_form).map(|host| format!(":{host}")));
        Ok(Some(record))
    }

    /// Runs `bjobs -json` for the given output `fields` of one job, and parses the answer. Returns `None` if LSF does
    /// not know the job. It fails if the answer has several records, as for an array, or no usable one.
    fn record(
        &self,
        options: &[&str],
        fields: &str,
        id: &str,
        timeout: Duration,
    ) -> Result<Option<Record>, BjobsError> {
        let (stdout, stderr) = self.run(&[options, &["-json", "-o", fields, id]].concat(), timeout)?;
        let is_unknown = |message: &str| message.contains("is not found");
        match serde_json::from_str(&stdout).map(|listing: Listing| <[Record; 1]>::try_from(listing.records)) {
            Ok(Ok([record])) if record.error.is_empty() => Ok(Some(record)),
            Ok(Ok([record])) if is_unknown(&record.error) => Ok(None),
            Ok(Err(records)) if records.len() > 1 => Err(BjobsError::IsArray(id.to_owned())),
            _ if is_unknown(&stderr) => Ok(None),
            _ => Err(BjobsError::NoRecord {
                id: id.to_owned(),
                message: stderr.lines().next().unwrap_or_default().to_owned(),
            }),
        }
    }

    /// Runs `bjobs` as the chosen user, and returns its standard output and standard error whatever its exit status. It
    /// fails only if that cannot be run, is late or prints too much. The environment has only `FOLDER_VARIABLES`, since
    /// other variables can override most of LSF's settings.
    fn run(&self, arguments: &[&str], timeout: Duration) -> Result<(String, String), BjobsError> {
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear().envs(&self.folders).current_dir("/");
        if let Some(user) = self.user {
            command.uid(user.id).gid(user.group);
        }
        let output = command::output(&mut command, timeout, MAX_OUTPUT_BYTES);
        let output =
            output.map_err(|cause| BjobsError::CannotRun { program: self.program.clone(), cause })?;
        Ok((
            String::from_utf8_lossy(&output.stdout).into_owned(),
            String::from_utf8_lossy(&output.stderr).into_owned(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_starts_elsewhere_may_still_include_this_host() {
        // 192.0.2.1 is reserved for documentation, so no host has that address.
        let on = |hosts: &str| Record { exec_host: hosts.to_owned(), ..Record::default() };
        assert_eq!(on("4*192.0.2.1:127.0.0.1").location(), Location::Elsewhere);
        assert!(on("4*192.0.2.1:127.0.0.1").may_include_this_host());
        assert!(!on("4*192.0.2.1").may_include_this_host());
    }
}
