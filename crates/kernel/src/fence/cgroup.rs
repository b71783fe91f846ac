//! Finds the cgroup hierarchy that controls devices and a process's place in it, and makes and removes cgroups.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::FenceError;

/// Which of the kernel's two cgroup interfaces controls devices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Version {
    V1,
    V2,
}

/// The mounted tree of cgroups that controls access to devices.
#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    version: Version,
    mount_point: PathBuf,
    /// The cgroup that is seen at the mount point. In a container it is not always `/`.
    mounted_cgroup: PathBuf,
}

/// One cgroup of that tree, named by its folder. It need not exist.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    pub version: Version,
    pub path: PathBuf,
}

impl Hierarchy {
    /// Finds the hierarchy among this process's mounts. On a host with both versions it is the v1 devices
    /// controller, since schedulers keep their jobs there.
    pub fn find() -> Result<Self, FenceError> {
        let mounts = read_proc("/proc/self/mountinfo")?;
        let mut candidates: Vec<_> = mounts.lines().rev().filter_map(Self::from_mount).collect();
        candidates.sort_by_key(|hierarchy| hierarchy.version == Version::V2);
        candidates.into_iter().find(Self::is_visible).ok_or(FenceError::NoHierarchy)
    }

    /// Parses a line of `/proc/self/mountinfo`. Returns `None` if that mount cannot control devices.
    fn from_mount(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] if options.split(',').any(|option| option == "devices") => Version::V1,
            ["cgroup2", ..] => Version::V2,
            _ => return None,
        };
        let unescape = |path: &str| PathBuf::from(path.replace("\\040", " ").replace("\\134", "\\"));
        let mut paths = mount.split(' ').skip(3).map(unescape);
        Some(Self { version, mounted_cgroup: paths.next()?, mount_point: paths.next()? })
    }

    /// Whether the mount point really leads to this hierarchy. A mount stays listed after another has covered it.
    fn is_visible(&self) -> bool {
        let magic = match self.version {
            Version::V1 => libc::CGROUP_SUPER_MAGIC,
            Version::V2 => libc::CGROUP2_SUPER_MAGIC,
        };
        rustix::fs::statfs(&self.mount_point).is_ok_and(|filesystem| filesystem.f_type == magic)
    }

    /// Returns the cgroup that the process `pid` is in now. It fails if there is no such process, or if that cgroup is
    /// outside what is mounted.
    pub fn cgroup_of(&self, pid: u32) -> Result<Cgroup, FenceError> {
        self.locate(&read_proc(&format!("/proc/{pid}/cgroup"))?).ok_or(FenceError::OutsideMount(pid))
    }

    /// Returns the cgroup that this process is in now.
    pub fn own_cgroup(&self) -> Result<Cgroup, FenceError> {
        self.cgroup_of(std::process::id())
    }

    /// Returns the cgroup at the mount point.
    pub fn top(&self) -> Cgroup {
        Cgroup { version: self.version, path: self.mount_point.clone() }
    }

    /// Returns a cgroup's path without the mount point. A path that is not below the mount point is returned unchanged.
    pub fn relative<'a>(&self, cgroup: &'a Cgroup) -> &'a Path {
        cgroup.path.strip_prefix(&self.mount_point).unwrap_or(&cgroup.path)
    }

    /// Finds this hierarchy's cgroup in the text of `/proc/PID/cgroup`. Returns `None` if the text has no line for this
    /// hierarchy, or if the cgroup is outside the mount.
    fn locate(&self, memberships: &str) -> Option<Cgroup> {
        let path = path_in(memberships, if self.version == Version::V1 { "devices" } else { "" })?;
        let below = path.strip_prefix(&self.mounted_cgroup).ok().filter(|below| !below.starts_with(".."))?;
        Some(Cgroup { version: self.version, path: self.mount_point.join(below) })
    }
}

/// Returns a process's cgroup in the v1 hierarchy of `controller`, such as `freezer` or `name=systemd`, as a path from
/// that hierarchy's top. It is `None` if there is no such hierarchy, or the process cannot be read.
pub fn membership(pid: u32, controller: &str) -> Option<PathBuf> {
    path_in(&read_proc(&format!("/proc/{pid}/cgroup")).ok()?, controller).map(Path::to_owned)
}

/// Returns the path on a controller's line in the text of `/proc/PID/cgroup`. Cgroup v2's line has an empty name.
fn path_in<'a>(memberships: &'a str, controller: &str) -> Option<&'a Path> {
    memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|listed| listed == controller).then_some(Path::new(path))
    })
}

impl Cgroup {
    /// Returns the last part of its path.
    pub fn name(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    /// Returns the cgroup called `name` below this one, without making it.
    pub fn child(&self, name: &str) -> Self {
        Self { version: self.version, path: self.path.join(name) }
    }

    /// Whether `other` is this cgroup or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        other.path.starts_with(&self.path)
    }

    /// Returns the cgroup above this one, going by the path alone. For the top of a hierarchy that is a folder which is
    /// no cgroup; only `/` gives `None`.
    pub fn parent(&self) -> Option<Self> {
        Some(Self { version: self.version, path: self.path.parent()?.to_owned() })
    }

    /// Returns its inode number, which tells it from a later cgroup at the same path, or `None` if it does not exist or
    /// cannot be examined.
    pub fn inode(&self) -> Option<u64> {
        fs::metadata(&self.path).ok().map(|metadata| metadata.ino())
    }

    /// Whether it exists and root owns it. Its name proves nothing, since a user with a delegated cgroup can make one
    /// of any name.
    pub fn is_owned_by_root(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.uid() == 0)
    }

    /// Makes the cgroup with mode 0755, whatever the umask is, in place of an empty one of the same name. Its parent
    /// must exist. One that cannot be removed, as when it has processes, is kept with its filters and that is no error,
    /// but empty cgroups below it may be removed.
    pub fn create(&self) -> Result<(), FenceError> {
        self.remove();
        match DirBuilder::new().mode(0o755).create(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.and_then(|()| fs::set_permissions(&self.path, Permissions::from_mode(0o755))),
        }
        .map_err(FenceError::at("create the cgroup", &self.path))
    }

    /// Removes the cgroup and those below it, without waiting, and returns whether it is gone or never existed. The
    /// kernel refuses while a process is inside, but some empty cgroups below may have been removed by then.
    pub fn remove(&self) -> bool {
        let rmdir =
            || fs::remove_dir(&self.path).map_or_else(|error| error.kind() == ErrorKind::NotFound, |()| true);
        rmdir() || (self.children().iter().all(Self::remove) && rmdir())
    }

    /// Returns the cgroups directly below this one, or none if they cannot be listed.
    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| Self { version: self.version, path: entry.path() }).collect()
    }
}

/// Reads a file of `/proc` as text. Bytes that are not UTF-8 are replaced, since any user who can mount something
/// or name a cgroup can put them there.
fn read_proc(path: &str) -> Result<String, FenceError> {
    Ok(String::from_utf8_lossy(&fs::read(path).map_err(FenceError::at("read", path))?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HYBRID: &str = "5:cpu,devices:/box/slurm/job_7\n4:memory:/other\n0::/a:b\n";

    fn locate(mount: &str, memberships: &str) -> Option<PathBuf> {
        Some(Hierarchy::from_mount(mount)?.locate(memberships)?.path)
    }

    #[test]
    fn a_process_is_found_below_the_part_of_the_tree_that_is_mounted() {
        let v1 = r"40 30 0:35 /box /my\040cgroups rw shared:9 - cgroup none rw,cpu,devices";
        assert_eq!(locate(v1, HYBRID), Some("/my cgroups/slurm/job_7".into()));
        let v2 = "41 30 0:36 / /unified rw - cgroup2 cgroup2 rw";
        assert_eq!(locate(v2, HYBRID), Some("/unified/a:b".into()));
        assert_eq!(locate(v2, "0::/../outside\n"), None);
        assert_eq!(locate("42 30 0:37 / /memory rw - cgroup none rw,memory", HYBRID), None);
    }
}
