//! The inventory as root last found it, for processes that are inside a fence or must not wait.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Inventory;
use crate::tree::{self, ReadError};

const FOLDER: &str = "/run/gpufence";
pub const PATH: &str = "/run/gpufence/inventory.json";
const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("cannot write {PATH}: {0}")]
    Unwritable(io::Error),
    #[error("the saved inventory is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("the saved inventory has format {0}, and this release knows only {FORMAT}")]
    UnknownFormat(u32),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// The one encoding of whatever holds an inventory and may be read by another release.
pub fn encode<T: Serialize>(content: &T) -> Vec<u8> {
    serde_json::to_vec(&Versioned { format: FORMAT, content }).expect("plain data has a JSON form")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, SnapshotError> {
    match serde_json::from_slice(bytes) {
        Ok(Versioned { format: FORMAT, content }) => Ok(content),
        Ok(Versioned { format, .. }) => Err(SnapshotError::UnknownFormat(format)),
        Err(damage) => match serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(bytes) {
            Ok(Versioned { format, .. }) if format != FORMAT => Err(SnapshotError::UnknownFormat(format)),
            _ => Err(damage.into()),
        },
    }
}

/// The snapshot holds the hardware as found, before the site's configuration is applied.
pub fn load() -> Result<Option<Inventory>, SnapshotError> {
    tree::read_text(Path::new(PATH))?.map(|text| decode(text.as_bytes())).transpose()
}

/// Replaces the snapshot in one step, readable by all whatever the umask.
pub fn save(inventory: &Inventory) -> Result<(), SnapshotError> {
    let draft = format!("{PATH}.{}", std::process::id());
    let write = || {
        fs::create_dir_all(FOLDER)?;
        fs::set_permissions(FOLDER, Permissions::from_mode(0o755))?;
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o644).open(&draft)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(&encode(inventory))?;
        fs::rename(&draft, PATH)
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        SnapshotError::Unwritable(cause)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples;

    #[test]
    fn another_format_is_told_from_damage() {
        let whole = encode(&examples::mixed_node());
        assert_eq!(decode::<Inventory>(&whole).unwrap().offered().len(), 6);
        assert!(matches!(decode::<Inventory>(&whole[..100]), Err(SnapshotError::Damaged(_))));
        let later = br#"{"format": 2, "content": "something else"}"#;
        assert!(matches!(decode::<Inventory>(later), Err(SnapshotError::UnknownFormat(2))));
    }
}
