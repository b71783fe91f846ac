//! The inventory as a table for people.

use std::io::Write;

use anyhow::Result;
use gpufence::inventory::{Gpu, UnitRef};
use gpufence::listing::Listing;
use tabwriter::TabWriter;

use crate::output::printable;

const UNKNOWN: &str = "-";

/// Unless `long`, a GPU's like units share a row, so that 64 partitions take eight rows.
pub fn render(listing: &Listing, long: bool) -> Result<String> {
    let mut table = TabWriter::new(Vec::new());
    let last_columns = if long { "UUID\tFILES" } else { "FILES" };
    writeln!(table, "UNITS\tTYPE\tMEMORY\tPCI\tNUMA\tTEMP\tHEALTH\tHOLDER\t{last_columns}")?;
    for gpu in &listing.inventory.gpus {
        let of_gpu = gpu_columns(gpu);
        if gpu.units.is_empty() {
            writeln!(table, "{}\t-\t-\t{of_gpu}\t-\t{}", gpu.name, if long { "-\t-" } else { "-" })?;
        }
        let units: Vec<_> = gpu.unit_refs().collect();
        let are_like = |first: &UnitRef, second: &UnitRef| {
            first.unit.type_name == second.unit.type_name && listing.holder(*first) == listing.holder(*second)
        };
        for like in units.chunk_by(|first, second| !long && are_like(first, second)) {
            let unit = like[0].unit;
            let names = fold(like.iter().map(|held| held.unit.name.clone()));
            let count = if like.len() > 1 { format!("{} x ", like.len()) } else { String::new() };
            let memory = or_unknown(
                unit.memory_bytes.map(|bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))),
            );
            let tiles = gpu
                .tiles
                .filter(|&tiles| tiles > 1)
                .map(|tiles| format!(" ({tiles} tiles)"))
                .unwrap_or_default();
            let holder = or_unknown(listing.holder(like[0]));
            let last_columns = if long {
                let files: Vec<_> = unit.all_files().map(|file| file.path()).collect();
                format!("{}\t{}", or_unknown(unit.uuid.clone()), files.join(" "))
            } else {
                own_files(like)
            };
            writeln!(
                table,
                "{names}\t{count}{}{tiles}\t{memory}\t{of_gpu}\t{holder}\t{last_columns}",
                unit.type_name
            )?;
        }
    }
    let counts: Vec<_> =
        listing.inventory.counts().iter().map(|(name, count)| format!("{count} x {name}")).collect();
    writeln!(table, "\nUsable: {}", if counts.is_empty() { "none".to_owned() } else { counts.join(", ") })?;
    for gpu in &listing.inventory.gpus {
        if let Some(reason) = &gpu.set_aside {
            writeln!(table, "{} is not offered: {}", gpu.name, printable(reason))?;
        }
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

fn gpu_columns(gpu: &Gpu) -> String {
    let numa = or_unknown(gpu.numa_node.map(|node| node.to_string()));
    let temperature = or_unknown(gpu.temperature_c.map(|celsius| format!("{celsius:.0} C")));
    let health = match gpu {
        Gpu { withheld: true, .. } => "withheld",
        Gpu { set_aside: Some(_), .. } => "set aside",
        _ => gpu.health(),
    };
    format!("{}\t{numa}\t{temperature}\t{health}", gpu.pci)
}

fn or_unknown(text: Option<String>) -> String {
    printable(text.as_deref().unwrap_or(UNKNOWN))
}

fn own_files(units: &[UnitRef]) -> String {
    let paths = units.iter().filter_map(|held| held.unit.own_file()).map(|file| file.path());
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
