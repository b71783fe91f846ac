//! Reads the file in which MoM describes an event to `pbs_python`, and acts on it.
//!
//! The `pbs` module's view of that file cannot be trusted. MoM writes users' text into it with its
//! line ends, so a job's argument can add a line that replaces the job's id or `exec_vnode`. It
//! cannot take the true line away, so we read the file ourselves and refuse a key that comes twice.

use std::path::PathBuf;
use std::str::FromStr;

use super::job::PbsJob;
use super::orders::{Objection, Orders};
use super::vnodes::Server;
use super::{Host, host};
use crate::ffi;
use crate::os::process::Process;

/// PBS's exit status of a job that a launch hook sent back to the queue.
const REQUEUED_BY_HOOK: i32 = -16;

pub struct Event<'a> {
    pub input: &'a [u8],
    pub mom_home: PathBuf,
    /// The hook's parent: the task to be in a launch, and MoM in any other event.
    pub parent: Process,
    /// The names in the hook's `vnode_list`, which a job can add to.
    pub vnodes: Vec<String>,
    pub server: Server<'a>,
}

impl Event<'_> {
    pub fn handle(self, orders: &mut Orders) -> Result<(), Objection> {
        // MoM writes these two after all of the users' text.
        let last = |key| {
            self.values(key).last().ok_or_else(|| Objection::fail(format!("the hook's input has no {key}")))
        };
        let host = Host { name: last("pbs.get_local_nodename()")?, mom_home: self.mom_home.clone() };
        let refresh = |vnodes: &[String], server, orders: &mut Orders| {
            host::refresh(&host, &self.parent, vnodes, server, orders)
        };
        match last("pbs.event().type")?.as_str() {
            // MoM waits for this event, so the server is not asked.
            "exechost_startup" => refresh(&self.vnodes, None, orders),
            "exechost_periodic" => refresh(&self.vnodes, Some(self.server), orders),
            "execjob_launch" => self.job(&host)?.launch(&self.parent, orders),
            "execjob_attach" => {
                let owner: String = self.required("job.euser")?;
                let (owner, _) = ffi::user_and_group(&owner)
                    .ok_or_else(|| Objection::Refuse(format!("there is no user {owner}")))?;
                self.job(&host)?.attach(self.required("pid")?, owner, &self.parent)
            }
            "execjob_resize" => self.job(&host)?.resize().and_then(|()| refresh(&[], None, orders)),
            "execjob_end" => {
                let are_units_free = self.job(&host)?.end()?;
                if are_units_free && self.optional("job.Exit_status")? != Some(REQUEUED_BY_HOOK) {
                    return Ok(());
                }
                // Or the scheduler would send the next job to the same trouble.
                refresh(&[], None, orders)
            }
            other => Err(Objection::Refuse(format!("the hook is not made for the event {other}"))),
        }
    }

    fn job<'h>(&self, host: &'h Host) -> Result<PbsJob<'h>, Objection> {
        Ok(PbsJob {
            host,
            id: self.required("job.id")?,
            run: self.required("job.run_version")?,
            exec_vnode: self.required("job.exec_vnode")?,
            select: self.optional("job.schedselect")?.unwrap_or_default(),
        })
    }

    fn values(&self, key: &str) -> impl Iterator<Item = String> {
        let lines = self.input.split(|&byte| byte == b'\n');
        let values = lines.filter_map(move |line| line.strip_prefix(key.as_bytes())?.strip_prefix(b"="));
        values.map(|value| String::from_utf8_lossy(value).trim().to_owned())
    }

    fn optional<T: FromStr>(&self, attribute: &str) -> Result<Option<T>, Objection> {
        let refusal = |problem| Objection::Refuse(format!("the event's {attribute} {problem}"));
        match &self.values(&format!("pbs.event().{attribute}")).take(2).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [value] => value.parse().map(Some).map_err(|_| refusal("is malformed")),
            _ => Err(refusal("is imitated by the job's own text")),
        }
    }

    fn required<T: FromStr>(&self, attribute: &str) -> Result<T, Objection> {
        self.optional(attribute)?.ok_or_else(|| Objection::Refuse(format!("the event has no {attribute}")))
    }
}
