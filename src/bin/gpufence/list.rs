//! `gpufence list`

use std::process::ExitCode;

use anyhow::Result;
use gpufence::listing::Listing;
use gpufence::node::Node;

use crate::source::Source;
use crate::{output, table};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// One row per unit, with its UUID and all its files
    #[arg(short, long)]
    long: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments, node: &Node) -> Result<ExitCode> {
    let listing = match arguments.source.another_machine(node)? {
        Some(inventory) => Listing::of_another_machine(inventory),
        None => Listing::of_this_machine(node),
    };
    let inventory = &listing.inventory;
    if arguments.json {
        output::print_json(&listing.report())?;
    } else {
        output::print(&match (inventory.gpus.is_empty(), listing.is_of_job) {
            (true, true) => "This job holds no GPU.\n".to_owned(),
            (true, false) => "No GPU was found.\n".to_owned(),
            (false, _) => table::render(&listing, arguments.long)?,
        })?;
        inventory.problems().iter().for_each(|problem| output::complain(problem));
    }
    Ok(output::status(inventory.all_faults().is_empty()))
}
