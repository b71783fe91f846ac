//! The probe, a script that a test job or task runs in order to say what it can open, and the reading of its output.

use std::path::Path;

use gpufence::lsf::protocol::SOCKET;
use serde::Deserialize;

use super::{Miss, failed, one_line};
use crate::text::words::quoted_path;

/// The name of the probe in the jobs' folder.
pub const FILE: &str = "probe.sh";
/// The arguments that a remote task gets. A launcher that goes through a shell would change them.
pub const ARGUMENTS: [&str; 2] = ["two  words", "first;second"];
/// What a job prints before each run of the probe, followed by LSF's name for the host of that run.
pub const START: &str = "gpufence-test runs on ";
const ARGUMENT: &str = "gpufence-test has the argument ";
const SERVICE_RUNS: &str = "gpufence-test sees the service";

/// Returns the text of the probe for a gpufence that is installed under `prefix`.
pub fn script(prefix: &Path) -> String {
    let gpufence = quoted_path(&prefix.join("bin/gpufence"));
    format!(
        r#"for argument; do printf '%s\n' "{ARGUMENT}$argument"; done
grep -qF {SOCKET} /proc/net/unix && echo '{SERVICE_RUNS}'
{gpufence} verify --json
"#
    )
}

/// The part of the output of `gpufence verify --json` that the test needs.
#[derive(Clone, Debug, Deserialize)]
pub struct Verified {
    /// The units that the variables name.
    pub units: Vec<String>,
    /// The GPU files that opened.
    pub open: Vec<String>,
    /// The GPU files that did not.
    pub closed: Vec<String>,
    /// Each way in which the files or variables differ from the grant.
    pub findings: Vec<String>,
}

/// What one run of the probe has printed.
#[derive(Clone, Debug)]
pub struct Report {
    /// LSF's name for the host.
    pub host: String,
    /// The arguments that the probe was given.
    pub arguments: Vec<String>,
    /// Whether a process on the host had the service's socket open.
    pub is_service_running: bool,
    pub verified: Verified,
}

impl Report {
    /// Reads each run of the probe in a job's `output`. It fails if there is none, or if one has no result.
    pub fn all_in(output: &str) -> Result<Vec<Self>, Miss> {
        let runs = output.split(START).skip(1).map(|run| run.split_once('\n').unwrap_or((run, "")));
        let reports =
            runs.map(|(host, printed)| Self::parse(host, printed)).collect::<Result<Vec<_>, _>>()?;
        if reports.is_empty() {
            return failed(
                "the job did not report its host",
                "Check whether a job starter unsets LSB_MCPU_HOSTS.",
            );
        }
        Ok(reports)
    }

    /// Reads what one run on `host` has printed. Other lines, such as those of a launcher, are passed over. It fails if
    /// the result of `gpufence verify` is not there.
    pub fn parse(host: &str, printed: &str) -> Result<Self, Miss> {
        let verified = printed.match_indices('{').find_map(|(start, _)| {
            serde_json::Deserializer::from_str(&printed[start..]).into_iter().next()?.ok()
        });
        let Some(verified) = verified else {
            return failed(
                format!("`gpufence verify` gave no result on {host}: {}", one_line(printed)),
                "Install gpufence there in the same place as here, and make sure that the host shares this folder.",
            );
        };
        Ok(Self {
            host: host.to_owned(),
            arguments: printed
                .lines()
                .filter_map(|line| line.strip_prefix(ARGUMENT))
                .map(str::to_owned)
                .collect(),
            is_service_running: printed.contains(SERVICE_RUNS),
            verified,
        })
    }
}
