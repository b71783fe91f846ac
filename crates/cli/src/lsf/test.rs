//! `gpufence lsf test`: submits test jobs, and prints what held.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use advisor::check::lsf::trial::{self, Miss, Options, Outcome};
use anyhow::Result;
use gpufence::machine::Machine;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::output;

// The command line of `gpufence lsf test`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Submit to this queue [default: LSF's default queue]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Use only this host; give it twice to test a job on two hosts [default: LSF chooses]
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,
    /// Reserve this resource, such as gres_h100 [default: the type that the most hosts have]
    #[arg(long, value_name = "NAME")]
    resource: Option<String>,
    /// How long each job may take to start and to report
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..=86400))]
    timeout: u64,
    /// Test instead that no GPU opens on a host where you have stopped the service
    #[arg(long, requires = "hosts")]
    service_stopped: bool,
}

/// Runs `gpufence lsf test`, and prints each outcome as soon as it is known. The exit status is 1 if a claim has failed.
/// After an interrupt it kills its job, and then fails.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    let options = Options {
        queue: arguments.queue.clone(),
        hosts: arguments.hosts.clone(),
        resource: arguments.resource.clone(),
        timeout: Duration::from_secs(arguments.timeout),
        is_service_stopped: arguments.service_stopped,
        prefix: crate::config::prefix()?,
        query_user: machine.config.lsf.user.clone(),
    };
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
    }
    let mut verdicts = Vec::new();
    let kept_folder = trial::run(&options, &is_interrupted, |claim, outcome| {
        verdicts.push(verdict(outcome));
        // The jobs must be cleaned up even if this cannot be printed. The last line reports that error.
        let _ = output::print(&render(claim, outcome));
    })?;
    let totals = ["held", "failed", "not tried"]
        .map(|word| format!("{} {word}", verdicts.iter().filter(|verdict| **verdict == word).count()));
    let files = kept_folder.as_ref().map(|folder| format!(" The jobs' files are in {}.", folder.display()));
    output::print(&format!("\n{}.{}\n", totals.join(", "), output::printable(&files.unwrap_or_default())))?;
    Ok(output::status(!verdicts.contains(&"failed")))
}

/// Returns the word with which the line of an outcome begins.
fn verdict(outcome: &Outcome) -> &'static str {
    match outcome {
        Ok(_) => "held",
        Err(Miss::Failed { .. }) => "failed",
        Err(Miss::NotTried(_)) => "not tried",
    }
}

/// Formats one claim: a line with the verdict, a line with what was seen or why not, and after a failure what to do.
fn render(claim: &str, outcome: &Outcome) -> String {
    let details = match outcome {
        Ok(seen) => vec![format!("Seen: {seen}.")],
        Err(Miss::NotTried(reason)) => vec![format!("Why: {}.", reason.trim_end_matches(['.', ';', ' ']))],
        Err(Miss::Failed { problem, fix }) => {
            vec![format!("Problem: {}.", problem.trim_end_matches(['.', ';', ' '])), format!("Fix: {fix}")]
        }
    };
    let details: String =
        details.iter().map(|line| format!("{:11}{}\n", "", output::printable(line))).collect();
    format!("{:<11}{claim}.\n{details}", verdict(outcome))
}
