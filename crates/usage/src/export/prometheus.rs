//! Formats a view in Prometheus's text format. A figure that is unknown has no series.

use std::fmt::Write;

use engine::usage::{JobRecord, Summary};
use model::inventory::Health;

use crate::holders::Holders;
use crate::view::{GpuView, UnitView, View};

/// A metric's name, type and help text, and the function that gives its value for one subject.
type Metric<T> = (&'static str, &'static str, &'static str, fn(&T) -> Option<f64>);

const UNIT_METRICS: [Metric<UnitView>; 4] = [
    ("unit_held", "gauge", "Whether a job holds the unit.", |unit| Some(unit.holder.is_some().into())),
    ("unit_busy_ratio", "gauge", "The unit's load, from 0 to 1.", |unit| {
        Some((unit.busy_percent? * 10.0).round() / 1000.0)
    }),
    ("unit_memory_used_bytes", "gauge", "The unit's memory in use.", |unit| {
        Some(unit.memory_used_bytes? as f64)
    }),
    ("unit_memory_size_bytes", "gauge", "The size of the unit's memory.", |unit| {
        Some(unit.memory_bytes? as f64)
    }),
];

const GPU_METRICS: [Metric<GpuView>; 4] = [
    ("gpu_healthy", "gauge", "Whether the GPU is healthy.", |gpu| {
        (gpu.health != Health::Unknown).then(|| (gpu.health == Health::Ok).into())
    }),
    ("gpu_offered", "gauge", "Whether new jobs may have the GPU's units.", |gpu| Some(gpu.offered.into())),
    ("gpu_power_watts", "gauge", "The power that the whole GPU draws.", |gpu| gpu.power_watts),
    ("gpu_temperature_celsius", "gauge", "The temperature of the GPU's chip.", |gpu| gpu.temperature_c),
];

const JOB_METRICS: [Metric<Summary>; 8] = [
    ("job_held_seconds_total", "counter", "How long the job has held the unit.", |job| {
        Some(job.held_seconds)
    }),
    ("job_measured_seconds_total", "counter", "The part of that time for which the load is known.", |job| {
        Some(job.measured_seconds)
    }),
    (
        "job_busy_seconds_total",
        "counter",
        "The seconds of full load that the measured load amounts to.",
        |job| job.mean_busy_percent().map(|_| job.busy_seconds),
    ),
    (
        "job_idle_seconds_total",
        "counter",
        "The measured time in which the unit's load was under 2%.",
        |job| job.mean_busy_percent().map(|_| job.idle_seconds),
    ),
    ("job_memory_peak_bytes", "gauge", "The most memory that a sample has found in use.", |job| {
        Some(job.peak_memory_bytes? as f64)
    }),
    (
        "job_energy_joules_total",
        "counter",
        "The job's energy on the unit, in the time for which that is known.",
        |job| job.measured_joules,
    ),
    ("job_energy_gap_seconds", "gauge", "The time held for which the energy is not known.", |job| {
        Some(job.energy_gap_seconds)
    }),
    (
        "job_energy_is_estimate",
        "gauge",
        "Whether the energy is estimated, as a share of the GPU's or from samples of its power.",
        |job| job.measured_joules.map(|_| job.is_energy_estimate.into()),
    ),
];

/// Formats the metrics of the node's units and GPUs.
///
/// The job's label is `hpc_job`, as in dcgm-exporter, because Prometheus keeps `job` for the name of what it scrapes.
pub fn of_view(view: &View) -> String {
    let unit_labels = |unit: &UnitView| {
        let (job, user) = (unit.job.as_deref().unwrap_or_default(), unit.user.as_deref().unwrap_or_default());
        labels(&[
            ("unit", &unit.name),
            ("type", &unit.type_name),
            ("gpu", &unit.gpu),
            ("hpc_job", job),
            ("user", user),
        ])
    };
    let gpu_labels =
        |gpu: &GpuView| labels(&[("gpu", &gpu.name), ("uuid", gpu.uuid.as_deref().unwrap_or_default())]);
    let time: Metric<View> =
        ("sample_timestamp_seconds", "gauge", "When these figures were read.", |view| Some(view.time));
    let mut text = String::new();
    write_metrics(&mut text, &[time], &[(String::new(), view)]);
    write_metrics(
        &mut text,
        &UNIT_METRICS,
        &Vec::from_iter(view.units.iter().map(|unit| (unit_labels(unit), unit))),
    );
    write_metrics(
        &mut text,
        &GPU_METRICS,
        &Vec::from_iter(view.gpus.iter().map(|gpu| (gpu_labels(gpu), gpu))),
    );
    text
}

/// Formats the metrics of what running jobs have made of each of their units so far.
pub fn of_jobs<'a>(records: impl Iterator<Item = &'a JobRecord>, holders: &Holders) -> String {
    let mut summaries = std::collections::BTreeMap::new();
    for record in records {
        let user = record.owner.map(|owner| holders.user_name(owner)).unwrap_or_default();
        for unit in &record.units {
            let labels = labels(&[
                ("unit", &unit.name),
                ("type", &unit.type_name),
                ("hpc_job", &record.job.id),
                ("user", &user),
            ]);
            // Two runs of a job can have the same labels for a moment, and a repeated series would spoil the whole file.
            summaries.insert(labels, unit.summary());
        }
    }
    let mut text = String::new();
    write_metrics(
        &mut text,
        &JOB_METRICS,
        &Vec::from_iter(summaries.iter().map(|(labels, job)| (labels.clone(), job))),
    );
    text
}

/// Appends each of `metrics` for all `subjects`, which come with their labels.
fn write_metrics<T>(text: &mut String, metrics: &[Metric<T>], subjects: &[(String, &T)]) {
    for (name, kind, help, value_of) in metrics {
        let mut series =
            subjects.iter().filter_map(|(labels, subject)| Some((labels, value_of(subject)?))).peekable();
        if series.peek().is_some() {
            let _ = writeln!(text, "# HELP gpufence_{name} {help}\n# TYPE gpufence_{name} {kind}");
        }
        for (labels, value) in series {
            let _ = writeln!(text, "gpufence_{name}{labels} {value}");
        }
    }
}

/// Formats a set of labels. An empty one is left out, which means the same to Prometheus.
fn labels(pairs: &[(&str, &str)]) -> String {
    let label = |(name, value): &(&str, &str)| {
        format!(
            "{name}=\"{}\"",
            value.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, " ")
        )
    };
    format!(
        "{{{}}}",
        pairs.iter().filter(|(_, value)| !value.is_empty()).map(label).collect::<Vec<_>>().join(",")
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Moment;

    #[test]
    fn an_unknown_figure_has_no_series_and_a_name_stays_text() {
        let mut view = View::of(&model::examples::mixed_node().gpus, &[], &Holders::default(), Moment::now());
        (view.units[0].user, view.units[0].busy_percent) = (Some("DOM\\a\"}\nx".to_owned()), Some(87.5));
        let text = of_view(&view);
        let loads: Vec<_> = text.lines().filter(|line| line.starts_with("gpufence_unit_busy")).collect();
        assert_eq!(
            loads,
            [r#"gpufence_unit_busy_ratio{unit="gpu0",type="h100",gpu="gpu0",user="DOM\\a\"} x"} 0.875"#]
        );
        assert!(
            !text.contains("power_watts") && text.contains("gpufence_gpu_healthy{gpu=\"gpu3\"} 1\n"),
            "{text}"
        );
    }
}
