//! The service's view of the LSF cluster: its commands, the jobs that wait for an answer, and how it counts reservations.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use engine::ledger::Reservation;
use engine::{Engine, Refusal};
use kernel::files::ReadError;

use super::COMMAND_TIMEOUT;
use super::commands::{CommandError, Commands};
use super::record::Part;
use super::requirement::{Amount, Method};
use super::waiting::Waiting;
use crate::ffi;

/// How often LSF is asked about all the jobs that it does not show as running yet.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the site's methods of reservation are used before they are read again.
const MAX_METHODS_AGE: Duration = Duration::from_secs(30);

/// A function that reads each resource's method from `ReservationUsage` in lsb.resources, given the folder of lsf.conf.
pub type ReadMethods = fn(&Path) -> Result<BTreeMap<String, Method>, ReadError>;

/// One LSF installation, as all calls of the service share it.
pub struct Cluster {
    pub commands: Commands,
    pub waiting: Waiting,
    read_methods: ReadMethods,
    /// The site's methods, and when they were read.
    methods: Mutex<Option<(Instant, Methods)>>,
}

/// How the site counts a reservation that names no method.
#[derive(Clone)]
struct Methods {
    by_resource: BTreeMap<String, Method>,
    default: Method,
}

impl Cluster {
    /// Makes the view of the installation that `commands` belong to. Nothing is asked or read yet.
    pub fn new(commands: Commands, read_methods: ReadMethods) -> Self {
        Self { commands, waiting: Waiting::new(POLL_INTERVAL), read_methods, methods: Mutex::default() }
    }

    /// Returns what LSF has reserved on this host for a job that asked for `amounts` and has `part` here, without counts
    /// of 0. It fails if that depends on the site's methods and those cannot be read.
    pub fn reservations(
        &self,
        amounts: &[Amount],
        part: Part,
        engine: &Engine,
    ) -> Result<Vec<Reservation>, Refusal> {
        let mut reservations = Vec::new();
        for Amount { resource, count, method, lapse } in amounts.iter().cloned() {
            let method = match method {
                Some(method) => method,
                // All methods give the same count here.
                None if part == (Part { tasks: 1, is_first_host: true }) => Method::Host,
                None => self.method_of(&resource, engine)?,
            };
            let count = match method {
                Method::Host => count,
                Method::Task => count.saturating_mul(part.tasks),
                Method::Job if part.is_first_host => count,
                Method::Job => continue,
            };
            reservations.push(Reservation { resource, count, lapse });
        }
        Ok(reservations)
    }

    /// Returns the method by which the site counts `resource`. If the methods cannot be read now, the last ones are used,
    /// and it fails if there are none.
    fn method_of(&self, resource: &str, engine: &Engine) -> Result<Method, Refusal> {
        let mut known = ffi::lock(&self.methods);
        let methods = match known.clone() {
            Some((read_at, methods)) if read_at.elapsed() < MAX_METHODS_AGE => methods,
            earlier => {
                let methods = self
                    .read_methods(engine)
                    .or_else(|error| earlier.map(|(_, methods)| methods).ok_or(error))?;
                *known = Some((Instant::now(), methods.clone()));
                methods
            }
        };
        Ok(methods.by_resource.get(resource).copied().unwrap_or(methods.default))
    }

    /// Reads the site's methods: `ReservationUsage`, which volclava ignores, and `RESOURCE_RESERVE_PER_TASK` from
    /// `bparams`. An installation without that program counts per host, as LSF does by default.
    fn read_methods(&self, engine: &Engine) -> Result<Methods, Refusal> {
        let all = if self.commands.is_volclava { "-l" } else { "-a" };
        let parameters = match self.commands.run("bparams", &[all], engine.time_for(COMMAND_TIMEOUT)) {
            Err(CommandError::CannotRun { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
                String::new()
            }
            Ok(printed) if printed.stdout.is_empty() => {
                return Err(printed.lacking("the parameters".to_owned()).into());
            }
            printed => printed?.stdout,
        };
        // Before LSF 10.1 the parameter's name ended in SLOT.
        let is_per_task = parameters.lines().filter_map(|line| line.split_once('=')).any(|(name, value)| {
            ["RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT"].contains(&name.trim())
                && value.trim().eq_ignore_ascii_case("Y")
        });
        let by_resource = match self.commands.is_volclava {
            true => BTreeMap::new(),
            false => (self.read_methods)(self.commands.lsf_conf_folder())?,
        };
        Ok(Methods { by_resource, default: if is_per_task { Method::Task } else { Method::Host } })
    }
}
