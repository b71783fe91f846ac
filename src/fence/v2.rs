//! The fence on cgroup v2: a BPF program, attached beside whatever else applies.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::program::Instruction;
use super::{FenceError, bpf};

const FENCE: &str = "gpufence";
const DENIAL: &str = "gpufence_denial";

pub fn apply(path: &Path, program: &[Instruction]) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    let listing = || FenceError::at("list the device filters of", path);
    let own = bpf::attached(&cgroup).map_err(listing())?;
    if !own.ids.is_empty() && !own.allows_more() {
        return Err(FenceError::Occupied(path.to_owned()));
    }
    let ours = bpf::load(program, FENCE).map_err(FenceError::at("load a BPF device filter for", path))?;

    // An ancestor's overridable filter stops applying once this cgroup has a program. Only the
    // nearest can be of that kind, so it is attached here first and no moment passes without it.
    let inherited = if own.ids.is_empty() { nearest_inherited(&cgroup).map_err(listing())? } else { None };
    let inherited = inherited.filter(|program| !is_our_denial(program));
    for program in inherited.iter().chain([&ours]) {
        let action = "attach a device filter (which an ancestor's exclusive one would forbid) to";
        bpf::attach(&cgroup, program, bpf::ALLOW_MULTI).map_err(FenceError::at(action, path))?;
    }
    Ok(())
}

/// Attaches a program that gives way to any below it, in place of our earlier one.
pub fn deny_overridably(path: &Path, program: &[Instruction]) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    for (depth, ancestor) in
        path.ancestors().take_while(|folder| folder.join("cgroup.procs").exists()).enumerate()
    {
        let programs = File::open(ancestor).and_then(|folder| bpf::attached(&folder));
        let programs = programs.map_err(FenceError::at("list the device filters of", ancestor))?;
        let is_ours = |&id: &u32| bpf::program_by_id(id).is_ok_and(|program| is_our_denial(&program));
        // Ours would replace another's here, and override one above that allows it.
        if !programs.ids.iter().all(is_ours) && (depth == 0 || !programs.allows_more()) {
            return Err(FenceError::Occupied(ancestor.to_owned()));
        }
    }
    let ours = bpf::load(program, DENIAL).map_err(FenceError::at("load a BPF device filter for", path))?;
    bpf::attach(&cgroup, &ours, bpf::ALLOW_OVERRIDE)
        .map_err(FenceError::at("attach a device filter to", path))
}

fn is_our_denial(program: &OwnedFd) -> bool {
    bpf::name_of(program).is_ok_and(|name| name == bpf::padded(DENIAL))
}

fn nearest_inherited(cgroup: &File) -> io::Result<Option<OwnedFd>> {
    // Slurm replaces a job's filter at each new step, so an id can be gone when we ask for it.
    let mut tries_left = 20;
    loop {
        let Some(&nearest) = bpf::effective(cgroup)?.ids.first() else { return Ok(None) };
        match bpf::program_by_id(nearest) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && tries_left > 0 => tries_left -= 1,
            program => return program.map(Some),
        }
    }
}
