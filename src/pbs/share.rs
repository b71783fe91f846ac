//! Works out which of this host's units a job gets, from the vnodes that the scheduler has given it.
//!
//! A unit's vnode names its unit. A pool is a vnode of the site's that only counts units, so the engine chooses them.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::ledger::Job;
use engine::offers::choose_free_units;
use engine::{Blame, Engine, GpuProblem, JobState, Refusal};
use kernel::lock::FileLock;
use model::grant::Grant;
use model::inventory::{Inventory, Unit, UnitRef};

use super::pairing::Pairing;
use super::vnodes::SavedState;
use super::{Host, request};

/// How long a job waits for another to choose its units and be admitted.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(10);

/// Why what PBS has given a job does not fit this host.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("the job was given GPUs of the vnode {0}, but this host has no GPU any more")]
    NoGpus(String),
    #[error(
        "the job was given GPUs of the vnode {0}, but gpufence offers none there; run `gpufence check pbs`"
    )]
    NotAUnit(String),
    #[error("the job cannot use its unit: it asked for {wanted}, but {unit} is {found} now")]
    OtherType { wanted: String, unit: String, found: String },
}

impl From<Mismatch> for Refusal {
    fn from(mismatch: Mismatch) -> Self {
        Self::new(Blame::Gpu(GpuProblem::Changed), mismatch)
    }
}

/// What the scheduler has given a job of this host's GPUs.
#[derive(Default)]
pub struct Share<'a> {
    /// The names of the units whose own vnodes it has.
    pub units: Vec<&'a str>,
    /// How many units it has from each pool.
    pools: BTreeMap<String, usize>,
    pairing: Pairing,
}

impl<'a> Share<'a> {
    /// Picks this host's part out of `gpu_vnodes`, which has the job's vnodes on all hosts with their counts. It fails if
    /// a vnode that `is_local` is neither a unit's nor paired with GPUs.
    pub fn of(
        host: &Host,
        gpu_vnodes: &[(&'a str, usize)],
        is_local: impl Fn(&str) -> bool,
    ) -> Result<Self, Mismatch> {
        let mut share = Self::default();
        if !gpu_vnodes.is_empty() {
            share.pairing = SavedState::of(host).wanted.pairing;
        }
        let paired = share.pairing.vnodes();
        for &(vnode, count) in gpu_vnodes {
            if paired.contains(vnode) {
                *share.pools.entry(vnode.to_owned()).or_default() += count;
            } else if let Some(unit) = request::unit_of(&host.name, vnode) {
                share.units.push(unit);
            } else if is_local(vnode) {
                return Err(Mismatch::NotAUnit(vnode.to_owned()));
            }
        }
        Ok(share)
    }

    /// Returns the vnode of the pool to which `unit` belongs, if the job has units of that pool.
    pub fn pool_of(&self, unit: UnitRef) -> Option<&str> {
        self.pairing.vnode_of(unit).filter(|vnode| self.pools.contains_key(*vnode))
    }

    /// Takes the lock that must be held from [`Self::grant`] until the admission, so that no two jobs choose the same
    /// units. It returns `None` at once if the job has no units of a pool.
    pub fn lock_if_pooled(&self, engine: &Engine) -> Result<Option<FileLock>, Refusal> {
        let lock = || {
            FileLock::exclusive(
                &engine.folders().run.join("pbs-choice.lock"),
                engine.time_for(CHOICE_TIMEOUT),
            )
        };
        Ok((!self.pools.is_empty()).then(lock).transpose()?)
    }

    /// Returns the grant of `job`: the named units, and free ones from each of its pools that are close together. If
    /// another task of the job has been admitted meanwhile, the units from pools are those that it got.
    pub fn grant<'n>(&self, node: &'n Inventory, engine: &Engine, job: &Job) -> Result<Grant<'n>, Refusal> {
        let named = Grant::from_names(node, &self.units.join(","))?;
        if self.pools.is_empty() {
            return Ok(named);
        }
        if let Some(entry) = engine.admitted(job) {
            return Ok(Grant::from_names(node, &entry.unit_names().collect::<Vec<_>>().join(","))?);
        }
        let mut holders = engine.ledger().entries().whole()?;
        // A running job keeps its units between its tasks, and one that has ended loses its processes at admission.
        holders.retain(|holder| match engine.state_of(&holder.job) {
            JobState::Running => holder.taken_back.is_empty() || engine.is_live(holder),
            JobState::Ended => !holder.taken_back.is_empty() && engine.is_live(holder),
            JobState::Unknown => engine.is_live(holder) || engine.ledger().is_starting(&holder.job),
        });
        let pool_of = |unit: &Unit| {
            let found = node
                .units()
                .find(|found| found.unit.name == unit.name && !self.units.contains(&unit.name.as_str()));
            found.and_then(|found| self.pool_of(found)).unwrap_or_default().to_owned()
        };
        let chosen = choose_free_units(node, &holders, &self.pools, pool_of)?;
        Ok(Grant::new(node, named.units().iter().chain(chosen.units()).copied()))
    }
}
