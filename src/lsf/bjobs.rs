//! Asks mbatchd, the one authority on what a job reserved.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use super::protocol::JobId;
use super::{PATIENCE, fork};
use crate::config::LsfConfig;
use crate::ffi;
use crate::os::deadline;
use crate::os::process::Process;

const MAX_OUTPUT_BYTES: u64 = 4 << 20;
const LOCATIONS: [&str; 4] = ["LSF_ENVDIR", "LSF_SERVERDIR", "LSF_BINDIR", "LSF_LIBDIR"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
pub struct Record {
    pub user: String,
    pub stat: String,
    pub exec_host: String,
    pub effective_resreq: String,
    error: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Listing {
    records: Vec<Record>,
}

/// Where LSF says that a job runs.
#[derive(Debug, PartialEq)]
pub enum Location {
    Here,
    Elsewhere,
    /// The name cannot be looked up. It may be ours, or that of a group of hosts.
    Unknown,
}

impl Record {
    /// From `4*a.example:b`.
    fn hosts(&self) -> impl Iterator<Item = &str> {
        self.exec_host.split([':', ' ']).filter_map(|entry| entry.rsplit('*').next())
    }

    pub fn spans_hosts(&self) -> bool {
        self.hosts().any(|host| Some(host) != self.hosts().next())
    }

    /// Says where its first host is, on which LSF starts the job.
    pub fn location(&self) -> Location {
        self.hosts().next().map_or(Location::Unknown, Location::of)
    }

    pub fn may_include_this_host(&self) -> bool {
        self.hosts().any(|host| Location::of(host) != Location::Elsewhere)
    }
}

impl Location {
    /// Compares `host` with the kernel's name for this host, and with this host's addresses.
    fn of(host: &str) -> Self {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
        if host.is_empty() {
            return Self::Unknown;
        }
        if short(host) == short(&rustix::system::uname().nodename().to_string_lossy()) {
            return Self::Here;
        }
        let addresses = (host, 0).to_socket_addrs().into_iter().flatten();
        let failures: Vec<_> =
            addresses.map(|address| UdpSocket::bind(address).err().map(|error| error.kind())).collect();
        if failures.contains(&None) {
            Self::Here
        } else if failures.contains(&Some(ErrorKind::AddrNotAvailable)) {
            Self::Elsewhere
        } else {
            Self::Unknown
        }
    }
}

#[derive(Clone)]
pub struct Bjobs {
    program: PathBuf,
    locations: BTreeMap<&'static str, PathBuf>,
    user: Option<(u32, u32)>,
    is_fork: bool,
}

impl Bjobs {
    /// For the service: the installation that `sbatchd` runs from, asked as its administrator. IBM bars
    /// root, and the job's owner could tamper with a process of theirs.
    pub fn beside(sbatchd: &Process, config: &LsfConfig) -> Result<Self, String> {
        let mut locations: BTreeMap<_, PathBuf> =
            LOCATIONS.into_iter().filter_map(|name| Some((name, sbatchd.variable(name)?.into()))).collect();
        locations.extend(sbatchd.argument_after("-d").map(|folder| ("LSF_ENVDIR", folder.into())));

        let settings =
            locations.get("LSF_ENVDIR").map_or(Path::new("/etc"), PathBuf::as_path).join("lsf.conf");
        let user = match &config.user {
            Some(name) => {
                ffi::user_and_group(name).ok_or_else(|| format!("lsf.user names no user: {name}"))?
            }
            None => fs::metadata(&settings)
                .map(|file| (file.uid(), file.gid()))
                .map_err(|error| format!("cannot read {}: {error}", settings.display()))?,
        };
        let beside = || Some(sbatchd.program()?.parent()?.with_file_name("bin"));
        let folder = locations
            .get("LSF_BINDIR")
            .cloned()
            .or_else(beside)
            .ok_or("cannot tell where LSF's commands are")?;
        Self { program: folder.join("bjobs"), locations, user: Some(user), is_fork: false }.identified()
    }

    /// For a job's own hook, which can fool only itself.
    pub fn from_environment() -> Result<Self, String> {
        let found =
            LOCATIONS.into_iter().filter_map(|name| Some((name, PathBuf::from(std::env::var_os(name)?))));
        let locations: BTreeMap<_, _> = found.collect();
        let program = locations.get("LSF_BINDIR").ok_or("LSF_BINDIR is not set")?.join("bjobs");
        Self { program, locations, user: None, is_fork: false }.identified()
    }

    fn identified(self) -> Result<Self, String> {
        let (stdout, stderr) = self.run(&["-V"])?;
        Ok(Self { is_fork: fork::is_named_in(&(stdout + &stderr)), ..self })
    }

    /// `None` if LSF does not know the job.
    pub fn job(&self, id: JobId) -> Result<Option<Record>, String> {
        let id = id.to_string();
        if self.is_fork {
            return self.job_of_fork(&id);
        }
        // Without -X, bjobs prints the name of a condensed host group in place of the host's.
        self.record(&["-X"], "user stat exec_host effective_resreq", &id)
    }

    fn job_of_fork(&self, id: &str) -> Result<Option<Record>, String> {
        let (record, long) = std::thread::scope(|scope| {
            let long = scope.spawn(|| self.run(&["-UF", id]));
            (self.record(&[], "user stat exec_host", id), long.join())
        });
        let Some(mut record) = record? else { return Ok(None) };
        let (long, _) = long.map_err(|_| "internal error")??;
        record.effective_resreq = fork::requirement(&long)
            .ok_or("its resource requirement is missing from bjobs -UF, or imitated there")?
            .to_owned();
        record.exec_host.extend(fork::hosts(&long).map(|host| format!(":{host}")));
        Ok(Some(record))
    }

    fn record(&self, options: &[&str], fields: &str, id: &str) -> Result<Option<Record>, String> {
        let (stdout, stderr) = self.run(&[options, &["-json", "-o", fields, id]].concat())?;
        let is_unknown = |message: &str| message.contains("is not found");
        match serde_json::from_str(&stdout).map(|listing: Listing| <[Record; 1]>::try_from(listing.records)) {
            Ok(Ok([record])) if record.error.is_empty() => Ok(Some(record)),
            Ok(Ok([record])) if is_unknown(&record.error) => Ok(None),
            Ok(Err(records)) if records.len() > 1 => Err(format!("{id} is an array, not a job")),
            _ if is_unknown(&stderr) => Ok(None),
            _ => Err(format!(
                "bjobs gave no record of job {id}: {}",
                stderr.lines().next().unwrap_or_default()
            )),
        }
    }

    /// With an empty environment, since most of LSF's settings can be overridden there.
    fn run(&self, arguments: &[&str]) -> Result<(String, String), String> {
        let mut command = Command::new(&self.program);
        command.args(arguments).env_clear().envs(&self.locations).current_dir("/");
        if let Some((user, group)) = self.user {
            command.uid(user).gid(group);
        }
        let output = deadline::output(&mut command, PATIENCE, MAX_OUTPUT_BYTES);
        let output = output.map_err(|error| format!("cannot ask {}: {error}", self.program.display()))?;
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
        // 192.0.2.1 is set aside for documentation, so no host has it.
        let on = |hosts: &str| Record { exec_host: hosts.to_owned(), ..Record::default() };
        assert_eq!(on("4*192.0.2.1:127.0.0.1").location(), Location::Elsewhere);
        assert!(on("4*192.0.2.1:127.0.0.1").may_include_this_host());
        assert!(!on("4*192.0.2.1").may_include_this_host());
    }
}
