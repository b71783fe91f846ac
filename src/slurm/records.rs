//! The GRES records that describe units to Slurm, and how they compare with slurm.conf.

use std::collections::BTreeMap;

use super::affinity::Socket;
use crate::inventory::{DeviceFile, Inventory, UnitKind, UnitRef, Vendor};

/// A record in slurmd's list. At first these stand for slurm.conf's `Gres=`.
#[derive(Debug, PartialEq)]
pub struct Configured {
    pub name: String,
    pub type_name: Option<String>,
    pub count: u64,
    pub files: Option<String>,
}

#[derive(Debug)]
pub struct Record {
    pub vendor: Vendor,
    pub type_name: String,
    pub files: Vec<String>,
    pub socket: Option<Socket>,
    pub links: Option<String>,
    pub mig_uuid: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Agreement {
    Exact,
    /// The count is right, but without types a typed request cannot be served.
    Untyped,
    NoGpusConfigured,
    /// With what slurm.conf says.
    Differs(String),
}

/// The value of `Gres=` for this node, such as `gpu:a100_1g.10gb:7,gpu:h100:2`.
pub fn gres_value(inventory: &Inventory) -> String {
    describe(inventory.counts().into_iter().map(|(name, count)| (Some(name), count)))
}

fn describe<'a>(counts: impl IntoIterator<Item = (Option<&'a str>, u64)>) -> String {
    let parts = counts.into_iter().map(|(name, count)| match name {
        Some(name) => format!("gpu:{name}:{count}"),
        None => format!("gpu:{count}"),
    });
    parts.collect::<Vec<_>>().join(",")
}

/// Fewer units than the hardware has is a disagreement too: `gpu:8` must not pass for 32 quarters.
pub fn compare(configured: &[Configured], inventory: &Inventory) -> Agreement {
    let mut wanted = BTreeMap::<_, u64>::new();
    for record in configured.iter().filter(|record| record.name == "gpu" && record.count > 0) {
        *wanted.entry(record.type_name.as_deref()).or_default() += record.count;
    }
    let found: BTreeMap<_, _> =
        inventory.counts().into_iter().map(|(name, count)| (Some(name), count)).collect();
    if wanted.is_empty() {
        Agreement::NoGpusConfigured
    } else if wanted == found {
        Agreement::Exact
    } else if wanted == BTreeMap::from([(None, found.values().sum())]) {
        Agreement::Untyped
    } else {
        Agreement::Differs(describe(wanted))
    }
}

/// One record for each of `units`, in the same order, which becomes Slurm's numbering.
///
/// Slurm can only keep the files that it is told of from the other tasks of a step; the guard
/// closes all of them to everyone else either way.
pub fn records(
    units: &[UnitRef],
    sockets: Option<&BTreeMap<u32, Socket>>,
    with_all_files: bool,
) -> Vec<Record> {
    let any_linked = units.iter().any(|from| units.iter().any(|to| link_count(from, to) > 0));
    let record = |held: &UnitRef| {
        let UnitRef { gpu, unit } = *held;
        let files: Vec<_> = match with_all_files {
            true => unit.all_files().filter(|file| file.exists()).collect(),
            false => unit.own_file().into_iter().collect(),
        };
        let links = || units.iter().map(|to| link_count(held, to).to_string()).collect::<Vec<_>>().join(",");
        Record {
            vendor: gpu.vendor,
            type_name: unit.type_name.clone(),
            files: files.into_iter().map(DeviceFile::path).collect(),
            socket: sockets.and_then(|sockets| sockets.get(&gpu.numa_node?).cloned()),
            links: any_linked.then(links),
            mig_uuid: unit.uuid.clone().filter(|_| unit.kind == UnitKind::Mig),
        }
    };
    units.iter().map(record).collect()
}

/// Slurm weighs these when it gives a job several units, and marks a unit itself by -1.
fn link_count(from: &UnitRef, to: &UnitRef) -> i64 {
    if from == to {
        -1
    } else if from.unit.kind == UnitKind::Mig || to.unit.kind == UnitKind::Mig {
        // MIG instances cannot use NVLink.
        0
    } else if from.gpu.pci == to.gpu.pci {
        // No more than for a shared XGMI hive: from 24.05 on Slurm picks the least linked first,
        // and would scatter a job over the GPUs. Among equals Slurm goes in order, which keeps siblings together.
        1
    } else {
        from.gpu.links.iter().filter(|&&peer| peer == to.gpu.pci).count() as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    fn compare_with(gres: &[(Option<&str>, u64)]) -> Agreement {
        let configured = gres.iter().map(|&(name, count)| Configured {
            name: "gpu".into(),
            type_name: name.map(Into::into),
            count,
            files: None,
        });
        compare(&configured.collect::<Vec<_>>(), &mixed_node())
    }

    #[test]
    fn only_the_whole_truth_agrees() {
        let (mig, h100, dpx) = ((Some("a100_1g.10gb"), 2), (Some("h100"), 2), (Some("mi300x_dpx"), 2));
        assert_eq!(compare_with(&[dpx, h100, mig]), Agreement::Exact);
        assert_eq!(compare_with(&[(None, 6)]), Agreement::Untyped);
        assert_eq!(compare_with(&[(None, 0)]), Agreement::NoGpusConfigured);
        assert_eq!(compare_with(&[(None, 4)]), Agreement::Differs("gpu:4".into()));
        assert_eq!(compare_with(&[h100, mig]), Agreement::Differs("gpu:a100_1g.10gb:2,gpu:h100:2".into()));
    }

    #[test]
    fn links_count_nvlinks_and_join_sibling_partitions() {
        let mut node = mixed_node();
        node.gpus[0].links = vec![node.gpus[1].pci, node.gpus[1].pci, node.gpus[1].pci, node.gpus[2].pci];
        let records = records(&node.offered(), None, false);
        assert_eq!(records[0].links.as_deref(), Some("-1,3,0,0,0,0"));
        assert_eq!(records[5].links.as_deref(), Some("0,0,0,0,1,-1"));
        assert_eq!(records[2].files, ["/dev/nvidia-caps/nvidia-cap67"]);
    }
}
