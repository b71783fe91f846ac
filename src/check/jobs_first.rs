//! The steps that must come before a change that would cost running jobs.

use std::collections::BTreeSet;

use super::finding::{Step, other};
use crate::ledger::{self, Entry};
use crate::text::words::all_of;

/// Names the running jobs with GPUs that `is_wanted` picks, such as `slurm:12 and slurm:14`, if there are any.
pub fn names(is_wanted: impl Fn(&Entry) -> bool) -> Option<String> {
    let running = ledger::entries()
        .flatten()
        .filter(|entry| entry.holds_units() && is_wanted(entry) && entry.is_live());
    let names: BTreeSet<_> = running.map(|entry| entry.job.to_string()).collect();
    (!names.is_empty()).then(|| all_of(names))
}

/// Says how to empty `nodes` before their `Gres=` changes, since Slurm kills their GPU jobs for that.
pub(super) fn empty_slurm_nodes(nodes: &str) -> Step {
    let running =
        names(|_| true).map(|jobs| format!(" Here that means waiting for {jobs}.")).unwrap_or_default();
    other(format!(
        "Slurm kills a node's GPU jobs when its Gres= changes. So first run `scontrol update nodename={nodes} state=drain reason=Gres`, and wait until `squeue -w {nodes}` lists no GPU job.{running}"
    ))
}
