//! `gpufence avail` and `gpufence why`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use gpufence::cluster::avail::{self, Availability, Counts};
use gpufence::cluster::model::{Cluster, Scheduler};
use gpufence::cluster::read::{Reader, Wanted};
use gpufence::cluster::why::{self, Explanation, Job, Verdict};
use gpufence::config::Config;
use tabwriter::TabWriter;

use crate::output::{self, printable};

const MAX_CAUSES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Source {
    /// Read the scheduler's saved output instead of asking it
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// Ask this scheduler [default: the first that answers]
    #[arg(long, conflicts_with = "from")]
    scheduler: Option<Scheduler>,
    /// How long each of its commands may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct AvailArguments {
    /// One row for each node and type
    #[arg(short, long)]
    nodes: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(clap::Args)]
pub struct WhyArguments {
    /// A job's id, or a pod's NAME or NAMESPACE/NAME
    #[arg(required_unless_present = "gres")]
    job: Option<String>,
    /// Instead of a job, a request that Slurm refuses to accept, such as gpu:h100:2
    #[arg(long, conflicts_with = "job")]
    gres: Option<String>,
    #[command(flatten)]
    source: Source,
}

impl Source {
    fn read(&self, wanted: Wanted, config: &Config) -> Result<(Cluster, Option<Job>)> {
        let reader = Reader::new(wanted, &config.pbs);
        let patience = Duration::from_secs(self.timeout.into());
        if self.from.is_empty() {
            reader.ask(self.scheduler, patience)
        } else {
            reader.read_files(&self.from)
        }
        .map_err(Error::msg)
    }
}

pub fn avail(arguments: &AvailArguments, config: &Config) -> Result<ExitCode> {
    let report = avail::availability(&arguments.source.read(Wanted::None, config)?.0);
    if arguments.source.json {
        output::print_json(&report)
    } else {
        output::print(&tabulate(&report, arguments.nodes)?)
    }?;
    Ok(ExitCode::SUCCESS)
}

pub fn why(arguments: &WhyArguments, config: &Config) -> Result<ExitCode> {
    let wanted = arguments.job.as_deref().map(Wanted::Job).or(arguments.gres.as_deref().map(Wanted::Gres));
    let (cluster, job) = arguments.source.read(wanted.unwrap_or(Wanted::None), config)?;
    let explanation = why::explain(&cluster, &job.context("no job was named")?);
    if arguments.source.json {
        output::print_json(&explanation)
    } else {
        output::print(&narrate(&explanation))
    }?;
    Ok(output::status(matches!(explanation.verdict, Verdict::FitsNow | Verdict::NotWaiting)))
}

fn tabulate(report: &Availability, by_node: bool) -> Result<String> {
    const COLUMNS: &str = "TYPE\tPRESENT\tFREE\tUSABLE\tBUSY\tSTRANDED\tBARRED";
    let row = |name: &str, counts: Counts| {
        format!("{}\t{}", printable(name), counts.columns().map(|count| count.to_string()).join("\t"))
    };
    let mut table = TabWriter::new(Vec::new());
    let mut lines = Vec::new();
    if report.types.is_empty() {
        writeln!(table, "The scheduler knows of no GPU.")?;
    } else if by_node {
        writeln!(table, "NODE\t{COLUMNS}\tCAUSE")?;
        for of_node in &report.nodes {
            let causes = if of_node.causes.is_empty() {
                "-".to_owned()
            } else {
                printable(&of_node.causes.join("; "))
            };
            writeln!(
                table,
                "{}\t{}\t{causes}",
                printable(&of_node.node),
                row(&of_node.type_name, of_node.counts)
            )?;
        }
    } else {
        writeln!(table, "{COLUMNS}")?;
        for of_type in &report.types {
            writeln!(table, "{}", row(&of_type.name, of_type.counts))?;
            for unusable in of_type.unusable.iter().take(MAX_CAUSES_SHOWN) {
                lines.push(format!("{}: {}", of_type.name, unusable.describe()));
                lines.extend(
                    unusable.cause.tolerations.iter().map(|toleration| format!("  toleration: {toleration}")),
                );
            }
            if let Some(more @ 1..) = of_type.unusable.len().checked_sub(MAX_CAUSES_SHOWN) {
                lines.push(format!("{}: --nodes shows {more} more causes", of_type.name));
            }
        }
    }
    lines.extend(report.notes.iter().cloned());
    Ok(String::from_utf8(table.into_inner()?)? + &paragraph(lines))
}

fn narrate(explanation: &Explanation) -> String {
    let Explanation { headline, asks, nearest, other_nodes, notes, largest_now, cures, .. } = explanation;
    let mut text = printable(headline) + "\n";
    if explanation.verdict == Verdict::NotWaiting {
        return text;
    }
    let mut lines =
        vec![format!("It asks for {}.", asks[..asks.len().min(MAX_CAUSES_SHOWN)].join("; and for "))];
    lines.extend((!nearest.is_empty() || other_nodes.is_some()).then(|| "Nearest nodes:".to_owned()));
    for group in nearest {
        lines.push(format!("  {}", group.describe()));
        lines.extend(
            group.held_by.iter().map(|holders| format!("    on {}, held by {holders}", group.nodes[0])),
        );
    }
    lines.extend(other_nodes.iter().map(|others| format!("  Not shown: {others}")));
    lines.extend(notes.iter().cloned());
    lines.extend(largest_now.iter().map(|largest| format!("The largest request that fits now: {largest}.")));
    text += &paragraph(lines);
    text + &paragraph(
        cures.iter().flat_map(|cure| [format!("{}:", cure.what), format!("  {}", cure.paste)]).collect(),
    )
}

fn paragraph(lines: Vec<String>) -> String {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    if text.is_empty() { text } else { format!("\n{text}") }
}
