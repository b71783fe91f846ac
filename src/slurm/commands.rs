//! Runs Slurm's own commands, such as `scontrol`, for this node. Unlike Slurm's C API, they suit every release.
//!
//! This is for a `gpufence` process, and never runs inside one of Slurm's daemons.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use engine::Engine;
use kernel::command;
use kernel::host_name::short_host_name;
use kernel::process::Process;
use kernel::stored::Format;
use serde::{Deserialize, Serialize};

use super::node_report::NodeReport;

/// The variable in which Slurm gives this node's name to the programs that it starts.
pub const NODE_VARIABLE: &str = "SLURMD_NODENAME";
/// The variable that names slurm.conf.
pub const CONF_VARIABLE: &str = "SLURM_CONF";
/// How long one of Slurm's commands may take.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The prefixes of the variables that give options to Slurm's commands. We unset them all.
const OPTION_VARIABLES: [&str; 6] = ["SALLOC_", "SBATCH_", "SCANCEL_", "SCONTROL_", "SQUEUE_", "SLURM_"];
const CONTACT_FORMAT: Format<Contact> = Format::new(1);

/// Why the controller could not be asked or told something.
#[derive(Debug, thiserror::Error)]
pub enum ControllerError {
    #[error(
        "{NODE_VARIABLE} is not set; this command is for slurmd to start, and `gpufence check` is the one to run by hand"
    )]
    NoNodeName,
    #[error("cannot run {program}: {cause}")]
    CannotRun { program: &'static str, cause: io::Error },
    #[error("{program} failed: {message}")]
    Failed { program: &'static str, message: String },
    #[error("cannot requeue job {0}, because squeue does not list it")]
    UnknownJob(u32),
}

/// What a process must know in order to run Slurm's commands for this node.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Contact {
    /// The node's name in Slurm.
    node: String,
    /// The folder with the commands that belong to slurmd, which gives its programs no `PATH`.
    folder: Option<PathBuf>,
    /// The slurm.conf that slurmd has read.
    conf: Option<PathBuf>,
}

/// Slurm's commands, as this node runs them.
pub struct Commands<'a> {
    engine: &'a Engine,
    contact: Contact,
}

/// What a command has printed.
pub struct Printed {
    pub output: String,
    pub errors: String,
}

impl<'a> Commands<'a> {
    /// Returns the commands of the slurmd or slurmstepd that has started this process. It fails if Slurm has not given
    /// this process the node's name.
    pub fn of_daemon(engine: &'a Engine) -> Result<Self, ControllerError> {
        let node = std::env::var(NODE_VARIABLE).map_err(|_| ControllerError::NoNodeName)?;
        let mut ancestors = Process::of(std::process::id()).into_iter().flat_map(|own| own.ancestors());
        let daemon = ancestors.find(|process| process.program().is_some_and(|path| is_a_daemon(&path)));
        let folder = || Some(daemon.as_ref()?.program()?.parent()?.with_file_name("bin"));
        let conf = daemon.as_ref().and_then(|daemon| daemon.variable(CONF_VARIABLE)).map(PathBuf::from);
        Ok(Self { engine, contact: Contact { node, folder: folder(), conf } })
    }

    /// Returns the commands as [`Self::remember`] has saved them, for a process that Slurm has not started. If nothing
    /// was saved, they are those in `PATH`, and the node is named like this host.
    pub fn remembered(engine: &'a Engine) -> Self {
        let saved = CONTACT_FORMAT.load(&contact_path(engine)).ok().flatten();
        Self {
            engine,
            contact: saved.unwrap_or_else(|| Contact { node: short_host_name(), ..Contact::default() }),
        }
    }

    /// Saves how these commands are run, and returns whether that is the first time since the boot. A failure to save
    /// is only logged.
    pub fn remember(&self) -> bool {
        let replace = |saved: &mut Contact| std::mem::replace(saved, self.contact.clone());
        CONTACT_FORMAT.update(&contact_path(self.engine), replace).node.is_empty()
    }

    /// Returns this node's name in Slurm.
    pub fn node_name(&self) -> &str {
        &self.contact.node
    }

    /// Returns the slurm.conf that slurmd has read, if that is known.
    pub fn conf(&self) -> Option<PathBuf> {
        self.contact.conf.clone()
    }

    /// Asks the controller about this node.
    pub fn show_node(&self) -> Result<NodeReport, ControllerError> {
        self.run("scontrol", &["--details", "show", "node", self.node_name()]).map(NodeReport)
    }

    /// Runs `scontrol update` for this node with the given settings.
    pub fn update_node(&self, settings: &[&str]) -> Result<(), ControllerError> {
        self.run("scontrol", &[&["update", &format!("nodename={}", self.node_name())], settings].concat())
            .map(drop)
    }

    /// Runs one of Slurm's commands and returns its standard output. It fails on a timeout or an exit status other than
    /// 0.
    pub fn run(&self, program: &'static str, arguments: &[&str]) -> Result<String, ControllerError> {
        Ok(self.run_within(COMMAND_TIMEOUT, program, arguments)?.output)
    }

    /// Does what [`Self::run`] does with another timeout, and also returns the command's standard error. If the command
    /// is not beside slurmd, its bare name is tried.
    pub fn run_within(
        &self,
        timeout: Duration,
        program: &'static str,
        arguments: &[&str],
    ) -> Result<Printed, ControllerError> {
        let beside_daemon = self.contact.folder.as_ref().map(|folder| folder.join(program));
        let mut slurm_command =
            Command::new(beside_daemon.filter(|path| path.exists()).unwrap_or(program.into()));
        slurm_command.args(arguments).current_dir("/");
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_an_option(&name.to_string_lossy())) {
            slurm_command.env_remove(name);
        }
        if program == "sacct" {
            // Its times are compared with this node's clock, whatever the time zone is.
            slurm_command.env("SLURM_TIME_FORMAT", "%s");
        }
        slurm_command.envs(self.contact.conf.as_ref().map(|conf| (CONF_VARIABLE, conf)));
        let ended = command::output(&mut slurm_command, self.engine.time_for(timeout), 16 << 20)
            .map_err(|cause| ControllerError::CannotRun { program, cause })?;
        let [output, errors] =
            [&ended.stdout, &ended.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        if ended.status.success() {
            return Ok(Printed { output, errors });
        }
        let message = if errors.trim().is_empty() { &output } else { &errors };
        Err(ControllerError::Failed {
            program,
            message: message.split_whitespace().collect::<Vec<_>>().join(" "),
        })
    }
}

/// Whether `program` is slurmd or slurmstepd. Debian calls their files `slurmd-wlm` and `slurmstepd-wlm`.
fn is_a_daemon(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    matches!(name.split(['-', ' ']).next(), Some("slurmd" | "slurmstepd"))
}

/// Whether the variable `name` would change what one of Slurm's commands does. Those that lead to slurm.conf do not.
fn is_an_option(name: &str) -> bool {
    OPTION_VARIABLES.iter().any(|start| name.starts_with(start)) && !name.starts_with(CONF_VARIABLE)
}

/// Returns the path of the file in which [`Commands::remember`] saves how the commands are run.
fn contact_path(engine: &Engine) -> PathBuf {
    engine.folders().run.join("slurm-contact.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_is_known_by_debians_name_and_after_an_upgrade_has_replaced_its_file() {
        let programs = [
            "/opt/slurm/sbin/slurmd",
            "/usr/sbin/slurmstepd-wlm",
            "/usr/sbin/slurmd (deleted)",
            "/usr/sbin/slurmdbd",
        ];
        assert_eq!(programs.map(|path| is_a_daemon(path.as_ref())), [true, true, true, false]);
    }
}
