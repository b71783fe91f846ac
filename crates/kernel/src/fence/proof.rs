//! Proves a fence, by comparing the files that really open with those that a grant says should.

use std::ffi::CString;
use std::fmt;
use std::path::Path;

use model::grant::Grant;
use model::inventory::{DeviceFile, DeviceNumber, Unit};
use rustix::fs::Access;
use rustix::io::Errno;

use super::probe::{self, Probe, Question};
use super::{Cgroup, FenceError};
use crate::files::{self, ReadError};

/// How many breaches a message names before it only counts the rest.
const MAX_NAMED: usize = 4;
const NOBODY: u32 = 65534;

/// The device files that this machine has in the places where GPUs have theirs.
pub struct DeviceFiles(Vec<(CString, DeviceNumber)>);

/// What the kernel answered when one GPU file was tried.
#[derive(Debug)]
pub struct Observation {
    pub path: String,
    pub number: DeviceNumber,
    /// Whether the grant says that it should open.
    pub granted: bool,
    pub answer: Result<(), Errno>,
}

/// The kind of process that tries the files inside a cgroup.
#[derive(Clone, Copy)]
pub enum Prober<'a> {
    Root,
    /// A process of root's that moves on to this other cgroup before it ends. The cgroup that was tried can then be
    /// removed at once.
    RootLeavingTo(&'a Cgroup),
    /// A process of an ordinary user, for a filter that exempts root.
    User,
}

impl DeviceFiles {
    /// Lists the character devices among `/dev/nvidia*` and in `/dev/nvidia-caps` and `/dev/dri`. A missing folder
    /// counts as empty. The inventory is not used, so that files which nobody expected are tried too.
    pub fn find() -> Result<Self, ReadError> {
        let mut found = Vec::new();
        for (folder, prefix) in [("/dev", "nvidia"), ("/dev/nvidia-caps", ""), ("/dev/dri", "")] {
            for name in files::names_if_any(folder.as_ref())?.iter().filter(|name| name.starts_with(prefix)) {
                let path = format!("{folder}/{name}");
                let number = files::device_number(Path::new(&path));
                found.extend(CString::new(path).ok().zip(number));
            }
        }
        Ok(Self(found))
    }

    /// Whether a device cgroup keeps this process from any of the files, which shows that it is inside a fence.
    pub fn is_any_denied(&self) -> bool {
        self.0.iter().any(|(path, _)| probe::ask_here(&(path, Access::READ_OK)) == Err(Errno::PERM))
    }

    /// Tries from this process each listed file that a fence guards, and notes whether `grant` says that it should
    /// open. A file's mode can deny it here too. Nothing is judged, and no file is really opened.
    pub fn observe_here(&self, grant: &Grant) -> Vec<Observation> {
        let (questions, observations) = self.questions(grant);
        with_answers(observations, questions.iter().map(probe::ask_here))
    }

    /// Tries each listed file that a fence guards from a child process that enters `cgroup`, and notes whether `grant`
    /// says that it should open. A file that a security module denies counts as open. A breach is no error: this fails
    /// only if the cgroup is frozen, or if the child cannot enter it or gives no answer.
    pub fn observe_inside(
        &self,
        cgroup: &Cgroup,
        prober: Prober,
        grant: &Grant,
    ) -> Result<Vec<Observation>, FenceError> {
        if cgroup.is_frozen() {
            return Err(FenceError::Frozen(cgroup.path.clone()));
        }
        let (questions, observations) = self.questions(grant);
        let entrance = cgroup.entry_file()?;
        let exit =
            if let Prober::RootLeavingTo(outside) = prober { Some(outside.entry_file()?) } else { None };
        let user = matches!(prober, Prober::User).then_some(NOBODY);
        let answers = Probe { entrance: &entrance, exit: exit.as_ref(), user, questions: &questions }.run();
        let answers = answers.map_err(FenceError::at("check the fence from inside", &cgroup.path))?;
        let answers = answers.ok_or_else(|| FenceError::NoAnswer(cgroup.path.clone()))?;
        // The probe ignores modes, so EACCES comes from a security module, which the kernel asks only after
        // the cgroup has allowed the file. That module may treat the job differently.
        let cgroups_answer = |answer| if answer == Err(Errno::ACCESS) { Ok(()) } else { answer };
        Ok(with_answers(observations, answers.into_iter().map(cgroups_answer)))
    }

    /// Returns what to ask about each file that a grant of no unit would close, and beside it an observation that
    /// awaits the answer. Granted files are tested for writing too, except NVIDIA's capability files.
    fn questions(&self, grant: &Grant) -> (Vec<Question<'_>>, Vec<Observation>) {
        let (rules, without_gpus) = (grant.rules(), grant.emptied().rules());
        let (mut questions, mut observations) = (Vec::new(), Vec::new());
        for (path, number) in self.0.iter().filter(|(_, number)| !without_gpus.allow(*number)) {
            let granted = rules.allow(*number);
            // Capability files are only ever read.
            let is_written = granted && !path.as_bytes().starts_with(b"/dev/nvidia-caps/");
            let access = if is_written { Access::READ_OK | Access::WRITE_OK } else { Access::READ_OK };
            questions.push((path.as_c_str(), access));
            let path = path.to_string_lossy().into_owned();
            observations.push(Observation { path, number: *number, granted, answer: Ok(()) });
        }
        (questions, observations)
    }
}

/// Tests whether this process could open the own file of `unit` for reading, without opening it. The error is `EPERM`
/// if a device cgroup closes it, and `ENOENT` if the file is missing or unknown.
pub fn try_unit_here(unit: &Unit) -> Result<(), Errno> {
    rustix::fs::access(unit.own_file().ok_or(Errno::NOENT)?.path(), Access::READ_OK)
}

/// Fills `answers` into the observations that were made for their questions.
fn with_answers(
    asked: Vec<Observation>,
    answers: impl IntoIterator<Item = Result<(), Errno>>,
) -> Vec<Observation> {
    asked.into_iter().zip(answers).map(|(asked, answer)| Observation { answer, ..asked }).collect()
}

/// One way in which the kernel and a grant disagree.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Breach {
    #[error("{0} opens but is not granted")]
    Opens(String),
    #[error("{0} is granted but does not open: {1}")]
    Closed(String, Errno),
    #[error("{} is granted but does not exist", .0.path())]
    Missing(DeviceFile),
    #[error("process {0} is outside its fence")]
    ProcessOutside(u32),
}

/// All the breaches that one look at a fence has found. There is at least one.
#[derive(Debug, thiserror::Error)]
pub struct Breaches(pub Vec<Breach>);

impl fmt::Display for Breaches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut named: Vec<_> = self.0.iter().take(MAX_NAMED).map(Breach::to_string).collect();
        if self.0.len() > MAX_NAMED {
            named.push(format!("and {} more", self.0.len() - MAX_NAMED));
        }
        f.write_str(&named.join("; "))
    }
}

/// Lists each file that opens although it is not granted, and each that `grant` needs but that does not open or was not
/// observed. A granted display file that does not open is no breach.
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

/// Fails with all that [`breaches`] finds in `observations`, if it finds any.
pub fn require_no_breach(grant: &Grant, observations: &[Observation]) -> Result<(), Breaches> {
    let breaches = breaches(grant, observations);
    if breaches.is_empty() { Ok(()) } else { Err(Breaches(breaches)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use model::examples::mixed_node;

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
