//! Reads the file in which MoM describes an event to `pbs_python`, and acts on it.
//!
//! The `pbs` module's view of that file cannot be trusted. MoM writes users' text into it with its
//! line ends, so a job's argument can add a line that replaces the job's id or `exec_vnode`. It
//! cannot take the true line away, so we read the file ourselves and refuse a key that comes twice.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use super::job::PbsJob;
use super::orders::{Objection, Orders};
use super::vnodes::Server;
use super::{Host, earlier, host};
use crate::ffi;
use crate::os::budget;
use crate::os::process::Pinned;

/// PBS's exit status of a job that a launch hook sent back to the queue.
const REQUEUED_BY_HOOK: i32 = -16;
/// How long an event may wait in all. The hook allows 20 s, or 120 s for a round, and a fence that is being
/// tried when the time is up may take a few seconds more.
const EVENT_BUDGET: Duration = Duration::from_secs(11);
const ROUND_BUDGET: Duration = Duration::from_secs(100);

pub struct Event<'a> {
    pub input: &'a [u8],
    pub mom_home: PathBuf,
    /// The hook's parent: the task to be in a launch, and MoM in any other event.
    pub parent: Pinned,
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
        let kind = last("pbs.event().type")?;
        let limit = if kind == "exechost_periodic" { ROUND_BUDGET } else { EVENT_BUDGET };
        budget::within(limit, || self.act(&kind, &host, orders))
    }

    fn act(&self, kind: &str, host: &Host, orders: &mut Orders) -> Result<(), Objection> {
        let parent = &self.parent.process;
        let refresh = |vnodes: &[String], round, orders: &mut Orders| {
            host::refresh(host, parent, vnodes, round, orders)
        };
        match kind {
            // MoM waits for this event, so the server is not asked.
            "exechost_startup" => refresh(&self.vnodes, None, orders),
            "exechost_periodic" => {
                let earlier_jobs = earlier::is_due(parent).then(|| self.listed_jobs());
                refresh(&self.vnodes, Some(host::Round { server: self.server, earlier_jobs }), orders)
            }
            "execjob_launch" => self.job(host)?.launch(&self.parent, orders),
            "execjob_attach" => {
                let owner: String = self.required("job.euser")?;
                let (owner, _) = ffi::user_and_group(&owner)
                    .ok_or_else(|| Objection::Refuse(format!("there is no user {owner}")))?;
                self.job(host)?.attach(self.required("pid")?, owner, parent)
            }
            "execjob_resize" => self.job(host)?.resize().and_then(|()| refresh(&[], None, orders)),
            "execjob_end" => {
                let are_units_free = self.job(host)?.end()?;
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

    /// Returns the `exec_vnode` of each job in a round's list, without those that a job's text imitates.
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
