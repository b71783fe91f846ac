//! Reads and writes lists of Slurm's generic resources (GRES), such as `gpu:a100:2,shard:8`, and compares
//! them with the node's hardware.

use std::collections::BTreeMap;
use std::fmt;

use model::inventory::Inventory;

/// The GRES that give jobs a share of a GPU. slurmd stops if one of them is configured and finds no GPU.
pub const SHARED: [&str; 2] = ["shard", "mps"];

/// A count of one GRES, such as `gpu:a100:2`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gres {
    pub name: String,
    pub type_name: Option<String>,
    pub count: u64,
    /// The value of `File=` in gres.conf.
    pub files: Option<String>,
    /// The value of `Links=` in gres.conf.
    pub links: Option<String>,
    /// Whether gres.conf has `Flags=explicit`, so that a job must ask for it even with `--exclusive`.
    pub is_explicit: bool,
}

/// How the GPUs in Slurm's configuration compare with the units that the node offers.
#[derive(Debug, PartialEq)]
pub enum Agreement {
    /// The types and their counts match.
    Exact,
    /// The total matches, but no types are configured, so a request for a type cannot be served.
    Untyped,
    NoGpusConfigured,
    /// The types or counts differ. The text lists the GPUs that slurm.conf has.
    Differs(String),
}

impl Gres {
    /// Parses a list such as `gpu:a100:no_consume:2,shard:1K`. Details that `scontrol` adds, as in
    /// `gpu:(null):4(IDX:0,2-4)`, are accepted and dropped. An entry without a name is skipped, and nothing is an
    /// error.
    pub fn parse_list(text: &str) -> Vec<Self> {
        Self::with_details(text).map(|(gres, _)| gres).collect()
    }

    /// Parses a list as [`Self::parse_list`] does, and pairs each GRES with the text in the brackets at its
    /// end, such as `IDX:0,2-4`. That text is empty if there are no brackets.
    pub fn with_details(text: &str) -> impl Iterator<Item = (Self, &str)> {
        let mut is_in_brackets = false;
        let entries = text.split(move |c| {
            is_in_brackets = c == '(' || (is_in_brackets && c != ')');
            c == ',' && !is_in_brackets
        });
        entries.filter_map(|entry| {
            let (plain, details) =
                entry.strip_suffix(')').and_then(|entry| entry.rsplit_once('(')).unwrap_or((entry, ""));
            Some((Self::parse(plain)?, details))
        })
    }

    /// Parses one entry of the form `name[:type][:count]`, ignoring `no_consume` and `(null)`. If the last word is no
    /// count, the count is 1. Returns `None` only if there is no name.
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.trim().split(':').filter(|word| !["", "no_consume", "(null)"].contains(word));
        let name = words.next()?.to_owned();
        let mut words: Vec<_> = words.collect();
        let count = words.last().and_then(|last| parse_count(last)).inspect(|_| _ = words.pop());
        let type_name = words.first().map(|&word| word.to_owned());
        Some(Self { name, type_name, count: count.unwrap_or(1), ..Self::default() })
    }

    /// Whether this is the `gpu` GRES, with a count above zero.
    pub fn is_gpu(&self) -> bool {
        self.name == "gpu" && self.count > 0
    }

    /// Whether this is `shard` or `mps`, with a count above zero.
    pub fn is_shared(&self) -> bool {
        SHARED.contains(&self.name.as_str()) && self.count > 0
    }
}

/// Parses a count, which may end in `K`, `M`, `G`, `T` or `P` for a power of 1024. Returns `None` if it is malformed or
/// overflows.
fn parse_count(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|unit| text[digits.len()..].eq_ignore_ascii_case(unit))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

impl fmt::Display for Gres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.type_name {
            Some(type_name) => write!(f, "{}:{type_name}:{}", self.name, self.count),
            None => write!(f, "{}:{}", self.name, self.count),
        }
    }
}

/// Returns the value of `Gres=` that describes the node's offered units, such as `gpu:a100_1g.10gb:7,gpu:h100:2`. It is
/// empty if none is offered.
pub fn value(inventory: &Inventory) -> String {
    format_gpu_counts(inventory.counts().into_iter().map(|(name, count)| (Some(name), count)))
}

/// Formats pairs of a GPU type and a count as a GRES list.
fn format_gpu_counts<'a>(counts: impl IntoIterator<Item = (Option<&'a str>, u64)>) -> String {
    let parts = counts.into_iter().map(|(name, count)| {
        Gres { name: "gpu".to_owned(), type_name: name.map(str::to_owned), count, ..Gres::default() }
            .to_string()
    });
    parts.collect::<Vec<_>>().join(",")
}

/// Adds up the configured GPUs of each type. GPUs without a type are counted under `None`.
pub fn gpus_by_type(configured: &[Gres]) -> BTreeMap<Option<&str>, u64> {
    let mut counts = BTreeMap::new();
    for gres in configured.iter().filter(|gres| gres.is_gpu()) {
        let count: &mut u64 = counts.entry(gres.type_name.as_deref()).or_default();
        *count = count.saturating_add(gres.count);
    }
    counts
}

/// Compares the configured GPUs with the units that the node offers. Configuring too few counts as a
/// difference as well: `gpu:8` must not pass on a node whose 8 GPUs are divided into 32 partitions.
pub fn compare(configured: &[Gres], inventory: &Inventory) -> Agreement {
    let listed = gpus_by_type(configured);
    let found: BTreeMap<_, _> =
        inventory.counts().into_iter().map(|(name, count)| (Some(name), count)).collect();
    if listed.is_empty() {
        Agreement::NoGpusConfigured
    } else if listed == found {
        Agreement::Exact
    } else if listed == BTreeMap::from([(None, found.values().sum())]) {
        Agreement::Untyped
    } else {
        Agreement::Differs(format_gpu_counts(listed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    #[test]
    fn every_spelling_of_a_count_is_read() {
        let text = "gpu,gpu:4,gpu:k80,gpu:1g.5gb:no_consume:2,bandwidth:lustre:4K,gpu:(null):4(IDX:0,2-4),gpu:t4:1(S:0)";
        let read: Vec<_> = Gres::parse_list(text).iter().map(Gres::to_string).collect();
        assert_eq!(read.join(" "), "gpu:1 gpu:4 gpu:k80:1 gpu:1g.5gb:2 bandwidth:lustre:4096 gpu:4 gpu:t4:1");
        assert_eq!(Gres::parse_list("(null)"), []);
    }

    #[test]
    fn only_the_whole_truth_agrees() {
        let compare_with = |text| compare(&Gres::parse_list(text), &mixed_node());
        assert_eq!(compare_with("gpu:mi300x_dpx:2,gpu:h100:2,gpu:a100_1g.10gb:2,nic:1"), Agreement::Exact);
        assert_eq!(compare_with("gpu:6"), Agreement::Untyped);
        assert_eq!(compare_with("gpu:0"), Agreement::NoGpusConfigured);
        assert_eq!(compare_with("gpu:4"), Agreement::Differs("gpu:4".into()));
        let part = "gpu:a100_1g.10gb:2,gpu:h100:2";
        assert_eq!(compare_with(part), Agreement::Differs(part.into()));
    }
}
