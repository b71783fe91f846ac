//! Reads the file in which MoM describes an event to `pbs_python`, and passes the event on by its type.
//!
//! The `pbs` module's view of that file cannot be trusted. MoM writes users' text into it with its
//! line ends, so a job's argument can add a line that replaces the job's id or `exec_vnode`. It
//! cannot take the true line away, so we read the file ourselves and refuse a key that comes twice.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use engine::ledger::RunNumber;
use engine::{Refusal, Units};
use kernel::process::Pinned;
use kernel::users;

use super::host::{self, Round};
use super::job::PbsJob;
use super::orders::Orders;
use super::vnodes::Server;
use super::{Host, earlier};
use crate::machine::Machine;

/// PBS's exit status of a job that a launch hook has sent back to the queue.
const REQUEUED_BY_HOOK: i32 = -16;
/// How long an event may wait in all. The hook allows 20 s, and a fence that is being proved when the time is up may
/// take a few seconds more.
const EVENT_TIMEOUT: Duration = Duration::from_secs(11);
/// How long a periodic event, which is called a round, may wait in all. The hook allows it 120 s.
const ROUND_TIMEOUT: Duration = Duration::from_secs(100);

/// What is wrong with an event's description of its job.
#[derive(Debug, thiserror::Error)]
enum EventError {
    #[error("the event has no {0}")]
    Missing(&'static str),
    #[error("the event's {0} is malformed")]
    Malformed(&'static str),
    #[error("the event's {0} is imitated by the job's own text")]
    Imitated(&'static str),
    #[error("the hook is not made for the event {0}")]
    UnknownType(String),
}

impl From<EventError> for Refusal {
    fn from(error: EventError) -> Self {
        Self::blaming_job(error)
    }
}

/// One event of MoM, as the hook passes it on.
pub struct Event<'a> {
    /// The content of the file in which MoM describes the event.
    pub input: &'a [u8],
    pub mom_home: PathBuf,
    /// The hook's parent. In a launch it is about to become the task, and in any other event it is MoM.
    pub parent: Pinned,
    /// The names in the hook's `vnode_list`, which a job can add to.
    pub vnodes: Vec<String>,
    pub server: Server<'a>,
}

impl Event<'_> {
    /// Acts on the event under the site's configuration and one deadline, and adds to `orders` what the hook is to do.
    /// It fails if the input lacks the host's name or the event's type, or if the code for that type fails.
    pub fn handle(self, orders: &mut Orders) -> Result<(), Refusal> {
        // MoM writes these two keys after all of the users' text, so the last value of each is the true one.
        let last = |key| {
            self.values(key)
                .last()
                .ok_or_else(|| Refusal::blaming_node(format!("the hook's input has no {key}")))
        };
        let (name, event_type) = (last("pbs.get_local_nodename()")?, last("pbs.event().type")?);
        let timeout = if event_type == "exechost_periodic" { ROUND_TIMEOUT } else { EVENT_TIMEOUT };
        let host =
            Host { name, mom_home: self.mom_home.clone(), machine: Machine::for_library().within(timeout) };
        self.dispatch(&event_type, &host, orders)
    }

    /// Calls the code for an event of this type, and fails for an unknown type. The host is also refreshed after a
    /// resize, and after the end of a job that the hook has requeued or whose units are still held.
    fn dispatch(&self, event_type: &str, host: &Host, orders: &mut Orders) -> Result<(), Refusal> {
        let parent = &self.parent.process;
        match event_type {
            // MoM waits for this event, so the server is not asked.
            "exechost_startup" => host::refresh(host, parent, &self.vnodes, None, orders),
            "exechost_periodic" => {
                let earlier_jobs = earlier::is_search_due(host, parent).then(|| self.listed_jobs());
                host::refresh(
                    host,
                    parent,
                    &self.vnodes,
                    Some(Round { server: self.server, earlier_jobs }),
                    orders,
                )
            }
            "execjob_launch" => self.job(host)?.launch(&self.parent, orders),
            "execjob_attach" => {
                let owner = users::find(&self.required::<String>("job.euser")?)?;
                self.job(host)?.attach(self.required("pid")?, owner.id, parent)
            }
            "execjob_resize" => {
                self.job(host)?.resize()?;
                host::refresh(host, parent, &[], None, orders)
            }
            "execjob_end" => {
                let units = self.job(host)?.end()?;
                if units == Units::Free && self.optional("job.Exit_status")? != Some(REQUEUED_BY_HOOK) {
                    return Ok(());
                }
                // The server is told at once, or the scheduler would send the next job to the same problem.
                host::refresh(host, parent, &[], None, orders)
            }
            other => Err(EventError::UnknownType(other.to_owned()).into()),
        }
    }

    /// Returns the job that the event is about. It fails if the job's id, run or `exec_vnode` is missing or malformed,
    /// or if an attribute is given twice. A missing `schedselect` counts as empty.
    fn job<'h>(&self, host: &'h Host) -> Result<PbsJob<'h>, EventError> {
        Ok(PbsJob {
            host,
            job: host.ledger_job(
                &self.required::<String>("job.id")?,
                RunNumber(self.required("job.run_version")?),
            ),
            exec_vnode: self.required("job.exec_vnode")?,
            select: self.optional("job.schedselect")?.unwrap_or_default(),
        })
    }

    /// Returns the `exec_vnode` of each job in a round's list, by the job's id. A job for which it is given more than
    /// once is silently left out, since another job's text may have imitated it.
    fn listed_jobs(&self) -> BTreeMap<String, String> {
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for line in String::from_utf8_lossy(self.input).lines() {
            let entry = line
                .strip_prefix("pbs.event().job_list[\"")
                .and_then(|rest| rest.split_once("\"].exec_vnode="));
            if let Some((id, exec_vnode)) = entry {
                jobs.entry(id.to_owned()).or_default().push(exec_vnode.to_owned());
            }
        }
        let only_value = |(id, values)| Some((id, <[String; 1]>::try_from(values).ok()?));
        jobs.into_iter().filter_map(only_value).map(|(id, [exec_vnode])| (id, exec_vnode)).collect()
    }

    /// Returns the value of each line `key=value` in the input, in order and trimmed, with bytes that are not UTF-8
    /// replaced.
    fn values(&self, key: &str) -> impl Iterator<Item = String> {
        let lines = self.input.split(|&byte| byte == b'\n');
        let values = lines.filter_map(move |line| line.strip_prefix(key.as_bytes())?.strip_prefix(b"="));
        values.map(|value| String::from_utf8_lossy(value).trim().to_owned())
    }

    /// Parses an attribute of the event, or returns `None` if it is absent. It fails if the attribute is malformed or
    /// is given more than once.
    fn optional<T: FromStr>(&self, attribute: &'static str) -> Result<Option<T>, EventError> {
        match &self.values(&format!("pbs.event().{attribute}")).take(2).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [value] => value.parse().map(Some).map_err(|_| EventError::Malformed(attribute)),
            _ => Err(EventError::Imitated(attribute)),
        }
    }

    /// Parses an attribute of the event. It fails if the attribute is absent, malformed or given more than once.
    fn required<T: FromStr>(&self, attribute: &'static str) -> Result<T, EventError> {
        self.optional(attribute)?.ok_or(EventError::Missing(attribute))
    }
}
