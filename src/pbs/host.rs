//! The regular look at the host: denial by default, the ledger, and what to offer.

use std::collections::BTreeMap;

use super::orders::{Objection, Orders};
use super::vnodes::{self, Found, Offer, Server};
use super::{Host, request};
use crate::discover;
use crate::fence::{Cgroup, Hierarchy, Version, denial};
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::ledger::{self, Scheduler, admission};
use crate::node::Node;
use crate::os::process::Process;

/// Of the top-level cgroup in which PBS's own hooks keep jobs.
pub const JOB_TREE_PREFIX: &str = "pbs_jobs";
/// Both are well within the hook's deadlines, so that a slow driver costs its GPUs and not the host.
pub const NVML_SECONDS_WHILE_MOM_WAITS: u64 = 10;
const NVML_SECONDS_IN_A_ROUND: u64 = 90;

/// `None` if the configuration is malformed on a host without GPUs, where we stay out of the way.
pub fn node(nvml_seconds: u64) -> Result<Option<Node>, Objection> {
    denial::step_outside().map_err(Objection::fail)?;
    match Node::for_scheduler() {
        Ok(mut node) => {
            node.config.nvidia.shorten_timeout(nvml_seconds);
            Ok(Some(node))
        }
        Err(error) if discover::may_have_gpus() => Err(Objection::fail(error)),
        Err(_) => Ok(None),
    }
}

/// `listed` has MoM's vnodes, such as those from definition files.
pub fn refresh(
    host: &Host,
    mom: &Process,
    listed: &[String],
    server: Option<Server>,
    orders: &mut Orders,
) -> Result<(), Objection> {
    let Some(node) =
        node(if server.is_some() { NVML_SECONDS_IN_A_ROUND } else { NVML_SECONDS_WHILE_MOM_WAITS })?
    else {
        return Ok(());
    };
    let inventory = node.renew_snapshot();
    if !inventory.is_empty() {
        let nothing = Grant::new(&inventory, []);
        admission::prepare_host(mom, &inventory)?;
        // On cgroup v2, a hook that runs before ours takes a task out from under MoM's denial.
        let top = Hierarchy::find().map_err(Objection::fail)?.top();
        let is_job_tree =
            |tree: &Cgroup| tree.version == Version::V2 && tree.name().starts_with(JOB_TREE_PREFIX);
        for tree in top.children().into_iter().filter(is_job_tree) {
            admission::exclusively(|| denial::impose_overridable(&tree, &nothing))?;
        }
    }
    let found = Found { offers: offers(&host.name, &inventory), listed, problems: inventory.problems() };
    vnodes::publish(host, &node.config.pbs, found, server, orders);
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
