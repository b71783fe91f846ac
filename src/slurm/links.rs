//! Builds the table of links between a node's units, by which Slurm's controller chooses a job's units.
//!
//! The controller reads the table in two ways (`gres_select_filter.c`, from 22.05 to 26.05):
//!
//! - For `--gpus=N` it finds the best linked pair of free units on the job's sockets, reading only the entries from an
//!   earlier unit to a later one. The pair's earlier unit, which we call the anchor, goes to the job. So do the N - 1
//!   units with the highest entries in the anchor's row, and among equals the last ones.
//! - For the other requests it takes a socket's first free unit, and goes on by the rows of those it has taken.
//!   22.05 takes the best linked next, but 24.05 and later take the *least* linked. Among equals they go in order.
//!
//! A symmetric table that favours a GPU's own partitions would therefore scatter a `--gres=gpu:N` job over the GPUs.
//! Nor would it help `--gpus=N`, whose anchor would be in the first GPU, where jobs of one unit gather. So in our table
//! the entries for *later* units do not tell a unit's own GPU from its neighbours, and only rank the anchors. The
//! entries for *earlier* units, which the other requests find taken already, favour the unit's own GPU.

use std::collections::BTreeSet;

use model::inventory::{UnitKind, UnitRef};

use super::affinity::Socket;
use super::gres::Gres;
use super::hostlist::HostList;
use super::numbering::Numbering;

/// The largest entry that Slurm accepts, which it calls `GRES_MAX_LINK`. It drops a row that has a larger one.
const MAX_ENTRY: usize = 1023;

/// The links from each unit to each unit, both in the order of Slurm's numbers. A unit's entry for itself is not used.
#[derive(Debug, PartialEq)]
pub struct Links(Vec<Vec<usize>>);

impl Links {
    /// Returns the table for `count` units in which `entry` gives the links from one index to another.
    fn from_fn(count: usize, entry: impl Fn(usize, usize) -> usize) -> Self {
        Self((0..count).map(|from| (0..count).map(|to| entry(from, to)).collect()).collect())
    }

    /// Returns the numbers of direct links that discovery found between `units`.
    pub fn discovered(units: &[UnitRef]) -> Self {
        Self::from_fn(units.len(), |from, to| link_count(&units[from], &units[to]))
    }

    /// Returns the site's own links from gres.conf, moved from `stock_numbering` to the order of `units`, or `None` if
    /// it gives none for any of `units`. A pair for which it has no count gets the discovered one.
    pub(super) fn configured(
        units: &[UnitRef],
        configured: &[Gres],
        stock_numbering: &Numbering,
    ) -> Option<Self> {
        let rows: Vec<_> = units.iter().map(|unit| configured_row(unit, configured)).collect();
        let configured_count = |from: usize, to: usize| {
            let column = stock_numbering.index_of(units[to].unit)?;
            *rows[from].as_ref()?.get(column)?
        };
        let entry =
            |from, to| configured_count(from, to).unwrap_or_else(|| link_count(&units[from], &units[to]));
        rows.iter().any(Option::is_some).then(|| Self::from_fn(units.len(), entry))
    }

    /// Returns a table that steers `--gpus=N` to the partitions of one GPU, then to the GPUs that have the most direct
    /// links to it, and among those to its socket. `sockets` has the socket of each of `units`. It returns the
    /// discovered links if no two units are partitions of one GPU, or if an entry would be too large for Slurm.
    pub fn steering(units: &[UnitRef], sockets: &[Option<&Socket>]) -> Self {
        let count = units.len();
        let discovered = Self::discovered(units);
        let share_gpu = |from: usize, to: usize| are_partitions_of_one_gpu(&units[from], &units[to]);
        let later_siblings: Vec<_> =
            (0..count).map(|from| (from + 1..count).filter(|&to| share_gpu(from, to)).count()).collect();
        let counts_to_other_gpus = |from: usize| {
            let row = &discovered.0[from];
            (0..count).filter(move |&to| to != from && !share_gpu(from, to)).map(|to| row[to])
        };
        let link_counts: BTreeSet<_> = (0..count).flat_map(counts_to_other_gpus).collect();

        // The entries fall into bands, two for each number of links: the higher one is for units of one socket. A band
        // has room for the rank of each anchor, and for one value below and one above those.
        let band_width = count + 2;
        let above_all_bands = 2 * link_counts.len().max(1) * band_width;
        if later_siblings.iter().all(|&siblings| siblings == 0) || above_all_bands > MAX_ENTRY {
            return discovered;
        }
        let most_links: Vec<_> =
            (0..count).map(|from| counts_to_other_gpus(from).max().unwrap_or(0)).collect();
        let anchor_ranks = anchor_ranks(&later_siblings);
        Self::from_fn(count, |from, to| {
            if to < from && share_gpu(from, to) {
                return above_all_bands;
            }
            let links = if share_gpu(from, to) { most_links[from] } else { discovered.0[from][to] };
            let band = 2 * link_counts.range(..links).count() + usize::from(sockets[from] == sockets[to]);
            let place_in_band = if to > from {
                anchor_ranks[from]
            } else if later_siblings[from] > 0 {
                // The rest of the anchor's own GPU must come before an earlier GPU.
                0
            } else {
                // An earlier GPU is more often whole than a later one, whose own anchors have been taken.
                band_width - 1
            };
            band * band_width + place_in_band
        })
    }

    /// Returns the value of `Links=` for each unit, with -1 for the unit itself. Each is `None` if all links are equal,
    /// since they would then tell Slurm nothing, and it copies the whole table to every step.
    pub fn values(&self) -> Vec<Option<String>> {
        let count = self.0.len();
        let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        let entries: BTreeSet<_> =
            pairs.filter(|(from, to)| from != to).map(|(from, to)| self.0[from][to]).collect();
        let value = |from: usize| {
            let word = |to: usize| if to == from { "-1".to_owned() } else { self.0[from][to].to_string() };
            (0..count).map(word).collect::<Vec<_>>().join(",")
        };
        (0..count).map(|from| (entries.len() > 1).then(|| value(from))).collect()
    }
}

/// Ranks the units as anchors from 1, the worst, given how many later partitions each unit's GPU has.
///
/// The last two partitions of each GPU come first, since a GPU in which those are free is most likely whole. (The last
/// alone would not do, because an anchor needs a free unit after it.) Then later units come before earlier ones, since
/// Slurm fills the node from its start for all other requests.
fn anchor_ranks(later_siblings: &[usize]) -> Vec<usize> {
    let merit = |index: usize| (later_siblings[index] < 2, index);
    let indices = 0..later_siblings.len();
    indices
        .clone()
        .map(|index| indices.clone().filter(|&other| merit(other) <= merit(index)).count())
        .collect()
}

/// Returns the counts in `Links=` of the first GPU record in `configured` that has links and names a file of `unit`
/// alone, or `None` if there is no such record. An entry that is no count, such as -1, is `None`.
fn configured_row(unit: &UnitRef, configured: &[Gres]) -> Option<Vec<Option<usize>>> {
    let names_unit = |gres: &&Gres| {
        let files = gres.files.as_ref().and_then(|files| files.parse::<HostList>().ok());
        files.is_some_and(|files| unit.unit.unshared_files().any(|file| files.contains(&file.path())))
    };
    let links = configured
        .iter()
        .filter(|gres| gres.is_gpu())
        .filter(names_unit)
        .find_map(|gres| gres.links.as_ref())?;
    Some(links.split(',').map(|word| word.trim().parse().ok()).collect())
}

/// Whether both units are partitions of the same GPU. MIG instances do not count, since they gain nothing from being on
/// one GPU.
fn are_partitions_of_one_gpu(first: &UnitRef, second: &UnitRef) -> bool {
    first.gpu.pci == second.gpu.pci
        && [first, second].iter().all(|held| held.unit.kind == UnitKind::Partition)
}

/// Returns the number of direct links between two units. Two partitions of one GPU count as 1, like GPUs of one XGMI
/// hive, and a MIG instance has no links.
fn link_count(from: &UnitRef, to: &UnitRef) -> usize {
    if from.unit.kind == UnitKind::Mig || to.unit.kind == UnitKind::Mig {
        // MIG instances cannot use NVLink.
        0
    } else if from.gpu.pci == to.gpu.pci {
        1
    } else {
        from.gpu.links.iter().filter(|&&peer| peer == to.gpu.pci).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;
    use model::inventory::{Gpu, PciAddress};

    /// Returns the steering table of `gpu_count` GPUs with `partitions` each, half of them on each of two sockets. GPUs
    /// for which `hive_of` gives the same number are linked.
    fn steering(gpu_count: usize, partitions: usize, hive_of: fn(usize) -> usize) -> Links {
        let model = mixed_node().gpus.remove(3);
        let address = |number: usize| PciAddress::new(0, (number as u16) << 8);
        let gpu = |number| Gpu {
            pci: address(number),
            links: (0..gpu_count)
                .filter(|&peer| peer != number && hive_of(peer) == hive_of(number))
                .map(address)
                .collect(),
            units: vec![model.units[0].clone(); partitions],
            ..model.clone()
        };
        let gpus: Vec<_> = (0..gpu_count).map(gpu).collect();
        let units: Vec<_> = gpus.iter().flat_map(Gpu::unit_refs).collect();
        let both = ["0-7", "8-15"].map(|cores| Socket { cores: cores.to_owned(), cpus: String::new() });
        let sockets: Vec<_> = (0..units.len()).map(|index| Some(&both[2 * index / units.len()])).collect();
        Links::steering(&units, &sockets)
    }

    /// Removes from `free` the units that Slurm's `_set_job_bits1` chooses for `--gpus=count`, and returns them.
    fn take(Links(rows): &Links, free: &mut Vec<usize>, count: usize) -> Vec<usize> {
        let best_entry = |from: usize| free.iter().filter(|&&to| to > from).map(|&to| rows[from][to]).max();
        let anchor = *free.iter().rev().max_by_key(|&&from| best_entry(from)).unwrap();
        free.sort_by_key(|&to| (to == anchor, rows[anchor][to], to));
        let mut taken = free.split_off(free.len() - count);
        free.sort();
        taken.sort();
        taken
    }

    #[test]
    fn jobs_get_whole_gpus_while_there_are_any() {
        for hive_of in [|_| 0, |number| number] {
            let links = steering(8, 4, hive_of);
            let mut free = Vec::from_iter(1..16);
            assert_eq!(take(&links, &mut free, 4), [12, 13, 14, 15]);
            assert_eq!(take(&links, &mut free, 2), [9, 10]);
            assert_eq!(take(&links, &mut free, 4), [4, 5, 6, 7]);
            assert_eq!(take(&links, &mut free, 3), [1, 2, 3]);
        }
    }

    #[test]
    fn a_larger_job_gets_linked_gpus_and_among_those_one_socket() {
        let one_hive = steering(8, 4, |_| 0);
        assert_eq!(take(&one_hive, &mut Vec::from_iter((0..16).chain(28..32)), 4), Vec::from_iter(28..32));
        assert_eq!(take(&one_hive, &mut Vec::from_iter(12..24), 8), Vec::from_iter(16..24));
        let alternating_hives = steering(8, 4, |number| number % 2);
        assert_eq!(take(&alternating_hives, &mut Vec::from_iter(0..16), 8), [4, 5, 6, 7, 12, 13, 14, 15]);
    }

    #[test]
    fn the_later_units_of_a_socket_are_equal_so_that_other_requests_go_in_order() {
        for hive_of in [|_| 0, |number| number / 4, |number| number] {
            for (from, row) in steering(8, 4, hive_of).0.iter().enumerate() {
                for socket in [0..16, 16..32] {
                    let entries: BTreeSet<_> = socket.filter(|&to| to > from).map(|to| row[to]).collect();
                    assert!(entries.len() <= 1, "{from}: {row:?}");
                }
            }
        }
    }

    #[test]
    fn no_entry_is_too_large_for_slurm() {
        let largest = |links: Links| links.0.into_iter().flatten().max().unwrap();
        assert!((2..=MAX_ENTRY).contains(&largest(steering(16, 8, |number| number / 8))));
        assert_eq!(largest(steering(32, 8, |number| number / 8)), 1);
    }

    #[test]
    fn a_node_without_partitions_keeps_its_discovered_links() {
        let node = mixed_node();
        let units = &node.offered()[..4];
        assert_eq!(Links::steering(units, &[None; 4]), Links::discovered(units));
    }

    #[test]
    fn the_sites_links_follow_their_gpus_to_our_numbers() {
        let node = mixed_node();
        let offered = node.offered();
        let units = [offered[0], offered[4], offered[5]];
        let stock_numbering = Numbering::of(&[offered[5], offered[1], offered[0], offered[4]]);
        let line = |unit: UnitRef, links: Option<&str>| Gres {
            files: unit.unit.own_file().map(|file| file.path()),
            links: links.map(str::to_owned),
            ..Gres::parse_list("gpu:1").remove(0)
        };
        let lines = [line(units[0], Some("7,9,-1,5")), line(units[1], None), line(units[2], Some("-1,9,3"))];
        let values = Links::configured(&units, &lines, &stock_numbering).unwrap().values();
        assert_eq!(Vec::from_iter(values.iter().flatten()), ["-1,5,7", "0,-1,1", "3,1,-1"]);
        assert_eq!(Links::configured(&units, &lines[1..2], &stock_numbering), None);
    }
}
