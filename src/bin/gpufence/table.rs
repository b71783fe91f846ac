//! The inventory as a table for people.

use std::io::Write;

use anyhow::Result;
use gpufence::inventory::{Gpu, Inventory, Unit};
use tabwriter::TabWriter;

use crate::output::printable;

const UNKNOWN: &str = "-";

pub fn health(gpu: &Gpu) -> &'static str {
    if gpu.fault.is_some() { "unusable" } else { "ok" }
}

/// Unless `long`, a GPU's like units share a row, so that 64 partitions take eight rows.
pub fn render(inventory: &Inventory, long: bool) -> Result<String> {
    let mut table = TabWriter::new(Vec::new());
    writeln!(
        table,
        "UNITS\tTYPE\tMEMORY\tPCI\tNUMA\tTEMP\tHEALTH\t{}",
        if long { "UUID\tFILES" } else { "FILES" }
    )?;
    for gpu in &inventory.gpus {
        let numa = gpu.numa_node.map_or(UNKNOWN.to_owned(), |node| node.to_string());
        let temperature = gpu.temperature_c.map_or(UNKNOWN.to_owned(), |celsius| format!("{celsius:.0} C"));
        let health = if gpu.withheld { "withheld" } else { health(gpu) };
        let of_gpu = format!("{}\t{numa}\t{temperature}\t{health}", gpu.pci);
        if gpu.units.is_empty() {
            writeln!(table, "{}\t-\t-\t{of_gpu}\t{}", gpu.name, if long { "-\t-" } else { "-" })?;
        }
        for like in gpu.units.chunk_by(|first, second| !long && first.type_name == second.type_name) {
            let unit = &like[0];
            let (kind, last_columns) = match like.len() {
                _ if long => {
                    let files: Vec<_> = unit.all_files().map(|file| file.path()).collect();
                    (
                        unit.type_name.clone(),
                        format!(
                            "{}\t{}",
                            printable(unit.uuid.as_deref().unwrap_or(UNKNOWN)),
                            files.join(" ")
                        ),
                    )
                }
                1 => (unit.type_name.clone(), own_files(like)),
                count => (format!("{count} x {}", unit.type_name), own_files(like)),
            };
            let memory = unit
                .memory_bytes
                .map_or(UNKNOWN.to_owned(), |bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)));
            let names = fold(like.iter().map(|unit| unit.name.clone()));
            writeln!(table, "{names}\t{kind}\t{memory}\t{of_gpu}\t{last_columns}")?;
        }
    }
    let counts: Vec<_> = inventory.counts().iter().map(|(name, count)| format!("{count} x {name}")).collect();
    writeln!(table, "\nUsable: {}", if counts.is_empty() { "none".to_owned() } else { counts.join(", ") })?;
    Ok(String::from_utf8(table.into_inner()?)?)
}

fn own_files(units: &[Unit]) -> String {
    let paths = units.iter().filter_map(Unit::own_file).map(|file| file.path());
    fold(paths.filter_map(|path| Some(path.rsplit_once('/')?.1.to_owned())))
}

/// Turns `gpu0p0`, `gpu0p1`, `gpu0p3` into `gpu0p0-1,3`. The names differ only in their last number.
fn fold(names: impl Iterator<Item = String>) -> String {
    let names: Vec<_> = names.collect();
    let Some(first) = names.first() else { return UNKNOWN.to_owned() };
    let stem = first.trim_end_matches(|c: char| c.is_ascii_digit());
    let numbers: Vec<u32> = names.iter().filter_map(|name| name.strip_prefix(stem)?.parse().ok()).collect();
    let runs = numbers.chunk_by(|low, high| low + 1 == *high).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{stem}{}", runs.collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    #[test]
    fn folding_shows_a_gap() {
        assert_eq!(
            super::fold(["gpu10p0", "gpu10p1", "gpu10p3"].map(String::from).into_iter()),
            "gpu10p0-1,3"
        );
    }
}
