//! Reads this host's PBS settings from the environment and `/etc/pbs.conf`.

use std::path::PathBuf;

use crate::text::lines;

/// Returns a PBS setting such as `PBS_EXEC`, from the environment or else from the file `PBS_CONF_FILE` (by default
/// /etc/pbs.conf). A file that cannot be read gives `None`, as a missing setting does. Use this only in commands that a
/// person runs, because it trusts the environment.
pub fn get(name: &str) -> Option<String> {
    std::env::var(name).ok().or_else(|| {
        let path = PathBuf::from(std::env::var_os("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into()));
        Some(lines::setting(&lines::read(&path).ok()?, name)?.1.to_owned())
    })
}

/// Whether this host starts the `daemon`, which is `SERVER`, `SCHED` or `MOM`.
pub fn starts(daemon: &str) -> bool {
    get(&format!("PBS_START_{daemon}")).is_some_and(|value| value == "1")
}

/// Returns the folder with PBS's commands, such as qmgr, or `None` if `PBS_EXEC` is not set.
pub fn commands() -> Option<PathBuf> {
    Some(PathBuf::from(get("PBS_EXEC")?).join("bin"))
}

/// Returns the folder that holds MoM's `mom_priv`, or `None` if neither `PBS_MOM_HOME` nor `PBS_HOME` is set.
pub fn mom_home() -> Option<PathBuf> {
    get("PBS_MOM_HOME").or_else(|| get("PBS_HOME")).map(PathBuf::from)
}

/// Returns the name of this host's natural vnode, which is `PBS_MOM_NODE_NAME` or else the short host name.
pub fn mom_name() -> String {
    get("PBS_MOM_NODE_NAME").unwrap_or_else(kernel::host_name::short_host_name)
}
