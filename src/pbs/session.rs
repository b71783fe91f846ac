//! The processes that `pbs_attach` adds to a job: the owner's, in one session.

use std::fs;

use super::orders::Objection;

/// MoM runs the hook before it checks the process, so the check is ours.
pub fn processes(pid: u32, owner: u32) -> Result<Vec<u32>, Objection> {
    let Some(session) = session_if_owned(pid, owner) else {
        return Err(Objection::Refuse(format!("process {pid} is not the job owner's")));
    };
    let names = fs::read_dir("/proc").map_err(Objection::fail)?.flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    Ok(pids.filter(|&pid| session_if_owned(pid, owner) == Some(session)).collect())
}

fn session_if_owned(pid: u32, owner: u32) -> Option<u32> {
    // The process chooses the bytes of its name, but the kernel escapes line ends in it.
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = |key| {
        let line = status.lines().find_map(|line| line.strip_prefix(key))?;
        line.split_whitespace().map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()
    };
    // Session 0 is the kernel's or another namespace's, and 1 is init's. MoM attaches neither.
    let session = numbers("NSsid:")?.first().copied().filter(|&session| session > 1);
    session.filter(|_| numbers("Uid:") == Some(vec![owner; 4]))
}
