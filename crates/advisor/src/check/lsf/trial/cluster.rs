//! Asks LSF about its hosts: the values of our resources, and how much of one is reserved.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use gpufence::lsf::resources::{self, ANY_TYPE, TYPE_PREFIX};
use kernel::command;

use kernel::host_name::is_same_host;

use super::{TrialError, one_line};

/// How long we wait for one of LSF's commands. They try for ever to reach a master that is down.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// Runs a command without input, and returns its standard output followed by its standard error, whatever its exit
/// status is. It fails if the command cannot be started, or takes longer than `timeout`.
pub fn printed_by(command: &mut Command, timeout: Duration) -> std::io::Result<String> {
    let output = command::output(command, timeout, MAX_OUTPUT_BYTES)?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Runs one of LSF's commands from the `PATH`, and returns all that it printed, as [`printed_by`] does.
pub fn ask(program: &'static str, arguments: &[&str]) -> Result<String, TrialError> {
    printed_by(Command::new(program).args(arguments), COMMAND_TIMEOUT)
        .map_err(|cause| TrialError::CannotRun { program, cause })
}

/// The values of our resources, as `lsload` shows them.
#[derive(Default)]
pub struct Loads {
    /// Those of our resources that LSF knows.
    pub names: Vec<String>,
    /// For each host, the value of each resource that has one.
    pub hosts: BTreeMap<String, BTreeMap<String, f64>>,
}

impl Loads {
    /// Asks `lsload` for the names of our resources, and then for their values. The long listing that has the names
    /// cuts the hosts' names short. If LSF knows none of our resources, there are no hosts either.
    pub fn ask() -> Result<Self, TrialError> {
        let names = Self::parse(&ask("lsload", &["-l"])?)?.names;
        if names.is_empty() {
            return Ok(Self::default());
        }
        Self::parse(&ask("lsload", &["-w", "-I", &names.join(":")])?)
    }

    /// Reads a table that `lsload` has printed. A row whose cells do not match the headings, such as that of a host
    /// which is down, has no values. It fails if there is no row of headings.
    fn parse(printed: &str) -> Result<Self, TrialError> {
        let mut rows = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let headings = rows
            .find(|row| row.first() == Some(&"HOST_NAME"))
            .ok_or_else(|| TrialError::NoLoads(one_line(printed)))?;
        let values_in = |row: &[&str]| {
            let cells = headings.iter().zip(row).filter(|_| row.len() == headings.len());
            let ours = cells.filter(|(name, _)| resources::is_ours(name));
            ours.filter_map(|(name, cell)| Some((name.to_string(), number(cell)?))).collect()
        };
        Ok(Self {
            names: headings.iter().filter(|name| resources::is_ours(name)).map(ToString::to_string).collect(),
            hosts: rows.filter_map(|row| Some((row.first()?.to_string(), values_in(&row)))).collect(),
        })
    }

    /// Keeps only the `wanted` hosts, or all if none is named. Case and domains are ignored. It fails if `lsload` has
    /// listed hosts, and one that is wanted is not among them.
    pub fn of_hosts(mut self, wanted: &[String]) -> Result<Self, TrialError> {
        let is_listed = |name: &&String| self.hosts.keys().any(|host| is_same_host(host, name));
        if let Some(unknown) = wanted.iter().find(|name| !self.hosts.is_empty() && !is_listed(name)) {
            return Err(TrialError::UnknownHost(unknown.clone()));
        }
        self.hosts.retain(|host, _| wanted.is_empty() || wanted.iter().any(|name| is_same_host(name, host)));
        Ok(self)
    }

    /// Returns the hosts that have at least one unit of `resource`, busy or not.
    pub fn hosts_with(&self, resource: &str) -> Vec<&str> {
        let has_one =
            |values: &BTreeMap<String, f64>| values.get(resource).is_some_and(|count| *count >= 1.0);
        self.hosts.iter().filter(|(_, values)| has_one(values)).map(|(host, _)| host.as_str()).collect()
    }

    /// Returns the resource that the test jobs are to reserve: `wanted`, or else the type that the most hosts have. It is
    /// `None` if no host has a unit of any type, and an error if none has a unit of `wanted`.
    pub fn choose_resource(&self, wanted: Option<&str>) -> Result<Option<&str>, TrialError> {
        let mut present = (self.names.iter().map(String::as_str))
            .filter(|name| name.starts_with(TYPE_PREFIX) && !self.hosts_with(name).is_empty());
        match wanted {
            Some(wanted) => present
                .find(|name| *name == wanted)
                .map(Some)
                .ok_or(TrialError::UnknownResource(wanted.into())),
            None => {
                Ok(present.filter(|name| *name != ANY_TYPE).max_by_key(|name| self.hosts_with(name).len()))
            }
        }
    }
}

/// Returns how much of `resource` LSF's jobs have reserved on `host`, or `None` if `bhosts -l` does not say.
pub fn reserved(host: &str, resource: &str) -> Option<f64> {
    reserved_in(&ask("bhosts", &["-l", host]).ok()?, resource)
}

/// Finds the reserved amount of `resource` in the output of `bhosts -l`. That has several blocks of three rows: the
/// names, `Total` and `Reserved`.
fn reserved_in(printed: &str, resource: &str) -> Option<f64> {
    let rows: Vec<Vec<_>> = printed.lines().map(|line| line.split_whitespace().collect()).collect();
    rows.windows(3).find_map(|block| {
        let column = block[0].iter().position(|name| *name == resource)?;
        let (&"Reserved", amounts) = block[2].split_first()? else { return None };
        number(amounts.get(column)?)
    })
}

/// Reads a value of a load index, which has a `*` if it is beyond its threshold. It is `None` for `-`, which is unknown.
fn number(cell: &str) -> Option<f64> {
    cell.trim_matches('*').parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOADS: &str = "\
HOST_NAME       status  ut gres_gpu gres_h100 gres_t4 gpufence_temp
a.example           ok  3%      8.0       0.0     8.0          62.0
b                 busy  9%     *4.0       2.0     2.0             -
login               ok  0%        -         -       -             -
down           unavail
";

    #[test]
    fn the_type_that_the_most_hosts_have_is_chosen() {
        let choice = |hosts: &[&str], wanted| {
            let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
            let loads = Loads::parse(LOADS)?.of_hosts(&hosts)?;
            let resource = loads.choose_resource(wanted)?.unwrap_or("none");
            Ok::<_, TrialError>(format!("{resource} {:?}", loads.hosts_with(resource)))
        };
        assert_eq!(choice(&[], None).unwrap(), r#"gres_t4 ["a.example", "b"]"#);
        assert_eq!(choice(&["A", "down"], None).unwrap(), r#"gres_t4 ["a.example"]"#);
        assert_eq!(choice(&["b"], Some("gres_gpu")).unwrap(), r#"gres_gpu ["b"]"#);
        assert_eq!(choice(&["login"], None).unwrap(), "none []");
        assert!(matches!(choice(&["a"], Some("gres_h100")), Err(TrialError::UnknownResource(_))));
        assert!(matches!(choice(&["c"], None), Err(TrialError::UnknownHost(_))));
        assert!(Loads::parse("lsload: LIM is down; try later").is_err());
    }

    #[test]
    fn a_reservation_is_found_in_any_block() {
        let printed = "  r15s mem\n Total 0.0 9G\n Reserved 0.0 0M\n\n  gres_h100 gres_t4\n Total 2.0 5.0\n Reserved - 3.0\n";
        let amounts = ["gres_t4", "gres_h100", "gres_k80"].map(|name| reserved_in(printed, name));
        assert_eq!(amounts, [Some(3.0), None, None]);
    }
}
