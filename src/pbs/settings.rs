//! Where this host's PBS is, by `/etc/pbs.conf`.

use std::path::PathBuf;

use crate::text::lines;

/// `name` is `PBS_EXEC` or the like. For commands that a person runs, since the environment has a say.
pub fn get(name: &str) -> Option<String> {
    std::env::var(name).ok().or_else(|| {
        let path = PathBuf::from(std::env::var_os("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into()));
        Some(lines::setting(&lines::read(&path).ok()?, name)?.1.to_owned())
    })
}

pub fn commands() -> Option<PathBuf> {
    Some(PathBuf::from(get("PBS_EXEC")?).join("bin"))
}
