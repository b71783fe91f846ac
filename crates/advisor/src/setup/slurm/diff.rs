//! The whole set-up of a Slurm node as one patch. Its edits are the fixes that `gpufence check` would print.

use std::path::Path;

use kernel::files::ReadError;

use super::lines::{DROP_IN, Paths, SiteConfig};
use crate::check::{self, Finding, Host, Severity, Step};
use crate::setup::logins;
use crate::setup::patch::Patch;

/// The only advice that the patch follows, besides all errors. It leaves a working `SelectType` alone, because Slurm
/// can lose every job when that changes.
const WANTED_ADVICE: &str = "slurm-no-health-check";

/// Returns the patch that sets gpufence up on `host`, which needs `lines`. Comments come first, and say what other hosts
/// need, what a patch cannot do, and what to run afterwards.
pub fn patch(
    host: &Host,
    options: &check::slurm::Options,
    lines: &SiteConfig,
    paths: &Paths,
) -> Result<Vec<u8>, ReadError> {
    let (mut patch, mut to_do_first, mut to_do_last) = (Patch::default(), String::new(), String::new());
    let is_wanted =
        |finding: &Finding| finding.kind.severity != Severity::Advice || finding.kind.id == WANTED_ADVICE;
    for finding in check::slurm::findings(host, options).into_iter().filter(is_wanted) {
        // The steps that follow an edit of a file must also follow the patch.
        let (mut before, mut after, mut has_edited) = (Vec::new(), Vec::new(), false);
        for step in &finding.fix {
            match patch.add(step) {
                true => has_edited = true,
                false if has_edited => after.push(in_words(step)),
                false => before.push(in_words(step)),
            }
        }
        // The patch makes all of its changes at once.
        after.retain(|step| step != check::slurm::FIX_ALL_FIRST);
        to_do_first += &paragraph(&finding, &before);
        to_do_last += &paragraph(&finding, &after);
    }
    patch.create(Path::new(DROP_IN), &lines.drop_in.join("\n"));
    let config = &host.machine.config;
    let closes_logins = !host.inventory.is_empty() && !config.logins.open;
    if closes_logins {
        logins::add_to_patch(&mut patch, &host.prefix, &config.logins.services)?;
    }
    if patch.is_empty() && to_do_first.is_empty() {
        return Ok(Vec::new());
    }

    let enable =
        if closes_logins { format!("systemctl enable --now {} && ", logins::SERVICE) } else { String::new() };
    let comments = format!(
        "First, on the controller and every other host that reads slurm.conf, run:
  mkdir -p {}
Slurm refuses to work where that folder is missing. Those hosts also need the changes to Slurm's files below.
{to_do_first}
Apply this with `patch -p1 -d /`. No new job can start here until slurmd has restarted, so run at once:
  systemctl daemon-reload && {enable}systemctl restart slurmd
  gpufence check
Then restart slurmctld on its host.
{to_do_last}",
        paths.our_plugins().display()
    );
    // A finding can quote a site's file, and no part of a comment may be taken for the patch.
    let comments = comments
        .lines()
        .map(|line| format!("# {}", line.replace(char::is_control, " ")).trim_end().to_owned() + "\n");
    Ok([String::from_iter(comments).into_bytes(), patch.to_bytes()?].concat())
}

/// Returns a paragraph with the problem of `finding` and these `steps` of its fix. It is empty if there is no step.
fn paragraph(finding: &Finding, steps: &[String]) -> String {
    if steps.is_empty() {
        return String::new();
    }
    format!("\n{}: {}.\n  {}\n", finding.place, finding.problem, steps.join("\n  "))
}

/// Tells a person to take a step that is not in the patch.
fn in_words(step: &Step) -> String {
    match step {
        Step::Run { command } => format!("Run: {command}"),
        Step::Manual { text } => text.clone(),
        Step::Replace { .. } | Step::Append { .. } => {
            "This patch already changes that line for another reason. Apply it, and then make a second patch."
                .to_owned()
        }
    }
}
