//! Standard output, standard error and the exit status.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpufence::inventory::Inventory;
use serde::Serialize;

/// A closed pipe ends the output quietly.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(report)? + "\n"))
}

pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "gpufence: {}", printable(message));
}

/// Text from a file or a job must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn problems(inventory: &Inventory) -> Vec<String> {
    inventory.all_faults().into_iter().chain(inventory.warnings.iter().cloned()).collect()
}

pub fn status(is_fine: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_fine))
}
