//! Tests whether a user can open a GPU outside a job: in a login, in a service of their own, or from cron or at.

use std::path::Path;
use std::process::Command;

use engine::logins::Logins;
use kernel::fence::FenceError;
use kernel::fence::delegation::SYSTEMCTL_TIMEOUT;
use kernel::process::Process;
use model::config::DEFAULT_PATH;

use super::Host;
use super::finding::{Finding, Kind, error, manual, run, unchecked};
use crate::setup::logins::{COMMAND, SERVICE};
use crate::setup::pam;
use crate::text::words::some_of;

const OPEN: Kind =
    error("logins-open", "a user who logs in, or runs a cron job, can use the GPUs of other people's jobs");
const UNSAFE: Kind = error("logins-adoption-unsafe", "any user who can log in can run code as root");
const UNCHECKED: Kind = unchecked("logins-unchecked");

/// The programs that start users' processes. Their cgroups are tested wherever they are, as a service may have any name.
const DAEMONS: [&str; 4] = ["sshd", "cron", "crond", "atd"];

/// Reports where users can open a GPU outside a job, and a line for `gpufence adopt` whose environment they can set.
pub fn findings(host: &Host) -> Vec<Finding> {
    let exposure = pam::exposure_of_our_line(pam::SSHD_RULES.as_ref()).map(|file| {
        UNSAFE.at(
            file.display(),
            "user_readenv takes effect before the line that runs `gpufence adopt`",
            run(COMMAND),
        )
    });
    exposure.into_iter().chain(open_places(host)).collect()
}

/// Reports the places in which an ordinary user opens a GPU, or else that nothing closes them after a reboot. It reports
/// nothing without root, on a node without GPUs, in audit mode, or if the site has said that it wants them open.
fn open_places(host: &Host) -> Vec<Finding> {
    let config = &host.machine.config;
    if !kernel::users::is_root() || host.inventory.is_empty() || config.leaves_logins_open() {
        return Vec::new();
    }
    let node = host.machine.node().for_logins();
    // A missing hierarchy is a finding of the trial fence.
    let Ok(mut logins) = Logins::find(&node, &config.logins.services) else { return Vec::new() };
    Process::all().filter(is_daemon).for_each(|daemon| logins.add_cgroup_of(daemon.pid));

    let (open, untried): (Vec<_>, Vec<_>) =
        logins.try_each().into_iter().partition(|(_, error)| matches!(error, FenceError::DoesNotHold(_)));
    let mut findings = Vec::from_iter(
        untried.iter().map(|(unit, error)| UNCHECKED.at(unit, error, manual("Check again in a moment."))),
    );
    let open = Vec::from_iter(open.into_iter().map(|(unit, _)| unit));
    let problem = match open.is_empty() {
        true if is_service_disabled() => {
            format!("{SERVICE} is not enabled, so the GPUs are open to logins after a reboot")
        }
        true => return findings,
        false => format!("a user's process outside any job opens GPUs in the cgroup {}", some_of(&open)),
    };
    let alternatives = format!(
        "If the GPUs stay open in a service, add its name to `logins.services` in {DEFAULT_PATH}, and run the command again. To leave the GPUs open on purpose, set `logins.open = true` in that file."
    );
    findings.push(OPEN.at("this host", problem, run(COMMAND)).then(manual(alternatives)));
    findings
}

/// Whether `process` is one of root's [`DAEMONS`] itself, and not its child for one login, which may be in a job.
fn is_daemon(process: &Process) -> bool {
    let has_the_name =
        |process: &Process| process.name().is_some_and(|name| DAEMONS.contains(&name.as_str()));
    // sshd gives its children a title such as `sshd: ana [priv]`, and they outlive a restart of their parent.
    let serves_a_login =
        || process.title().is_some_and(|title| title.ends_with("[priv]") || title.contains('@'));
    has_the_name(process)
        && process.runs_as_root()
        && !process.ancestors().any(|above| has_the_name(&above))
        && !serves_a_login()
}

/// Whether systemd runs here, and says that it will not start our service at the next boot.
fn is_service_disabled() -> bool {
    let ask = || {
        kernel::command::output(
            Command::new("systemctl").args(["is-enabled", SERVICE]),
            SYSTEMCTL_TIMEOUT,
            1 << 20,
        )
    };
    Path::new("/run/systemd/system").is_dir() && ask().is_ok_and(|answer| !answer.status.success())
}
