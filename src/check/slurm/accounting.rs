//! Limits and billing weights, which silently match nothing when they name a type that no node has.

use std::collections::BTreeSet;

use super::Site;
use crate::check::finding::{Finding, Kind, advice, error, replace};
use crate::slurm::gres::Gres;
use crate::slurm::site::conf::Line;
use crate::slurm::site::lines::has_word;
use crate::text::words::{respelling, some_of};

const UNTRACKED: Kind = advice(
    "slurm-tres-untracked",
    "usage of the type is not recorded, no limit can name it, and slurmctld does not start if a weight does",
);
const NO_SUCH_TYPE: Kind = error(
    "slurm-weight-unknown-type",
    "jobs are billed or ranked as if the weight were not there, or slurmctld does not start",
);

const TRACKED: &str = "AccountingStorageTRES";
const WEIGHTS: [&str; 2] = ["TRESBillingWeights", "PriorityWeightTRES"];

pub fn findings(site: &Site) -> Vec<Finding> {
    let of_nodes = site.existing.slurm_conf.iter().filter(|line| line.starts_with("NodeName"));
    let configured: Vec<_> =
        of_nodes.flat_map(|line| Gres::parse_list(line.get("Gres").unwrap_or_default())).collect();
    let mut types: BTreeSet<_> =
        configured.iter().filter(|gres| gres.is_gpu()).filter_map(|gres| gres.type_name.as_deref()).collect();
    types.extend(site.subject.inventory.counts().into_keys());
    // Dynamic nodes can bring types that the file does not have.
    let kind = NO_SUCH_TYPE.error_if(site.existing.setting("MaxNodeCount").is_none());
    let lines = site.existing.slurm_conf.iter().flat_map(|line| WEIGHTS.map(|key| (line, key)));
    lines.filter_map(|(line, key)| weights(kind, line, key, &types)).chain(untracked(site, &types)).collect()
}

/// `GRES/gpu:a100` of `GRES/gpu:a100=2`.
fn tres_of(entry: &str) -> &str {
    entry.split_once('=').map_or(entry, |(tres, _)| tres).trim()
}

/// `a100` of `GRES/gpu:a100=2`.
fn type_of(entry: &str) -> Option<&str> {
    let (tres, type_name) = tres_of(entry).split_once(':')?;
    tres.eq_ignore_ascii_case("gres/gpu").then_some(type_name)
}

fn untracked(site: &Site, types: &BTreeSet<&str>) -> Option<Finding> {
    let list = site.existing.setting(TRACKED).unwrap_or_default();
    let tracked: BTreeSet<_> = list.split(',').map(|entry| entry.trim().to_ascii_lowercase()).collect();
    let wanted =
        ["gres/gpu".to_owned()].into_iter().chain(types.iter().map(|name| format!("gres/gpu:{name}")));
    let missing: Vec<_> = wanted.filter(|tres| !tracked.contains(&tres.to_ascii_lowercase())).collect();
    let has_database = has_word(site.existing.setting("AccountingStorageType"), "slurmdbd");
    (has_database && !missing.is_empty()).then(|| {
        let right = format!("{list},{}", missing.join(","));
        let weights =
            site.existing.slurm_conf.iter().flat_map(|line| WEIGHTS.map(|key| line.get(key))).flatten();
        let mut weighted = weights.flat_map(|list| list.split(',')).map(tres_of);
        let is_weighted = weighted.any(|tres| missing.iter().any(|own| own.eq_ignore_ascii_case(tres)));
        UNTRACKED.error_if(is_weighted).in_file(
            format!("{TRACKED} lacks {}", some_of(&missing)),
            site.set(TRACKED, right.trim_start_matches(',')),
        )
    })
}

fn weights(kind: Kind, line: &Line, key: &str, types: &BTreeSet<&str>) -> Option<Finding> {
    let entries: Vec<_> = line.get(key)?.split(',').collect();
    let is_known = |name: &str| types.iter().any(|known| known.eq_ignore_ascii_case(name));
    let unknown = entries.iter().filter_map(|entry| type_of(entry)).find(|name| !is_known(name))?;
    let is_unweighted = |name: &&str| {
        !entries.iter().any(|entry| type_of(entry).is_some_and(|own| own.eq_ignore_ascii_case(name)))
    };
    let meant = respelling(unknown, types.iter().copied().filter(is_unweighted));
    let correct = |&entry: &&str| match type_of(entry) {
        Some(name) if name == unknown => {
            meant.map(|meant| entry.replacen(&format!(":{name}"), &format!(":{meant}"), 1))
        }
        _ => Some(entry.to_owned()),
    };
    let right = entries.iter().filter_map(correct).collect::<Vec<_>>().join(",");
    let mut corrected = line.with(key, &right);
    corrected.pairs.retain(|(own, _)| !(right.is_empty() && own.eq_ignore_ascii_case(key)));
    let cure = replace(&line.place, (!corrected.pairs.is_empty()).then_some(&corrected));
    Some(kind.in_file(format!("{key} names the type {unknown}, which no node has"), cure))
}
