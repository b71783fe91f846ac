//! What the ledger keeps about one run of a job.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::fence::Cgroup;
use crate::grant::Grant;
use crate::inventory::{Gpu, Inventory, UnitRef};
use crate::os::process::{Process, ProcessId};

const CGROUP_PREFIX: &str = "gpufence-";
/// Leaves room for our prefix and the run within a file name's 255 bytes.
const MAX_ID_IN_NAME: usize = 180;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    /// `gpufence run`
    Run,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub scheduler: Scheduler,
    pub id: String,
    /// Tells apart what runs under one id: requeued runs, or Slurm's steps.
    pub run: u64,
    /// A file that exists for as long as the job runs: PBS's job file, or LSF's first process under `/proc`.
    pub witness: Option<PathBuf>,
}

/// A cgroup that carries the job's fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub cgroup: Cgroup,
    inode: Option<u64>,
    /// Whether we made it. The scheduler removes its own.
    is_ours: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub job: Job,
    /// With the held units alone, as they were when granted. Names change in a repartition.
    pub gpus: Vec<Gpu>,
    pub seats: Vec<Seat>,
    /// Units that the scheduler has taken back, although the job's processes can still open them.
    pub taken_back: Vec<String>,
    /// Why the job was given nothing and must not run, for a hook that can tell its owner.
    pub refusal: Option<String>,
    /// The number by which Slurm's controller knows each of the units.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub slurm_indices: Vec<usize>,
    /// It was started in audit mode or before gpufence was installed, with no fence of ours.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unfenced: bool,
    /// The first processes of its tasks. They show that the job is alive, and where, if it is outside its seats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaders: Vec<ProcessId>,
}

impl Scheduler {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::Run => "run",
        }
    }
}

impl Job {
    pub fn file_name(&self) -> String {
        format!("{}{}", self.file_name_prefix(), self.run)
    }

    /// The part of the file name that all of its runs share.
    pub(super) fn file_name_prefix(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || ".-[]".contains(c) { c } else { '_' };
        let id: String = self.id.chars().take(MAX_ID_IN_NAME).map(plain).collect();
        format!("{}-{id}-", self.scheduler.name())
    }

    /// The name of the cgroup that we make for it.
    pub(super) fn cgroup_name(&self) -> String {
        format!("{CGROUP_PREFIX}{}", self.file_name())
    }

    /// `None` unless we made this cgroup for a job.
    pub fn of_cgroup(cgroup: &Cgroup) -> Option<Self> {
        let name = cgroup.name();
        let (scheduler, rest) = name.strip_prefix(CGROUP_PREFIX)?.split_once('-')?;
        let scheduler = [Scheduler::Pbs, Scheduler::Lsf, Scheduler::Run]
            .into_iter()
            .find(|known| known.name() == scheduler)?;
        let (id, run) = rest.rsplit_once('-')?;
        Some(Self { scheduler, id: id.to_owned(), run: run.parse().ok()?, witness: None })
    }

    pub fn has_id_of(&self, other: &Self) -> bool {
        (self.scheduler, &self.id) == (other.scheduler, &other.id)
    }

    /// Whether it is certain that the scheduler is done with it. LSF can let a job outlive its first
    /// process, so it must be asked.
    pub fn is_forgotten(&self) -> bool {
        self.scheduler != Scheduler::Lsf && self.has_lost_its_witness()
    }

    pub fn has_lost_its_witness(&self) -> bool {
        self.witness.as_ref().is_some_and(|file| {
            file.try_exists().is_ok_and(|exists| !exists)
                && file.parent().is_some_and(|folder| folder.is_dir())
        })
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.scheduler.name(), self.id)
    }
}

impl Seat {
    pub fn new(cgroup: Cgroup, is_ours: bool) -> Self {
        Self { inode: cgroup.inode(), cgroup, is_ours }
    }

    pub(super) fn is_of(&self, cgroup: &Cgroup) -> bool {
        self.cgroup == *cgroup && self.exists()
    }

    fn exists(&self) -> bool {
        self.inode.is_some() && self.cgroup.inode() == self.inode
    }
}

impl Entry {
    pub fn new(job: Job, grant: &Grant, seats: Vec<Seat>) -> Self {
        let of_one_gpu = grant.units().chunk_by(|first, second| first.gpu.pci == second.gpu.pci);
        let gpus = of_one_gpu.map(|held| Gpu {
            units: held.iter().map(|held| held.unit.clone()).collect(),
            links: Vec::new(),
            ..held[0].gpu.clone()
        });
        Self {
            job,
            gpus: gpus.collect(),
            seats,
            taken_back: Vec::new(),
            refusal: None,
            slurm_indices: Vec::new(),
            is_unfenced: false,
            leaders: Vec::new(),
        }
    }

    /// The node with the job's units alone, whatever has become of their names or their health.
    pub fn as_granted(&self, node: &Inventory) -> Inventory {
        Inventory { gpus: self.gpus.clone(), guarded: node.guarded.clone(), ..Inventory::default() }
    }

    pub fn units(&self) -> impl Iterator<Item = UnitRef<'_>> {
        self.gpus.iter().flat_map(Gpu::unit_refs)
    }

    /// Whether the job keeps any unit from other jobs.
    pub fn holds_units(&self) -> bool {
        !self.gpus.is_empty() || self.may_use_any_unit()
    }

    /// Only Slurm says which GPUs a job without our fence has. Any other holds even units that are found later.
    fn may_use_any_unit(&self) -> bool {
        self.is_unfenced && self.job.scheduler != Scheduler::Slurm
    }

    /// The job's unit that has silicon or a file in common with `unit`.
    pub fn overlap<'a>(&'a self, unit: UnitRef<'a>) -> Option<UnitRef<'a>> {
        self.units().find(|held| held.overlaps(unit)).or(self.may_use_any_unit().then_some(unit))
    }

    pub fn unit_names(&self) -> impl Iterator<Item = String> {
        self.units().map(|held| held.unit.name.clone())
    }

    /// Why `scheduler` must not offer `unit`, if the job has a hold on it that the scheduler does not count.
    pub fn hold_unknown_to(&self, scheduler: Scheduler, unit: UnitRef) -> Option<String> {
        let (held, job) = (self.overlap(unit)?, &self.job);
        let reason = if !held.is_same_as(unit) {
            format!("{job} still holds this part of the GPU, from before it was repartitioned")
        } else if self.is_unfenced && job.scheduler == scheduler {
            format!("{job} started without a fence, and may use it")
        } else if job.scheduler != scheduler || self.taken_back.contains(&unit.unit.name) {
            format!("the processes of {job} still hold it")
        } else {
            return None;
        };
        self.is_live().then_some(reason)
    }

    pub fn cgroups(&self) -> impl Iterator<Item = &Cgroup> {
        self.seats.iter().filter(|seat| seat.exists()).map(|seat| &seat.cgroup)
    }

    pub fn is_live(&self) -> bool {
        self.cgroups().any(Cgroup::is_populated) || self.is_live_outside_its_seats()
    }

    pub fn live_leaders(&self) -> Vec<Process> {
        self.leaders.iter().filter_map(|leader| leader.find()).collect()
    }

    fn is_live_outside_its_seats(&self) -> bool {
        let is_known_only_by_its_witness =
            self.is_unfenced && self.leaders.is_empty() && self.job.witness.is_some();
        !self.live_leaders().is_empty() || (is_known_only_by_its_witness && !self.job.has_lost_its_witness())
    }

    /// Notes the first process of another task, and forgets those of tasks that have ended.
    pub(super) fn add_leader(&mut self, leader: ProcessId) {
        self.leaders.retain(|known| *known != leader && known.find().is_some());
        self.leaders.push(leader);
    }

    pub fn encloses(&self, cgroup: &Cgroup) -> bool {
        self.cgroups().any(|own| cgroup.path.starts_with(&own.path))
    }

    pub(super) fn add_seat(&mut self, seat: Seat) {
        self.seats.retain(Seat::exists);
        self.seats.push(seat);
    }

    /// Whether the job has no process left. Removing a cgroup proves that where a listing could miss one.
    pub(super) fn vacate(&self) -> bool {
        if super::is_starting(&self.job) || self.is_live_outside_its_seats() {
            return false;
        }
        let mut seats = self.seats.iter().filter(|seat| seat.exists());
        seats.all(
            |seat| if seat.is_ours { seat.cgroup.remove_once_ended() } else { !seat.cgroup.is_populated() },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_of_format_1_opens_whole() {
        let stored = include_bytes!("../../tests/formats/ledger-1.json");
        let entry: Entry = crate::os::stored::decode(crate::ledger::FORMAT, stored).unwrap();
        assert_eq!(entry.job.file_name(), "pbs-7[2].server-3");
        assert_eq!(entry.units().map(|held| held.unit.name.as_str()).collect::<Vec<_>>(), ["gpu0p1"]);
        assert_eq!((entry.seats[0].inode, entry.taken_back.len()), (Some(41), 1));
    }

    #[test]
    fn a_job_without_a_fence_holds_units_that_are_found_after_it_except_under_slurm() {
        let node = crate::inventory::examples::mixed_node();
        let holds = |scheduler| {
            let job = Job { scheduler, id: "1".to_owned(), run: 0, witness: None };
            let entry = Entry { is_unfenced: true, ..Entry::new(job, &Grant::new(&node, []), Vec::new()) };
            entry.holds_units() && node.units().all(|unit| entry.overlap(unit).is_some())
        };
        assert_eq!([Scheduler::Pbs, Scheduler::Lsf, Scheduler::Slurm].map(holds), [true, true, false]);
    }

    #[test]
    fn a_cgroups_name_gives_its_job_back() {
        let job = Job { scheduler: Scheduler::Pbs, id: "7[2].head-1".to_owned(), run: 3, witness: None };
        let of_name =
            |name: String| Job::of_cgroup(&Cgroup { version: crate::fence::Version::V2, path: name.into() });
        assert_eq!(of_name(job.cgroup_name()), Some(job));
        assert_eq!(of_name("gpufence-denied-1-2".to_owned()), None);
    }

    #[test]
    fn an_id_cannot_leave_the_folder() {
        let job = Job { scheduler: Scheduler::Pbs, id: "/../\n".repeat(99), run: 1, witness: None };
        assert!(job.file_name().starts_with("pbs-_.._") && job.file_name().len() < 200);
    }
}
