//! Reads a site's configuration of LSF, and makes the lines and commands that put gpufence into it or take it out.

pub mod conf;
pub mod site;
pub mod stanzas;

use std::path::Path;

use crate::text::words::quoted_path;
pub use site::reservation_methods;

/// The folder with our elim and hooks, relative to the installation prefix.
pub const FILES: &str = "lib/gpufence/lsf";
/// The setting of lsf.conf that lists the esubs which run for every job.
pub const ESUB_SETTING: &str = "LSB_ESUB_METHOD";
/// The name of our esub in that list.
pub const ESUB_NAME: &str = "gpufence";
/// LSF's placeholder for the job's command in a job starter.
const USER_COMMAND: &str = "%USRCMD";

/// A setting through which a queue, or an application profile, runs one of our hooks.
#[derive(Clone, Copy)]
pub enum Hook {
    /// Sends a job that has not got its units back to pending.
    PreExec,
    /// Sets the job's variables.
    JobStarter,
}

impl Hook {
    /// Returns the setting's name in lsb.queues.
    pub fn key(self) -> &'static str {
        match self {
            Self::PreExec => "PRE_EXEC",
            Self::JobStarter => "JOB_STARTER",
        }
    }

    /// Returns the text by which we recognise our hook in the setting's value, also in that of release 0.2.0.
    pub fn marker(self) -> &'static str {
        match self {
            Self::PreExec => gpufence::lsf::PRE_EXEC_MARKER,
            Self::JobStarter => gpufence::lsf::STARTER_MARKER,
        }
    }

    /// Returns the `KEY = value` line for a gpufence that is installed under `prefix`. It runs our hook, and then the
    /// site's `own` value, if there is one. On a host or in a container that lacks our files it runs only the latter.
    pub fn line(self, prefix: &Path, own: Option<&str>) -> String {
        let (key, prefix) = (self.key(), quoted_path(prefix));
        match self {
            Self::PreExec => {
                let ours = format!("test ! -x {prefix}/bin/gpufence || {prefix}/bin/gpufence lsf pre-exec");
                // After `&&`, a `;` or `||` in the site's command would hide our failure.
                let own = own.map(|own| format!(" || exit; {own}")).unwrap_or_default();
                format!("{key} = {ours}{own}")
            }
            Self::JobStarter => {
                let file = format!("{prefix}/{FILES}/starter.sh");
                let command = match own {
                    Some(own) if own.contains(USER_COMMAND) => own.to_owned(),
                    Some(own) => format!("{own} {USER_COMMAND}"),
                    None => USER_COMMAND.to_owned(),
                };
                format!("{key} = test ! -r {file} || . {file}; {command}")
            }
        }
    }
}

/// Returns the path of the script that copies our files into `LSF_SERVERDIR` and takes them out, as a word for the shell.
pub fn serverdir_script(prefix: &Path) -> String {
    quoted_path(&prefix.join(FILES).join("serverdir.sh"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    /// Runs the value of a hook's line as LSF would, and returns its exit status and its output.
    fn run(hook: Hook, prefix: &Path, own: Option<&str>) -> (i32, String) {
        let line = hook.line(prefix, own);
        assert!(line.contains(hook.marker()), "{line}");
        let script = line.split_once(" = ").unwrap().1.replace(USER_COMMAND, "echo job $UNITS");
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }

    #[test]
    fn the_lines_do_nothing_without_our_files_and_hide_no_failure_with_them() {
        let folder = tempfile::tempdir().unwrap();
        let prefix = &folder.path().join("a prefix; true");
        let own = Some("echo own; false || true");
        assert_eq!(run(Hook::PreExec, prefix, None), (0, String::new()));
        assert_eq!(run(Hook::PreExec, prefix, own), (0, "own\n".to_owned()));
        assert_eq!(run(Hook::PreExec, prefix, Some("exit 99")).0, 99);
        assert_eq!(run(Hook::JobStarter, prefix, None), (0, "job\n".to_owned()));

        for (file, text) in [("bin/gpufence", "exit 2"), ("lib/gpufence/lsf/starter.sh", "UNITS=gpu0")] {
            fs::create_dir_all(prefix.join(file).parent().unwrap()).unwrap();
            fs::write(prefix.join(file), text).unwrap();
            fs::set_permissions(prefix.join(file), PermissionsExt::from_mode(0o755)).unwrap();
        }
        assert_ne!(run(Hook::PreExec, prefix, None).0, 0);
        assert!(matches!(run(Hook::PreExec, prefix, own), (1.., output) if output.is_empty()));
        assert_eq!(run(Hook::JobStarter, prefix, Some("echo own")), (0, "own echo job gpu0\n".to_owned()));
    }
}
