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
    #[error("has an access control list that lets others write; remove that with setfacl -b")]
    AccessList,
}

/// Returns the real path of `file` if this process may run or load it.
///
/// Root requires that no other user can change the file, a folder above it, or a folder that holds a link on the way
/// to it. Any other user may run any file that exists.
pub fn trusted_path(file: &Path) -> Result<PathBuf, TrustError> {
    let unreadable = |cause| TrustError::Unreadable { path: file.to_owned(), cause };
    let real = file.canonicalize().map_err(unreadable)?;
    if !crate::users::is_root() {
        return Ok(real);
    }
    match std::path::absolute(file).and_then(|file| first_weak_part(&file)).map_err(unreadable)? {
        Some((weak_part, weakness)) => {
            Err(TrustError::Changeable { file: file.to_owned(), weak_part, weakness })
        }
        None => Ok(real),
    }
}

/// Walks from `/` down to the absolute `path`, and through each link on the way. Returns the first file or folder
/// that somebody other than root can change, if there is one.
fn first_weak_part(path: &Path) -> io::Result<Option<(PathBuf, Weakness)>> {
    for part in Vec::from_iter(path.ancestors()).into_iter().rev() {
        let metadata = part.symlink_metadata()?;
        let found = if metadata.is_symlink() && metadata.uid() == 0 {
            first_weak_part(&part.with_file_name(part.read_link()?))?
        } else {
            weakness(metadata.uid(), metadata.gid(), metadata.mode(), || has_access_list(part))
                .map(|weakness| (part.to_owned(), weakness))
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

/// Says how somebody other than root could change a file or folder with this owner, group and mode, if anybody could. A
/// sticky folder of root's counts as safe, and so does write access for group 0 without an access control list.
///
/// With such a list, the mode shows the most that the list allows in place of the group's rights.
fn weakness(owner: u32, group: u32, mode: u32, has_access_list: impl Fn() -> bool) -> Option<Weakness> {
    let is_sticky_folder = mode & libc::S_IFMT == libc::S_IFDIR && mode & STICKY != 0;
    if owner != 0 {
        Some(Weakness::Owner(owner))
    } else if is_sticky_folder {
        None
    } else if mode & OTHERS_WRITE != 0 {
        Some(Weakness::Everyone)
    } else if mode & GROUP_WRITES == 0 {
        None
    } else if group != 0 {
        Some(Weakness::Group(group))
    } else {
        has_access_list().then_some(Weakness::AccessList)
    }
}

/// Whether `path` has a POSIX access control list. It is false if that cannot be read.
fn has_access_list(path: &Path) -> bool {
    rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0][..]).is_ok()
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
            (0, 50, S_IFDIR | 0o2775, Some(Weakness::Group(50))),
            (0, 0, S_IFDIR | 0o1777, None),
            (0, 0, S_IFDIR | 0o777, Some(Weakness::Everyone)),
            (7, 0, S_IFDIR | 0o755, Some(Weakness::Owner(7))),
        ] {
            assert_eq!(weakness(owner, group, mode, || false), expected, "{owner}:{group} {mode:o}");
        }
        assert_eq!(weakness(0, 0, S_IFREG | 0o775, || true), Some(Weakness::AccessList));
        assert_eq!(weakness(0, 0, S_IFREG | 0o755, || true), None);
    }
}
