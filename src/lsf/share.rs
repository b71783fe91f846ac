//! Chooses the units that a job's reservations on this host stand for.
//!
//! A job gets the count of each type that it has reserved. `gres_gpu` and LSF's own count of GPUs are totals: if one is
//! higher, further units make up the difference.

use std::collections::BTreeMap;

use engine::ledger::{Entry, Reservation};
use engine::offers::{choose_free_units, free_units};
use engine::{Objection, Refusal};
use model::config::TypeName;
use model::grant::Grant;
use model::inventory::{Gpu, Inventory, Unit, UnitKind};

use super::resources::{self, ANY_TYPE, NATIVE};

/// A count of units for each resource of one type.
type Counts = BTreeMap<String, usize>;

/// A job has asked for more of LSF's own GPUs than this host can ever give, since the others are partitioned.
#[derive(Debug, thiserror::Error)]
#[error(
    "this host's GPUs are partitioned, and the site has not said that -gpu may be given partitions (lsf.gpu_types); \
     submit with -R \"rusage[{resource}={count}]\" instead"
)]
pub struct NeedsPartitions {
    resource: String,
    count: usize,
}

/// What a job is to get on this host.
#[derive(Debug, Default)]
pub struct Share {
    typed: Counts,
    /// The totals that the job is to reach, in the order in which they are made up.
    totals: Vec<Total>,
}

/// A number of units that a job is to have in all.
#[derive(Debug)]
struct Total {
    resource: &'static str,
    count: usize,
    /// The resources of the types that may make it up, the preferred one first.
    candidates: Vec<String>,
}

impl Share {
    /// Works out what `reservations` ask of `node`. `gres_gpu` prefers the type with the least memory. LSF's own GPUs are
    /// units of the host's types among `gpu_types` or, if it has none, whole GPUs.
    ///
    /// It fails if the host has too few of those, busy and unhealthy ones included, and has other partitions. It does
    /// not fail while a GPU's units cannot be listed, since those may be the missing ones.
    pub fn new(
        reservations: &[Reservation],
        node: &Inventory,
        gpu_types: &[TypeName],
    ) -> Result<Self, NeedsPartitions> {
        let count_of =
            |name| reservations.iter().find(|found| found.resource == name).map_or(0, |found| found.count);
        let typed =
            reservations.iter().filter(|found| ![ANY_TYPE, NATIVE].contains(&found.resource.as_str()));
        let typed: Counts = typed.map(|found| (found.resource.clone(), found.count)).collect();
        let (mut totals, mut so_far) = (Vec::new(), typed.values().sum());

        let is_for_jobs = |gpu: &Gpu| gpu.is_offered() || gpu.problem().is_some();
        let mut units: Vec<_> =
            node.units().filter(|found| is_for_jobs(found.gpu)).map(|found| found.unit).collect();
        units.sort_by_key(|unit| unit.memory_bytes);
        if count_of(ANY_TYPE) > so_far {
            so_far = count_of(ANY_TYPE);
            totals.push(Total { resource: ANY_TYPE, count: so_far, candidates: resources_of(&units) });
        }
        let count = count_of(NATIVE);
        if count > so_far {
            let native = native_units(&units, gpu_types);
            let candidates = resources_of(&native);
            let is_unlisted = |gpu: &Gpu| gpu.units.is_empty() && gpu.problem().is_some();
            let mut partitions =
                units.iter().rev().filter(|unit| unit.kind != UnitKind::Whole).map(|unit| resource_of(unit));
            match partitions.find(|resource| !candidates.contains(resource)) {
                Some(resource) if native.len() < count - so_far && !node.gpus.iter().any(is_unlisted) => {
                    return Err(NeedsPartitions { resource, count });
                }
                _ => totals.push(Total { resource: NATIVE, count, candidates }),
            }
        }
        Ok(Self { typed, totals })
    }

    /// Whether the job is to get no unit.
    pub fn is_empty(&self) -> bool {
        self.typed.is_empty() && self.totals.is_empty()
    }

    /// Chooses close units that none of `holders` has, and fails if too few are free. A total is made up from a single
    /// type if one has enough, preferably a type that the job gets anyway.
    pub fn choose<'a>(&self, node: &'a Inventory, holders: &[Entry]) -> Result<Grant<'a>, Refusal> {
        let mut wanted = self.typed.clone();
        for total in &self.totals {
            let free: Vec<_> = free_units(node, holders).iter().map(|free| resource_of(free.unit)).collect();
            let spare_of = |resource: &String| {
                let taken = wanted.get(resource).copied().unwrap_or(0);
                free.iter().filter(|free| *free == resource).count().saturating_sub(taken)
            };
            let mut missing = total.count - wanted.values().sum::<usize>();
            let mut spare: Vec<_> =
                total.candidates.iter().map(|resource| (resource, spare_of(resource))).collect();
            spare.sort_by_key(|&(resource, count)| (count < missing, !wanted.contains_key(resource)));
            for (resource, count) in spare {
                let taken = count.min(missing);
                if taken > 0 {
                    *wanted.entry(resource.clone()).or_default() += taken;
                    missing -= taken;
                }
            }
            if missing > 0 {
                let (resource, wanted) = (total.resource.to_owned(), total.count);
                return Err(Objection::TooFewFree { resource, wanted, free: wanted - missing }.into());
            }
        }
        choose_free_units(node, holders, &wanted, resource_of)
    }
}

/// Returns the units that stand for LSF's own GPUs: those of `gpu_types` in that order, or whole GPUs if there are none.
fn native_units<'a>(units: &[&'a Unit], gpu_types: &[TypeName]) -> Vec<&'a Unit> {
    let named = gpu_types.iter().flat_map(|name| units.iter().filter(|unit| name.is(&unit.type_name)));
    let named: Vec<_> = named.copied().collect();
    if named.is_empty() {
        units.iter().copied().filter(|unit| unit.kind == UnitKind::Whole).collect()
    } else {
        named
    }
}

/// Returns the name of the resource that counts the type of `unit`.
fn resource_of(unit: &Unit) -> String {
    resources::of_type(&unit.type_name)
}

/// Returns the resources of the types of `units`, each once, in the order of its first unit.
fn resources_of(units: &[&Unit]) -> Vec<String> {
    let mut resources = Vec::new();
    for resource in units.iter().map(|unit| resource_of(unit)) {
        if !resources.contains(&resource) {
            resources.push(resource);
        }
    }
    resources
}

#[cfg(test)]
mod tests {
    use model::examples::mixed_node;

    use super::*;

    /// Returns the types of the units that a job gets on an idle node, or why it gets none.
    fn types_for(counts: &[(&str, usize)], gpu_types: &[&str]) -> String {
        let reservation = |&(resource, count): &(&str, usize)| Reservation {
            resource: resource.into(),
            count,
            lapse: None,
        };
        let (node, gpu_types) =
            (mixed_node(), serde_json::from_value::<Vec<TypeName>>(gpu_types.into()).unwrap());
        let share = match Share::new(&Vec::from_iter(counts.iter().map(reservation)), &node, &gpu_types) {
            Ok(share) => share,
            Err(never) => return never.to_string(),
        };
        let types =
            |grant: Grant| Vec::from_iter(grant.units().iter().map(|found| &*found.unit.type_name)).join(" ");
        share.choose(&node, &[]).map_or_else(|refusal| refusal.to_string(), types)
    }

    #[test]
    fn the_resource_for_any_type_is_a_total() {
        assert_eq!(types_for(&[("gres_h100", 1), (ANY_TYPE, 1)], &[]), "h100");
        assert_eq!(types_for(&[("gres_h100", 1), (ANY_TYPE, 2)], &[]), "h100 h100");
        let all = mixed_node().offered().len();
        assert_eq!(types_for(&[(ANY_TYPE, all)], &[]).split(' ').count(), all);
        assert_eq!(
            types_for(&[(ANY_TYPE, 99)], &[]),
            format!("it reserved 99 of gres_gpu, and {all} are free here")
        );
    }

    #[test]
    fn no_job_is_ended_for_gpus_that_cannot_be_listed_now() {
        let mut node = mixed_node();
        let wanted = [Reservation { resource: NATIVE.to_owned(), count: 2, lapse: None }];
        let whole = node.gpus.iter().position(|gpu| gpu.units[0].kind == UnitKind::Whole).unwrap();
        node.gpus[whole].units.clear();
        assert!(Share::new(&wanted, &node, &[]).is_err());
        node.gpus[whole].fault = Some("NVML does not answer".to_owned());
        assert!(Share::new(&wanted, &node, &[]).unwrap().choose(&node, &[]).is_err());
    }

    #[test]
    fn a_native_gpu_is_a_partition_only_if_the_site_says_so() {
        assert_eq!(types_for(&[(NATIVE, 2)], &[]), "h100 h100");
        assert_eq!(types_for(&[(NATIVE, 2)], &["absent", "A100_1g.10gb"]), "a100_1g.10gb a100_1g.10gb");
        assert!(types_for(&[(NATIVE, 3)], &[]).contains("submit with -R \"rusage[gres_"));
        assert_eq!(types_for(&[(NATIVE, 1), ("gres_a100_1g_10gb", 1)], &[]), "a100_1g.10gb");
    }
}
