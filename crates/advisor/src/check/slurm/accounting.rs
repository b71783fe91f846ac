//! Checks the GPU types that accounting tracks and that weights name. A limit or billing weight silently
//! matches nothing when it names a type that no node has.

use std::collections::BTreeSet;

use gpufence::slurm::gres::Gres;

use super::Site;
use crate::check::finding::{Finding, Kind, advice, error, replace};
use crate::setup::slurm::conf::Line;
use crate::text::words::{respelling, some_of};

const UNTRACKED: Kind = advice(
    "slurm-tres-untracked",
    "usage of the type is not recorded, no limit can name it, and slurmctld does not start if a weight does",
);
const NO_SUCH_TYPE: Kind = error(
    "slurm-weight-unknown-type",
    "jobs are billed or ranked as if the weight were not there, or slurmctld does not start",
);

/// The key of slurm.conf that lists the TRES (trackable resources) whose usage accounting records.
const TRACKED_KEY: &str = "AccountingStorageTRES";
/// The keys of slurm.conf whose values give weights to TRES, as in `CPU=1,GRES/gpu:a100=2`.
const WEIGHT_KEYS: [&str; 2] = ["TRESBillingWeights", "PriorityWeightTRES"];

/// Checks the weights and the tracked TRES against the GPU types of this node and of all nodes in slurm.conf. A weight
/// for an unknown type is an error, but only advice if `MaxNodeCount` allows dynamic nodes, which may bring the type.
pub fn findings(site: &Site) -> Vec<Finding> {
    let node_lines = site.existing.records("NodeName");
    let configured: Vec<_> =
        node_lines.flat_map(|line| Gres::parse_list(line.get("Gres").unwrap_or_default())).collect();
    let mut types: BTreeSet<_> =
        configured.iter().filter(|gres| gres.is_gpu()).filter_map(|gres| gres.type_name.as_deref()).collect();
    types.extend(site.host.inventory.counts().into_keys());
    let kind = NO_SUCH_TYPE.error_if(site.existing.setting("MaxNodeCount").is_none());
    let lines = site.existing.slurm_conf.iter().flat_map(|line| WEIGHT_KEYS.map(|key| (line, key)));
    lines
        .filter_map(|(line, key)| check_weights(kind, line, key, &types))
        .chain(check_tracked_types(site, &types))
        .collect()
}

/// Returns the TRES that a weight applies to: `GRES/gpu:a100` for `GRES/gpu:a100=2`.
fn tres_name(entry: &str) -> &str {
    entry.split_once('=').map_or(entry, |(tres, _)| tres).trim()
}

/// Returns the GPU type that a weight applies to, if any: `a100` for `GRES/gpu:a100=2`.
fn gpu_type(entry: &str) -> Option<&str> {
    let (tres, type_name) = tres_name(entry).split_once(':')?;
    tres.eq_ignore_ascii_case("gres/gpu").then_some(type_name)
}

/// Reports it if `AccountingStorageTRES` lacks `gres/gpu` or one of the GPU `types`, but only at a site that uses
/// slurmdbd. The finding is advice, or an error if a weight names a missing entry, because slurmctld then does not
/// start.
fn check_tracked_types(site: &Site, types: &BTreeSet<&str>) -> Option<Finding> {
    let list = site.existing.setting(TRACKED_KEY).unwrap_or_default();
    let tracked: BTreeSet<_> = list.split(',').map(|entry| entry.trim().to_ascii_lowercase()).collect();
    let wanted =
        ["gres/gpu".to_owned()].into_iter().chain(types.iter().map(|name| format!("gres/gpu:{name}")));
    let missing: Vec<_> = wanted.filter(|tres| !tracked.contains(&tres.to_ascii_lowercase())).collect();
    (site.existing.has_database() && !missing.is_empty()).then(|| {
        let new_value = format!("{list},{}", missing.join(","));
        let weights =
            site.existing.slurm_conf.iter().flat_map(|line| WEIGHT_KEYS.map(|key| line.get(key))).flatten();
        let mut weighted = weights.flat_map(|list| list.split(',')).map(tres_name);
        let is_weighted = weighted.any(|tres| missing.iter().any(|own| own.eq_ignore_ascii_case(tres)));
        UNTRACKED.error_if(is_weighted).in_file(
            format!("{TRACKED_KEY} lacks {}", some_of(&missing)),
            site.set_step(TRACKED_KEY, new_value.trim_start_matches(',')),
        )
    })
}

/// Reports the first weight in the setting `key` of `line` that names a GPU type not in `types`.
///
/// The fix corrects the spelling if a similar type has no weight yet, and otherwise removes the weight.
fn check_weights(kind: Kind, line: &Line, key: &str, types: &BTreeSet<&str>) -> Option<Finding> {
    let entries: Vec<_> = line.get(key)?.split(',').collect();
    let is_known = |name: &str| types.iter().any(|known| known.eq_ignore_ascii_case(name));
    let unknown = entries.iter().filter_map(|entry| gpu_type(entry)).find(|name| !is_known(name))?;
    let is_unweighted = |name: &&str| {
        !entries.iter().any(|entry| gpu_type(entry).is_some_and(|own| own.eq_ignore_ascii_case(name)))
    };
    let intended = respelling(unknown, types.iter().copied().filter(is_unweighted));
    let correct = |&entry: &&str| match gpu_type(entry) {
        Some(name) if name == unknown => {
            intended.map(|intended| entry.replacen(&format!(":{name}"), &format!(":{intended}"), 1))
        }
        _ => Some(entry.to_owned()),
    };
    let new_value = entries.iter().filter_map(correct).collect::<Vec<_>>().join(",");
    let fix = replace(
        &line.place,
        if new_value.is_empty() { line.without(key) } else { Some(line.with(key, &new_value)) },
    );
    Some(kind.in_file(format!("{key} names the type {unknown}, which no node has"), fix))
}
