//! `gpufence list`: prints the GPUs and units of a machine, or those of the current job.

use std::process::ExitCode;

use anyhow::Result;
use engine::node::Scope;
use gpufence::listing::Listing;
use gpufence::machine::Machine;

use crate::source::Source;
use crate::{output, table};

// The command line of `gpufence list`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Show one row for each unit, with its UUID and all its device files
    #[arg(short, long)]
    long: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Runs `gpufence list`, which prints JSON, or a table with any problems on standard error. The exit status is 1 if the
/// node or a GPU that is meant for jobs has a fault.
pub fn main(arguments: &Arguments, machine: &Machine) -> Result<ExitCode> {
    let listing = match arguments.source.another_machine(&machine.node())? {
        Some(inventory) => Listing::of_another_machine(inventory),
        None => Listing::of_this_machine(machine),
    };
    let overview = &listing.overview;
    if arguments.json {
        output::print_json(&listing.report())?;
    } else {
        let detail = if arguments.long { table::Detail::Long } else { table::Detail::Grouped };
        output::print(&match (overview.gpus().is_empty(), overview.scope) {
            (true, Scope::OwnJob) => "This job holds no GPU.\n".to_owned(),
            (true, Scope::WholeNode) => "No GPU was found.\n".to_owned(),
            (false, _) => table::render(&listing, detail)?,
        })?;
        listing.problems().iter().for_each(|problem| output::complain(problem));
        if overview.has_faults() && arguments.source.is_this_machine() {
            output::complain("run `sudo gpufence check` to see how to repair this");
        }
    }
    Ok(output::status(!overview.has_faults()))
}
