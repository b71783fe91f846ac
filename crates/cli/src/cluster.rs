//! The commands `gpufence avail` and `gpufence why`: their options, and their output as text.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use advisor::cluster::avail::{self, Availability, Counts, TypeSummary};
use advisor::cluster::model::{Cluster, Scheduler};
use advisor::cluster::read::{Reader, Submission, Wanted};
use advisor::cluster::why::{self, Explanation, Job, Verdict};
use advisor::text::words::counted;
use anyhow::Result;
use gpufence::config::Config;
use tabwriter::TabWriter;

use crate::output::{self, printable};

/// How many causes of unusable GPUs `avail` lists for each type.
const MAX_CAUSES_SHOWN: usize = 5;
/// How many of a job's chunks `why` lists.
const MAX_CHUNKS_SHOWN: usize = 5;

// The options that both commands have. This is not a doc comment, because clap would print it as help.
#[derive(clap::Args)]
pub struct Source {
    /// Read the scheduler's saved output from these files, instead of asking the scheduler
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// Ask this scheduler [default: the first that answers]
    #[arg(long, conflicts_with = "from")]
    scheduler: Option<Scheduler>,
    /// How long each of the scheduler's commands may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

// The options of `gpufence avail`.
#[derive(clap::Args)]
pub struct AvailArguments {
    /// Print one row for each node and type of GPU
    #[arg(short, long)]
    nodes: bool,
    /// Count only the GPUs of this Slurm partition, or of this PBS or LSF queue
    #[arg(short, long, visible_alias = "queue", visible_short_alias = 'q', value_name = "NAME")]
    partition: Option<String>,
    #[command(flatten)]
    source: Source,
}

// The options of `gpufence why`.
#[derive(clap::Args)]
pub struct WhyArguments {
    /// A job's id, or a pod's NAME or NAMESPACE/NAME [default under Slurm: your pending jobs]
    job: Option<String>,
    /// Instead of a job, explain a Slurm request such as gpu:h100:2, even one that sbatch refuses
    #[arg(long, conflicts_with = "job")]
    gres: Option<String>,
    /// The Slurm partition for --gres [default: Slurm's default partition]
    #[arg(short, long, requires = "gres", conflicts_with = "job")]
    partition: Option<String>,
    #[command(flatten)]
    bsub: BsubOptions,
    #[command(flatten)]
    source: Source,
}

// The options with which `gpufence why` describes an LSF job that has not been submitted.
#[derive(clap::Args)]
#[group(id = "bsub", multiple = true, conflicts_with_all = ["job", "gres"])]
struct BsubOptions {
    /// Instead of a job, explain an LSF request for this many tasks [default: 1]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..))]
    tasks: Option<u32>,
    /// Instead of a job, explain an LSF request with this resource requirement, as for bsub
    #[arg(short = 'R', long)]
    requirement: Vec<String>,
    /// The LSF queue for -n and -R [default: LSF's default queue]
    #[arg(short, long)]
    queue: Option<String>,
}

impl Source {
    /// Reads the cluster and the wanted jobs from the files of `--from`, or else from the scheduler's
    /// commands.
    fn read(&self, wanted: Wanted, partition: Option<&str>, config: &Config) -> Result<(Cluster, Vec<Job>)> {
        let reader = Reader::new(wanted, &config.pbs).within(partition);
        if self.from.is_empty() {
            Ok(reader.query_scheduler(self.scheduler, Duration::from_secs(self.timeout.into()))?)
        } else {
            Ok(reader.read_files(&self.from)?)
        }
    }
}

/// Runs `gpufence avail`, which prints how many GPUs of each type are free and usable.
pub fn avail(arguments: &AvailArguments, config: &Config) -> Result<ExitCode> {
    let report =
        avail::availability(&arguments.source.read(Wanted::None, arguments.partition.as_deref(), config)?.0);
    if arguments.source.json {
        output::print_json(&report)
    } else {
        output::print(&format_availability(&report, arguments.nodes, arguments.partition.as_deref())?)
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Runs `gpufence why`, which explains why a job, an imaginary request or each of the caller's jobs waits. It exits with
/// 0 if all of those fit now or are not waiting, and otherwise with 1.
pub fn why(arguments: &WhyArguments, config: &Config) -> Result<ExitCode> {
    let BsubOptions { tasks, requirement, queue } = &arguments.bsub;
    let is_submission = tasks.is_some() || !requirement.is_empty() || queue.is_some();
    let requirement = requirement.join(" ");
    let submission =
        Submission { tasks: tasks.unwrap_or(1), requirement: &requirement, queue: queue.as_deref() };
    let named = arguments.job.as_deref().map(Wanted::Job).or(arguments.gres.as_deref().map(Wanted::Gres));
    let named = named.or(is_submission.then_some(Wanted::Submission(submission)));
    let (cluster, jobs) =
        arguments.source.read(named.unwrap_or(Wanted::OwnJobs), arguments.partition.as_deref(), config)?;

    let explanations: Vec<_> = jobs.iter().map(|job| why::explain(&cluster, job)).collect();
    match (explanations.first().filter(|_| named.is_some()), arguments.source.json) {
        (Some(explanation), true) => output::print_json(explanation),
        (Some(explanation), false) => output::print(&format_explanation(explanation)),
        (None, true) => output::print_json(
            &serde_json::json!({"schema": 1, "jobs": explanations, "notes": cluster.caveats}),
        ),
        (None, false) => output::print(&format_own_jobs(&explanations, &cluster.caveats)),
    }?;
    // Freeing a large cluster piece by piece takes a tenth of the whole time, and the process is about to end.
    std::mem::forget(cluster);
    Ok(output::status(
        explanations.iter().all(|job| matches!(job.verdict, Verdict::FitsNow | Verdict::NotWaiting)),
    ))
}

/// Formats the report of `avail` as a table and the notes below it. With `by_node` the table has a row for each node
/// and type, and otherwise one for each type. Only the latter is followed by the main causes of unusable GPUs. If there
/// is no GPU, a sentence replaces the table, and names the `partition` or queue to which the count was limited.
fn format_availability(report: &Availability, by_node: bool, partition: Option<&str>) -> Result<String> {
    const COLUMNS: &str = "TYPE\tPRESENT\tFREE\tUSABLE\tBUSY\tSTRANDED\tBARRED";
    let mut table = TabWriter::new(Vec::new());
    let mut lines = Vec::new();
    if report.types.is_empty() {
        writeln!(
            table,
            "The scheduler knows of no GPU{}.",
            partition.map(|name| format!(" in {}", printable(name))).unwrap_or_default()
        )?;
    } else if by_node {
        writeln!(table, "NODE\t{COLUMNS}\tCAUSE")?;
        for row in &report.nodes {
            let causes =
                if row.causes.is_empty() { "-".to_owned() } else { printable(&row.causes.join("; ")) };
            writeln!(
                table,
                "{}\t{}\t{causes}",
                printable(&row.node),
                format_counts(&row.type_name, row.counts)
            )?;
        }
    } else {
        writeln!(table, "{COLUMNS}")?;
        for summary in &report.types {
            writeln!(table, "{}", format_counts(&summary.name, summary.counts))?;
            lines.extend(format_unusable(summary));
        }
    }
    lines.extend(report.notes.iter().cloned());
    Ok(String::from_utf8(table.into_inner()?)? + &paragraph(lines))
}

/// Formats a type's name and its six counts as table cells, separated by tabs.
fn format_counts(type_name: &str, counts: Counts) -> String {
    format!("{}\t{}", printable(type_name), counts.columns().map(|count| count.to_string()).join("\t"))
}

/// Returns the lines that give the main causes of a type's unusable GPUs, with the tolerations for any
/// taints.
fn format_unusable(summary: &TypeSummary) -> Vec<String> {
    let mut lines = Vec::new();
    for group in summary.unusable.iter().take(MAX_CAUSES_SHOWN) {
        lines.push(format!("{}: {}", summary.name, group.describe()));
        lines.extend(group.cause.tolerations.iter().map(|toleration| format!("  toleration: {toleration}")));
    }
    if let Some(more @ 1..) = summary.unusable.len().checked_sub(MAX_CAUSES_SHOWN) {
        lines.push(format!("{}: --nodes shows {}", summary.name, counted(more, "more cause")));
    }
    lines
}

/// Formats the answer of `why` as text: the headline, a paragraph of details, and a paragraph of fixes. A job that is
/// not waiting gets only the headline.
fn format_explanation(explanation: &Explanation) -> String {
    let Explanation { headline, asks, nearest, other_nodes, notes, largest_now, fixes, .. } = explanation;
    let mut text = printable(headline) + "\n";
    if explanation.verdict == Verdict::NotWaiting {
        return text;
    }
    let (shown, hidden) = asks.split_at(asks.len().min(MAX_CHUNKS_SHOWN));
    let mut lines = vec![format!("It asks for {}.", shown.join("; and for "))];
    if !hidden.is_empty() {
        lines.push(format!("It has {}, which --json lists.", counted(hidden.len(), "more chunk")));
    }
    lines.extend((!nearest.is_empty() || other_nodes.is_some()).then(|| "Nearest nodes:".to_owned()));
    for group in nearest {
        lines.push(format!("  {}", group.describe()));
        lines.extend(
            group.held_by.iter().map(|holders| format!("    on {}, held by {holders}", group.nodes[0])),
        );
    }
    lines.extend(other_nodes.iter().map(|others| format!("  Not shown: {others}")));
    lines.extend(notes.iter().cloned());
    lines.extend(describe_start(explanation));
    lines.extend(largest_now.iter().map(|largest| format!("The largest request that fits now: {largest}.")));
    text += &paragraph(lines);
    text + &paragraph(
        fixes.iter().flat_map(|fix| [format!("{}:", fix.what), format!("  {}", fix.paste)]).collect(),
    )
}

/// Returns a sentence with the time at which the scheduler expects to start the job, if it has one.
fn describe_start(explanation: &Explanation) -> Option<String> {
    explanation.expected_start.as_ref().map(|start| format!("The scheduler expects it to start at {start}."))
}

/// Formats the caller's pending jobs as one line each, and the `notes` below them.
fn format_own_jobs(explanations: &[Explanation], notes: &[String]) -> String {
    if explanations.is_empty() {
        return "You have no pending job.\n".to_owned();
    }
    let line = |job: &Explanation| {
        printable(&Vec::from_iter([job.headline.clone()].into_iter().chain(describe_start(job))).join(" "))
            + "\n"
    };
    let more = "`gpufence why JOB` says more about one job, and what would start it sooner.".to_owned();
    explanations.iter().map(line).collect::<String>() + &paragraph([notes, &[more]].concat())
}

/// Joins lines into a paragraph that starts with a blank line and is safe to print on a terminal. No lines
/// give an empty string.
fn paragraph(lines: Vec<String>) -> String {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    if text.is_empty() { text } else { format!("\n{text}") }
}
