//! `gpufence logins`: closes the GPUs to logins, users' services, cron and at, or opens them again.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use engine::logins::Logins;
use gpufence::machine::Machine;

use crate::output;

/// How often `--watch` looks for new GPU files, new services and changed settings.
const WATCH_INTERVAL: Duration = Duration::from_secs(30);

// The command line of `gpufence logins`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Keep running, and repeat this every 30 seconds
    #[arg(long)]
    watch: bool,
    /// Open the GPUs, whatever the configuration says
    #[arg(long, conflicts_with = "watch")]
    open: bool,
}

/// Runs `gpufence logins`. `machine` reads the configuration anew. The exit status is 1 if the GPUs cannot be closed or
/// opened for one of systemd's units. With `--watch` it never returns, and prints each failure when it first occurs.
pub fn main(arguments: &Arguments, machine: impl Fn() -> Result<Machine>) -> Result<ExitCode> {
    ensure!(kernel::users::is_root(), "only root can close or open the GPUs; run this with sudo");
    let mut printed = Vec::new();
    loop {
        let failures = apply(&machine()?, arguments.open)?;
        failures
            .iter()
            .filter(|failure| !printed.contains(*failure))
            .for_each(|failure| output::complain(failure));
        if !arguments.watch {
            return Ok(output::status(failures.is_empty()));
        }
        printed = failures;
        std::thread::sleep(WATCH_INTERVAL);
    }
}

/// Closes the GPUs, unless `must_open` is set or the site wants them open, and returns the failures. On a node without
/// GPUs it does nothing.
fn apply(machine: &Machine, must_open: bool) -> Result<Vec<String>> {
    // On cgroup v1 the last pass may have closed the GPUs to this process too, which would then see only some of them.
    kernel::fence::denial::step_outside()?;
    let node = machine.node().for_logins();
    if node.is_empty() {
        return Ok(Vec::new());
    }
    let logins = Logins::find(&node, &machine.config.logins.services)?;
    let (verb, failures) = match must_open || machine.config.leaves_logins_open() {
        true => ("open", logins.open()),
        false => ("close", logins.close()),
    };
    Ok(failures.iter().map(|(unit, error)| format!("cannot {verb} the GPUs in {unit}: {error}")).collect())
}
