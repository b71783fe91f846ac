//! What slurmd made of the node when it started, kept for the health check.

use serde::{Deserialize, Serialize};

use crate::inventory::layout::Layout;
use crate::os::stored;
use crate::os::tree::Tree;

const REGISTRATION: &str = "/run/gpufence/slurmd.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Registration {
    /// Why it offers none of the GPUs that it is configured with.
    pub withdrawn: Option<String>,
    pub layout: Layout,
    #[serde(default)]
    pub is_audit: bool,
    /// Its `Gres=`, which a dynamic node has in no file.
    #[serde(default)]
    pub gres: Option<String>,
}

impl Registration {
    pub fn save(&self) {
        stored::save(REGISTRATION.as_ref(), self).unwrap_or_else(|error| log::warn!("{error}"));
    }

    pub fn load() -> Option<Self> {
        stored::load(REGISTRATION.as_ref()).ok()?
    }

    /// Why the running slurmd can start no GPU job.
    pub fn trouble() -> Option<String> {
        let saved = Self::load()?;
        saved
            .withdrawn
            .or_else(|| Some(format!("{}; restart slurmd", saved.layout.check(&Tree::live()).err()?)))
    }
}
