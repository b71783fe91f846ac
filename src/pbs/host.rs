//! The regular look at the host, which prepares it for jobs and tells the server what it offers.

use std::collections::BTreeMap;

use engine::{Blame, Refusal};
use kernel::fence::{Cgroup, Hierarchy, Version, denial};
use kernel::process::Process;
use model::inventory::Inventory;

use super::orders::Orders;
use super::vnodes::{self, Found, Offer, Server};
use super::{Host, SCHEDULER, earlier, offline, request};

/// The start of the name of the top-level cgroup in which PBS's own hooks keep jobs.
pub const JOB_TREE_PREFIX: &str = "pbs_jobs";

/// What only the periodic event has.
pub struct Round<'a> {
    pub server: Server<'a>,
    /// The `exec_vnode` of each job on this host, by id, if this is the first round of this MoM.
    pub earlier_jobs: Option<BTreeMap<String, String>>,
}

/// Discovers the node, saves its snapshot and damage, prepares it for jobs if it has GPUs, and adds the orders that
/// bring the server's vnodes in step. `listed` has MoM's vnodes. Only a `round` asks the server, and may end an outage.
/// A busy lock is only logged. While the configuration is unknown, it succeeds without setting any resource.
pub fn refresh(
    host: &Host,
    mom: &Process,
    listed: &[String],
    round: Option<Round>,
    orders: &mut Orders,
) -> Result<(), Refusal> {
    denial::step_outside().map_err(Refusal::blaming_node)?;
    let config = &host.machine.config;
    let inventory = host.machine.node().renew_snapshot_and_record_damage();
    if !inventory.is_empty() {
        match prepare(host, mom, listed, round.as_ref(), &inventory) {
            // The next round tries again.
            Err(busy) if busy.blame == Blame::NotYetKnown => log::warn!("{busy}"),
            prepared => prepared?,
        }
    }
    let server = round.map(|round| round.server);
    if let Some(server) = server {
        offline::put_back(host, listed, server, orders);
    }
    if config.node.is_unknown() {
        // Not even the names of the site's resources are known, so the vnodes are left as they are.
        inventory.problems().iter().for_each(|problem| log::error!("{problem}"));
        return Ok(());
    }
    let found = Found { offers: offers(host, &inventory), listed, problems: inventory.problems() };
    vnodes::publish(host, &config.pbs, found, server, orders);
    Ok(())
}

/// Puts MoM into the denial, proves that a job could be fenced, and closes the GPUs in PBS's job trees on cgroup v2. A
/// round first records the jobs from before the installation, if it lists them, and also moves MoM's earlier tasks into
/// the denial once no such job is live.
fn prepare(
    host: &Host,
    mom: &Process,
    listed: &[String],
    round: Option<&Round>,
    inventory: &Inventory,
) -> Result<(), Refusal> {
    let engine = &host.machine.engine;
    if let Some(jobs) = round.and_then(|round| round.earlier_jobs.as_ref()) {
        earlier::record(host, mom, jobs, listed, inventory)?;
    }
    engine.prepare_host(mom, inventory)?;
    // Only a round has searched for earlier jobs, whose tasks must be left alone.
    if round.is_some() {
        engine.deny_earlier_tasks(mom)?;
    }
    // On cgroup v2, a hook that runs before ours moves a task out of MoM's denial and into one of these trees.
    let is_job_tree = |tree: &Cgroup| tree.version == Version::V2 && tree.name().starts_with(JOB_TREE_PREFIX);
    let mut trees = Hierarchy::find()?.top().children().into_iter().filter(is_job_tree);
    trees.try_for_each(|tree| engine.deny_tree(&tree, inventory))
}

/// Returns what each unit's vnode offers. A GPU whose units cannot be listed has an offer under its own name, with
/// no type.
fn offers(host: &Host, inventory: &Inventory) -> BTreeMap<String, Offer> {
    let offers = host.machine.engine.offers(SCHEDULER);
    let mut by_vnode = BTreeMap::new();
    for gpu in &inventory.gpus {
        if let Some(obstacle) = offers.obstacle_to_gpu(gpu).filter(|_| gpu.units.is_empty()) {
            let offer = Offer { type_name: None, obstacle: Some(obstacle) };
            by_vnode.insert(request::vnode_of(&host.name, &gpu.name), offer);
        }
        for found in gpu.unit_refs() {
            let offer =
                Offer { type_name: Some(found.unit.type_name.clone()), obstacle: offers.obstacle_to(found) };
            by_vnode.insert(request::vnode_of(&host.name, &found.unit.name), offer);
        }
    }
    by_vnode
}
