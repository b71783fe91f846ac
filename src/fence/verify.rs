//! Holds what really opens against what a grant says should.

use std::ffi::CString;
use std::fmt;

use rustix::fs::Access;
use rustix::io::Errno;

use super::probe::{self, Probe, Question};
use super::{Cgroup, FenceError};
use crate::grant::Grant;
use crate::inventory::{DeviceFile, DeviceNumber, Unit};
use crate::os::tree::{ReadError, Tree};

const MAX_NAMED: usize = 4;
const NOBODY: u32 = 65534;

/// The device files that this machine has in the places where GPUs have theirs.
pub struct DeviceFiles(Vec<(CString, DeviceNumber)>);

/// How one file of a guarded major answered.
#[derive(Debug)]
pub struct Observation {
    pub path: String,
    pub number: DeviceNumber,
    pub granted: bool,
    pub answer: Result<(), Errno>,
}

impl DeviceFiles {
    /// Looks at `/dev` itself rather than at the inventory, so that files which nobody expected are tried too.
    pub fn find() -> Result<Self, ReadError> {
        let mut files = Vec::new();
        for (folder, prefix) in [("dev", "nvidia"), ("dev/nvidia-caps", ""), ("dev/dri", "")] {
            for name in Tree::live().names(folder)?.iter().filter(|name| name.starts_with(prefix)) {
                let path = format!("/{folder}/{name}");
                files.extend(
                    DeviceNumber::of(path.as_ref())
                        .and_then(|number| Some((CString::new(path).ok()?, number))),
                );
            }
        }
        Ok(Self(files))
    }

    pub fn is_any_denied(&self) -> bool {
        self.0.iter().any(|(path, _)| probe::ask_here(&(path, Access::READ_OK)) == Err(Errno::PERM))
    }

    /// What the calling process can open.
    pub fn observe_here(&self, grant: &Grant) -> Vec<Observation> {
        let (questions, observations) = self.questions(grant);
        answered(observations, questions.iter().map(probe::ask_here))
    }

    /// What a process in `cgroup` can open.
    pub fn observe_inside(&self, cgroup: &Cgroup, grant: &Grant) -> Result<Vec<Observation>, FenceError> {
        self.observe(cgroup, None, None, grant)
    }

    /// As [`Self::observe_inside`], but the probe moves on to `outside` before it ends. So `cgroup` can be
    /// removed as soon as this returns.
    pub fn observe_in_passing(
        &self,
        cgroup: &Cgroup,
        outside: &Cgroup,
        grant: &Grant,
    ) -> Result<Vec<Observation>, FenceError> {
        self.observe(cgroup, Some(outside), None, grant)
    }

    /// What a process in `cgroup` that is not root's can open.
    pub fn observe_as_user(&self, cgroup: &Cgroup, grant: &Grant) -> Result<Vec<Observation>, FenceError> {
        self.observe(cgroup, None, Some(NOBODY), grant)
    }

    fn observe(
        &self,
        cgroup: &Cgroup,
        outside: Option<&Cgroup>,
        user: Option<u32>,
        grant: &Grant,
    ) -> Result<Vec<Observation>, FenceError> {
        if cgroup.is_frozen() {
            return Err(FenceError::Frozen(cgroup.path.clone()));
        }
        let (questions, observations) = self.questions(grant);
        let (entrance, exit) = (cgroup.entrance()?, outside.map(Cgroup::entrance).transpose()?);
        let answers = Probe { entrance: &entrance, exit: exit.as_ref(), user, questions: &questions }.run();
        let answers = answers.map_err(FenceError::at("check the fence from inside", &cgroup.path))?;
        let answers = answers.ok_or_else(|| FenceError::NoAnswer(cgroup.path.clone()))?;
        // The probe ignores modes, so EACCES comes from a security module, which the kernel asks only after
        // the cgroup has allowed the file. That module may treat the job differently.
        let of_cgroup = |answer| if answer == Err(Errno::ACCESS) { Ok(()) } else { answer };
        Ok(answered(observations, answers.into_iter().map(of_cgroup)))
    }

    fn questions(&self, grant: &Grant) -> (Vec<Question<'_>>, Vec<Observation>) {
        let (rules, without_gpus) = (grant.rules(), grant.emptied().rules());
        let of_gpus = self.0.iter().filter(|(_, number)| !without_gpus.allow(*number));
        of_gpus
            .map(|(path, number)| {
                let granted = rules.allow(*number);
                // Capability files are only ever read.
                let is_written = granted && !path.as_bytes().starts_with(b"/dev/nvidia-caps/");
                let access = if is_written { Access::READ_OK | Access::WRITE_OK } else { Access::READ_OK };
                let path_text = path.to_string_lossy().into_owned();
                (
                    (path.as_c_str(), access),
                    Observation { path: path_text, number: *number, granted, answer: Ok(()) },
                )
            })
            .unzip()
    }
}

/// Whether the calling process can open a unit. `EPERM` is a device cgroup's answer.
pub fn try_unit_here(unit: &Unit) -> Result<(), Errno> {
    rustix::fs::access(unit.own_file().ok_or(Errno::NOENT)?.path(), Access::READ_OK)
}

fn answered(
    asked: Vec<Observation>,
    answers: impl IntoIterator<Item = Result<(), Errno>>,
) -> Vec<Observation> {
    asked.into_iter().zip(answers).map(|(asked, answer)| Observation { answer, ..asked }).collect()
}

/// One way in which the kernel and a grant disagree.
#[derive(Debug, PartialEq)]
pub enum Breach {
    Opens(String),
    Closed(String, Errno),
    Missing(DeviceFile),
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opens(path) => write!(f, "{path} opens but is not granted"),
            Self::Closed(path, error) => write!(f, "{path} is granted but does not open: {error}"),
            Self::Missing(file) => write!(f, "{} is granted but does not exist", file.path()),
        }
    }
}

pub fn breaches(grant: &Grant, observations: &[Observation]) -> Vec<Breach> {
    let needed: Vec<_> = grant.needed_files().collect();
    let missing = needed.iter().filter(|file| !observations.iter().any(|seen| seen.number == file.number()));
    let wrong = observations.iter().filter_map(|seen| match seen.answer {
        Ok(()) if !seen.granted => Some(Breach::Opens(seen.path.clone())),
        Err(error) if needed.iter().any(|file| file.number() == seen.number) => {
            Some(Breach::Closed(seen.path.clone(), error))
        }
        _ => None,
    });
    wrong.chain(missing.copied().map(Breach::Missing)).collect()
}

pub fn require_no_breach(grant: &Grant, observations: &[Observation]) -> Result<(), FenceError> {
    describe_breaches(grant, observations).map_or(Ok(()), |breaches| Err(FenceError::DoesNotHold(breaches)))
}

pub fn describe_breaches(grant: &Grant, observations: &[Observation]) -> Option<String> {
    let breaches = breaches(grant, observations);
    let mut named: Vec<_> = breaches.iter().take(MAX_NAMED).map(Breach::to_string).collect();
    if breaches.len() > MAX_NAMED {
        named.push(format!("and {} more", breaches.len() - MAX_NAMED));
    }
    (!breaches.is_empty()).then(|| named.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    #[test]
    fn a_foreign_file_that_opens_and_an_own_file_that_does_not_are_both_breaches() {
        let node = mixed_node();
        let grant = Grant::from_names(&node, "gpu0,gpu1,gpu3p0").unwrap();
        let seen = |file: DeviceFile, granted, answer| Observation {
            path: file.path(),
            number: file.number(),
            granted,
            answer,
        };
        let observations = [
            seen(DeviceFile::Render(128), true, Ok(())),
            seen(DeviceFile::Render(129), false, Ok(())),
            seen(DeviceFile::Nvidia(0), false, Err(Errno::PERM)),
            seen(DeviceFile::Nvidia(1), true, Err(Errno::PERM)),
        ];
        assert_eq!(
            breaches(&grant, &observations),
            [
                Breach::Opens("/dev/dri/renderD129".into()),
                Breach::Closed("/dev/nvidia1".into(), Errno::PERM),
                Breach::Missing(DeviceFile::Nvidia(2)),
            ]
        );
    }
}
