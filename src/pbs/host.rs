//! The regular look at the host: denial by default, the ledger, and what to offer.

use std::collections::BTreeMap;

use super::orders::{Objection, Orders};
use super::vnodes::{self, Found, Offer, Server};
use super::{Host, offline, request};
use crate::fence::{Cgroup, Hierarchy, Version, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::ledger::{self, LedgerError, Scheduler};
use crate::node::Node;
use crate::os::process::Process;

/// Of the top-level cgroup in which PBS's own hooks keep jobs.
pub const JOB_TREE_PREFIX: &str = "pbs_jobs";

/// What only the periodic event has.
pub struct Round<'a> {
    pub server: Server<'a>,
    /// The `exec_vnode` of each job on this host, by id, if this is the first round of this MoM.
    pub earlier_jobs: Option<BTreeMap<String, String>>,
}

pub fn node() -> Result<Node, Objection> {
    denial::step_outside().map_err(Objection::fail)?;
    Ok(Node::for_scheduler())
}

/// Discovers the node, prepares it for jobs, and tells the server. `listed` has MoM's vnodes, such as those
/// from definition files.
pub fn refresh(
    host: &Host,
    mom: &Process,
    listed: &[String],
    round: Option<Round>,
    orders: &mut Orders,
) -> Result<(), Objection> {
    let node = node()?;
    let inventory = node.renew_snapshot_and_record_damage();
    if !inventory.is_empty() {
        // A lock that is busy is no fault of the host, and the next round tries again.
        match prepare(host, mom, listed, round.as_ref(), &node, &inventory) {
            Err(error) if error.is_timeout() => log::warn!("{error}"),
            prepared => prepared?,
        }
    }
    let server = round.map(|round| round.server);
    if let Some(server) = server {
        offline::put_back(host, listed, server, &node.config.health, orders);
    }
    if node.config.is_unknown() {
        // Not even the names of the site's resources are known.
        inventory.problems().iter().for_each(|problem| log::error!("{problem}"));
        return Ok(());
    }
    let found = Found { offers: offers(&host.name, &inventory), listed, problems: inventory.problems() };
    vnodes::publish(host, &node.config.pbs, found, server, orders);
    Ok(())
}

fn prepare(
    host: &Host,
    mom: &Process,
    listed: &[String],
    round: Option<&Round>,
    node: &Node,
    inventory: &Inventory,
) -> Result<(), LedgerError> {
    if let Some(jobs) = round.and_then(|round| round.earlier_jobs.as_ref()) {
        super::earlier::record(host, mom, jobs, listed, &node.config.pbs, inventory)?;
    }
    ledger::host::prepare(mom, inventory)?;
    if round.is_some() {
        ledger::host::deny_earlier_tasks(mom)?;
    }
    // On cgroup v2, a hook that runs before ours takes a task out from under MoM's denial.
    let is_job_tree = |tree: &Cgroup| tree.version == Version::V2 && tree.name().starts_with(JOB_TREE_PREFIX);
    for tree in Hierarchy::find()?.top().children().into_iter().filter(is_job_tree) {
        denial::impose_overridable(&tree, &Grant::new(inventory, []))?;
    }
    Ok(())
}

/// By vnode. A GPU whose units cannot be listed has an offer under its own name, with no type.
fn offers(host: &str, inventory: &Inventory) -> BTreeMap<String, Offer> {
    let (mut jobs, mut damage) = (Vec::new(), None);
    for entry in ledger::entries() {
        match entry {
            Ok(entry) => jobs.push(entry),
            Err(error) => damage = Some(error.to_string()),
        }
    }
    let mut offers = BTreeMap::new();
    for gpu in &inventory.gpus {
        let of_gpu = gpu.why_not_offered().map(str::to_owned).or_else(|| damage.clone());
        if gpu.units.is_empty() && of_gpu.is_some() {
            offers.insert(
                request::vnode_of(host, &gpu.name),
                Offer { type_name: None, obstacle: of_gpu.clone() },
            );
        }
        for unit in gpu.unit_refs() {
            let obstacle = of_gpu
                .clone()
                .or_else(|| jobs.iter().find_map(|entry| entry.hold_unknown_to(Scheduler::Pbs, unit)));
            let offer = Offer { type_name: Some(unit.unit.type_name.clone()), obstacle };
            offers.insert(request::vnode_of(host, &unit.unit.name), offer);
        }
    }
    offers
}
