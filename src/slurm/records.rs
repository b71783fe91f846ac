//! Builds the GRES records that describe the node's units to Slurm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use kernel::files::{device_exists, make_folder};
use model::inventory::{DeviceFile, UnitKind, UnitRef, Vendor};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::affinity::Socket;
use super::gres::Gres;
use super::hostlist::HostList;
use super::links::Links;
use super::numbering::Numbering;

/// The folder for the stand-ins of missing device files.
const STAND_IN_FOLDER: &str = "/run/gpufence/missing";

/// One GRES record, which corresponds to a line of gres.conf.
#[derive(Clone, Debug)]
pub struct Record {
    /// The name of the GRES: `gpu`, or `shard` or `mps` for shares of a GPU.
    pub name: String,
    pub count: u64,
    pub vendor: Vendor,
    pub type_name: String,
    pub files: Vec<String>,
    /// The CPU socket that the GPU is attached to, if known.
    pub socket: Option<Socket>,
    /// The value of `Links=`: how well it is linked to each GPU record in turn, with -1 for this one.
    pub links: Option<String>,
    pub mig_uuid: Option<String>,
    /// Whether the record has `Flags=explicit`.
    pub is_explicit: bool,
}

/// Which of a unit's device files its record lists.
///
/// Slurm can deny only the listed files to the other tasks of a step. The guard closes all of the unit's
/// files to everyone else, whatever is listed.
#[derive(Clone, Copy)]
pub enum Files {
    /// Only the one file that belongs to this unit alone.
    Own,
    /// All files that computing needs.
    ForComputing,
    /// The files that computing needs, and those display files that exist.
    All,
}

/// Returns one `gpu` record for each of `units`, in the same order, which becomes Slurm's numbering. The discovered
/// links are given only if they differ between pairs of units. `configured` only supplies `Flags=explicit`.
pub fn records(
    units: &[UnitRef],
    sockets: Option<&BTreeMap<u32, Socket>>,
    files: Files,
    configured: &[Gres],
) -> Vec<Record> {
    let record = |(unit_ref, links): (&UnitRef, Option<String>)| {
        let UnitRef { gpu, unit } = *unit_ref;
        let files: Vec<_> = match files {
            Files::Own => unit.own_file().into_iter().collect(),
            Files::ForComputing => unit.files.iter().collect(),
            Files::All => unit
                .all_files()
                .filter(|&file| !unit.display_files.contains(&file) || device_exists(file))
                .collect(),
        };
        let matches_unit = |gres: &&Gres| {
            gres.is_gpu() && gres.type_name.as_ref().is_none_or(|name| *name == unit.type_name)
        };
        Record {
            name: "gpu".to_owned(),
            count: 1,
            vendor: gpu.vendor,
            type_name: unit.type_name.clone(),
            files: files.into_iter().map(DeviceFile::path).collect(),
            socket: sockets.and_then(|sockets| sockets.get(&gpu.numa_node?).cloned()),
            links,
            mig_uuid: unit.uuid.clone().filter(|_| unit.kind == UnitKind::Mig),
            is_explicit: configured.iter().filter(matches_unit).any(|gres| gres.is_explicit),
        }
    };
    units.iter().zip(Links::discovered(units).values()).map(record).collect()
}

/// Replaces the links in `records`, which are those of `units`, by the ones that the controller is to choose by. These
/// are the site's own if `configured` has any, and otherwise ones that keep a job's partitions together.
/// `stock_numbering` says which units the site's links refer to.
pub(super) fn steer(
    records: &mut [Record],
    units: &[UnitRef],
    configured: &[Gres],
    stock_numbering: &Numbering,
) {
    let sockets: Vec<_> = records.iter().map(|record| record.socket.as_ref()).collect();
    let links = Links::configured(units, configured, stock_numbering)
        .unwrap_or_else(|| Links::steering(units, &sockets));
    for (record, value) in records.iter_mut().zip(links.values()) {
        record.links = value;
    }
}

/// Creates a stand-in under `/run` with the same device number for each missing file that `units` need for computing,
/// such as a lost GPU's, and puts its path into `records`. It stops at the first that cannot be made.
///
/// Slurm would skip a missing file, and give all later units the wrong numbers. It only inspects a stand-in,
/// and no user can open one.
pub fn stand_in_for_missing_files(records: &mut [Record], units: &[UnitRef]) -> io::Result<()> {
    let missing: BTreeSet<_> = units
        .iter()
        .flat_map(|unit_ref| unit_ref.unit.files.iter())
        .filter(|&file| !device_exists(file))
        .collect();
    for file in missing {
        let (real, number) = (file.path(), file.number());
        let stand_in = format!("{STAND_IN_FOLDER}{}", real.trim_start_matches("/dev"));
        let _ = fs::remove_file(&stand_in);
        make_folder(Path::new(&stand_in).parent().unwrap_or(STAND_IN_FOLDER.as_ref()))?;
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

/// Returns copies of `records` with a made-up type and links, so that Slurm's own GPU plugin leaves them as
/// they are when it merges them with the result of `AutoDetect=`.
///
/// That merge replaces a record by a detected GPU of the same type, and sorts by the position of -1 in the
/// links.
pub fn disguised(records: &[Record]) -> Vec<Record> {
    let disguise = |(index, record): (usize, &Record)| {
        let links = (0..records.len()).map(|other| if other == index { "-1" } else { "0" });
        let links = Some(links.collect::<Vec<_>>().join(","));
        Record { type_name: "gpufence".to_owned(), links, ..record.clone() }
    };
    records.iter().enumerate().map(disguise).collect()
}

/// Whether `gres` is a share that names a GPU type but no files, such as `shard:h100:8`. Slurm would spread
/// one such entry over GPUs of all types, and stop if there were two, so [`typed_shares`] replaces them.
pub fn is_typed_share_without_files(gres: &Gres) -> bool {
    gres.is_shared() && gres.type_name.is_some() && gres.files.is_none()
}

/// slurm.conf has shares of a GPU type, and no GPU of that type is left for them.
#[derive(Debug, thiserror::Error)]
#[error("slurm.conf has {0}, but no GPU of that type is left to share; correct the type in Gres=")]
pub struct NoGpuToShare(Gres);

/// Turns each configured share that names a type but no files into one record per GPU. The count is spread evenly over
/// the GPUs of that type, except those that gres.conf gives a share of their own. A GPU whose part is 0 gets no record.
/// It fails if a share has no GPU left.
pub fn typed_shares(configured: &[Gres], gpus: &[Record]) -> Result<Vec<Record>, NoGpuToShare> {
    let mut shares = Vec::new();
    for share in configured.iter().filter(|gres| is_typed_share_without_files(gres)) {
        let listed = configured.iter().filter(|gres| gres.name == share.name);
        let listed: Vec<HostList> = listed.filter_map(|gres| gres.files.as_ref()?.parse().ok()).collect();
        let is_listed =
            |gpu: &Record| listed.iter().any(|files| gpu.files.iter().any(|file| files.contains(file)));
        let candidates: Vec<_> = gpus
            .iter()
            .filter(|gpu| Some(&gpu.type_name) == share.type_name.as_ref() && !is_listed(gpu))
            .collect();
        if candidates.is_empty() {
            return Err(NoGpuToShare(share.clone()));
        }
        shares.extend(candidates.iter().zip(0..).map(|(&gpu, position)| Record {
            name: share.name.clone(),
            count: share.count.saturating_add(position) / candidates.len() as u64,
            links: None,
            ..gpu.clone()
        }));
    }
    shares.retain(|share| share.count > 0);
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

    #[test]
    fn typed_shards_go_to_the_gpus_of_their_type() {
        let node = mixed_node();
        let gpus = records(&node.offered(), None, Files::Own, &[]);
        let spread = |text| {
            let shares = typed_shares(&Gres::parse_list(text), &gpus)?;
            Ok::<_, NoGpuToShare>(
                shares.iter().map(|share| format!("{}:{}", share.files[0], share.count)).collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            spread("shard:h100:5,shard:mi300x_dpx:1").unwrap(),
            ["/dev/nvidia2:2", "/dev/nvidia1:3", "/dev/dri/renderD129:1"]
        );
        assert_eq!(spread("shard:8").unwrap().len(), 0);
        assert!(spread("shard:t4:8").unwrap_err().to_string().contains("shard:t4:8"));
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
