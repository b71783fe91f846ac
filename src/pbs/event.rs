//! Passes each event of MoM on to the code for its type.

use std::path::PathBuf;
use std::time::Duration;

use engine::ledger::RunNumber;
use engine::{Refusal, Units};
use kernel::process::Pinned;
use kernel::users;

use super::host::{self, Listed, Round};
use super::input::{Input, InputError};
use super::job::PbsJob;
use super::orders::Orders;
use super::vnodes::Server;
use super::{Host, earlier, usage_note};
use crate::machine::Machine;

/// PBS's exit status of a job that a launch hook has sent back to the queue.
const REQUEUED_BY_HOOK: i32 = -16;
/// How long an event may wait in all. The hook allows 20 s, and a fence that is being proved when the time is up may
/// take a few seconds more.
pub const EVENT_TIMEOUT: Duration = Duration::from_secs(11);
/// How long a round, which is MoM's periodic event, may wait in all. The hook allows it 120 s.
const ROUND_TIMEOUT: Duration = Duration::from_secs(100);
/// The key under which MoM gives an event's type.
pub const TYPE_KEY: &str = "pbs.event().type";
/// The type of the event at which a task is about to start.
pub const LAUNCH: &str = "execjob_launch";

/// One event of MoM, as the hook passes it on.
pub struct Event<'a> {
    pub input: Input<'a>,
    pub mom_home: PathBuf,
    /// The hook's parent. In a launch it is about to become the task, and in any other event it is MoM.
    pub parent: Pinned,
    /// The names of MoM's vnodes, which a job can add to.
    pub vnodes: Vec<String>,
    pub server: Server<'a>,
    /// Whether the caller is the hook that `gpufence config pbs` imports.
    pub is_from_our_hook: bool,
}

impl Event<'_> {
    /// Acts on the event, and adds to `orders` what the hook is to do. Orders may have been added even if it fails.
    pub fn handle(self, orders: &mut Orders) -> Result<(), Refusal> {
        let last = |key| {
            self.input
                .last(key)
                .ok_or_else(|| Refusal::blaming_node(format!("MoM's description of the event has no {key}")))
        };
        let (name, event_type) = (last("pbs.get_local_nodename()")?, last(TYPE_KEY)?);
        let timeout = if event_type == "exechost_periodic" { ROUND_TIMEOUT } else { EVENT_TIMEOUT };
        let host = Host {
            name,
            mom_home: self.mom_home.clone(),
            machine: Machine::for_library().within(timeout),
            is_set_up: self.is_from_our_hook,
        };
        self.dispatch(&event_type, &host, orders)
    }

    /// Calls the code for an event of this type. It fails for a type that the hook is not made for.
    fn dispatch(&self, event_type: &str, host: &Host, orders: &mut Orders) -> Result<(), Refusal> {
        let (input, parent) = (self.input, &self.parent.process);
        let listed = || Listed { vnodes: &self.vnodes, sharing: input.listed_sharing() };
        match event_type {
            // MoM waits for this event, so the server is not asked.
            "exechost_startup" => host::refresh(host, parent, Some(listed()), None, orders),
            "exechost_periodic" => {
                let earlier_jobs = earlier::is_search_due(host, parent).then(|| input.listed_jobs());
                let round = Round { server: self.server, earlier_jobs };
                host::refresh(host, parent, Some(listed()), Some(round), orders)?;
                usage_note::report_running(host, input.listed_jobs(), orders);
                Ok(())
            }
            LAUNCH => job_of(input, host)?.launch(&self.parent, orders),
            "execjob_attach" => {
                let owner = users::find(&input.required::<String>("job.euser")?)?;
                job_of(input, host)?.attach(input.required("pid")?, owner.id, parent)
            }
            "execjob_resize" => {
                job_of(input, host)?.resize()?;
                host::refresh(host, parent, None, None, orders)
            }
            "execjob_epilogue" => {
                usage_note::report_finished(&job_of(input, host)?, orders);
                Ok(())
            }
            "execjob_end" => {
                let job = job_of(input, host)?;
                let offers_may_have_changed = job.end()? == Units::StillHeld
                    || input.optional("job.Exit_status")? == Some(REQUEUED_BY_HOOK)
                    || (job.has_gpus() && !host.machine.engine.drained_gpus().is_empty());
                if offers_may_have_changed {
                    // The server is told at once, or the scheduler would send the next job to the same problem.
                    return host::refresh(host, parent, None, None, orders);
                }
                if job.has_gpus() {
                    host::reorder_groups(host, orders);
                }
                Ok(())
            }
            other => Err(Refusal::blaming_job(format!(
                "the hook does not handle the event {other}; `gpufence config pbs | sh` corrects its events"
            ))),
        }
    }
}

/// Returns the job that `input` is about. It fails if an attribute that names the job or its vnodes is missing,
/// malformed or given twice.
pub fn job_of<'h>(input: Input, host: &'h Host) -> Result<PbsJob<'h>, InputError> {
    Ok(PbsJob {
        host,
        job: host
            .ledger_job(&input.required::<String>("job.id")?, RunNumber(input.required("job.run_version")?)),
        exec_vnode: input.required("job.exec_vnode")?,
        // The server sends MoM only this form of `exec_host`, which has each host's full name and port.
        exec_host: input.optional("job.exec_host2")?.unwrap_or_default(),
        select: input.optional("job.schedselect")?.unwrap_or_default(),
        is_primary_host: input.last("pbs.event().job._msmom").is_some(),
    })
}
