//! The esub, which LSF runs at submission. It adds `gres_gpu` to a request for units of a type.
//!
//! LSF counts each resource by itself, so without this it would learn only from the elim's next record that those units
//! are no longer free for a job of any type. No grant depends on it.

use std::io::{self, Write};
use std::path::Path;
use std::{env, fs};

use super::requirement::{self, Method};
use super::resources::{ANY_TYPE, NATIVE};

/// The start of the line that has the requirement, in the files through which LSF and an esub talk.
const KEY: &str = "LSB_SUB_RES_REQ=";

/// Reads the submission from LSF's file, and asks LSF to change its requirement if that lacks `gres_gpu`. A requirement
/// that an earlier esub has set is used in place of the submitted one. It does nothing without those files, as for
/// `lsrun`, and fails if the change cannot be written.
pub fn run() -> io::Result<()> {
    let (Some(submission), Some(changes)) =
        (env::var_os("LSB_SUB_PARM_FILE"), env::var_os("LSB_SUB_MODIFY_FILE"))
    else {
        return Ok(());
    };
    let requirement = requirement_in(changes.as_ref()).or_else(|| requirement_in(submission.as_ref()));
    // LSF cannot read a value back that has a double quote in it.
    let Some(changed) = requirement.filter(|text| !text.contains('"')).and_then(|text| with_total(&text))
    else {
        return Ok(());
    };
    writeln!(fs::OpenOptions::new().create(true).append(true).open(changes)?, "{KEY}\"{changed}\"")
}

/// Returns the last requirement in one of those files, without its quotes.
fn requirement_in(file: &Path) -> Option<String> {
    let text = String::from_utf8_lossy(&fs::read(file).ok()?).into_owned();
    let value = text.lines().rev().find_map(|line| line.strip_prefix(KEY))?;
    Some(value.trim().strip_prefix('"')?.strip_suffix('"')?.to_owned())
}

/// Returns `requirement` with the sum of its typed counts as `gres_gpu`. It is `None` if there is no such count, if it has
/// `gres_gpu` already, if the counts differ in their method or duration, or if its form is refused.
fn with_total(requirement: &str) -> Option<String> {
    let mut amounts = requirement::amounts(requirement).ok()?;
    amounts.retain(|amount| amount.resource != NATIVE);
    let first = amounts.first()?;
    if amounts
        .iter()
        .any(|other| other.resource == ANY_TYPE || (other.method, other.lapse) != (first.method, first.lapse))
    {
        return None;
    }
    let total: usize = amounts.iter().map(|amount| amount.count).sum();
    let method = match first.method {
        None => "",
        Some(Method::Host) => "/host",
        Some(Method::Task) => "/task",
        Some(Method::Job) => "/job",
    };
    let sections = requirement::sections(requirement).ok()?;
    let target =
        sections.iter().position(|(name, body)| *name == "rusage" && body.contains(&first.resource))?;
    let rewritten = sections.iter().enumerate().map(|(index, (name, body))| match index == target {
        true => format!(
            "{name}[{}]",
            body.replacen(&first.resource, &format!("{ANY_TYPE}={total}{method}:{}", first.resource), 1)
        ),
        false => format!("{name}[{body}]"),
    });
    Some(rewritten.collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::with_total;

    #[test]
    fn typed_counts_are_summed_and_all_else_is_left_alone() {
        for (requirement, expected) in [
            (
                "select[gres_t4>0] rusage[mem=9:gres_t4=2:gres_k80=1] span[hosts=1]",
                Some("select[gres_t4>0] rusage[mem=9:gres_gpu=3:gres_t4=2:gres_k80=1] span[hosts=1]"),
            ),
            ("rusage[gres_t4=1/task:duration=5]", Some("rusage[gres_gpu=1/task:gres_t4=1/task:duration=5]")),
            ("rusage[gres_t4=1:gres_gpu=2]", None),
            ("rusage[gres_t4=1/task:gres_k80=1]", None),
            ("rusage[gres_t4=0.5]", None),
            ("rusage[ngpus_physical=1]", None),
            ("rusage[mem=1]", None),
        ] {
            assert_eq!(with_total(requirement).as_deref(), expected, "{requirement}");
        }
    }
}
