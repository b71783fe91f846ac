//! What LSF reports about one job, and how much of that job is on this host.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{ToSocketAddrs, UdpSocket};

use kernel::host_name::{is_same_host, short_host_name};
use serde::Deserialize;

/// What `bjobs` reports about one job. The fields have the names of its output columns, and are empty unless asked for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
pub struct Record {
    pub jobid: String,
    pub jobindex: String,
    pub job_name: String,
    pub user: String,
    /// The job's state, such as `RUN` or `PEND`.
    pub stat: String,
    /// The host of each of its tasks, in a list such as `4*a.example:b`.
    pub exec_host: String,
    /// The resource requirement that LSF dispatched the job with.
    pub effective_resreq: String,
    /// The job's application profile.
    pub application: String,
    /// When its last run began, as `bjobs` spells that.
    pub start_time: String,
    /// The message that `bjobs` gives instead of the other fields if the query failed.
    pub error: String,
}

/// Whether LSF has put a job on this host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Location {
    Here(Part),
    Elsewhere,
    /// A name cannot be resolved. It may be this host's, or that of a group of hosts.
    Unknown,
}

/// The part of a job that is on this host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub tasks: usize,
    /// Whether this is the job's first host, on which LSF runs its command.
    pub is_first_host: bool,
}

impl Record {
    /// Returns the job's part on this host, if LSF has it running or suspended here.
    pub fn running_part(&self) -> Option<Part> {
        match self.location() {
            Location::Here(part) if ["RUN", "USUSP", "SSUSP"].contains(&self.stat.as_str()) => Some(part),
            _ => None,
        }
    }

    /// Whether LSF has said nothing of the job or shows it as not yet dispatched, as it may for some time after the
    /// job has started.
    pub fn may_be_out_of_date(&self) -> bool {
        ["", "PEND", "PSUSP"].contains(&self.stat.as_str())
            || (self.stat == "RUN" && self.exec_host.is_empty())
    }

    /// Returns whether any of the job's hosts is this one. A name is this host's if it matches the kernel's host name,
    /// ignoring case and domain. Only if none does are the names resolved, which has no timeout of ours.
    pub fn location(&self) -> Location {
        let own_name = short_host_name();
        let names: BTreeSet<_> = self.tasks().map(|(host, _)| host).collect();
        let mut local: Vec<_> = names.iter().filter(|name| is_same_host(name, &own_name)).collect();
        let mut is_certain = !names.is_empty();
        if local.is_empty() {
            for name in &names {
                match has_local_address(name) {
                    Some(true) => local.push(name),
                    Some(false) => {}
                    None => is_certain = false,
                }
            }
        }
        let is_local = |(host, _): &(&str, usize)| local.contains(&host);
        match self.tasks().filter(is_local).map(|(_, count)| count).sum() {
            0 if is_certain => Location::Elsewhere,
            0 => Location::Unknown,
            tasks => Location::Here(Part {
                tasks,
                is_first_host: self.tasks().next().as_ref().is_some_and(is_local),
            }),
        }
    }

    /// Returns each of the job's hosts once, in LSF's order.
    pub fn hosts(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        self.tasks().map(|(host, _)| host).filter(|&host| seen.insert(host)).collect()
    }

    /// Returns each entry of `exec_host` as a host's name and its number of tasks. A host can come several times.
    fn tasks(&self) -> impl Iterator<Item = (&str, usize)> {
        let entries = self.exec_host.split([':', ' ']).filter(|entry| !entry.is_empty());
        entries.map(|entry| match entry.split_once('*') {
            Some((count, host)) => (host, count.parse::<u32>().map_or(1, |count| count as usize)),
            None => (entry, 1),
        })
    }
}

/// Returns whether `host` resolves to an address that a socket here can be bound to. It is false only if binding says
/// that the address is not local, and `None` after any other failure.
fn has_local_address(host: &str) -> Option<bool> {
    let addresses = (host, 0).to_socket_addrs().into_iter().flatten();
    let errors: Vec<_> =
        addresses.map(|address| UdpSocket::bind(address).err().map(|error| error.kind())).collect();
    if errors.contains(&None) {
        return Some(true);
    }
    errors.contains(&Some(ErrorKind::AddrNotAvailable)).then_some(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tasks_on_this_host_are_counted() {
        // 192.0.2.1 is reserved for documentation, so no host has that address.
        let on = |hosts: &str| Record { exec_host: hosts.to_owned(), ..Record::default() }.location();
        let here = |tasks, is_first_host| Location::Here(Part { tasks, is_first_host });
        assert_eq!(on("4*192.0.2.1:2*127.0.0.1:127.0.0.1"), here(3, false));
        assert_eq!(on("127.0.0.1:192.0.2.1"), here(1, true));
        assert_eq!((on("4*192.0.2.1"), on("")), (Location::Elsewhere, Location::Unknown));
    }
}
