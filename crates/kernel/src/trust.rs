//! Checks that only root can have written a file, before root runs it or loads it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
/// In a folder with this bit, such as `/tmp`, a user cannot replace another's file.
const STICKY: u32 = 0o1000;

/// Why root does not run or load a file.
#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error("cannot check who can change {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("root does not trust {}, because {} {weakness}", file.display(), weak_part.display())]
    Changeable { file: PathBuf, weak_part: PathBuf, weakness: Weakness },
}

/// A way in which somebody other than root can change a file or a folder.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Weakness {
    #[error("belongs to user {0}; give it to root")]
    Owner(u32),
    #[error("can be written by group {0}; remove that with chmod g-w")]
    Group(u32),
    #[error("can be written by all users; remove that with chmod o-w")]
    Everyone,
}

/// Returns the real path of `file` if this process may run or load it. Use that path, since it has no link that
/// could be changed afterwards.
///
/// Root requires that the file and each folder above it pass [`weakness`]. Any other user may run any file.
pub fn trusted_path(file: &Path) -> Result<PathBuf, TrustError> {
    let unreadable = |cause| TrustError::Unreadable { path: file.to_owned(), cause };
    let real = file.canonicalize().map_err(unreadable)?;
    if !crate::users::is_root() {
        return Ok(real);
    }
    for part in real.ancestors() {
        let metadata = part.metadata().map_err(unreadable)?;
        if let Some(weakness) = weakness(metadata.uid(), metadata.gid(), metadata.mode()) {
            return Err(TrustError::Changeable {
                file: file.to_owned(),
                weak_part: part.to_owned(),
                weakness,
            });
        }
    }
    Ok(real)
}

/// Says how somebody other than root could change a file or folder with this owner, group and mode.
///
/// A group may write to a folder, as `staff` may to `/usr/local` on older Debian systems. What a member puts
/// there is not root's, and so fails this check itself.
fn weakness(owner: u32, group: u32, mode: u32) -> Option<Weakness> {
    let is_folder = mode & libc::S_IFMT == libc::S_IFDIR;
    if owner != 0 {
        Some(Weakness::Owner(owner))
    } else if mode & OTHERS_WRITE != 0 && !(is_folder && mode & STICKY != 0) {
        Some(Weakness::Everyone)
    } else if mode & GROUP_WRITES != 0 && group != 0 && !is_folder {
        Some(Weakness::Group(group))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use libc::{S_IFDIR, S_IFREG};

    use super::*;

    #[test]
    fn only_what_root_alone_can_change_is_trusted() {
        for (owner, group, mode, expected) in [
            (0, 50, S_IFREG | 0o755, None),
            (0, 0, S_IFREG | 0o775, None),
            (7, 0, S_IFREG | 0o555, Some(Weakness::Owner(7))),
            (0, 50, S_IFREG | 0o775, Some(Weakness::Group(50))),
            (0, 0, S_IFREG | 0o1757, Some(Weakness::Everyone)),
            (0, 50, S_IFDIR | 0o2775, None),
            (0, 0, S_IFDIR | 0o1777, None),
            (0, 0, S_IFDIR | 0o777, Some(Weakness::Everyone)),
            (7, 0, S_IFDIR | 0o755, Some(Weakness::Owner(7))),
        ] {
            assert_eq!(weakness(owner, group, mode), expected, "{owner}:{group} {mode:o}");
        }
    }
}
