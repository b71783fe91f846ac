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

/// Returns the folder with PBS's commands, such as qmgr, or `None` if `PBS_EXEC` is not set.
pub fn commands() -> Option<PathBuf> {
    Some(PathBuf::from(get("PBS_EXEC")?).join("bin"))
}
