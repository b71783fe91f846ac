//! Turns the events of one job on this host into requests to the engine.

use std::collections::BTreeMap;

use engine::admission::{Place, Progress, Request, Task};
use engine::ledger::{Job, RunNumber};
use engine::{Engine, Refusal, Units};
use kernel::fence::{Cgroup, Hierarchy, denial};
use kernel::process::{self, Pinned, Process};
use model::grant::{Grant, Variable};
use model::inventory::Inventory;

use super::host::JOB_TREE_PREFIX;
use super::orders::{Order, Orders};
use super::share::{Mismatch, Share};
use super::vnodes::SavedState;
use super::{Host, UNITS_RESOURCE, earlier, request};

/// One run of a job, as an event describes it.
pub struct PbsJob<'a> {
    pub host: &'a Host,
    pub job: Job,
    /// The vnodes that the scheduler has given it, with what each supplies.
    pub exec_vnode: String,
    /// The host of each of its chunks.
    pub exec_host: String,
    /// The chunks that it has asked for.
    pub select: String,
    /// Whether this host runs the job's script.
    pub is_primary_host: bool,
}

impl PbsJob<'_> {
    /// Admits `task`, which is still root's and is about to become the job's script or a task, and adds the orders that
    /// set its variables and its accounting. A task of a live job from before the installation is only moved out of the
    /// denial. On a host without GPUs nothing is done, and it fails only if the job was given a unit's vnode or a pool here.
    pub fn launch(&self, task: &Pinned, orders: &mut Orders) -> Result<(), Refusal> {
        let kernel = self.engine().kernel();
        if earlier::is_unfenced(self.host, &self.job.id) {
            // A job from before the installation must be able to open what its earlier tasks can.
            return Ok(kernel.move_process(task, &denial::outside(kernel.cgroup_of(task.process.pid)?))?);
        }
        self.with_grant(|node, grant| {
            self.admit(node, grant, self.place(task.process.pid, task.process.pid)?, Task::Process(task))?;
            log::info!("job {} holds {grant}", self.job.id);
            orders.extend(self.variables(grant).into_iter().map(Order::Variable));
            orders
                .extend(self.accounting(grant).map(|value| Order::Used { resource: UNITS_RESOURCE, value }));
            Ok(())
        })
    }

    /// Admits this process to the job's fence, and returns the job's variables. It fails for a job from before the
    /// installation, whose units are not known. On a host without GPUs it does nothing and returns none.
    pub fn enter(&self) -> Result<Vec<Variable>, Refusal> {
        if earlier::is_unfenced(self.host, &self.job.id) {
            return Err(Refusal::blaming_job(
                "the job started before gpufence was set up, so its units are not known",
            ));
        }
        let (pid, mut variables) = (std::process::id(), Vec::new());
        self.with_grant(|node, grant| {
            variables = self.variables(grant);
            self.admit(node, grant, self.place(pid, pid)?, Task::ThisProcess)
        })?;
        Ok(variables)
    }

    /// Whether the scheduler has given the job GPUs on any host.
    pub fn has_gpus(&self) -> bool {
        !self.gpu_vnodes().is_empty()
    }

    /// Whether the scheduler has given the job GPUs of this host.
    pub fn has_gpus_here(&self) -> bool {
        let is_local = self.local_vnode_test();
        self.gpu_vnodes().iter().any(|(vnode, _)| is_local(vnode))
    }

    /// Returns a function that tells whether a vnode is on this host, by its name or by the host of the job's chunk
    /// that it supplies.
    fn local_vnode_test(&self) -> impl Fn(&str) -> bool {
        let in_local_chunks = request::vnodes_on(&self.host.name, &self.exec_vnode, &self.exec_host);
        move |vnode| self.host.names_vnode(vnode) || in_local_chunks.contains(&vnode)
    }

    /// Returns the variables that tell a task of its `grant`.
    fn variables(&self, grant: &Grant) -> Vec<Variable> {
        grant.variables(grant, self.host.machine.config.node.mask_style())
    }

    /// Admits the processes that `pbs_attach` adds to the job: those of its `owner` in the session of process `pid`. It
    /// fails if `pid` is not the owner's, or one of them is in another job's fence. Nothing is moved for a live job
    /// from before the installation, or on a host without GPUs.
    pub fn attach(&self, pid: u32, owner: u32, mom: &Process) -> Result<(), Refusal> {
        if earlier::is_unfenced(self.host, &self.job.id) {
            return Ok(());
        }
        self.with_grant(|node, grant| {
            let members = &|| self.not_yet_fenced(session_of(pid, owner)?);
            let outsiders = members()?;
            if !outsiders.is_empty() {
                let leader = outsiders.iter().find(|process| process.pid == pid);
                self.admit(node, grant, self.place(pid, mom.pid)?, Task::Group { leader, members })?;
            }
            log::info!("job {} holds {grant}, now with the session of process {pid}", self.job.id);
            Ok(())
        })
    }

    /// Records which of the job's units PBS has taken back, as `pbs_release_nodes` does: those whose vnodes are no
    /// longer in `exec_vnode`. The job's processes may have them open, so they are not offered until those are gone.
    /// The new list replaces any earlier one. Nothing is recorded if the job is not in the ledger.
    pub fn resize(&self) -> Result<(), Refusal> {
        let (share, node) = (self.share()?, self.host.machine.node().for_running_job());
        let in_kept_pools = node.units().filter(|&unit| share.pool_of(unit).is_some());
        let kept: Vec<_> =
            in_kept_pools.map(|held| held.unit.name.as_str()).chain(share.units.clone()).collect();
        self.engine().take_back(&self.job, |entry| {
            entry.unit_names().filter(|name| !kept.contains(&name.as_str())).collect()
        })
    }

    /// Ends this run of the job and any earlier one, killing what a fenced run with units has left running, and says
    /// whether their units are free. They count as free if the job has no entry, and as held if an entry is damaged.
    pub fn end(&self) -> Result<Units, Refusal> {
        self.engine().release_runs(&self.job, self.job.run)
    }

    /// Returns the engine of this event.
    fn engine(&self) -> &Engine {
        &self.host.machine.engine
    }

    /// Has the engine record, fence and prove `grant` for `task`. The job counts as new on its primary host, even for a
    /// later task, and as underway on any other host.
    fn admit(&self, node: &Inventory, grant: &Grant, place: Place, task: Task) -> Result<(), Refusal> {
        // On any other host the job is running already, and PBS cannot requeue it for one task.
        let progress = if self.is_primary_host { Progress::New } else { Progress::Underway };
        self.engine().admit(&Request { node, job: &self.job, grant, progress, place, task })
    }

    /// Leaves the denial and calls `act` with the node and the job's grant. A run that was admitted before keeps its
    /// grant. For a new one, earlier runs are ended, and the units come from `exec_vnode` and must be of a wanted type.
    /// On a host without GPUs `act` is not called, and it fails only if the job was given a unit's vnode or a pool here.
    fn with_grant(&self, act: impl FnOnce(&Inventory, &Grant) -> Result<(), Refusal>) -> Result<(), Refusal> {
        denial::step_outside().map_err(Refusal::blaming_node)?;
        if let Some(entry) = self.engine().admitted(&self.job) {
            let node = self.host.machine.node().for_running_job();
            return act(&node, &Grant::of_all(&entry.as_granted(&node)));
        }
        let node = self.host.machine.node().for_new_job()?;
        if node.is_empty() {
            // A site's vnode that gpufence has never paired may count devices that are not ours.
            let pairing = SavedState::of(self.host).wanted.pairing;
            let is_ours = |vnode: &&str| {
                request::unit_of(&self.host.name, vnode).is_some() || pairing.vnodes().contains(vnode)
            };
            let given = self.gpu_vnodes().into_iter().map(|(vnode, _)| vnode).find(is_ours);
            return given.map_or(Ok(()), |vnode| Err(Mismatch::NoGpus(vnode.to_owned()).into()));
        }
        if self.job.run > RunNumber(1) {
            // The end of an earlier run may have been missed.
            self.engine().release_runs(&self.job, RunNumber(self.job.run.0 - 1))?;
        }
        let share = self.share()?;
        let _choosing = share.lock_if_pooled(self.engine())?;
        let grant = share.grant(&node, self.engine(), &self.job)?;
        self.require_wanted_types(&grant)?;
        act(&node, &grant)
    }

    /// Fails if a unit's type is not among those that the job's chunks ask for, unless a chunk takes any type. The
    /// scheduler may have chosen the unit before it heard of a repartition.
    fn require_wanted_types(&self, grant: &Grant) -> Result<(), Mismatch> {
        let Some(wanted) = request::wanted_types(&self.select, &self.host.machine.config.pbs) else {
            return Ok(());
        };
        let mut units = grant.units().iter().map(|held| held.unit);
        match units.find(|unit| !wanted.contains(&unit.type_name.as_str())) {
            Some(unit) => Err(Mismatch::OtherType {
                wanted: wanted.join(" or "),
                unit: unit.name.clone(),
                found: unit.type_name.clone(),
            }),
            None => Ok(()),
        }
    }

    /// Returns those of `processes` that are in no job's fence yet, without those that are ending or gone. It fails if
    /// one is, or may be, in another job's: that process would keep the files that it has open, while the ledger took
    /// its job for finished.
    fn not_yet_fenced(&self, processes: Vec<Process>) -> Result<Vec<Process>, Refusal> {
        let (engine, hierarchy) = (self.engine(), Hierarchy::find()?);
        let mut entries = engine.ledger().entries();
        let mut outsiders = Vec::new();
        for process in processes.into_iter().filter(|process| !process.is_ending) {
            let cgroup = match hierarchy.cgroup_of(process.pid) {
                Ok(cgroup) => cgroup,
                Err(_) if process::has_ended(process.pid) => continue,
                Err(error) => return Err(Refusal::blaming_job(error)),
            };
            let entry = entries.readable.iter().find(|entry| engine.encloses(entry, &cgroup));
            match entry.map(|entry| entry.job.clone()).or_else(|| Job::of_cgroup(&cgroup)) {
                Some(job) if job.is_same_run(&self.job) => {}
                Some(other) => {
                    return Err(Refusal::blaming_job(format!(
                        "process {} belongs to {other}, and cannot be attached to another job",
                        process.pid
                    )));
                }
                None => {
                    // A cgroup that PBS has made for another job is known only from that job's entry.
                    let is_of_another_job =
                        is_in_job_tree(&hierarchy, &cgroup) && !self.is_own_cgroup(&hierarchy, &cgroup);
                    if let Some(damage) = is_of_another_job.then(|| entries.damaged.pop()).flatten() {
                        return Err(damage.into());
                    }
                    outsiders.push(process);
                }
            }
        }
        Ok(outsiders)
    }

    /// Returns the vnodes, on any host, that supply the job with GPUs, each with its count. While the configuration is
    /// unknown, these are the units' vnodes that supply it with any resource.
    fn gpu_vnodes(&self) -> Vec<(&str, usize)> {
        let config = &self.host.machine.config;
        if config.node.is_unknown() {
            request::used_unit_vnodes(&self.exec_vnode).into_iter().map(|vnode| (vnode, 1)).collect()
        } else {
            request::gpu_counts(&self.exec_vnode, &config.pbs)
        }
    }

    /// Returns what the scheduler has given the job of this host's GPUs, as [`Share::of`] does.
    fn share(&self) -> Result<Share<'_>, Mismatch> {
        Share::of(self.host, &self.gpu_vnodes(), self.local_vnode_test())
    }

    /// Returns the job's units on all hosts for its `resources_used`, or `None` if it has none. Each vnode is mapped to
    /// its unit's type and UUID if that is in `grant`, and otherwise to an empty string.
    ///
    /// The text is a JSON object, since PBS drops any other string from a job with several hosts. PBS hears only the
    /// primary host, which knows the other hosts' units by their vnodes alone.
    fn accounting(&self, grant: &Grant) -> Option<String> {
        let elsewhere = self.gpu_vnodes().into_iter().filter(|(vnode, _)| !self.host.names_vnode(vnode));
        let mut units: BTreeMap<_, _> =
            elsewhere.map(|(vnode, _)| (vnode.to_owned(), String::new())).collect();
        for held in grant.units() {
            units.insert(request::vnode_of(&self.host.name, &held.unit.name), held.type_and_uuid());
        }
        serde_json::to_string(&units).ok().filter(|_| !units.is_empty())
    }

    /// Chooses the cgroup for the fence: the one in which an earlier hook has put the process `pid` for this job, or
    /// else a new one below the cgroup of the process `origin`, or beside it if that is a denial. Nothing is created.
    fn place(&self, pid: u32, origin: u32) -> Result<Place<'static>, Refusal> {
        let hierarchy = Hierarchy::find()?;
        let current = hierarchy.cgroup_of(pid)?;
        if self.is_own_cgroup(&hierarchy, &current) {
            return Ok(Place::Existing(current));
        }
        Ok(Place::Below(denial::outside(hierarchy.cgroup_of(origin)?)))
    }

    /// Whether one of PBS's own hooks has made `cgroup` for this job, as with `pbs_jobs.service/jobid/12.server` or
    /// `pbs_jobs.service/jobs/12.0/1` for job 12. Only the path is looked at, and only the number that starts the job's
    /// id is compared.
    fn is_own_cgroup(&self, hierarchy: &Hierarchy, cgroup: &Cgroup) -> bool {
        let leading_number = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next().map(str::to_owned);
        let mut below_tree = hierarchy.relative(cgroup).iter().skip(1).map(|name| name.to_string_lossy());
        is_in_job_tree(hierarchy, cgroup)
            && below_tree.any(|name| leading_number(&name) == leading_number(&self.job.id))
    }
}

/// Whether `cgroup` lies in a tree in which PBS's own hooks keep jobs.
fn is_in_job_tree(hierarchy: &Hierarchy, cgroup: &Cgroup) -> bool {
    hierarchy.relative(cgroup).to_string_lossy().starts_with(JOB_TREE_PREFIX)
}

/// Returns the processes in the session of process `pid` whose user ids are all `owner`. It fails unless `pid` is such
/// a process, which MoM itself checks only after it has run the hook, and it fails for sessions 0 and 1.
fn session_of(pid: u32, owner: u32) -> Result<Vec<Process>, Refusal> {
    let is_owned = |process: &Process| process.user_ids() == Some([owner; 4]);
    // Session 0 is the kernel's or another namespace's, and 1 is init's. MoM attaches neither.
    let Some(target) = Process::of(pid).filter(|target| is_owned(target) && target.session > 1) else {
        return Err(Refusal::blaming_job(format!(
            "process {pid} is not the job owner's, or has no session of its own, so it cannot be attached"
        )));
    };
    Ok(Process::all().filter(|other| other.session == target.session).filter(is_owned).collect())
}
