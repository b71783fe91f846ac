//! `gpufence usage`: prints each unit's holder and use now, or what one job has made of its units.

mod glyphs;
mod job;
mod stored;
mod table;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use engine::node::Scope;
use gpufence::machine::Machine;
use rustix::event::{PollFd, PollFlags, poll};
use usage::export::prometheus;
use usage::view::{Look, Viewer};

use crate::output;

/// Moves a terminal's cursor to the top, and clears the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

// The command line of `gpufence usage`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show how this job has used its units, from this node's record or else from the scheduler's
    job: Option<String>,
    /// Ask the scheduler for the job's sum over all its nodes, even if this node has a record of it
    #[arg(long, requires = "job", conflicts_with = "watch")]
    all_nodes: bool,
    /// Keep refreshing the output, every 2 seconds or at this interval
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "2")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    watch: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch", "job"])]
    prometheus: bool,
}

/// Runs `gpufence usage`. With `--watch` it goes on until it is interrupted, or nobody reads its output any more.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    if let Some(job) = arguments.job.as_deref().map(str::trim) {
        // A scheduler is never asked again and again.
        if arguments.all_nodes || (arguments.watch.is_none() && job::jobs_called(job, machine)?.is_empty()) {
            return stored::main(job, arguments, machine);
        }
    }
    let interval = Duration::from_secs(arguments.watch.unwrap_or(1));
    let mut viewer = Viewer::new(machine, interval);
    let redraws = arguments.watch.is_some() && !arguments.json && std::io::stdout().is_terminal();
    let start = if redraws { CLEAR_SCREEN } else { "" };
    loop {
        match &arguments.job {
            Some(job) if arguments.json => output::print_json(&job::Report::of(job, machine)?)?,
            Some(job) => output::print(&format!("{start}{}", job::Report::of(job, machine)?.render()?))?,
            None => print_look(&viewer.look(machine), arguments, start)?,
        }
        if arguments.watch.is_none() || !is_still_read_after(interval) {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Prints one look at the node in the form that the arguments ask for. A table comes after `start`, and is followed by the
/// node's problems on standard error.
fn print_look(Look { view, scope, problems }: &Look, arguments: &Arguments, start: &str) -> Result<()> {
    if arguments.json {
        return output::print_json(view);
    }
    if arguments.prometheus {
        return output::print(&prometheus::of_view(view));
    }
    let text = match (view.gpus.is_empty(), scope) {
        (true, Scope::OwnJob) => "This job holds no GPU.\n".to_owned(),
        (true, Scope::WholeNode) => "No GPU was found.\n".to_owned(),
        (false, _) => table::render(view)?,
    };
    output::print(&format!("{start}{text}"))?;
    problems.iter().for_each(|problem| output::complain(problem));
    Ok(())
}

/// Waits for `pause`, and returns whether standard output still has a reader. It returns as soon as that has gone.
fn is_still_read_after(pause: Duration) -> bool {
    let output = std::io::stdout();
    !matches!(poll(&mut [PollFd::new(&output, PollFlags::empty())], pause.try_into().ok().as_ref()), Ok(1..))
}
