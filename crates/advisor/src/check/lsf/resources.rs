//! Checks LSF's resource for each GPU type of this host, and that for any type. Each must be dynamic, consumed by
//! jobs, and counted separately for each host.

use std::path::Path;

use gpufence::lsf::resources::{ANY_TYPE, of_type};
use kernel::files::ReadError;
use kernel::host_name::short_host_name;

use super::serverdir;
use crate::check::Host;
use crate::check::finding::{Finding, Kind, append, error, manual, replace};
use crate::setup::lsf::conf::{self, Lines, Section};
use crate::setup::lsf::site::{Site, parse_method};
use crate::text::lines::Place;

const UNDECLARED: Kind = error("lsf-resource-undeclared", "no job can reserve units of the type");
const MISDECLARED: Kind = error(
    "lsf-resource-misdeclared",
    "LSF miscounts the units, so jobs wait for ever or go back to pending again and again",
);

/// One of the tables that have a row for each resource.
#[derive(Clone, Copy)]
struct Table {
    name: &'static str,
    /// The heading of the column that has the resource's name.
    key: &'static str,
}

const RESOURCE: Table = Table { name: "Resource", key: "RESOURCENAME" };
const RESOURCE_MAP: Table = Table { name: "ResourceMap", key: "RESOURCENAME" };
const RESERVATION_USAGE: Table = Table { name: "ReservationUsage", key: "RESOURCE" };
/// The columns that a table need not have.
const OPTIONAL_COLUMNS: [&str; 3] = ["CONSUMABLE", "DESCRIPTION", "RESERVE"];

/// What one column of a resource's row must hold.
struct Column<'a> {
    heading: &'a str,
    /// The value that a fix puts into the column.
    recommended: &'a str,
    /// Tells whether the value that a site has in the column is acceptable.
    accepts: &'a dyn Fn(&str) -> bool,
}

/// Checks that lsf.shared declares a resource for each GPU type that this host offers and for any type, and that the
/// cluster's file gives this host its own count of each. The resource for any type is needed if our esub is on, and is
/// otherwise only advised. Once it is declared, the esub is advised. Fails if either file is missing or unreadable,
/// even on a host without GPUs.
pub fn findings(host: &Host, site: &Site) -> Result<Vec<Finding>, ReadError> {
    let shared_file = site.conf_folder().join("lsf.shared");
    let shared = conf::read(&shared_file)?;
    let tables = conf::sections(&shared, "Cluster");
    let clusters = tables.iter().flat_map(|table| table.column("CLUSTERNAME")).map(str::to_owned);
    let cluster_file = site.cluster_file(&site.own_cluster(clusters.collect())?.unwrap_or("NAME".to_owned()));
    let cluster = conf::read(&cluster_file)?;
    let check_resource = |name: &str| {
        [check_declaration(&shared_file, &shared, name), check_location(&cluster_file, &cluster, name)]
    };

    let types = host.inventory.counts();
    let mut findings: Vec<_> =
        types.keys().flat_map(|name| check_resource(&of_type(name))).flatten().collect();
    let is_esub_on = serverdir::is_esub_on(site);
    let [declaration, location] = check_resource(ANY_TYPE);
    let is_declared = declaration.is_none();
    let of_any_type =
        [declaration.filter(|_| is_esub_on || !types.is_empty()), location.filter(|_| !types.is_empty())];
    findings.extend(of_any_type.into_iter().flatten().map(|finding| for_any_type(finding, is_esub_on)));

    let apply = || manual("Then run `lsadmin limrestart all` and `badmin mbdrestart`.");
    let findings = findings.into_iter().map(|finding| finding.then(apply()));
    Ok(findings.chain(serverdir::check_esub_on(site).filter(|_| is_declared)).collect())
}

/// Gives the finding that the resource for any type is undeclared its own effect and severity. Any other finding is
/// returned as it is.
fn for_any_type(finding: Finding, is_esub_on: bool) -> Finding {
    if finding.kind.id != UNDECLARED.id {
        return finding;
    }
    let effect = if is_esub_on {
        "gpufence's esub adds this resource to each request for a type, so no job can reserve units"
    } else {
        "a job must name a type, and cannot ask for any free unit"
    };
    Finding { kind: Kind { effect, ..UNDECLARED.error_if(is_esub_on) }, ..finding }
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
    check_row(path, lines, RESOURCE, name, &columns)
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
    check_row(path, lines, RESOURCE_MAP, name, &[column])
}

/// Checks that the `ReservationUsage` table of lsb.resources, whose path and lines are given, has a row that gives the
/// resource `name` this `method`, such as `PER_HOST`.
pub(super) fn check_method(path: &Path, lines: &Lines, name: &str, method: &str) -> Option<Finding> {
    let is_the_method = |value: &str| parse_method(value) == parse_method(method);
    let columns = [
        Column { heading: "METHOD", recommended: method, accepts: &is_the_method },
        Column { heading: "RESERVE", recommended: "N", accepts: &|_| true },
    ];
    check_row(path, lines, RESERVATION_USAGE, name, &columns)
}

/// Checks that `table` has a row for the resource `name`, with an acceptable value in each of
/// `columns`. Reports the first of these mistakes: a needed column is missing, the row or the whole table is missing,
/// or a cell is wrong or missing. The fix for one wrong cell corrects the whole row.
fn check_row(path: &Path, lines: &Lines, table: Table, name: &str, columns: &[Column]) -> Option<Finding> {
    let sections = conf::sections(lines, table.name);
    let found = sections.iter().find_map(|section| Some((section, section.row(table.key, name)?)));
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
        return Some(UNDECLARED.in_file(format!("the {} section lacks {name}", table.name), fix));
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
    if [RESOURCE.key, RESERVATION_USAGE.key].contains(&heading) {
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
fn new_table(table: Table, name: &str, columns: &[Column]) -> [String; 4] {
    // volclava discards a table that has a CONSUMABLE column.
    let headings = columns.iter().map(|column| column.heading).filter(|&heading| heading != "CONSUMABLE");
    let headings: Vec<_> = [table.key].into_iter().chain(headings).map(str::to_owned).collect();
    [
        format!("Begin {}", table.name),
        headings.join("  "),
        recommended_row(&headings, name, columns),
        format!("End {}", table.name),
    ]
}

/// Reports the first of `columns` that the table lacks, other than the optional ones.
/// The fix adds the heading, and an empty value to every row. LSF's defaults for a missing column do not suit us:
/// without `RELEASE`, for example, a suspended job gives its units back.
fn check_columns_exist(section: &Section, columns: &[Column]) -> Option<Finding> {
    let (headings, (first, _)) = (section.headings(), section.body.first()?);
    let is_needed = |heading: &&str| !OPTIONAL_COLUMNS.contains(heading);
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
