//! Tells the administrator which running jobs to wait for, before a change that would kill them.

use std::collections::BTreeSet;

use engine::Engine;
use engine::ledger::Entry;

use super::finding::{Step, manual};
use crate::text::words::all_of;

/// Lists the running jobs in the ledger that hold GPUs and that `is_wanted` accepts, as in `slurm:12 and slurm:14`. A
/// damaged entry may be any job's, so it is always listed, as `the job of PATH`. Returns `None` if the list is empty.
pub fn names(engine: &Engine, is_wanted: impl Fn(&Entry) -> bool) -> Option<String> {
    let entries = engine.ledger().entries();
    let running = entries
        .readable
        .iter()
        .filter(|entry| entry.holds_units() && is_wanted(entry) && engine.is_live(entry));
    let unknown = entries.damaged.iter().map(|damage| format!("the job of {}", damage.path.display()));
    let names: BTreeSet<_> = running.map(|entry| entry.job.to_string()).chain(unknown).collect();
    (!names.is_empty()).then(|| all_of(names))
}

/// Makes the step that says to drain `nodes` and wait for their GPU jobs, and names those that run on this host. It
/// must come before a change of `Gres=`, because Slurm kills a node's GPU jobs when that changes.
pub(super) fn drain_slurm_nodes_step(engine: &Engine, nodes: &str) -> Step {
    let running = names(engine, |_| true)
        .map(|jobs| format!(" On this node, that means waiting for {jobs}."))
        .unwrap_or_default();
    manual(format!(
        "Slurm kills a node's GPU jobs when its Gres= changes. So first run `scontrol update nodename={nodes} state=drain reason=Gres`, and wait until `squeue -w {nodes}` lists no GPU job.{running}"
    ))
}
