//! Checks LSF's resource for each GPU type of this host. It must be dynamic, consumed by jobs, and counted
//! separately for each host.

use std::path::Path;

use kernel::host_name::short_host_name;

use super::conf::{self, Lines, Section};
use crate::check::finding::{Finding, Kind, append, error, replace};
use crate::text::lines::Place;

const UNDECLARED: Kind = error("lsf-resource-undeclared", "no job can reserve units of the type");
const MISDECLARED: Kind = error(
    "lsf-resource-misdeclared",
    "LSF miscounts the units, so jobs wait for ever or go back to pending again and again",
);

/// What one column of a resource's row must hold.
struct Column<'a> {
    heading: &'a str,
    /// The value that a fix puts into the column.
    recommended: &'a str,
    /// Tells whether the value that a site has in the column is acceptable.
    accepts: &'a dyn Fn(&str) -> bool,
}

/// Checks that the `Resource` table of lsf.shared declares the resource `name` as numeric, updated at an interval,
/// decreasing, consumable and not released on suspension. Reports only the first mistake. `lines` are the contents of
/// `path`.
pub fn check_declaration(path: &Path, lines: &Lines, name: &str) -> Option<Finding> {
    let is_no = |value: &str| value.eq_ignore_ascii_case("N");
    let is_positive = |value: &str| value.parse::<u32>().is_ok_and(|seconds| seconds > 0);
    let columns = [
        Column {
            heading: "TYPE",
            recommended: "Numeric",
            accepts: &|value| value.eq_ignore_ascii_case("Numeric"),
        },
        Column { heading: "INTERVAL", recommended: "30", accepts: &is_positive },
        Column { heading: "INCREASING", recommended: "N", accepts: &is_no },
        // Numeric resources are consumable unless the site says otherwise.
        Column { heading: "CONSUMABLE", recommended: "Y", accepts: &|value| !is_no(value) },
        Column { heading: "RELEASE", recommended: "N", accepts: &is_no },
        Column { heading: "DESCRIPTION", recommended: "(GPU units)", accepts: &|_| true },
    ];
    check_row(path, lines, "Resource", name, &columns)
}

/// Checks the row of the resource `name` in the `ResourceMap` table of lsf.cluster, whose path and lines are
/// given. This host must have a count of its own, and hosts in one pair of brackets would share one.
pub fn check_location(path: &Path, lines: &Lines, name: &str) -> Option<Finding> {
    let host = short_host_name();
    let counts_host_alone = |value: &str| {
        let pools = value.split('[').skip(1).filter_map(|rest| rest.split(']').next());
        pools
            .map(str::trim)
            .any(|pool| pool == "default" || (!pool.contains(' ') && pool.split('.').next() == Some(&host)))
    };
    let column = Column { heading: "LOCATION", recommended: "[default]", accepts: &counts_host_alone };
    check_row(path, lines, "ResourceMap", name, &[column])
}

/// Checks that the table called `table` has a row for the resource `name`, with an acceptable value in each of
/// `columns`. Reports the first of these mistakes: a needed column is missing, the row or the whole table is missing,
/// or a cell is wrong or missing. The fix for one wrong cell corrects the whole row.
fn check_row(path: &Path, lines: &Lines, table: &str, name: &str, columns: &[Column]) -> Option<Finding> {
    let sections = conf::sections(lines, table);
    let found = sections.iter().find_map(|section| Some((section, section.row(name)?)));
    // The section that has the row, or else the one to which a fix would add it.
    let target = found
        .as_ref()
        .map(|&(section, _)| section)
        .or(sections.last())
        .filter(|section| !section.body.is_empty());
    if let Some(finding) = target.and_then(|section| check_columns_exist(section, columns)) {
        return Some(finding);
    }
    let Some((section, (place, cells))) = found else {
        let fix = match target {
            Some(section @ Section { end: (place, end), .. }) => {
                replace(place, [&recommended_row(&section.headings(), name, columns), end])
            }
            None => append(path, new_table(table, name, columns)),
        };
        return Some(UNDECLARED.in_file(format!("the {table} section lacks {name}"), fix));
    };
    let headings = section.headings();
    let acceptable_cell = |index: usize| {
        let column = columns.iter().find(|column| column.heading == headings[index]);
        cells.get(index).copied().filter(|cell| column.is_none_or(|column| (column.accepts)(cell)))
    };
    let wrong = (0..headings.len()).find(|&index| acceptable_cell(index).is_none())?;
    let corrected: Vec<_> = (0..headings.len())
        .map(|index| acceptable_cell(index).unwrap_or(recommended_cell(&headings[index], name, columns)))
        .collect();
    let problem = format!("{name} has {} {}", headings[wrong], cells.get(wrong).unwrap_or(&"missing"));
    Some(MISDECLARED.in_file(problem, replace(place, [corrected.join("  ")])))
}

/// Returns the value that a fix puts under `heading` in the row of the resource `name`. A column that we have
/// no opinion on gets `()`, which is LSF's empty value.
fn recommended_cell<'a>(heading: &str, name: &'a str, columns: &[Column<'a>]) -> &'a str {
    if heading == "RESOURCENAME" {
        return name;
    }
    columns.iter().find(|column| column.heading == heading).map_or("()", |column| column.recommended)
}

/// Returns a new row for the resource `name`, with its cells in the order of `headings`.
fn recommended_row(headings: &[String], name: &str, columns: &[Column]) -> String {
    headings.iter().map(|heading| recommended_cell(heading, name, columns)).collect::<Vec<_>>().join("  ")
}

/// Returns the lines of a whole new table whose only row is for the resource `name`. It has all of `columns` except
/// `CONSUMABLE`.
fn new_table(table: &str, name: &str, columns: &[Column]) -> [String; 4] {
    // volclava discards a table that has a CONSUMABLE column.
    let headings = columns.iter().map(|column| column.heading).filter(|&heading| heading != "CONSUMABLE");
    let headings: Vec<_> = ["RESOURCENAME"].into_iter().chain(headings).map(str::to_owned).collect();
    [
        format!("Begin {table}"),
        headings.join("  "),
        recommended_row(&headings, name, columns),
        format!("End {table}"),
    ]
}

/// Reports the first of `columns` that the table lacks, other than `CONSUMABLE` and `DESCRIPTION`, which may be absent.
/// The fix adds the heading, and an empty value to every row. LSF's defaults for a missing column do not suit us:
/// without `RELEASE`, for example, a suspended job gives its units back.
fn check_columns_exist(section: &Section, columns: &[Column]) -> Option<Finding> {
    let (headings, (first, _)) = (section.headings(), section.body.first()?);
    let is_needed = |heading: &&str| !["CONSUMABLE", "DESCRIPTION"].contains(heading);
    let missing = columns
        .iter()
        .map(|column| column.heading)
        .filter(is_needed)
        .find(|heading| !headings.iter().any(|own| own == heading))?;
    let position = headings.iter().position(|heading| heading == "DESCRIPTION").unwrap_or(headings.len());
    let insert_cell = |(place, line): &(Place, String)| {
        let mut cells = conf::cells(line);
        cells.insert(position.min(cells.len()), if place == first { missing } else { "()" });
        replace(place, [cells.join("  ")])
    };
    // Edit from the last row upwards, so that no step shifts the line numbers that a later step uses.
    let fix = section.body.iter().rev().map(insert_cell).collect();
    Some(Finding {
        kind: MISDECLARED,
        place: first.to_string(),
        problem: format!("the table has no column {missing}"),
        fix,
    })
}
