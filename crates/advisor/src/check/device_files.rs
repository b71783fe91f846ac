//! Checks that the device files which jobs need exist, and that users can open them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use kernel::files::{device_exists, device_number};
use model::inventory::{DeviceFile, Inventory, Vendor};

use super::finding::{Finding, Kind, Step, error, manual, run};
use crate::text::words::some_of;

const DEVICE_FILE: Kind = error("device-file-missing", "a job that is given the unit is refused");
const CONTROL_FILE: Kind = error("control-file-missing", "no job can start CUDA or ROCm");
const CLOSED: Kind =
    error("device-file-closed", "a user who cannot open these files finds no GPU, and ROCm does not start");

/// The files that every job of a vendor needs besides its own units', with the command that makes each.
const CONTROL_FILES: [(Vendor, &str, &str); 3] = [
    (Vendor::Amd, "/dev/kfd", "udevadm trigger --action=add --subsystem-match=kfd"),
    (Vendor::Nvidia, "/dev/nvidiactl", "nvidia-modprobe -c 0"),
    (Vendor::Nvidia, "/dev/nvidia-uvm", "nvidia-modprobe -u -c 0"),
];
/// With this set-user-id program, CUDA makes NVIDIA's missing files when a job first needs them.
const NVIDIA_MODPROBE: &str = "/usr/bin/nvidia-modprobe";
/// The groups that distributions give GPU files to. They are no user's primary group, so they list their members.
const GPU_GROUPS: [&str; 2] = ["render", "video"];
const GROUP_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Reports the missing files of the offered units, and the missing control files of their vendors.
pub fn missing(inventory: &Inventory) -> Vec<Finding> {
    let is_made_on_demand = |vendor| {
        vendor == Vendor::Nvidia && fs::metadata(NVIDIA_MODPROBE).is_ok_and(|file| file.mode() & 0o4000 != 0)
    };
    let control_files = control_files_of(inventory)
        .filter(|&(vendor, path, _)| device_number(Path::new(path)).is_none() && !is_made_on_demand(vendor))
        .map(|(_, path, fix)| CONTROL_FILE.at(path, format!("{path} is missing"), run(fix)));
    missing_unit_files(inventory).into_iter().chain(control_files).collect()
}

/// Returns the entries of [`CONTROL_FILES`] for the vendors that have an offered unit.
fn control_files_of(inventory: &Inventory) -> impl Iterator<Item = (Vendor, &'static str, &'static str)> {
    let vendors: BTreeSet<_> = inventory.offered().iter().map(|offered| offered.gpu.vendor).collect();
    CONTROL_FILES.into_iter().filter(move |(vendor, ..)| vendors.contains(vendor))
}

/// Reports the files that jobs need and that only root can open, as an error, and those that belong to a group of GPU
/// users without members, as advice: a site can add the group when a job starts.
pub fn closed_to_users(inventory: &Inventory) -> Vec<Finding> {
    let mut paths: BTreeSet<_> = inventory
        .offered()
        .iter()
        .flat_map(|found| found.unit.files.iter())
        .map(|file| file.path())
        .collect();
    paths.extend(control_files_of(inventory).map(|(_, path, _)| path.to_owned()));
    // Each path that not all users can open goes under the group that can, if there is one but root's.
    let mut closed = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        // NVIDIA's capability files need only be read.
        let needed = if path.contains("nvidia-cap") { 0o4 } else { 0o6 };
        if let Some(file) = fs::metadata(&path).ok().filter(|file| file.mode() & needed != needed) {
            let group = Some(file.gid()).filter(|&group| group != 0 && file.mode() >> 3 & needed == needed);
            closed.entry(group).or_default().push(path);
        }
    }
    let finding = |(group, paths): (Option<u32>, Vec<String>)| {
        let who = match group {
            Some(group) => format!("root and the group {}, which has no members,", empty_gpu_group(group)?),
            None => "root".to_owned(),
        };
        let fix = manual(
            "Add the users to the files' group, or give the files mode 0666 with a udev rule. The fence still keeps each job to its own GPUs.",
        );
        Some(CLOSED.error_if(group.is_none()).at(
            "/dev",
            format!("only {who} can open {}", some_of(&paths)),
            fix,
        ))
    };
    closed.into_iter().filter_map(finding).collect()
}

/// Returns the name of the group with this id if it is one of [`GPU_GROUPS`] and lists no member.
fn empty_gpu_group(id: u32) -> Option<&'static str> {
    let mut getent = Command::new("getent");
    let output =
        kernel::command::output(getent.args(["group", &id.to_string()]), GROUP_LOOKUP_TIMEOUT, 1 << 20)
            .ok()?;
    let entry = String::from_utf8_lossy(&output.stdout);
    GPU_GROUPS
        .into_iter()
        .find(|&name| entry.split(':').next() == Some(name) && entry.trim_end().ends_with(':'))
}

/// Reports, in one finding, the device files of offered units that are missing from `/dev` or have the wrong device
/// number. The fix creates each of them again.
fn missing_unit_files(inventory: &Inventory) -> Option<Finding> {
    let needed: BTreeSet<_> = inventory.offered().iter().flat_map(|found| found.unit.files.iter()).collect();
    let (present, missing): (Vec<DeviceFile>, Vec<_>) =
        needed.into_iter().partition(|&file| device_exists(file));
    if missing.is_empty() {
        return None;
    }
    let paths: Vec<_> = missing.iter().map(|file| file.path()).collect();
    Some(Finding {
        kind: DEVICE_FILE,
        place: "/dev".to_owned(),
        problem: format!("missing, or with the wrong device number: {}", some_of(&paths)),
        fix: missing.iter().map(|&file| recreate_device_file_step(file, &present)).collect(),
    })
}

/// Makes the step that removes `file` and creates it again with `mknod`. The owner and mode are copied from one of the
/// `present` files with the same major number, because the site may restrict its GPUs to one group. If there is no such
/// file, the mode is 666.
fn recreate_device_file_step(file: DeviceFile, present: &[DeviceFile]) -> Step {
    let (path, number) = (file.path(), file.number());
    let folder = path.rsplit_once('/').unwrap_or_default().0;
    let similar_file = present.iter().find(|other| other.number().major == number.major);
    let set_access = match similar_file.map(|other| other.path()) {
        Some(similar) => format!("chown --reference={similar} {path} && chmod --reference={similar} {path}"),
        None => format!("chmod 666 {path}"),
    };
    run(format!(
        "mkdir -p {folder} && rm -f {path} && mknod {path} c {} {} && {set_access}",
        number.major, number.minor
    ))
}
