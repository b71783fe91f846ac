//! `gpufence adopt`: puts a login into its user's PBS or LSF job, and gives a login's shell its job's variables.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpufence::lsf;
use gpufence::machine::Machine;
use kernel::process::Process;
use model::grant::Grant;

use crate::{output, run};

/// How long a login may be kept waiting. The printed line for PAM kills this command a little later.
const TIMEOUT: Duration = Duration::from_secs(8);

// The command line of `gpufence adopt`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Change nothing, and print the shell commands that set the variables of the job that this process is in
    #[arg(long)]
    variables: bool,
}

/// Runs `gpufence adopt` for pam_exec. It moves the process that is opening the session into the fence of the user's
/// newest job that has GPUs on this host. It does nothing for root, for a user without such a job, and at any other
/// stage of PAM. If it fails, the login stays where it is.
pub fn main(arguments: &Arguments, machine: Machine) -> Result<ExitCode> {
    if arguments.variables {
        return print_variables(&machine);
    }
    let user = std::env::var("PAM_USER").context("PAM_USER is not set; this command is for PAM to run")?;
    if std::env::var("PAM_TYPE").as_deref() != Ok("open_session") || !machine.engine.snapshot_path().exists()
    {
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(kernel::users::is_root(), "only root can put a login into a job");
    let (machine, uid) = (machine.within(TIMEOUT), kernel::users::find(&user)?.id);
    if uid == 0 || machine.engine.own_job().is_some() {
        return Ok(ExitCode::SUCCESS);
    }
    // PAM runs this command through `timeout`, so the login is the nearest ancestor that has another name.
    let mut ancestors = Process::of(std::process::id()).into_iter().flat_map(|own| own.ancestors());
    let login =
        ancestors.find(|above| above.name().as_deref() != Some("timeout")).filter(|login| login.pid != 1);
    let login = login
        .and_then(|login| login.pin())
        .context("the login has ended before it could be put into a job")?;

    // This process enters the job first, as any task of the job would, and then takes the login along.
    if let Some((host, printjob)) = run::pbs_host(&machine) {
        host.enter_job_of_user(&user, &printjob)?;
    }
    if machine.engine.own_job().is_none() && std::path::Path::new(lsf::protocol::SOCKET).exists() {
        lsf::protocol::ask(lsf::protocol::Request::Login(uid))?;
    }
    if let Some(entry) = machine.engine.adopt_into_own_job(&login, &machine.node().for_running_job())? {
        let line = format!("a login of {user}, process {}, has joined {}", login.process.pid, entry.job);
        machine.engine.kernel().write_to_system_log(&output::printable(&line));
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints an `export` or an `unset` for each variable of the job whose fence this process is in. It prints nothing outside
/// a fence.
fn print_variables(machine: &Machine) -> Result<ExitCode> {
    if let Some(entry) = machine.engine.own_job().filter(|entry| !entry.is_unfenced) {
        let granted = entry.as_granted(&machine.node().for_running_job());
        let grant = Grant::of_all(&granted);
        output::print(&run::shell_commands(grant.variables(&grant, machine.config.node.mask_style())))?;
    }
    Ok(ExitCode::SUCCESS)
}
