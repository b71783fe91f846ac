//! Checks what must be running on an execution host: our service, and LSF's daemons inside the denial.

use std::os::unix::net::UnixStream;

use gpufence::lsf::daemons;
use gpufence::lsf::protocol::SOCKET;
use kernel::fence::{Hierarchy, denial};

use super::UNREADABLE;
use crate::check::finding::{Finding, Kind, error, manual, run};

const SERVICE: Kind = error("lsf-service-down", "every job that reserves units goes back to pending");
const OPEN: Kind =
    error("lsf-daemon-open", "`lsrun`, and jobs in queues without gpufence's lines, open every GPU");

/// Reports it if the gpufence-lsf service does not accept a connection on its socket.
pub fn check_service() -> Option<Finding> {
    let error = UnixStream::connect(SOCKET).err()?;
    Some(SERVICE.at(
        SOCKET,
        format!("the service does not answer: {error}"),
        run("systemctl restart gpufence-lsf"),
    ))
}

/// Reports the first LSF daemon that is not seen to be in the denial, the cgroup in which no GPU opens; what it starts
/// could open every GPU. The finding is that this is unchecked if the user is not root, if there is no cgroup
/// hierarchy, or if the daemons that run are denied but sbatchd is not among them.
pub fn check_daemons_denied() -> Option<Finding> {
    let unchecked = |problem: &str, fix| Some(UNREADABLE.at("sbatchd and res", problem, manual(fix)));
    if !kernel::users::is_root() {
        return unchecked("only root can find LSF's daemons", "Run `gpufence check lsf` as root.");
    }
    let hierarchy = match Hierarchy::find() {
        Ok(hierarchy) => hierarchy,
        Err(error) => return unchecked(&error.to_string(), "Mount the cgroups, and check again."),
    };
    let open = daemons::outside_jobs(&hierarchy)
        .find(|daemon| !hierarchy.cgroup_of(daemon.pid).is_ok_and(|cgroup| denial::is_denied(&cgroup)));
    match open {
        Some(daemon) => Some(OPEN.at(
            daemon.program().unwrap_or("sbatchd or res".into()).display(),
            format!("process {} is outside the cgroup that closes the GPUs to LSF's daemons", daemon.pid),
            run("gpufence lsf deny"),
        )),
        None if daemons::sbatchd().is_none() => {
            unchecked("sbatchd is not running", "Start LSF on this host, and check again.")
        }
        None => None,
    }
}
