//! Finds LSF's commands, and runs them with a deadline and a clean environment.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use engine::{Blame, Refusal};
use kernel::command;
use kernel::files::ReadError;
use kernel::process::Process;
use kernel::users::{self, User, UserError};

use super::{COMMAND_TIMEOUT, INTERNAL_ERROR, daemons, volclava};
use crate::config::LsfConfig;

const MAX_OUTPUT_BYTES: u64 = 16 << 20;
/// The environment variables that say where LSF is installed. A command is given no others, since those can override
/// most of LSF's settings.
const FOLDER_VARIABLES: [&str; 4] = ["LSF_ENVDIR", "LSF_SERVERDIR", "LSF_BINDIR", "LSF_LIBDIR"];

/// Why one of LSF's commands could not be found or run, or gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("the user that lsf.user names in config.toml cannot be used: {0}")]
    BadUser(#[from] UserError),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("cannot find LSF's commands, because sbatchd is not running or LSF_BINDIR is not set")]
    NotFound,
    #[error("cannot get an answer from {}: {cause}", program.display())]
    CannotRun { program: PathBuf, cause: io::Error },
    #[error("{0} names a whole job array, and not one of its jobs")]
    IsArray(String),
    /// `message` is the first line that the command wrote to standard error.
    #[error("{program} gave no record of {subject}: {message}")]
    NoRecord { program: &'static str, subject: String, message: String },
    #[error(
        "bjobs -UF does not show the job's hosts and resource requirement, or the job's name or command imitates them"
    )]
    NoRequirement,
    #[error("{INTERNAL_ERROR}")]
    Panicked,
}

impl From<CommandError> for Refusal {
    fn from(error: CommandError) -> Self {
        Self::new(Blame::NotYetKnown, error)
    }
}

/// What a command has printed.
pub struct Printed {
    program: &'static str,
    pub stdout: String,
    pub stderr: String,
    /// Whether its exit status was 0.
    pub has_succeeded: bool,
}

impl Printed {
    /// Returns the error for output that says nothing about `subject`.
    pub fn lacking(&self, subject: String) -> CommandError {
        let message = self.stderr.lines().next().unwrap_or("it printed no error").to_owned();
        CommandError::NoRecord { program: self.program, subject, message }
    }
}

/// The commands of one LSF installation, and how to run them.
pub struct Commands {
    /// The folder with the programs.
    folder: PathBuf,
    /// The values of `FOLDER_VARIABLES`.
    variables: BTreeMap<&'static str, PathBuf>,
    /// The user to run them as, or `None` for that of this process.
    user: Option<User>,
    pub is_volclava: bool,
}

impl Commands {
    /// Finds the installation that root's `daemon` runs from, and runs `bjobs -V` to recognise volclava. It fails if the
    /// user or the folder cannot be found, or if that command cannot be run.
    ///
    /// The commands will run as `lsf.user`, or else as the owner of lsf.conf, who is LSF's administrator. IBM's LSF
    /// refuses root, and the job's owner could tamper with a process that ran as them.
    pub fn beside(daemon: &Process, config: &LsfConfig) -> Result<Self, CommandError> {
        let mut variables: BTreeMap<_, PathBuf> = FOLDER_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, daemon.variable(name)?.into())))
            .collect();
        variables.extend(daemon.argument_after("-d").map(|folder| ("LSF_ENVDIR", folder.into())));
        let beside_daemon = || Some(daemon.program()?.parent()?.with_file_name("bin"));
        let folder =
            variables.get("LSF_BINDIR").cloned().or_else(beside_daemon).ok_or(CommandError::NotFound)?;
        let commands = Self { folder, variables, user: None, is_volclava: false };

        let lsf_conf = commands.lsf_conf_folder().join("lsf.conf");
        let user = match &config.user {
            Some(name) => users::find(name)?,
            None => fs::metadata(&lsf_conf)
                .map(|file| User { id: file.uid(), group: file.gid() })
                .map_err(|cause| ReadError { path: lsf_conf, cause })?,
        };
        Self { user: Some(user), ..commands }.detect_volclava()
    }

    /// Finds the installation for a job's own hook, through its `LSF_BINDIR`. The job controls that, but can only mislead
    /// itself. A site may run the hook as root, and then the installation is sbatchd's, as for [`Self::beside`].
    pub fn for_hook(config: &LsfConfig) -> Result<Self, CommandError> {
        if users::is_root() {
            return Self::beside(&daemons::sbatchd().ok_or(CommandError::NotFound)?, config);
        }
        let variables: BTreeMap<_, PathBuf> = FOLDER_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?.into())))
            .collect();
        let folder = variables.get("LSF_BINDIR").cloned().ok_or(CommandError::NotFound)?;
        Self { folder, variables, user: None, is_volclava: false }.detect_volclava()
    }

    /// Runs `bjobs -V`, and notes whether the installation is volclava rather than IBM's LSF.
    fn detect_volclava(self) -> Result<Self, CommandError> {
        let version = self.run("bjobs", &["-V"], COMMAND_TIMEOUT)?;
        Ok(Self { is_volclava: volclava::is_named_in(&(version.stdout + &version.stderr)), ..self })
    }

    /// Returns the folder that has lsf.conf.
    pub fn lsf_conf_folder(&self) -> &Path {
        self.variables.get("LSF_ENVDIR").map_or(Path::new("/etc"), PathBuf::as_path)
    }

    /// Runs one of LSF's programs, and returns what it printed whatever its exit status. It fails only if that cannot be
    /// run, is late or prints too much.
    pub fn run(
        &self,
        program: &'static str,
        arguments: &[&str],
        timeout: Duration,
    ) -> Result<Printed, CommandError> {
        let path = self.folder.join(program);
        let mut command = Command::new(&path);
        command.args(arguments).env_clear().envs(&self.variables).current_dir("/");
        if let Some(user) = self.user {
            command.uid(user.id).gid(user.group);
        }
        let output = command::output(&mut command, timeout, MAX_OUTPUT_BYTES)
            .map_err(|cause| CommandError::CannotRun { program: path, cause })?;
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Printed { program, stdout, stderr, has_succeeded: output.status.success() })
    }
}
