//! Finds the gpufence settings that make a node offer the GPUs and types that the site's Slurm configuration
//! lists today.
//!
//! The site's type names are worth keeping, because limits and billing weights name them, and silently match
//! nothing once a type is gone.

use std::collections::{BTreeMap, BTreeSet};

use gpufence::slurm::gres::{self, Agreement, Gres};
use model::config::NodeConfig;
use model::inventory::{Gpu, Inventory};

use super::conf::Line;
use super::existing::ExistingConfig;
use super::lines::names_gpu_type;

/// The most types that we try to pair up. The limit is low because [`best_pairing`] tries every pairing.
const MAX_TYPES: usize = 8;
/// The most unfinished pairings that [`best_pairing`] keeps, which bounds its memory.
const MAX_PAIRINGS: usize = 1 << 20;
/// AMD's compute partition modes. The first, `spx`, means that the GPU is not partitioned.
const PARTITION_MODES: [&str; 5] = ["spx", "dpx", "tpx", "qpx", "cpx"];

/// Settings to add to gpufence's configuration so that a node matches the site's existing `Gres=`.
#[derive(Default)]
pub struct CompatibilitySettings {
    /// The site's name for each of gpufence's types.
    pub renames: BTreeMap<String, String>,
    /// The PCI addresses of the GPUs to withhold, because the site's gres.conf leaves them out.
    pub withhold: Vec<String>,
}

/// Finds the renames and withheld GPUs that `config` lacks for the node to match the site's `Gres=`.
///
/// `unrenamed` is the node's inventory with gpufence's own type names. Returns the inventory as it will be
/// with the new settings, and those settings. If the counts differ too, the settings keep those of the site's names
/// that clearly mean one of the node's types. If none are needed or found, the settings are empty and the inventory is
/// as `config` makes it.
pub fn match_site_config(
    unrenamed: Inventory,
    config: &NodeConfig,
    existing: &ExistingConfig,
) -> (Inventory, CompatibilitySettings) {
    let differs =
        |inventory: &Inventory| matches!(gres::compare(&existing.gres(), inventory), Agreement::Differs(_));
    let mut current = unrenamed.clone();
    config.apply_to(&mut current);
    if !differs(&current) {
        return (current, CompatibilitySettings::default());
    }
    let with_site_names = |mut inventory: Inventory, mut settings: CompatibilitySettings| {
        settings.renames.retain(|ours, theirs| config.site_type(ours) != theirs);
        for unit in inventory.gpus.iter_mut().flat_map(|gpu| &mut gpu.units) {
            let renamed = settings.renames.get(&unit.type_name).map(String::as_str);
            unit.type_name = renamed.unwrap_or(config.site_type(&unit.type_name)).to_owned();
        }
        (inventory, settings)
    };
    let mut with_withheld = unrenamed.clone();
    let settings = infer_settings(&mut with_withheld, existing);
    let (matched, settings) = with_site_names(with_withheld, settings);
    if !differs(&matched) {
        return (matched, settings);
    }
    let renames = renames_by_name_alone(&unrenamed, config, existing);
    with_site_names(unrenamed, CompatibilitySettings { renames, withhold: Vec::new() })
}

/// Pairs the node's types with the site's by their names, whatever their counts. A pair counts only if each fits the
/// other and nothing else. A type that `config` renames already, or that the site has under our name, stays as it is.
fn renames_by_name_alone(
    unrenamed: &Inventory,
    config: &NodeConfig,
    existing: &ExistingConfig,
) -> BTreeMap<String, String> {
    let configured = existing.gres();
    let mut theirs: BTreeSet<_> = gres::gpus_by_type(&configured).into_keys().flatten().collect();
    let mut ours: Vec<_> = unrenamed.counts().into_keys().collect();
    ours.retain(|name| !theirs.remove(config.site_type(name)) && config.site_type(name) == *name);
    let fits = |name: &str, theirs: &str| {
        let our_type = OurType { name, count: 0, listed_as: BTreeSet::new() };
        name_similarity(&our_type, theirs).is_some() && is_same_model(name, theirs)
    };
    let only_match = |name: &str| {
        let [site_name] = theirs.iter().filter(|theirs| fits(name, theirs)).collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_only_one = ours.iter().filter(|other| fits(other, site_name)).count() == 1;
        is_only_one.then(|| (name.to_owned(), (*site_name).to_owned()))
    };
    ours.iter().filter_map(|name| only_match(name)).collect()
}

/// Whether the site's name for a type names our model or its partitioning, and contradicts neither: `v100` and
/// `tesla_v100` for `v100_32gb`, or `1g.5gb` for `a100_1g.5gb`. A name without a partitioning never fits a partition.
fn is_same_model(ours: &str, theirs: &str) -> bool {
    let theirs = theirs.to_ascii_lowercase();
    let their_words: Vec<_> = theirs.split(['_', '-']).collect();
    let our_words: Vec<_> = ours.split('_').collect();
    let is_size = |word: &&str| word.strip_suffix("gb").is_some_and(|number| number.parse::<u32>().is_ok());
    let has_same_size = their_words
        .iter()
        .copied()
        .filter(is_size)
        .all(|size| our_words.contains(&size) || !our_words.iter().any(is_size));
    let has_model = their_words.contains(&our_words[0]);
    match our_words.iter().find(|word| is_partitioning(word)) {
        Some(partitioning) => their_words.contains(partitioning) && (has_model || their_words.len() == 1),
        None => has_model && has_same_size,
    }
}

/// Whether a word in a type's name is a partition mode of AMD's or a MIG profile.
fn is_partitioning(word: &str) -> bool {
    PARTITION_MODES[1..].contains(&word) || word.contains("g.")
}

/// Works out which GPUs to withhold and which of the site's names to give each type. It marks those GPUs as withheld in
/// `inventory`, but renames nothing there. The renames are empty unless [`best_pairing`] finds one best pairing;
/// otherwise they cover every offered type, even one whose name stays the same.
fn infer_settings(inventory: &mut Inventory, existing: &ExistingConfig) -> CompatibilitySettings {
    let configured = existing.gres();
    let wanted = gres::gpus_by_type(&configured);
    let withhold = withhold_unlisted(
        inventory,
        existing,
        wanted.values().fold(0, |sum, count| count.saturating_add(sum)),
    );
    let theirs: Vec<_> = wanted.into_iter().filter_map(|(name, count)| Some((name?, count))).collect();

    let types_in_gres_conf = |ours: &str| -> BTreeSet<_> {
        let units = inventory.offered().into_iter().filter(|found| found.unit.type_name == ours);
        units
            .filter_map(|found| Some(existing.gres_line_for(found.unit)?.get("Type")?.to_ascii_lowercase()))
            .collect()
    };
    let ours: Vec<_> = inventory
        .counts()
        .into_iter()
        .map(|(name, count)| OurType { name, count, listed_as: types_in_gres_conf(name) })
        .collect();
    let pairs = ours.iter().zip(best_pairing(&ours, &theirs).unwrap_or_default());
    let renames: BTreeMap<_, _> =
        pairs.map(|(ours, index)| (ours.name.to_owned(), theirs[index].0.to_owned())).collect();
    CompatibilitySettings { renames, withhold }
}

/// Returns a warning if slurm.conf lists nodes with GPUs but not the node `name`, so that its types cannot be kept.
pub fn unlisted_node_warning(name: &str, existing: &ExistingConfig) -> Option<String> {
    let has_gpus =
        |line: &&Line| Gres::parse_list(line.get("Gres").unwrap_or_default()).iter().any(Gres::is_gpu);
    let example = existing.records("NodeName").find(has_gpus).filter(|_| existing.node_line.is_none())?;
    Some(format!(
        "{} has no line for {name}, so these lines have gpufence's own names for the types; to keep the site's, name a node like this one with --node, such as one on {}",
        existing.path.display(),
        example.place
    ))
}

/// Returns a warning for each GPU type in the node's `Gres=` that `inventory` does not offer. The warning
/// names the lines of slurm.conf that refer to the type.
pub fn lost_type_warnings(inventory: &Inventory, existing: &ExistingConfig) -> Vec<String> {
    let (configured, offered) = (existing.gres(), inventory.counts());
    let lost = configured.iter().filter(|gres| gres.is_gpu()).filter_map(|gres: &Gres| {
        let name = gres.type_name.as_deref().filter(|name| !offered.contains_key(name))?;
        let mentions = existing.slurm_conf.iter().filter_map(|line| {
            let (key, _) = line.pairs.iter().find(|(_, value)| names_gpu_type(value, name))?;
            Some(format!(", and {key} at {}", line.place))
        });
        Some(format!(
            "{}: no type of this node could be matched to {gres}; unless you rename one under [types] in config.toml, limits on {name} match nothing here{}",
            existing.node_line.as_ref()?.place,
            mentions.collect::<String>()
        ))
    });
    lost.collect()
}

/// Marks the offered GPUs of which gres.conf lists no unit as withheld, and returns their PCI addresses. It does so
/// only if the other offered GPUs have exactly `wanted` units, and at least one, which shows that the site left the
/// rest out on purpose. Otherwise it changes nothing and returns an empty list.
fn withhold_unlisted(inventory: &mut Inventory, existing: &ExistingConfig, wanted: u64) -> Vec<String> {
    let is_listed = |gpu: &Gpu| gpu.units.iter().any(|unit| existing.gres_line_for(unit).is_some());
    let listed = inventory.offered().into_iter().filter(|found| is_listed(found.gpu)).count() as u64;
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

/// One of the node's GPU types, under gpufence's name for it.
struct OurType<'a> {
    name: &'a str,
    /// How many units of the type the node offers.
    count: u64,
    /// The types, in lower case, that the site's gres.conf gives to these units.
    listed_as: BTreeSet<String>,
}

/// An assignment of the site's types to some or all of our types. Pairings are ordered by their score.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pairing {
    /// The sum of the paired names' similarities.
    score: usize,
    /// For each of our types so far, the index of the site's type that it is paired with.
    site_indices: Vec<usize>,
    /// For each of the site's types, how many of its GPUs are not yet paired.
    unpaired_counts: Vec<u64>,
}

impl Pairing {
    /// Returns this pairing with our next type, which has `count` units, paired with the site's type at
    /// `site_index`. Returns `None` if that type has too few GPUs left.
    fn extended(&self, site_index: usize, count: u64, similarity: usize) -> Option<Self> {
        let mut unpaired_counts = self.unpaired_counts.clone();
        unpaired_counts[site_index] = unpaired_counts[site_index].checked_sub(count)?;
        let site_indices = [self.site_indices.as_slice(), &[site_index]].concat();
        Some(Self { score: self.score + similarity, site_indices, unpaired_counts })
    }
}

/// Pairs each of our types with one of the site's, which are given as names and counts. Returns the index of the site's
/// type for each of ours.
///
/// Several of our types may share one of the site's, but the counts must add up exactly, and the most similar names
/// win. Returns `None` if there is no pairing, if the best two tie, or if either side has more than [`MAX_TYPES`]
/// types.
fn best_pairing(our_types: &[OurType], site_types: &[(&str, u64)]) -> Option<Vec<usize>> {
    if our_types.len().max(site_types.len()) > MAX_TYPES {
        return None;
    }
    let unpaired_counts = site_types.iter().map(|&(_, count)| count).collect();
    let mut pairings = vec![Pairing { score: 0, site_indices: Vec::new(), unpaired_counts }];
    for our_type in our_types {
        let similarities: Vec<_> =
            site_types.iter().map(|(name, _)| name_similarity(our_type, name)).collect();
        let extended = pairings.iter().flat_map(|pairing| {
            let candidates = similarities.iter().enumerate();
            candidates
                .filter_map(move |(index, &similarity)| pairing.extended(index, our_type.count, similarity?))
        });
        pairings = extended.take(MAX_PAIRINGS).collect();
    }
    pairings.retain(|pairing| pairing.unpaired_counts.iter().all(|&count| count == 0));
    pairings.sort();
    let best = pairings.pop()?;
    let is_tie = pairings.last().is_some_and(|second| second.score == best.score);
    (!is_tie).then_some(best.site_indices)
}

/// Scores how well the site's type name `theirs` fits one of our types, as the length of the longest
/// substring that the names share. A single shared character scores 0.
///
/// Returns `None` if the name cannot mean this type: it names another partition mode or MIG profile, as after
/// a repartition, or gres.conf gives the units another type.
fn name_similarity(ours: &OurType, theirs: &str) -> Option<usize> {
    let (name, theirs) = (ours.name.to_ascii_lowercase(), theirs.to_ascii_lowercase());
    let is_partitioned_differently = theirs
        .split(['_', '-'])
        .filter(|word| is_partitioning(word))
        .any(|partitioning| !name.contains(partitioning))
        || (theirs.contains(PARTITION_MODES[0]) && name.split('_').any(is_partitioning));
    if is_partitioned_differently || ours.listed_as.iter().any(|listed| *listed != theirs) {
        return None;
    }
    let has_common_substring = |length: &usize| {
        name.as_bytes()
            .windows(*length)
            .any(|part| theirs.as_bytes().windows(*length).any(|other| other == part))
    };
    Some((2..=name.len()).take_while(has_common_substring).last().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pairs two lists of `type:count`, and returns the site's name for each of our types.
    fn paired(ours: &str, theirs: &str) -> Option<String> {
        let (ours, theirs) = (Gres::parse_list(ours), Gres::parse_list(theirs));
        let ours: Vec<_> = ours
            .iter()
            .map(|gres| OurType { name: &gres.name, count: gres.count, listed_as: [].into() })
            .collect();
        let theirs: Vec<_> = theirs.iter().map(|gres| (gres.name.as_str(), gres.count)).collect();
        Some(best_pairing(&ours, &theirs)?.iter().map(|&index| theirs[index].0).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn without_equal_counts_only_a_clear_name_is_kept() {
        for (ours, theirs) in
            [("v100_32gb", "Tesla_V100"), ("a100_1g.5gb", "1g.5gb"), ("mi300x_cpx", "mi300x-cpx")]
        {
            assert!(is_same_model(ours, theirs), "{theirs}");
        }
        for (ours, theirs) in [
            ("h100", "a100"),
            ("a100_80gb", "a100_40gb"),
            ("a100_1g.5gb", "a100"),
            ("h100_1g.10gb", "a100_1g.10gb"),
        ] {
            assert!(!is_same_model(ours, theirs), "{theirs}");
        }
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
