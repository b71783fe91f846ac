//! The fence on cgroup v2: a BPF program, attached beside whatever else applies.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::program::Instruction;
use super::{FenceError, bpf};

pub fn apply(path: &Path, program: &[Instruction]) -> Result<(), FenceError> {
    let cgroup = File::open(path).map_err(FenceError::at("open", path))?;
    let listing = || FenceError::at("list the device filters of", path);
    let own = bpf::attached(&cgroup).map_err(listing())?;
    if !own.ids.is_empty() && !own.allows_more() {
        return Err(FenceError::Occupied(path.to_owned()));
    }
    let ours = bpf::load(program).map_err(FenceError::at("load a BPF device filter for", path))?;

    // An ancestor's overridable filter stops applying once this cgroup has a program. Only the
    // nearest can be of that kind, so it is attached here first and no moment passes without it.
    let inherited = if own.ids.is_empty() { nearest_inherited(&cgroup).map_err(listing())? } else { None };
    for program in inherited.iter().chain([&ours]) {
        let action = "attach a device filter (which an ancestor's exclusive one would forbid) to";
        bpf::attach(&cgroup, program).map_err(FenceError::at(action, path))?;
    }
    Ok(())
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
