//! Whether LSF has this host's types as it must: dynamic, used up by jobs, and counted for each host.

use std::path::Path;

use super::conf::{self, Lines, Section};
use crate::check::finding::{Finding, Kind, append, error, replace};
use crate::text::hostlist;
use crate::text::lines::Place;

const UNDECLARED: Kind = error("lsf-resource-undeclared", "no job can reserve units of the type");
const MISDECLARED: Kind = error(
    "lsf-resource-misdeclared",
    "LSF miscounts the units, so jobs wait for ever or go back to pending again and again",
);

/// A heading, the value that we print, and whether a site's own will do.
type Column<'a> = (&'a str, &'a str, &'a dyn Fn(&str) -> bool);

/// For lsf.shared.
pub fn declaration(path: &Path, lines: &Lines, name: &str) -> Option<Finding> {
    let is_no = |value: &str| value.eq_ignore_ascii_case("N");
    let columns: [Column; 6] = [
        ("TYPE", "Numeric", &|value| value.eq_ignore_ascii_case("Numeric")),
        ("INTERVAL", "30", &|value| value.parse::<u32>().is_ok_and(|seconds| seconds > 0)),
        ("INCREASING", "N", &is_no),
        // Numeric resources are consumable unless the site says otherwise.
        ("CONSUMABLE", "Y", &|value| !is_no(value)),
        ("RELEASE", "N", &is_no),
        ("DESCRIPTION", "(GPU units)", &|_| true),
    ];
    row(path, lines, "Resource", name, &columns)
}

/// For lsf.cluster. Hosts in one pair of brackets would share one count.
pub fn location(path: &Path, lines: &Lines, name: &str) -> Option<Finding> {
    let host = hostlist::short_host_name();
    let is_own = |value: &str| {
        let pools = value.split('[').skip(1).filter_map(|rest| rest.split(']').next());
        pools
            .map(str::trim)
            .any(|pool| pool == "default" || (!pool.contains(' ') && pool.split('.').next() == Some(&host)))
    };
    row(path, lines, "ResourceMap", name, &[("LOCATION", "[default]", &is_own)])
}

fn row(path: &Path, lines: &Lines, table: &str, name: &str, columns: &[Column]) -> Option<Finding> {
    let column = |heading: &str| columns.iter().find(|(own, ..)| *own == heading);
    let printed = |heading: &str| {
        if heading == "RESOURCENAME" { name } else { column(heading).map_or("()", |&(_, value, _)| value) }
    };
    let sections = conf::sections(lines, table);
    let found = sections.iter().find_map(|section| Some((section, section.row(name)?)));
    let meant = found
        .as_ref()
        .map(|&(section, _)| section)
        .or(sections.last())
        .filter(|section| !section.body.is_empty());
    if let Some(finding) = meant.and_then(|section| missing_column(section, columns)) {
        return Some(finding);
    }
    let Some((section, (place, cells))) = found else {
        let fresh = |headings: &[String]| {
            headings.iter().map(|heading| printed(heading)).collect::<Vec<_>>().join("  ")
        };
        let cure = match sections.last().filter(|section| !section.body.is_empty()) {
            Some(section @ Section { end: (place, end), .. }) => {
                replace(place, [&fresh(&section.headings()), end])
            }
            None => {
                // volclava discards a table with CONSUMABLE.
                let headings =
                    columns.iter().map(|&(heading, ..)| heading).filter(|&heading| heading != "CONSUMABLE");
                let headings: Vec<_> =
                    ["RESOURCENAME"].into_iter().chain(headings).map(str::to_owned).collect();
                append(
                    path,
                    [format!("Begin {table}"), headings.join("  "), fresh(&headings), format!("End {table}")],
                )
            }
        };
        return Some(UNDECLARED.in_file(format!("the {table} section lacks {name}"), cure));
    };
    let headings = section.headings();
    let kept = |index: usize| {
        cells
            .get(index)
            .copied()
            .filter(|cell| column(&headings[index]).is_none_or(|(.., will_do)| will_do(cell)))
    };
    let wrong = (0..headings.len()).find(|&index| kept(index).is_none())?;
    let corrected: Vec<_> =
        (0..headings.len()).map(|index| kept(index).unwrap_or(printed(&headings[index]))).collect();
    let problem = format!("{name} has {} {}", headings[wrong], cells.get(wrong).unwrap_or(&"missing"));
    Some(MISDECLARED.in_file(problem, replace(place, [corrected.join("  ")])))
}

/// The defaults do not suit us: without `RELEASE`, a suspended job gives its units back.
fn missing_column(section: &Section, columns: &[Column]) -> Option<Finding> {
    let (headings, (first, _)) = (section.headings(), section.body.first()?);
    let is_needed = |heading: &&str| !["CONSUMABLE", "DESCRIPTION"].contains(heading);
    let missing = columns
        .iter()
        .map(|&(heading, ..)| heading)
        .filter(is_needed)
        .find(|heading| !headings.iter().any(|own| own == heading))?;
    let position = headings.iter().position(|heading| heading == "DESCRIPTION").unwrap_or(headings.len());
    let widen = |(place, line): &(Place, String)| {
        let mut cells = conf::cells(line);
        cells.insert(position.min(cells.len()), if place == first { missing } else { "()" });
        replace(place, [cells.join("  ")])
    };
    // From the last row up, so that no step moves the lines of the next.
    let cure = section.body.iter().rev().map(widen).collect();
    Some(Finding {
        kind: MISDECLARED,
        place: first.to_string(),
        problem: format!("the table has no column {missing}"),
        cure,
    })
}
