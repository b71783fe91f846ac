//! Rebuilds entries that are lost or damaged. The kernel still knows which files each job can open.

use std::fs;
use std::path::Path;

use super::{Entry, FOLDER, Job, LedgerError, Lock, Seat};
use crate::fence::Cgroup;
use crate::fence::verify::DeviceFiles;
use crate::grant::Grant;
use crate::inventory::Inventory;
use crate::os::stored;

/// All entries, with those of the jobs whose cgroups we made below `home`. `node` must have all units.
pub fn whole_ledger(
    _: &Lock,
    home: &Cgroup,
    node: &Inventory,
    files: &DeviceFiles,
) -> Result<Vec<Entry>, LedgerError> {
    let known: Vec<_> = super::entries().collect();
    let is_known = |cgroup: &Cgroup| {
        known.iter().flatten().any(|entry| entry.seats.iter().any(|seat| seat.is_of(cgroup)))
    };
    let strays = home.children().into_iter().filter(|cgroup| !is_known(cgroup));
    let strays: Vec<_> = strays
        .filter_map(|cgroup| Some((Job::of_cgroup(&cgroup)?, cgroup)))
        .filter(|(_, cgroup)| cgroup.is_roots())
        .collect();
    if strays.is_empty() {
        return Ok(known.into_iter().collect::<Result<_, _>>()?);
    }
    for (job, cgroup) in strays {
        let earlier = super::find(&job).ok().flatten();
        if cgroup.remove() {
            if earlier.is_none() {
                super::forget(&job);
            }
            continue;
        }
        let seen = files.observe_inside(&cgroup, &Grant::new(node, []))?;
        let opens = |number| seen.iter().any(|file| file.number == number && file.answer.is_ok());
        let grant = Grant::new(
            node,
            node.units().filter(|held| held.unit.own_file().is_some_and(|file| opens(file.number()))),
        );
        log::warn!("the ledger had lost {job}, which holds {grant}");
        let mut entry = Entry::new(job, &grant, earlier.map(|entry| entry.seats).unwrap_or_default());
        entry.add_seat(Seat::new(cgroup, true));
        super::record(&entry)?;
    }
    Ok(super::entries().collect::<Result<_, _>>()?)
}

/// Removes what killed writers have left, and Slurm's damaged entries, on which no grant depends.
pub fn remove_litter() {
    for folder in [stored::RUN_FOLDER, FOLDER] {
        stored::remove_drafts(Path::new(folder));
    }
    for damaged in super::entries().filter_map(Result::err) {
        if damaged.path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("slurm-")) {
            let _ = fs::remove_file(damaged.path);
        }
    }
}
