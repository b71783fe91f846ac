//! Parses `bhosts -l`, which has each host's state and job slots, and what is free and reserved of each resource.

use std::collections::BTreeMap;

use gpufence::lsf::resources::{NATIVE, TYPE_PREFIX, UNHEALTHY};

use crate::cluster::error::LsfError;
use crate::cluster::resource::{self, MIB};

/// The largest count that LSF can hold. It shows this and anything above it as unknown.
const MAX_COUNT: f64 = i32::MAX as f64;

/// One host, as the batch system sees it.
#[derive(Default)]
pub struct Host {
    pub name: String,
    /// LSF's word for the host's state, such as `ok` or `closed_Adm`.
    pub status: String,
    /// What the administrator wrote when closing the host.
    pub comment: Option<String>,
    /// The number of job slots. `None` means that there is no limit.
    pub max_slots: Option<u64>,
    /// The slots that running and suspended jobs hold, and that waiting jobs have reserved.
    pub used_slots: u64,
    /// Whether a waiting job has reserved any slot.
    pub has_reserved_slots: bool,
    /// Whether each user may have only some of the slots.
    pub has_user_limit: bool,
    /// The resources that count GPUs, by LSF's name. The value is `None` if LSF has none for this host.
    pub counts: BTreeMap<String, Option<Count>>,
    /// The memory that a new job could reserve, if LSF knows it.
    pub free_memory: Option<Size>,
}

/// What LSF's scheduler has of one resource on one host.
#[derive(Clone, Copy, Default)]
pub struct Count {
    /// What remains for new jobs. LSF calls this `Total`.
    pub free: f64,
    pub reserved: f64,
}

/// A size that LSF has rounded for printing, as the range of bytes that it may stand for.
#[derive(Clone, Copy)]
pub struct Size {
    pub least: u64,
    pub most: u64,
}

/// How far the record of a host has been read.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Name,
    Status,
    /// The tables under `CURRENT LOAD USED FOR SCHEDULING`.
    Load,
    /// The thresholds that follow those tables, and anything after them.
    Rest,
}

/// The hosts that have been read, and the one that is being read.
#[derive(Default)]
pub struct Hosts {
    complete: BTreeMap<String, Host>,
    current: Option<Host>,
    stage: Stage,
    /// The last line that was not a row of a table. It has the names of the columns for the rows that follow.
    heading: String,
}

impl Hosts {
    /// Reads the next line of `bhosts -l`, which must be trimmed and not empty. Fails if a row cannot be understood, or
    /// if the line starts a host while the one before it is incomplete.
    pub fn add_line(&mut self, line: &str) -> Result<(), LsfError> {
        if let Some(name) = line.strip_prefix("HOST ") {
            self.end_host()?;
            self.current = Some(Host { name: name.trim().to_owned(), ..Host::default() });
            self.stage = Stage::Name;
        }
        let Some(host) = &mut self.current else { return Ok(()) };
        let (label, cells) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        match (self.stage, label) {
            (Stage::Name, _) if label != "HOST" && self.heading.starts_with("STATUS") => {
                self.stage = Stage::Status;
                return host.set_status(&self.heading, line);
            }
            (Stage::Load, "Total" | "Reserved") => return host.add_load_row(&self.heading, label, cells),
            (Stage::Status, _) if line.starts_with("CURRENT LOAD") => self.stage = Stage::Load,
            (Stage::Load, _) if line.starts_with("LOAD THRESHOLD") => self.stage = Stage::Rest,
            _ => {}
        }
        if let Some(comment) = line.strip_prefix("ADMIN ACTION COMMENT:") {
            host.comment = Some(comment.trim().trim_matches('"').to_owned());
        }
        line.clone_into(&mut self.heading);
        Ok(())
    }

    /// Stores the host that is being read, if any, in place of an earlier one of that name. Fails if its record is cut
    /// short. Only a host that is not `ok` may lack the tables of its load.
    pub fn end_host(&mut self) -> Result<(), LsfError> {
        let Some(host) = self.current.take() else { return Ok(()) };
        if self.stage == Stage::Rest || (self.stage == Stage::Status && host.status != "ok") {
            self.complete.insert(host.name.clone(), host);
            Ok(())
        } else {
            Err(LsfError::IncompleteHost(host.name))
        }
    }

    /// Returns the complete hosts, sorted by name.
    pub fn into_sorted(self) -> Vec<Host> {
        self.complete.into_values().collect()
    }
}

impl Host {
    /// Sets the state and the slots from the `row` below the `heading` that starts with `STATUS`. Fails if a column
    /// is missing, or is neither a number nor `-`.
    fn set_status(&mut self, heading: &str, row: &str) -> Result<(), LsfError> {
        let cells: BTreeMap<_, _> = heading.split_whitespace().zip(row.split_whitespace()).collect();
        let number = |column: &str| match cells.get(column).copied().unwrap_or_default() {
            "-" => Ok(None),
            text => text.parse().map(Some).map_err(|_| invalid_number(column, text)),
        };
        self.max_slots = number("MAX")?;
        self.used_slots = number("NJOBS")?.unwrap_or(0);
        self.has_reserved_slots = number("RSV")?.is_some_and(|slots| slots > 0);
        self.has_user_limit = number("JL/U")?.is_some();
        self.status = row.split_whitespace().next().unwrap_or_default().to_owned();
        Ok(())
    }

    /// Takes the counts of GPUs and the free memory from a row of a table of load. `label` is `Total` or `Reserved`.
    /// Wide values can run together, so a row with the wrong number of cells is skipped, unless it counts GPUs. That is
    /// an error, as is a count that is no number.
    fn add_load_row(&mut self, heading: &str, label: &str, cells: &str) -> Result<(), LsfError> {
        let counts_gpus = |name: &str| name.starts_with(TYPE_PREFIX) || [NATIVE, UNHEALTHY].contains(&name);
        if heading.split_whitespace().count() != cells.split_whitespace().count() {
            let has_gpus = heading.split_whitespace().any(counts_gpus);
            return if has_gpus { Err(LsfError::UnevenRow) } else { Ok(()) };
        }
        for (name, cell) in heading.split_whitespace().zip(cells.split_whitespace()) {
            // An asterisk marks a value that is beyond a threshold.
            let cell = cell.trim_start_matches('*');
            if name == "mem" && label == "Total" {
                self.free_memory = parse_size(cell);
            } else if counts_gpus(name) && label == "Total" {
                let count = parse_count(name, cell)?.map(|free| Count { free, reserved: 0.0 });
                self.counts.insert(name.to_owned(), count);
            } else if let Some(Some(count)) = self.counts.get_mut(name) {
                count.reserved = parse_count(name, cell)?.unwrap_or(0.0);
            }
        }
        Ok(())
    }

    /// Returns the host's count of the resource `name`, or `None` if LSF has no value for it.
    pub fn count(&self, name: &str) -> Option<Count> {
        self.counts.get(name).copied().flatten()
    }
}

impl Count {
    /// Returns the number of whole units that are free.
    pub fn free_units(self) -> u64 {
        self.free.floor() as u64
    }

    /// Returns the number of units that the host reported, whether free or reserved.
    pub fn total_units(self) -> u64 {
        (self.free + self.reserved).round() as u64
    }

    /// Returns the number of units that jobs have reserved, wholly or in part.
    pub fn reserved_units(self) -> u64 {
        self.total_units() - self.free_units()
    }
}

/// Parses a cell of the column `name`, such as `4.0`. A dash gives `None`, and a negative count zero. Fails for
/// anything else that is not a number within LSF's range.
fn parse_count(name: &str, cell: &str) -> Result<Option<f64>, LsfError> {
    match cell.parse::<f64>() {
        _ if cell == "-" => Ok(None),
        Ok(count) if count.abs() <= MAX_COUNT => Ok(Some(count.max(0.0))),
        _ => Err(invalid_number(name, cell)),
    }
}

/// Makes the error for a `column` whose `value` is no number.
fn invalid_number(column: &str, value: &str) -> LsfError {
    LsfError::InvalidNumber { column: column.to_owned(), value: value.to_owned() }
}

/// Parses a size such as `127.2G`, allowing an error of one in its last digit. Returns `None` for a dash, or for any
/// other text that is not a number with a unit.
pub fn parse_size(text: &str) -> Option<Size> {
    let (number, unit) = resource::split_unit(text);
    let unit = parse_unit(unit)?;
    let bytes = resource::parse_scaled(number, unit.into(), 1)?;
    let decimals = number.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let error = unit / 10u64.checked_pow(decimals.try_into().ok()?)?;
    Some(Size { least: bytes.saturating_sub(error), most: bytes.saturating_add(error) })
}

/// Returns the number of bytes in a unit such as `G` or `GB`, in either case, or `None` if it is not one of LSF's.
pub fn parse_unit(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_uppercase();
    let power =
        ["K", "M", "G", "T", "P", "E"].iter().position(|&known| known == unit.trim_end_matches('B'))?;
    Some((MIB >> 10) << (10 * power))
}
