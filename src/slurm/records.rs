//! The GRES records that describe units to Slurm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::affinity::Socket;
use super::gres::Gres;
use crate::inventory::{DeviceFile, UnitKind, UnitRef, Vendor};
use crate::os::stored;
use crate::text::hostlist::HostList;

const STAND_INS: &str = "/run/gpufence/missing";

#[derive(Clone, Debug)]
pub struct Record {
    /// `gpu`, or a GRES that divides one.
    pub name: String,
    pub count: u64,
    pub vendor: Vendor,
    pub type_name: String,
    pub files: Vec<String>,
    pub socket: Option<Socket>,
    pub links: Option<String>,
    pub mig_uuid: Option<String>,
    pub is_explicit: bool,
}

/// Which of a unit's files Slurm is told of. It can keep only those from the other tasks of a step;
/// the guard closes all of them to everyone else either way.
#[derive(Clone, Copy)]
pub enum Files {
    Own,
    ForComputing,
    All,
}

/// One record for each of `units`, in the same order, which becomes Slurm's numbering.
pub fn records(
    units: &[UnitRef],
    sockets: Option<&BTreeMap<u32, Socket>>,
    files: Files,
    configured: &[Gres],
) -> Vec<Record> {
    // Equal links tell Slurm nothing, and it copies the whole table to every step.
    let mut counts = units
        .iter()
        .flat_map(|from| units.iter().map(move |to| link_count(from, to)))
        .filter(|&count| count >= 0);
    let first = counts.next();
    let do_links_differ = counts.any(|count| Some(count) != first);
    let record = |held: &UnitRef| {
        let UnitRef { gpu, unit } = *held;
        let files: Vec<_> = match files {
            Files::Own => unit.own_file().into_iter().collect(),
            Files::ForComputing => unit.files.clone(),
            Files::All => {
                unit.all_files().filter(|file| unit.files.contains(file) || file.exists()).collect()
            }
        };
        let links = || units.iter().map(|to| link_count(held, to).to_string()).collect::<Vec<_>>().join(",");
        let describes_it = |gres: &&Gres| {
            gres.is_gpu() && gres.type_name.as_ref().is_none_or(|name| *name == unit.type_name)
        };
        Record {
            name: "gpu".to_owned(),
            count: 1,
            vendor: gpu.vendor,
            type_name: unit.type_name.clone(),
            files: files.into_iter().map(DeviceFile::path).collect(),
            socket: sockets.and_then(|sockets| sockets.get(&gpu.numa_node?).cloned()),
            links: do_links_differ.then(links),
            mig_uuid: unit.uuid.clone().filter(|_| unit.kind == UnitKind::Mig),
            is_explicit: configured.iter().filter(describes_it).any(|gres| gres.is_explicit),
        }
    };
    units.iter().map(record).collect()
}

/// Gives each file that is missing, as those of a lost GPU are, a stand-in with the same device number.
///
/// Slurm would leave a missing file out, and give all later units the wrong numbers. It only looks at a
/// stand-in, which no user can open.
pub fn stand_in_for_missing_files(records: &mut [Record], units: &[UnitRef]) -> io::Result<()> {
    let missing: BTreeSet<_> =
        units.iter().flat_map(|held| &held.unit.files).filter(|file| !file.exists()).collect();
    for file in missing {
        let (real, number) = (file.path(), file.number());
        let stand_in = format!("{STAND_INS}{}", real.trim_start_matches("/dev"));
        let _ = fs::remove_file(&stand_in);
        stored::make_folder(Path::new(&stand_in).parent().unwrap_or(STAND_INS.as_ref()))?;
        mknodat(
            CWD,
            &stand_in,
            FileType::CharacterDevice,
            Mode::empty(),
            makedev(number.major, number.minor),
        )?;
        for path in records.iter_mut().flat_map(|record| &mut record.files).filter(|path| **path == real) {
            path.clone_from(&stand_in);
        }
    }
    Ok(())
}

/// Copies of `records` that come through the stock plugin's merge with `AutoDetect=` unchanged. It
/// replaces a record by a detected GPU of the same type, and sorts by the place of -1 in the links.
pub fn disguised(records: &[Record]) -> Vec<Record> {
    let disguise = |(index, record): (usize, &Record)| {
        let links = (0..records.len()).map(|other| if other == index { "-1" } else { "0" });
        let links = Some(links.collect::<Vec<_>>().join(","));
        Record { type_name: "gpufence".to_owned(), links, ..record.clone() }
    };
    records.iter().enumerate().map(disguise).collect()
}

/// Such as `shard:h100:8`. Slurm would spread one of these over GPUs of all types, and stop at two.
pub fn is_typed_share_without_files(gres: &Gres) -> bool {
    gres.is_shared() && gres.type_name.is_some() && gres.files.is_none()
}

/// Spreads each of those over the GPUs of its type that gres.conf gives no share of their own.
pub fn typed_shares(configured: &[Gres], gpus: &[Record]) -> Result<Vec<Record>, String> {
    let mut shares = Vec::new();
    for wanted in configured.iter().filter(|gres| is_typed_share_without_files(gres)) {
        let listed = configured.iter().filter(|gres| gres.name == wanted.name);
        let listed: Vec<HostList> = listed.filter_map(|gres| gres.files.as_ref()?.parse().ok()).collect();
        let is_listed =
            |gpu: &Record| listed.iter().any(|files| gpu.files.iter().any(|file| files.contains(file)));
        let of_type: Vec<_> = gpus
            .iter()
            .filter(|gpu| Some(&gpu.type_name) == wanted.type_name.as_ref() && !is_listed(gpu))
            .collect();
        if of_type.is_empty() {
            return Err(format!("slurm.conf has {wanted}, but no GPU of that type is left to share"));
        }
        shares.extend(of_type.iter().zip(0..).map(|(&gpu, position)| Record {
            name: wanted.name.clone(),
            count: wanted.count.saturating_add(position) / of_type.len() as u64,
            links: None,
            ..gpu.clone()
        }));
    }
    shares.retain(|share| share.count > 0);
    Ok(shares)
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

    #[test]
    fn typed_shards_go_to_the_gpus_of_their_type() {
        let node = mixed_node();
        let gpus = records(&node.offered(), None, Files::Own, &[]);
        let spread = |text| {
            let shares = typed_shares(&Gres::parse_list(text), &gpus)?;
            Ok::<_, String>(
                shares.iter().map(|share| format!("{}:{}", share.files[0], share.count)).collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            spread("shard:h100:5,shard:mi300x_dpx:1").unwrap(),
            ["/dev/nvidia2:2", "/dev/nvidia1:3", "/dev/dri/renderD129:1"]
        );
        assert_eq!(spread("shard:8").unwrap().len(), 0);
        assert!(spread("shard:t4:8").unwrap_err().contains("shard:t4:8"));
    }

    #[test]
    fn links_count_nvlinks_and_join_sibling_partitions() {
        let mut node = mixed_node();
        node.gpus[0].links = vec![node.gpus[1].pci, node.gpus[1].pci, node.gpus[1].pci, node.gpus[2].pci];
        let records = records(&node.offered(), None, Files::Own, &[]);
        assert_eq!(records[0].links.as_deref(), Some("-1,3,0,0,0,0"));
        assert_eq!(records[5].links.as_deref(), Some("0,0,0,0,1,-1"));
        assert_eq!(records[2].files, ["/dev/nvidia-caps/nvidia-cap67"]);
        assert_eq!(super::records(&node.offered()[4..], None, Files::Own, &[])[0].links, None);
    }
}
