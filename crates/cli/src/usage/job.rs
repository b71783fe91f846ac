//! `gpufence usage JOB`: finds a job's record on this node, and presents it.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use engine::ledger::Job;
use engine::usage::{JobRecord, Summary, UnitRecord};
use gpufence::machine::Machine;
use kernel::host_name::short_host_name;
use serde::Serialize;
use tabwriter::TabWriter;
use usage::findings::{self, duration, gibibytes};
use usage::view::to_tenths;

use super::glyphs::{GAP, Glyphs, UNKNOWN};
use crate::events::format_time;
use crate::output::printable;

/// How long root waits for the monitor to bring a running job's record up to date.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a job has made of its units, in the JSON form that docs/usage.md describes. Fields may be added, but none changes
/// while `schema` is 1.
#[derive(Serialize)]
pub struct Report {
    schema: u32,
    job: String,
    user: Option<String>,
    host: String,
    running: bool,
    began: String,
    /// The time up to which the figures go.
    until: String,
    #[serde(flatten)]
    total: Figures,
    units: Vec<UnitReport>,
    findings: Vec<String>,
}

/// One unit in a [`Report`].
#[derive(Serialize)]
struct UnitReport {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    memory_bytes: Option<u64>,
    #[serde(flatten)]
    figures: Figures,
    chart: Chart,
}

/// The figures of one unit, or of all of a job's.
#[derive(Serialize)]
pub struct Figures {
    held_seconds: f64,
    gap_seconds: f64,
    mean_busy_percent: Option<f64>,
    idle_seconds: Option<f64>,
    peak_memory_bytes: Option<u64>,
    energy_joules: Option<f64>,
    measured_energy_joules: Option<f64>,
    energy_is_estimate: bool,
}

/// A unit's use over the time for which it was held.
#[derive(Serialize)]
struct Chart {
    column_seconds: f64,
    busy_percent: Vec<Option<f64>>,
    peak_memory_bytes: Vec<Option<u64>>,
}

impl Report {
    /// Reads the record of the job that a person calls `name`. It fails if there is none, or if it is another user's.
    pub fn of(name: &str, machine: &Machine) -> Result<Self> {
        let mut record = find(name, machine)?;
        // A record has its units in the order in which the job got them. Sort them by the numbers in their names.
        record.units.sort_by_cached_key(|unit| {
            Vec::from_iter(
                unit.name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse::<u32>().ok()),
            )
        });
        let node = machine.engine.snapshot().ok().flatten().unwrap_or_default();
        Ok(Self {
            schema: 1,
            job: record.job.to_string(),
            user: record.owner.map(|id| kernel::users::name_of(id).unwrap_or_else(|| id.to_string())),
            host: short_host_name(),
            running: !record.has_ended,
            began: format_time(record.began as u64),
            until: format_time(record.updated as u64),
            total: record.summary().into(),
            units: record.units.iter().map(|unit| UnitReport::of(unit, &record)).collect(),
            findings: findings::of(&record, &machine.node().configured(node)),
        })
    }

    /// Formats the report as a table, a chart of each unit, and the findings.
    pub fn render(&self) -> Result<String> {
        let (mut text, glyphs) = (TabWriter::new(Vec::new()), Glyphs::for_locale());
        let owner = self.user.as_ref().map(|user| format!(" of {user}")).unwrap_or_default();
        let end = if self.running { "and still running".to_owned() } else { format!("to {}", self.until) };
        writeln!(
            text,
            "{}\n",
            printable(&format!("Job {}{owner} on {}, from {} {end}", self.job, self.host, self.began))
        )?;
        writeln!(text, "UNIT\tTYPE\tHELD\tMEAN LOAD\tIDLE\tPEAK MEMORY\tENERGY")?;
        for unit in &self.units {
            writeln!(text, "{}\t{}\t{}", unit.name, unit.type_name, unit.figures.cells(unit.memory_bytes))?;
        }
        if self.units.len() > 1 {
            writeln!(text, "total\t\t{}", self.total.cells(None))?;
        }
        let lines: Vec<_> = self.units.iter().flat_map(|unit| unit.chart_lines(&glyphs)).collect();
        if !lines.is_empty() {
            writeln!(text, "\n{}", lines.join("\n"))?;
        }
        if lines.iter().any(|line| line.contains(GAP)) {
            writeln!(text, "{GAP} marks time that was not measured.")?;
        }
        if !self.findings.is_empty() {
            writeln!(text, "\n{}", self.findings.join("\n"))?;
        }
        Ok(String::from_utf8(text.into_inner()?)?)
    }
}

impl UnitReport {
    /// Describes one of the units of `record`.
    fn of(unit: &UnitRecord, record: &JobRecord) -> Self {
        let summary = Summary { is_cut_short: record.is_end_unknown, ..unit.summary() };
        let (columns, has_load) = (unit.chart.columns(), summary.mean_busy_percent().is_some());
        let chart = Chart {
            column_seconds: unit.chart.column_seconds(),
            busy_percent: columns
                .iter()
                .map(|column| column.busy_percent().filter(|_| has_load).map(to_tenths))
                .collect(),
            peak_memory_bytes: columns.iter().map(|column| column.peak_memory_bytes()).collect(),
        };
        Self {
            name: unit.name.clone(),
            type_name: unit.type_name.clone(),
            memory_bytes: unit.memory_bytes,
            figures: summary.into(),
            chart,
        }
    }

    /// Draws the load and the memory over time, each only if it was ever measured. The memory is drawn against the unit's
    /// size, or against its peak if that is unknown.
    fn chart_lines(&self, glyphs: &Glyphs) -> impl Iterator<Item = String> + use<> {
        let Chart { column_seconds, busy_percent, peak_memory_bytes } = &self.chart;
        let top = self.memory_bytes.or(self.figures.peak_memory_bytes).unwrap_or_default().max(1);
        let load = glyphs.chart(busy_percent.iter().map(|load| Some((*load)? / 100.0)));
        let memory = glyphs.chart(peak_memory_bytes.iter().map(|bytes| Some((*bytes)? as f64 / top as f64)));
        let (name, each) = (&self.name, duration(*column_seconds));
        let load = self
            .figures
            .mean_busy_percent
            .map(|_| format!("{name}\tload\t{load}\t0 to 100%, {each} a column"));
        let memory = self
            .figures
            .peak_memory_bytes
            .map(|_| format!("{name}\tmemory\t{memory}\t0 to {} GiB", gibibytes(top)));
        load.into_iter().chain(memory)
    }
}

impl From<Summary> for Figures {
    fn from(summary: Summary) -> Self {
        let mean = summary.mean_busy_percent();
        Self {
            held_seconds: to_tenths(summary.held_seconds),
            gap_seconds: to_tenths(summary.gap_seconds),
            mean_busy_percent: mean.map(to_tenths),
            idle_seconds: mean.map(|_| to_tenths(summary.idle_seconds)),
            peak_memory_bytes: summary.peak_memory_bytes,
            energy_joules: summary.joules().map(to_tenths),
            measured_energy_joules: summary.measured_joules.map(to_tenths),
            energy_is_estimate: summary.is_energy_estimate,
        }
    }
}

impl Figures {
    /// Returns the table's cells from the time held on, separated by tabs. `size` is that of the unit's memory.
    pub fn cells(&self, size: Option<u64>) -> String {
        let of_size = size.map(|size| format!(" of {}", gibibytes(size))).unwrap_or_default();
        let energy = self.measured_energy_joules.map(|joules| {
            let bound = if self.energy_joules.is_none() { "at least " } else { "" };
            let estimate = if self.energy_is_estimate { " (estimate)" } else { "" };
            match joules / 3600.0 {
                watt_hours @ ..10.0 => format!("{bound}{watt_hours:.2} Wh{estimate}"),
                watt_hours @ ..10_000.0 => format!("{bound}{watt_hours:.0} Wh{estimate}"),
                watt_hours => format!("{bound}{:.1} kWh{estimate}", watt_hours / 1000.0),
            }
        });
        let cells = [
            // A time that was rounded to zero is still shown as "under 1 s".
            Some(duration(self.held_seconds.max(f64::MIN_POSITIVE))),
            self.mean_busy_percent.map(|mean| format!("{mean:.0}%")),
            self.idle_seconds.map(duration),
            self.peak_memory_bytes.map(|peak| format!("{}{of_size} GiB", gibibytes(peak))),
            energy,
        ];
        cells.map(|cell| cell.unwrap_or(UNKNOWN.to_owned())).join("\t")
    }
}

/// Returns the jobs that have a record on this node, and that `name` can stand for.
pub fn jobs_called(name: &str, machine: &Machine) -> Result<Vec<Job>> {
    Ok(machine.engine.usage_records().jobs()?.into_iter().filter(|job| is_called(job, name)).collect())
}

/// Returns the record of the one job that `name` stands for.
fn find(name: &str, machine: &Machine) -> Result<JobRecord> {
    let (records, name) = (machine.engine.usage_records(), name.trim());
    let jobs = jobs_called(name, machine)?;
    let job = match &jobs[..] {
        [job] => job,
        [] => bail!(
            "{} has no record of job {name}. A job has one on each node where it held a GPU while `gpufence monitor` ran. \
             For a task of a Slurm array, give the id that `sacct --format JobIDRaw` shows",
            short_host_name()
        ),
        _ => bail!(
            "several jobs have the id {name}, so name one of these: {}",
            jobs.iter().map(Job::to_string).collect::<Vec<_>>().join(", ")
        ),
    };
    match records.find(job) {
        Err(error) if error.cause.kind() == ErrorKind::PermissionDenied => {
            bail!("only root and the job's owner may read the record of {job}")
        }
        found => drop(found?),
    }
    machine
        .engine
        .job_usage(job, SAMPLE_TIMEOUT)
        .with_context(|| format!("the record of {job} has just been removed"))
}

/// Whether a person may call `job` by `name`: its id, with or without the scheduler before it and PBS's server after it.
fn is_called(job: &Job, name: &str) -> bool {
    let id = name.strip_prefix(&format!("{}:", job.scheduler)).unwrap_or(name);
    job.id.strip_prefix(id).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
