//! Applies a fence on cgroup v2, by attaching a BPF device filter beside those that already apply.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::program::Instruction;
use super::{FenceError, bpf};

/// The name in the kernel of a filter that `apply` attaches.
const FENCE_NAME: &str = "gpufence";
/// The name in the kernel of a filter that `deny_overridably` attaches.
const DENIAL_NAME: &str = "gpufence_denial";

/// Attaches `program` to the cgroup at `path`, and keeps in force the filters that applied to it before, except our own
/// inherited overridable denial. Each call adds another filter. It fails if the cgroup or an ancestor has a filter that
/// allows no other.
pub fn apply(path: &Path, program: &[Instruction]) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    let cannot_list = || FenceError::at("list the device filters of", path);
    let existing = bpf::attached(&cgroup).map_err(cannot_list())?;
    if !existing.ids.is_empty() && !existing.allows_more() {
        return Err(FenceError::Occupied(path.to_owned()));
    }
    let ours =
        bpf::load(program, FENCE_NAME).map_err(FenceError::at("load a BPF device filter for", path))?;

    // An ancestor's overridable filter stops applying as soon as this cgroup has a filter of its own. Only
    // the nearest inherited filter can be overridable, so we attach that one here first, and it never lapses.
    let inherited = if existing.ids.is_empty() {
        nearest_inherited_filter(&cgroup).map_err(cannot_list())?
    } else {
        None
    };
    let inherited = inherited.filter(|program| !is_our_denial(program));
    for program in inherited.iter().chain([&ours]) {
        let action = "attach a device filter (a cgroup above may have one that allows no other) to";
        bpf::attach(&cgroup, program, bpf::ALLOW_MULTI).map_err(FenceError::at(action, path))?;
    }
    Ok(())
}

/// Attaches `program` to the cgroup at `path` as a default, which a filter on a descendant overrides. It
/// replaces our earlier one. Fails if it would disable someone else's filter.
pub fn deny_overridably(path: &Path, program: &[Instruction]) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    for (depth, ancestor) in
        path.ancestors().take_while(|folder| folder.join("cgroup.procs").exists()).enumerate()
    {
        let programs = File::open(ancestor).and_then(|folder| bpf::attached(&folder));
        let programs = programs.map_err(FenceError::at("list the device filters of", ancestor))?;
        let is_ours = |&id: &u32| bpf::program_by_id(id).is_ok_and(|program| is_our_denial(&program));
        // Ours would replace any other filter on this cgroup, and override an ancestor's overridable one.
        if !programs.ids.iter().all(is_ours) && (depth == 0 || !programs.allows_more()) {
            return Err(FenceError::Occupied(ancestor.to_owned()));
        }
    }
    let ours =
        bpf::load(program, DENIAL_NAME).map_err(FenceError::at("load a BPF device filter for", path))?;
    bpf::attach(&cgroup, &ours, bpf::ALLOW_OVERRIDE)
        .map_err(FenceError::at("attach a device filter to", path))
}

/// Takes the filter that `deny_overridably` attached off the cgroup at `path`, if it has one. Any other filter stays.
pub fn remove_denial(path: &Path) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    for id in bpf::attached(&cgroup).map_err(FenceError::at("list the device filters of", path))?.ids {
        let program = bpf::program_by_id(id).map_err(FenceError::at("open a device filter of", path))?;
        if is_our_denial(&program) {
            bpf::detach(&cgroup, &program).map_err(FenceError::at("detach a device filter from", path))?;
        }
    }
    Ok(())
}

/// Whether `program` was loaded by `deny_overridably`, judging by its name.
fn is_our_denial(program: &OwnedFd) -> bool {
    bpf::name_of(program).is_ok_and(|name| name == bpf::padded(DENIAL_NAME))
}

/// Opens the filter that `cgroup` inherits from the nearest ancestor that has one, if any does.
fn nearest_inherited_filter(cgroup: &File) -> io::Result<Option<OwnedFd>> {
    // A scheduler may replace a job's filter at each new step, so an id can be gone by the time we open it.
    let mut tries_left = 20;
    loop {
        let Some(&nearest) = bpf::effective(cgroup)?.ids.first() else { return Ok(None) };
        match bpf::program_by_id(nearest) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && tries_left > 0 => tries_left -= 1,
            program => return program.map(Some),
        }
    }
}
