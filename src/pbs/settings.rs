//! Where this host's PBS is, by `/etc/pbs.conf`.

use std::path::{Path, PathBuf};

use crate::tree;

/// `name` is `PBS_EXEC` or `PBS_HOME`. For commands that a person runs, since the environment has a say.
pub fn folder(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from).or_else(|| {
        let path = std::env::var_os("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into());
        let text = tree::read_text(Path::new(&path)).ok()??;
        text.lines().rev().find_map(|line| Some(line.trim().strip_prefix(name)?.strip_prefix('=')?.into()))
    })
}
