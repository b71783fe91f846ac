//! Reads the indicators of a layout, to note them during discovery and to see later whether they have changed.

use std::time::Duration;

use kernel::files::ReadError;
use kernel::watchdog;
use model::inventory::layout::{Indicator, Layout, LayoutChange};
use model::inventory::{DRM_MAJOR, DeviceFile, GuardedMajor, Inventory};

use super::tree::Tree;
use crate::Engine;

/// How long a check of the layout may wait for a driver.
pub(crate) const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

/// Reads from a tree and notes the answer in a layout, in one call.
pub(super) trait Watch {
    /// Reads `indicator`, notes its value and returns that. Nothing is noted if the read fails.
    fn watch(&mut self, tree: &Tree, indicator: Indicator) -> Result<Option<String>, ReadError>;
    /// Lists `folder`, notes the names and returns them. A missing folder counts as empty, and nothing is noted if the
    /// listing fails.
    fn watch_folder(&mut self, tree: &Tree, folder: &str) -> Result<Vec<String>, ReadError>;
}

impl Watch for Layout {
    fn watch(&mut self, tree: &Tree, indicator: Indicator) -> Result<Option<String>, ReadError> {
        let value = read(tree, &indicator)?;
        self.remember(indicator, value.clone());
        Ok(value)
    }

    fn watch_folder(&mut self, tree: &Tree, folder: &str) -> Result<Vec<String>, ReadError> {
        let names = tree.names(folder)?;
        self.remember(Indicator::Folder(folder.to_owned()), Some(names.join(" ")));
        Ok(names)
    }
}

/// Returns the present value of an indicator, or `None` if it is absent. A missing folder gives the empty string
/// instead, and a link that cannot be read counts as absent.
fn read(tree: &Tree, indicator: &Indicator) -> Result<Option<String>, ReadError> {
    Ok(match indicator {
        Indicator::Text(path) => tree.text(path)?,
        Indicator::Folder(path) => Some(tree.names(path)?.join(" ")),
        Indicator::Link(path) => tree.link(path).map(|target| target.display().to_string()),
        Indicator::Major(driver) => tree.text("proc/devices")?.and_then(|devices| {
            let mut entries = devices.lines().filter_map(|line| line.trim().split_once(' '));
            entries.find(|(_, name)| name == driver).map(|(major, _)| major.to_owned())
        }),
    })
}

/// Reads the indicators of `layout` that `is_wanted` picks, and returns those that have changed. A file or folder that
/// cannot be read counts as unchanged.
pub(super) fn changes(
    layout: &Layout,
    tree: &Tree,
    is_wanted: impl Fn(&Indicator) -> bool,
) -> Vec<LayoutChange> {
    layout.changes(is_wanted, |indicator| read(tree, indicator))
}

impl Engine {
    /// Fails with the first way in which this machine differs from `layout`. A file that cannot be read or hangs counts
    /// as unchanged. Reads that a driver can block run in a child process, and if that gives no answer in time, the
    /// whole check passes.
    pub fn check_layout(&self, layout: &Layout) -> Result<(), LayoutChange> {
        let check = || changes(layout, &Tree::live(), |_| true).into_iter().next().map_or(Ok(()), Err);
        let can_block = layout.indicators().any(|indicator| matches!(indicator, Indicator::Text(_)));
        if can_block { watchdog::run(self.time_for(CHECK_TIMEOUT), check).unwrap_or(Ok(())) } else { check() }
    }
}

/// Makes an older inventory guard the device numbers that a driver reload may have given to GPUs since: a changed major
/// is closed too, and a DRM minor whose link has changed is no longer spared. The units stay as they are. It reads
/// nothing that a driver can block.
pub fn guard_against_changes(inventory: &mut Inventory) {
    let affects_guards =
        |indicator: &Indicator| matches!(indicator, Indicator::Link(_) | Indicator::Major(_));
    for change in changes(&inventory.layout, &Tree::live(), affects_guards) {
        if let Indicator::Link(path) = change.indicator {
            // This file's minor was spared because its device was no GPU, which is no longer known.
            let file = path.rsplit('/').next().and_then(DeviceFile::from_drm_name);
            for guarded in inventory.guarded.iter_mut().filter(|guarded| guarded.major == DRM_MAJOR) {
                guarded.spared.retain(|&minor| file.is_none_or(|file| file.number().minor != minor));
            }
        } else if let Some(new_major) = change.now.and_then(|major| major.parse().ok()) {
            inventory.guarded.push(GuardedMajor::closed(new_major));
        }
    }
}
