//! Asks the scheduler for the usage notes in its record of a job, which works on any host that has its commands.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use engine::usage::Summary;
use engine::usage_note::{Note, UnreadableNote};
use gpufence::config::Config;
use gpufence::lsf::usage_note::bread_arguments;
use gpufence::pbs::{self, usage_note::NOTES_RESOURCE};
use gpufence::slurm::usage_note::{Row, SACCT_OPTIONS};
use kernel::command;

use super::read::find_program_folder;

/// How long we wait for sacct, qstat or bread.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// What a scheduler has stored of a job's use of its GPUs.
#[derive(Debug)]
pub struct StoredUsage {
    /// The scheduler and the job's name, such as `slurm:7_2`.
    pub job: String,
    /// The sum over the nodes that have reported.
    pub summary: Summary,
    /// How much of the job the sum covers, such as `2 of its 3 nodes`, or `None` if it covers the whole job.
    pub covered: Option<String>,
}

/// Why a scheduler gave no figures.
#[derive(Debug, thiserror::Error)]
pub enum StoredUsageError {
    #[error("{0:?} is not a job's id, such as 12 or slurm:12")]
    NotAnId(String),
    #[error(
        "the scheduler cannot be asked, because none of sacct, qstat and bread is installed here (volclava has no bread)"
    )]
    NoClient,
    #[error("{program} failed: {message}")]
    Failed { program: &'static str, message: String },
    #[error("Slurm's accounting has no job {0} that you may see")]
    UnknownJob(String),
    #[error(
        "{scheduler} has no figures for it; they come {when}, from the nodes that run `gpufence monitor`"
    )]
    NoNote { scheduler: &'static str, when: &'static str },
    #[error(transparent)]
    Unreadable(#[from] UnreadableNote),
}

type Result<T> = std::result::Result<T, StoredUsageError>;
/// Asks one scheduler for a job's figures, given the folder of its commands and the job's id.
type Reader = fn(&Path, &str, &Config) -> Result<StoredUsage>;

/// Each scheduler with its command. Slurm comes first because it ships a `qstat` of its own.
const CLIENTS: [(&str, &str, Reader); 3] =
    [("slurm", "sacct", from_slurm), ("pbs", "qstat", from_pbs), ("lsf", "bread", from_lsf)];

/// Returns the figures of `job`, which is an id such as `12`, or `slurm:12` to choose the scheduler. Each scheduler whose
/// command is installed is asked until one answers.
pub fn read(job: &str, config: &Config) -> Result<StoredUsage> {
    let (chosen, id) = job.split_once(':').map_or((None, job), |(scheduler, id)| (Some(scheduler), id));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._+-[]@".contains(c);
    if !id.starts_with(|c: char| c.is_ascii_digit()) || !id.chars().all(is_plain) {
        return Err(StoredUsageError::NotAnId(job.to_owned()));
    }
    let mut first_failure = None;
    for (scheduler, program, reader) in CLIENTS {
        let Some(folder) =
            find_program_folder(program).filter(|_| chosen.is_none_or(|chosen| chosen == scheduler))
        else {
            continue;
        };
        match reader(&folder, id, config) {
            Err(failure @ StoredUsageError::Failed { .. }) => first_failure = first_failure.or(Some(failure)),
            answer => return answer,
        }
    }
    Err(first_failure.unwrap_or(StoredUsageError::NoClient))
}

/// Reads the note in the job's comment in Slurm's accounting.
fn from_slurm(folder: &Path, id: &str, _: &Config) -> Result<StoredUsage> {
    let printed = run(folder, "sacct", &[&SACCT_OPTIONS[..], &[id]].concat())?;
    let row = Row::find(&printed, id).ok_or_else(|| StoredUsageError::UnknownJob(id.to_owned()))?;
    of_shared_note(format!("slurm:{}", row.name), &row.comment, "Slurm")
}

/// Reads the note that the job's hosts have posted with `bpost`.
fn from_lsf(folder: &Path, id: &str, config: &Config) -> Result<StoredUsage> {
    let printed = run(folder, "bread", &bread_arguments(&config.lsf, id).each_ref().map(String::as_str))?;
    of_shared_note(format!("lsf:{id}"), &printed, "LSF")
}

/// Reads the notes that the job's hosts have stored in a resource of the job.
fn from_pbs(folder: &Path, id: &str, config: &Config) -> Result<StoredUsage> {
    // A server that keeps no history refuses -x, but still shows a running job.
    let printed = run(folder, "qstat", &["-x", "-f", "-F", "json", id])
        .or_else(|failure| run(folder, "qstat", &["-f", "-F", "json", id]).map_err(|_| failure))?;
    of_qstat(id, &printed, config)
}

/// Reads the one note to which all nodes of `job` have added their figures.
fn of_shared_note(job: String, text: &str, scheduler: &'static str) -> Result<StoredUsage> {
    let no_note = StoredUsageError::NoNote { scheduler, when: "some seconds after a job has finished" };
    let note = Note::all_in(text).next().ok_or(no_note)??;
    let covered =
        (!note.is_complete()).then(|| format!("{} of its {} nodes", note.covered.len(), note.node_count));
    Ok(StoredUsage { job, summary: note.summary, covered })
}

/// Adds up the notes of all hosts in what `qstat -f -F json` has `printed`. That is not always valid JSON, but has each
/// attribute on a line of its own, and the job's own variables after those that are read here.
fn of_qstat(id: &str, printed: &str, config: &Config) -> Result<StoredUsage> {
    let value = |key: &str| {
        let start = format!("\"{key}\":");
        printed.lines().find_map(|line| line.trim().strip_prefix(&start)).unwrap_or_default()
    };
    let notes = Note::all_in(value(NOTES_RESOURCE)).collect::<std::result::Result<Vec<_>, _>>()?;
    if notes.is_empty() {
        return Err(StoredUsageError::NoNote {
            scheduler: "PBS",
            when: "about once a minute while a job runs",
        });
    }
    let summary: Summary = notes.into_iter().map(|note| note.summary).sum();
    let exec_vnode = value("exec_vnode").trim_matches([' ', '"', ',']);
    let given: usize =
        pbs::request::gpu_counts(exec_vnode, &config.pbs).into_iter().map(|(_, count)| count).sum();
    let covered = (summary.units < given as u64).then(|| format!("{} of its {given} units", summary.units));
    Ok(StoredUsage { job: format!("pbs:{id}"), summary, covered })
}

/// Runs a scheduler's command from `folder`, and returns its output if it succeeds in time.
fn run(folder: &Path, program: &'static str, arguments: &[&str]) -> Result<String> {
    let failed = |message: String| StoredUsageError::Failed { program, message };
    let mut client = Command::new(folder.join(program));
    let output = command::output(client.args(arguments), COMMAND_TIMEOUT, MAX_OUTPUT_BYTES)
        .map_err(|error| failed(error.to_string()))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(failed(said.lines().last().map_or(output.status.to_string(), str::to_owned)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pbs_hosts_are_added_up_and_one_that_has_not_reported_is_noticed() {
        let note = |busy, mib| {
            format!(
                "[gpufence 1: peak={mib}MiB energy=5J units=1 held=10s measured=10s busy={busy}s idle=0s]"
            )
        };
        let printed = |gpus_on_n3| {
            format!(
                r#"    "gpufence_usage":"'{{\"n1\": \"{}\", \"n2\": \"{}\"}}'",
                "exec_vnode":"(n1[gpu0]:ngpus=1)+(n2[gpu0]:ngpus=1)+(n3:ngpus={gpus_on_n3})",
                "gpufence_usage":"{}""#,
                note(2, 9),
                note(8, 4),
                note(0, 99),
            )
        };
        let StoredUsage { summary, covered, .. } = of_qstat("1", &printed(0), &Config::default()).unwrap();
        assert_eq!(
            (summary.mean_busy_percent(), summary.peak_memory_bytes, summary.joules(), covered),
            (Some(50.0), Some(9 << 20), Some(10.0), None)
        );
        assert_eq!(
            of_qstat("1", &printed(2), &Config::default()).unwrap().covered.unwrap(),
            "2 of its 4 units"
        );
    }

    #[test]
    fn only_an_id_reaches_a_command() {
        for text in ["--allusers", "1,2", "slurm:", "1 2", ""] {
            assert!(matches!(read(text, &Config::default()), Err(StoredUsageError::NotAnId(_))), "{text}");
        }
    }
}
