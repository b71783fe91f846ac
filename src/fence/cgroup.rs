//! Finds the cgroup hierarchy that controls devices, and a process's place in it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::FenceError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    V1,
    V2,
}

#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    version: Version,
    mount_point: PathBuf,
    /// The cgroup that is seen at the mount point. In a container it is not always `/`.
    mounted_cgroup: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    pub version: Version,
    pub path: PathBuf,
}

impl Hierarchy {
    /// On a hybrid host this is the v1 devices controller, where schedulers keep their jobs.
    pub fn find() -> Result<Self, FenceError> {
        let mounts = read_proc("/proc/self/mountinfo")?;
        let mut candidates: Vec<_> = mounts.lines().rev().filter_map(Self::from_mount).collect();
        candidates.sort_by_key(|hierarchy| hierarchy.version == Version::V2);
        candidates.into_iter().find(Self::is_visible).ok_or(FenceError::NoHierarchy)
    }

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

    /// A mount stays listed after another has covered it.
    fn is_visible(&self) -> bool {
        let magic = match self.version {
            Version::V1 => libc::CGROUP_SUPER_MAGIC,
            Version::V2 => libc::CGROUP2_SUPER_MAGIC,
        };
        rustix::fs::statfs(&self.mount_point).is_ok_and(|filesystem| filesystem.f_type == magic)
    }

    pub fn cgroup_of(&self, pid: u32) -> Result<Cgroup, FenceError> {
        self.locate(&read_proc(&format!("/proc/{pid}/cgroup"))?).ok_or(FenceError::OutsideMount(pid))
    }

    fn locate(&self, memberships: &str) -> Option<Cgroup> {
        let path = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let wanted = if self.version == Version::V1 { "devices" } else { "" };
            controllers.split(',').any(|controller| controller == wanted).then_some(Path::new(path))
        })?;
        let below = path.strip_prefix(&self.mounted_cgroup).ok().filter(|below| !below.starts_with(".."))?;
        Some(Cgroup { version: self.version, path: self.mount_point.join(below) })
    }
}

impl Cgroup {
    pub fn create_child(&self, name: &str) -> Result<Self, FenceError> {
        let path = self.path.join(name);
        fs::create_dir(&path).map_err(FenceError::at("create the cgroup", &path))?;
        Ok(Self { version: self.version, path })
    }

    /// Moves the calling process, which must have one thread, into this cgroup.
    pub fn enter(&self) -> Result<(), FenceError> {
        self.door()?.write_all(b"0").map_err(FenceError::at("enter the cgroup", &self.path))
    }

    /// The file to which a process with one thread writes `0` in order to enter.
    pub(super) fn door(&self) -> Result<File, FenceError> {
        // Moving a thread rather than a process spares a lock that all of the machine's forks share.
        let path = self.path.join(if self.version == Version::V1 { "tasks" } else { "cgroup.procs" });
        File::options().write(true).open(&path).map_err(FenceError::at("open", &path))
    }
}

/// Any user who can mount or name a cgroup chooses bytes in these files, so they need not be UTF-8.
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
