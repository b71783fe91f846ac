//! The settings that make a node offer what the site's configuration calls for today.
//!
//! Limits and billing weights name types, and silently match nothing once a type is gone.

use std::collections::{BTreeMap, BTreeSet};

use super::existing::Existing;
use crate::config::Config;
use crate::inventory::{Gpu, Inventory};
use crate::slurm::gres::{self, Agreement, Gres};

/// The search below tries every pairing.
const MAX_TYPES: usize = 8;
const PARTITION_MODES: [&str; 5] = ["spx", "dpx", "tpx", "qpx", "cpx"];

#[derive(Default)]
pub struct Kept {
    /// From gpufence's type to the site's.
    pub renames: BTreeMap<String, String>,
    /// The addresses of the GPUs that gres.conf leaves out.
    pub withhold: Vec<String>,
}

/// The node as it will be, and what `config` lacks for that. `unrenamed` has gpufence's own types.
pub fn keep(mut unrenamed: Inventory, config: &Config, existing: &Existing) -> (Inventory, Kept) {
    let differs =
        |inventory: &Inventory| matches!(gres::compare(&existing.gres(), inventory), Agreement::Differs(_));
    let mut as_it_is = unrenamed.clone();
    config.apply_to(&mut as_it_is);
    if differs(&as_it_is) {
        let mut kept = find(&mut unrenamed, existing);
        kept.renames.retain(|ours, theirs| config.site_type(ours) != theirs);
        for unit in unrenamed.gpus.iter_mut().flat_map(|gpu| &mut gpu.units) {
            let renamed = kept.renames.get(&unit.type_name).map(String::as_str);
            unit.type_name = renamed.unwrap_or(config.site_type(&unit.type_name)).to_owned();
        }
        if !differs(&unrenamed) {
            return (unrenamed, kept);
        }
    }
    (as_it_is, Kept::default())
}

/// Where two answers are equally good, it gives none.
fn find(inventory: &mut Inventory, existing: &Existing) -> Kept {
    let configured = existing.gres();
    let wanted = gres::gpus_by_type(&configured);
    let withhold = withhold_unlisted(
        inventory,
        existing,
        wanted.values().fold(0, |sum, count| count.saturating_add(sum)),
    );
    let theirs: Vec<_> = wanted.into_iter().filter_map(|(name, count)| Some((name?, count))).collect();

    let in_gres_conf = |ours: &str| -> BTreeSet<_> {
        let of_type = inventory.offered().into_iter().filter(|held| held.unit.type_name == ours);
        of_type
            .filter_map(|held| Some(existing.line_for(held.unit)?.get("Type")?.to_ascii_lowercase()))
            .collect()
    };
    let ours: Vec<_> = inventory
        .counts()
        .into_iter()
        .map(|(name, count)| Ours { name, count, listed_as: in_gres_conf(name) })
        .collect();
    let pairs = ours.iter().zip(best_pairing(&ours, &theirs).unwrap_or_default());
    let renames: BTreeMap<_, _> =
        pairs.map(|(ours, index)| (ours.name.to_owned(), theirs[index].0.to_owned())).collect();
    Kept { renames, withhold }
}

/// A message for each type of slurm.conf that the node would no longer offer.
pub fn losses(inventory: &Inventory, existing: &Existing) -> Vec<String> {
    let (configured, offered) = (existing.gres(), inventory.counts());
    let lost = configured.iter().filter(|gres| gres.is_gpu()).filter_map(|gres: &Gres| {
        let name = gres.type_name.as_deref().filter(|name| !offered.contains_key(name))?;
        let tres = format!("gres/gpu:{name}");
        let names_it = |value: &str| value.split([',', '=']).any(|word| word.eq_ignore_ascii_case(&tres));
        let mentions = existing.slurm_conf.iter().filter_map(|line| {
            let (key, _) = line.pairs.iter().find(|(_, value)| names_it(value))?;
            Some(format!(", and {key} at {}", line.place))
        });
        Some(format!(
            "{}: no type of this node could be matched to {gres}; unless you rename one in [types], limits on {name} match nothing here{}",
            existing.node.as_ref()?.place,
            mentions.collect::<String>()
        ))
    });
    lost.collect()
}

fn withhold_unlisted(inventory: &mut Inventory, existing: &Existing, wanted: u64) -> Vec<String> {
    let is_listed = |gpu: &Gpu| gpu.units.iter().any(|unit| existing.line_for(unit).is_some());
    let listed = inventory.offered().into_iter().filter(|held| is_listed(held.gpu)).count() as u64;
    if listed == 0 || listed != wanted {
        return Vec::new();
    }
    let unlisted = inventory.gpus.iter_mut().filter(|gpu| gpu.is_offered() && !is_listed(gpu));
    unlisted
        .map(|gpu| {
            gpu.withheld = true;
            gpu.pci.to_string()
        })
        .collect()
}

struct Ours<'a> {
    name: &'a str,
    count: u64,
    /// The types that gres.conf gives its units.
    listed_as: BTreeSet<String>,
}

/// For each of our types, the index of the site's. The counts must add up exactly.
fn best_pairing(ours: &[Ours], theirs: &[(&str, u64)]) -> Option<Vec<usize>> {
    if ours.len().max(theirs.len()) > MAX_TYPES {
        return None;
    }
    let scores: Vec<Vec<_>> =
        ours.iter().map(|ours| theirs.iter().map(|(name, _)| likeness(ours, name)).collect()).collect();
    let mut partial = vec![(0, Vec::new(), theirs.iter().map(|&(_, count)| count).collect::<Vec<_>>())];
    for (ours, scores) in ours.iter().zip(&scores) {
        let extended = partial.iter().flat_map(|(total, chosen, left): &(usize, Vec<usize>, Vec<u64>)| {
            scores.iter().enumerate().filter_map(move |(index, score)| {
                let mut left = left.clone();
                left[index] = left[index].checked_sub(ours.count)?;
                Some((total + (*score)?, [chosen.as_slice(), &[index]].concat(), left))
            })
        });
        partial = extended.take(1 << 20).collect();
    }
    partial.retain(|(_, _, left)| left.iter().all(|&count| count == 0));
    partial.sort();
    let (best, chosen, _) = partial.pop()?;
    partial.last().is_none_or(|(second, ..)| *second < best).then_some(chosen)
}

/// `None` if the site's name cannot be meant for the type, as after a repartition.
fn likeness(ours: &Ours, theirs: &str) -> Option<usize> {
    let (name, theirs) = (ours.name.to_ascii_lowercase(), theirs.to_ascii_lowercase());
    let is_cut = |word: &&str| PARTITION_MODES[1..].contains(word) || word.contains("g.");
    let is_other_cut = theirs.split(['_', '-']).filter(is_cut).any(|cut| !name.contains(cut))
        || (theirs.contains(PARTITION_MODES[0]) && name.split('_').any(|word| is_cut(&word)));
    if is_other_cut || ours.listed_as.iter().any(|listed| *listed != theirs) {
        return None;
    }
    let is_shared = |length: &usize| {
        name.as_bytes()
            .windows(*length)
            .any(|part| theirs.as_bytes().windows(*length).any(|other| other == part))
    };
    Some((2..=name.len()).take_while(is_shared).last().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(ours: &str, theirs: &str) -> Option<String> {
        let (ours, theirs) = (Gres::parse_list(ours), Gres::parse_list(theirs));
        let ours: Vec<_> = ours
            .iter()
            .map(|gres| Ours { name: &gres.name, count: gres.count, listed_as: [].into() })
            .collect();
        let theirs: Vec<_> = theirs.iter().map(|gres| (gres.name.as_str(), gres.count)).collect();
        Some(best_pairing(&ours, &theirs)?.iter().map(|&index| theirs[index].0).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn types_are_paired_by_count_and_then_by_name() {
        for (ours, theirs, expected) in [
            ("h100:8", "hopper:8", Some("hopper")),
            ("t4:1,h100:2", "big:2,small:1", Some("small big")),
            ("a100_40gb:2,h100:2", "nvidia_h100_80gb_hbm3:2,A100:2", Some("A100 nvidia_h100_80gb_hbm3")),
            ("a100_1g.5gb:2,a100_2g.10gb:2", "2g.10gb:2,1g.5gb:2", Some("1g.5gb 2g.10gb")),
            ("a100_40gb:1,a100_80gb:3", "a100:4", Some("a100 a100")),
            ("t4:2,h100:2", "big:2,small:2", None),
            ("mi355x_qpx:32", "mi355x:8", None),
            ("a100_2g.10gb:2", "a100_3g.20gb:2", None),
        ] {
            assert_eq!(paired(ours, theirs).as_deref(), expected, "{theirs}");
        }
    }
}
