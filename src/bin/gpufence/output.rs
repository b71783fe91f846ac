//! Standard output, standard error and the exit status.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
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
    // serde escapes only the controls below the space, and terminals obey some above it too.
    let escape =
        |c: char| if c > '~' && c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    let text = serde_json::to_string_pretty(report)? + "\n";
    print(&if text.bytes().all(|byte| byte <= b'~') { text } else { text.chars().map(escape).collect() })
}

pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "gpufence: {}", printable(message));
}

/// Text from a file or a job must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Shows the library's errors, which inside a scheduler would go to its log.
pub fn show_logged_errors() {
    struct Complainer;
    impl log::Log for Complainer {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            complain(&record.args().to_string());
        }
        fn flush(&self) {}
    }
    if log::set_logger(&Complainer).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

pub fn status(is_fine: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_fine))
}
