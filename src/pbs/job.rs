//! The events of a job on one host.

use std::collections::BTreeMap;

use super::orders::{Objection, Orders};
use super::{Host, UNITS_RESOURCE, earlier, host, request, session};
use crate::fence::verify::DeviceFiles;
use crate::fence::{Cgroup, Hierarchy, denial};
use crate::grant::Grant;
use crate::inventory::{Gpu, Inventory};
use crate::ledger::admission::{Place, Request};
use crate::ledger::{self, Job, Scheduler, release};
use crate::node::Node;
use crate::os::process::{Pinned, Process};

/// A session that forks faster than it can be moved is refused after this many passes.
const MAX_ATTACH_PASSES: usize = 20;

pub struct PbsJob<'a> {
    pub host: &'a Host,
    pub id: String,
    pub run: u64,
    pub exec_vnode: String,
    pub select: String,
}

impl PbsJob<'_> {
    /// `task` is still root's, and is about to become the job script or a task.
    pub fn launch(&self, task: &Pinned, orders: &mut Orders) -> Result<(), Objection> {
        if earlier::is_unfenced(&self.ledger_job()) {
            return leave_the_denial(task);
        }
        self.with_grant(|node, inventory, grant| {
            let hierarchy = Hierarchy::find().map_err(Objection::fail)?;
            let (job, files, leader) = (&self.ledger_job(), &device_files()?, Some(&task.process));
            let place = self.place(&hierarchy, task.process.pid, task.process.pid)?;
            Request { node: inventory, job, grant, place, files, leader }
                .admit(|cgroup| cgroup.take_in(task))?;
            log::info!("job {} holds {grant}", self.id);
            grant
                .variables(grant, node.config.nvidia.visible_devices)
                .iter()
                .for_each(|set| orders.variable(set));
            if let Some(units) = self.accounting(node, grant) {
                orders.push(&["used", UNITS_RESOURCE, &units]);
            }
            Ok(())
        })
    }

    pub fn attach(&self, pid: u32, owner: u32, mom: &Process) -> Result<(), Objection> {
        if earlier::is_unfenced(&self.ledger_job()) {
            return Ok(());
        }
        self.with_grant(|_, inventory, grant| {
            let (hierarchy, job) = (Hierarchy::find().map_err(Objection::fail)?, self.ledger_job());
            for _ in 0..MAX_ATTACH_PASSES {
                let outsiders = self.outsiders(&hierarchy, session::processes(pid, owner)?)?;
                if outsiders.is_empty() {
                    log::info!("job {} holds {grant}, now with the session of process {pid}", self.id);
                    return Ok(());
                }
                let (place, files) = (self.place(&hierarchy, pid, mom.pid)?, &device_files()?);
                let leader = outsiders.iter().find(|process| process.pid == pid);
                let request = Request { node: inventory, job: &job, grant, place, files, leader };
                request.admit(|cgroup| cgroup.take_in_all(&outsiders))?;
            }
            Err(Objection::Refuse(format!("the session of process {pid} forks too fast to be fenced")))
        })
    }

    /// Those that are not yet inside the job's fence. What was forked inside it is.
    fn outsiders(&self, hierarchy: &Hierarchy, processes: Vec<Process>) -> Result<Vec<Process>, Objection> {
        let (own, entries) = (self.ledger_job().file_name(), Vec::from_iter(ledger::entries().flatten()));
        let mut outsiders = Vec::new();
        for process in processes.into_iter().filter(|process| !process.is_ending) {
            let Ok(cgroup) = hierarchy.cgroup_of(process.pid) else { continue };
            let of_ledger =
                entries.iter().find(|entry| entry.encloses(&cgroup)).map(|entry| entry.job.clone());
            match of_ledger.or_else(|| Job::of_cgroup(&cgroup)) {
                None => outsiders.push(process),
                Some(job) if job.file_name() == own => {}
                // It would keep what it has open, while the ledger took its job for finished.
                Some(other) => {
                    return Err(Objection::Refuse(format!("process {} belongs to {other}", process.pid)));
                }
            }
        }
        Ok(outsiders)
    }

    /// `exec_vnode` has lost some vnodes, whose units stay the job's until its processes are gone.
    pub fn resize(&self) -> Result<(), Objection> {
        let kept = self.unit_names(&host::node()?)?;
        Ok(ledger::amend(&self.ledger_job(), |entry| {
            entry.taken_back = entry.unit_names().filter(|name| !kept.contains(&name.as_str())).collect();
        })?)
    }

    /// Says whether the job's units are free.
    pub fn end(&self) -> Result<bool, Objection> {
        earlier::end(&self.ledger_job());
        Ok(release::dismiss(&self.ledger_job(), self.run)?)
    }

    /// Does nothing on a host without GPUs.
    fn with_grant(
        &self,
        act: impl FnOnce(&Node, &Inventory, &Grant) -> Result<(), Objection>,
    ) -> Result<(), Objection> {
        let node = host::node()?;
        // Later tasks get what the first got. A damaged entry is rebuilt on admission.
        let entry = ledger::find(&self.ledger_job()).ok().flatten();
        let inventory = if entry.is_some() { node.for_running_job() } else { node.for_launch() };
        let mut inventory = inventory.map_err(|changed| Objection::Refuse(changed.to_string()))?;
        if let Some(entry) = entry {
            return act(&node, &inventory, &Grant::of_all(&entry.as_granted(&inventory)));
        }
        if inventory.is_empty() {
            let vnodes = self.gpu_vnodes(&node);
            return match vnodes.iter().find(|vnode| request::unit_of(&self.host.name, vnode).is_some()) {
                Some(vnode) => {
                    Err(Objection::Refuse(format!("it was given {vnode}, but no GPU is left here")))
                }
                None => Ok(()),
            };
        }
        if self.run > 1 {
            // An earlier run may have missed its end.
            release::dismiss(&self.ledger_job(), self.run - 1)?;
        }
        if !request::is_primary_host(&self.host.name, &self.exec_vnode) {
            // The job is running on another host already, and PBS cannot requeue it for this task.
            inventory.gpus.iter_mut().filter(|gpu| !gpu.is_damaged()).for_each(Gpu::overlook_all_objections);
        }
        let grant = Grant::from_names(&inventory, &self.unit_names(&node)?.join(","))?;
        // The scheduler may have chosen before it heard of a repartition.
        if let Some(wanted) = request::wanted_types(&self.select, &node.config.pbs) {
            let mut units = grant.units().iter().map(|held| held.unit);
            if let Some(unit) = units.find(|unit| !wanted.contains(&unit.type_name.as_str())) {
                let (name, type_name, wanted) = (&unit.name, &unit.type_name, wanted.join(" or "));
                return Err(Objection::Refuse(format!("it asked for {wanted}, but {name} is {type_name}")));
            }
        }
        act(&node, &inventory, &grant)
    }

    /// Returns the vnodes of all hosts that supply the job with GPUs.
    fn gpu_vnodes(&self, node: &Node) -> Vec<&str> {
        if node.config.is_unknown() {
            request::used_unit_vnodes(&self.exec_vnode)
        } else {
            request::gpu_vnodes(&self.exec_vnode, &node.config.pbs)
        }
    }

    fn unit_names(&self, node: &Node) -> Result<Vec<&str>, Objection> {
        let vnodes = self.gpu_vnodes(node).into_iter();
        let local = vnodes.filter(|vnode| vnode.split('[').next() == Some(&self.host.name));
        let no_unit =
            |vnode| Objection::Refuse(format!("it was given GPUs of {vnode}, which is no unit's vnode"));
        local.map(|vnode| request::unit_of(&self.host.name, vnode).ok_or_else(|| no_unit(vnode))).collect()
    }

    /// A JSON object, since PBS drops any other string from a job with several hosts. Only the
    /// primary host is heard, and it knows no more of the others' units than their vnodes.
    fn accounting(&self, node: &Node, grant: &Grant) -> Option<String> {
        let vnodes = self.gpu_vnodes(node).into_iter();
        let mut units: BTreeMap<_, _> = vnodes.map(|vnode| (vnode.to_owned(), String::new())).collect();
        for held in grant.units() {
            units.insert(request::vnode_of(&self.host.name, &held.unit.name), held.identity());
        }
        serde_json::to_string(&units).ok().filter(|_| !units.is_empty())
    }

    fn ledger_job(&self) -> Job {
        let witness = self.host.job_file(&self.id);
        Job { scheduler: Scheduler::Pbs, id: self.id.clone(), run: self.run, witness }
    }

    /// Where an earlier hook has put `process` for this job, or else beside `origin`'s denial.
    fn place(&self, hierarchy: &Hierarchy, process: u32, origin: u32) -> Result<Place, Objection> {
        let cgroup_of = |pid| hierarchy.cgroup_of(pid).map_err(Objection::fail);
        let current = cgroup_of(process)?;
        if self.is_own_cgroup(hierarchy, &current) {
            return Ok(Place::Existing { cgroup: current.clone(), process_in: current });
        }
        Ok(Place::Below(denial::outside(cgroup_of(origin)?)))
    }

    /// Such as `pbs_jobs.service/jobid/12.server` or `pbs_jobs.service/jobs/12.0/1`.
    fn is_own_cgroup(&self, hierarchy: &Hierarchy, cgroup: &Cgroup) -> bool {
        let number = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next().map(str::to_owned);
        let mut names = hierarchy.relative(cgroup).iter().map(|name| name.to_string_lossy());
        names.next().is_some_and(|top| top.starts_with(host::JOB_TREE_PREFIX))
            && names.any(|name| number(&name) == number(&self.id))
    }
}

/// Lets a later task of a job from before the installation open what its earlier tasks can.
fn leave_the_denial(task: &Pinned) -> Result<(), Objection> {
    let current = Hierarchy::find().and_then(|hierarchy| hierarchy.cgroup_of(task.process.pid));
    current.and_then(|current| denial::outside(current).take_in(task)).map_err(Objection::fail)
}

fn device_files() -> Result<DeviceFiles, Objection> {
    DeviceFiles::find().map_err(Objection::fail)
}
