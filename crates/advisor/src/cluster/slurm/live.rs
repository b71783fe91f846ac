//! Asks Slurm what its listings do not say: the flags of each QOS, what the caller may use, and when a job would start.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use super::site::Site;
use super::time::Moment;
use crate::cluster::access::Caller;

/// The longest that we wait for one of these commands. We can answer without them.
const MAX_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

/// What we need in order to run further commands against a running Slurm.
pub struct Live {
    pub caller: Caller,
    /// Whether each of Slurm's listings has been read to its end.
    pub has_all_listings: bool,
    /// The folder that has Slurm's commands.
    folder: PathBuf,
    timeout: Duration,
}

/// What Slurm says about a job that is only tried.
#[derive(Clone, Copy)]
pub enum Trial {
    /// It estimates that the job would start then.
    Starts(Moment),
    /// It would not accept the job.
    Refused,
    /// It has given no answer about the job itself.
    Unanswered,
}

impl Live {
    /// Prepares to run the commands in `folder`, each within `timeout`.
    pub fn new(folder: &Path, timeout: Duration, has_all_listings: bool) -> Self {
        Self {
            caller: Caller::of_this_process(),
            has_all_listings,
            folder: folder.to_owned(),
            timeout: timeout.min(MAX_TIMEOUT),
        }
    }

    /// Adds the flags of each QOS and the caller's associations to `site`, if it has a database that answers.
    pub fn ask_database(&self, site: &mut Site) {
        let Some(cluster) = site.setting("ClusterName").map(|name| format!("cluster={name}")) else { return };
        if site.setting("AccountingStorageType") != Some("accounting_storage/slurmdbd") {
            return;
        }
        let table = |arguments: &[&str]| {
            let output =
                self.run("sacctmgr", &[&["--noheader", "--parsable2", "show"], arguments].concat())?;
            output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let Some(flags) = table(&["qos", "format=name,flags,limitfactor"]) else { return };
        site.accounts.add_flags(&flags);
        let user = format!("user={}", self.caller.name);
        let qos_access = table(&["association", &cluster, &user, "format=account,partition,qos,defaultqos"]);
        site.accounts.add_qos_access(&qos_access.unwrap_or_default());
    }

    /// Asks when a job with these options of `sbatch` would start. Nothing is submitted, but the controller does the
    /// work of scheduling it, so this must be used sparingly.
    pub fn try_job(&self, options: &[String]) -> Trial {
        let options = ["--test-only", "--wrap=true"].into_iter().chain(options.iter().map(String::as_str));
        let Some(output) = self.run("sbatch", &Vec::from_iter(options)) else { return Trial::Unanswered };
        let said = String::from_utf8_lossy(&output.stderr);
        let start =
            said.split_once(" to start at ").and_then(|(_, rest)| Moment::parse(rest.split(' ').next()?));
        // A limit on submitted jobs stops the trial, which would be one more, but no change to a job that is there.
        let is_about_the_job = !["MaxSubmit", "GrpSubmit", "Unable to contact", "timed out"]
            .iter()
            .any(|text| said.contains(text));
        match start {
            Some(start) => Trial::Starts(start),
            None if !output.status.success() && is_about_the_job => Trial::Refused,
            None => Trial::Unanswered,
        }
    }

    /// Runs one of Slurm's commands, without the variables that would add options to `sbatch`. Returns `None` if it
    /// cannot be run or does not answer in time.
    fn run(&self, program: &str, arguments: &[&str]) -> Option<Output> {
        let mut command = Command::new(self.folder.join(program));
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SBATCH_"))
        {
            command.env_remove(name);
        }
        command.args(arguments).envs(super::ENVIRONMENT);
        kernel::command::output(&mut command, self.timeout, MAX_OUTPUT_BYTES).ok()
    }
}
