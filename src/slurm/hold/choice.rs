//! Chooses what to ask Slurm for, and in which Slurm partition, in order to be given certain units.
//!
//! No job can name its units. Slurm gives a job the first free ones on the socket of its CPU. So we ask for those that
//! come before the wanted ones too, in jobs of their own, and give them back afterwards.

use std::collections::{BTreeMap, BTreeSet};

use model::inventory::UnitRef;

use super::usage::Free;
use crate::slurm::node_report::value;

/// How many whole units one job may ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// As many of the next free units as are alike: either all of them are wanted, or none is.
    Several,
    /// One, since Slurm has not kept to the expected order.
    Single,
}

/// Returns the value of `--gres` for the next job, or `None` if no `wanted` unit is free. `units` are the node's, in
/// the order of Slurm's numbers, and `has_types` says whether slurm.conf knows their types.
pub fn next_request(
    units: &[UnitRef],
    has_types: bool,
    free: &BTreeMap<usize, Free>,
    wanted: &BTreeSet<usize>,
    size: Size,
) -> Option<String> {
    let (&target, left) = free.iter().find(|(number, _)| wanted.contains(number))?;
    // Shares can come from any unit, so the whole ones are taken first, and then the shares in their order.
    let first_whole = || free.iter().find(|(_, left)| **left == Free::Whole).map(|(&number, _)| number);
    let Some(example) = (*left == Free::Whole).then_some(target).or_else(first_whole) else {
        let Free::Shares(name, count) = free.values().next()? else { return None };
        return Some(format!("{name}:{count}"));
    };
    let type_of = |number: usize| has_types.then_some(&units[number].unit.type_name);
    let mut by_socket = BTreeMap::<_, Vec<bool>>::new();
    for (&number, _) in
        free.iter().filter(|&(&number, left)| *left == Free::Whole && type_of(number) == type_of(example))
    {
        by_socket.entry(units[number].gpu.numa_node).or_default().push(wanted.contains(&number));
    }
    // A run is a stretch of units that are all wanted, or all unwanted.
    let first_run = |are_wanted: &Vec<bool>| {
        are_wanted.iter().take_while(|is_wanted| **is_wanted == are_wanted[0]).count()
    };
    let all: Vec<_> = by_socket.values().flatten().copied().collect();
    let count = match size {
        _ if first_run(&all) == all.len() => all.len(),
        // The job must not reach past the first run, whichever socket Slurm chooses.
        Size::Several => by_socket.values().map(first_run).min()?,
        Size::Single => 1,
    };
    Some(format!("gpu:{}{count}", type_of(example).map(|name| format!("{name}:")).unwrap_or_default()))
}

/// Returns those of the node's Slurm partitions, `names`, in which a job can have a part of a node. `shown` is what
/// `scontrol --oneliner show partition` has printed. Those that are up come first, and then those of the highest tier.
/// A partition is left out if jobs of a higher tier on this node could requeue or cancel its jobs.
pub fn partitions_for_a_hold(shown: &str, names: &str) -> Vec<String> {
    let gives_whole_nodes = |line: &str| {
        value(line, "OverSubscribe") == Some("EXCLUSIVE")
            || ["Exclusive", "ExclusiveUser", "ExclusiveTopo"]
                .iter()
                .any(|key| value(line, key).is_some_and(|setting| setting != "NO"))
    };
    let name = |line| value(line, "PartitionName").unwrap_or_default();
    let tier =
        |line: &str| value(line, "PriorityTier").and_then(|tier| tier.parse::<u32>().ok()).unwrap_or(0);
    let is_up = |line: &str| value(line, "State") == Some("UP");
    let mut own = Vec::from_iter(shown.lines().filter(|&line| names.split(',').any(|own| own == name(line))));
    let top_tier = own.iter().filter(|line| is_up(line)).map(|line| tier(line)).max().unwrap_or(0);
    let can_be_ended = |line: &str| {
        let mode = value(line, "PreemptMode").unwrap_or_default();
        tier(line) < top_tier && (mode.contains("REQUEUE") || mode.contains("CANCEL"))
    };
    own.retain(|line| !gives_whole_nodes(line) && !can_be_ended(line));
    own.sort_by_key(|line| std::cmp::Reverse((is_up(line), tier(line))));
    own.into_iter().map(|line| name(line).to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use model::examples::mixed_node;
    use model::inventory::{Gpu, Inventory};
    use proptest::prelude::*;

    use super::*;

    /// Returns a node of 16 units: two on each of eight GPUs, with four GPUs to a socket.
    fn node() -> Inventory {
        let gpu = |number: u32| Gpu { numa_node: Some(number / 4), ..mixed_node().gpus[3].clone() };
        Inventory { gpus: (0..8).map(gpu).collect(), ..Inventory::default() }
    }

    /// Plays a Slurm that gives out free units in the given order, and returns the jobs that it takes to be given the
    /// `wanted` ones. A job that gets wanted and other units together is given back.
    fn jobs(order: &[usize], wanted: &BTreeSet<usize>) -> Vec<Vec<usize>> {
        let node = node();
        let units: Vec<_> = node.units().collect();
        let mut free: BTreeMap<_, _> = order.iter().map(|&number| (number, Free::Whole)).collect();
        let (mut jobs, mut size) = (Vec::new(), Size::Several);
        while let Some(request) = next_request(&units, false, &free, wanted, size) {
            let count = request.strip_prefix("gpu:").unwrap().parse().unwrap();
            let got: Vec<_> =
                order.iter().copied().filter(|number| free.contains_key(number)).take(count).collect();
            assert_eq!(got.len(), count);
            if got.iter().any(|number| wanted.contains(number) != wanted.contains(&got[0])) {
                assert_ne!(size, Size::Single);
                size = Size::Single;
                continue;
            }
            free.retain(|number, _| !got.contains(number));
            jobs.push(got);
        }
        jobs
    }

    #[test]
    fn a_gpu_of_an_idle_node_takes_a_few_jobs_and_one_of_a_full_node_takes_one() {
        let (in_order, gpu2) = (Vec::from_iter(0..16), BTreeSet::from([4, 5]));
        assert_eq!(jobs(&in_order, &gpu2), [vec![0, 1, 2, 3], vec![4, 5]]);
        assert_eq!(jobs(&Vec::from_iter((8..16).chain(0..8)), &gpu2).len(), 4);
        assert_eq!(jobs(&[4, 5], &gpu2), [[4, 5]]);
    }

    proptest! {
        #[test]
        fn in_whatever_order_slurm_gives_units_each_free_and_wanted_one_is_got(
            order in Just(Vec::from_iter(0..16usize)).prop_shuffle(),
            busy in 0..16usize,
            wanted in prop::collection::btree_set(0..16usize, 1..6),
        ) {
            let got: BTreeSet<_> = jobs(&order[busy..], &wanted).concat().into_iter().collect();
            prop_assert!(order[busy..].iter().all(|number| got.contains(number) || !wanted.contains(number)));
        }
    }

    #[test]
    fn shares_that_come_first_are_taken_too_and_types_are_named() {
        let node = node();
        let units: Vec<_> = node.units().collect();
        let request = |free: &[(usize, Free)]| {
            next_request(&units, true, &free.iter().cloned().collect(), &[4].into(), Size::Several).unwrap()
        };
        let shards = |count| Free::Shares("shard".into(), count);
        assert_eq!(request(&[(0, Free::Whole), (1, shards(3)), (4, shards(1))]), "gpu:mi300x_dpx:1");
        assert_eq!(request(&[(1, shards(3)), (4, shards(1))]), "shard:3");
        assert_eq!(request(&[(1, shards(3)), (4, Free::Whole)]), "gpu:mi300x_dpx:1");
    }

    #[test]
    fn the_highest_tier_that_shares_nodes_is_tried_first() {
        let shown = "PartitionName=low ExclusiveUser=NO PriorityTier=1 OverSubscribe=NO State=UP\n\
                     PartitionName=closed PriorityTier=9 OverSubscribe=NO State=DOWN\n\
                     PartitionName=high PriorityTier=5 OverSubscribe=FORCE:2 State=UP\n\
                     PartitionName=whole PriorityTier=7 OverSubscribe=EXCLUSIVE State=UP\n\
                     PartitionName=mine ExclusiveUser=YES PriorityTier=7 OverSubscribe=NO State=UP\n\
                     PartitionName=new Exclusive=NODE PriorityTier=7 OverSubscribe=NO State=UP\n\
                     PartitionName=other PriorityTier=8 OverSubscribe=NO State=UP\n";
        assert_eq!(partitions_for_a_hold(shown, "low,closed,high,whole,mine,new"), ["high", "low", "closed"]);
        let preempting = shown.replace("State=", "PreemptMode=REQUEUE State=");
        assert_eq!(partitions_for_a_hold(&preempting, "low,high"), ["high"]);
        assert_eq!(partitions_for_a_hold(&preempting, "low,closed"), ["low", "closed"]);
        assert_eq!(partitions_for_a_hold(&preempting, "low,high,whole"), [""; 0]);
    }
}
