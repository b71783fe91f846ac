//! Parses `bjobs -UF`, which describes each job in a few long lines.
//!
//! A job's name, command and paths appear there unescaped, and may contain line ends. They can add to LSF's own lines
//! but cannot remove them, so a record in which one of those appears twice is not believed.

use std::collections::{BTreeMap, HashSet};

use gpufence::lsf::requirement;

use super::site::Site;
use crate::cluster::error::{Error, LsfError, Result};
use crate::cluster::input::MAX_RECORD_BYTES;
use crate::cluster::read::Submission;
use crate::text::words::quoted;

/// The text that comes before the name of the host from which a job was submitted.
const SUBMITTED: &str = ": Submitted from host <";
/// The states of a job that holds slots on its hosts.
const HOLDING_STATES: [&str; 5] = ["RUN", "SSUSP", "USUSP", "UNKWN", "PROV"];
/// The states of a job that has not started.
const WAITING_STATES: [&str; 2] = ["PEND", "PSUSP"];
/// How the fields of a submission begin that do not restrict where the job can run. If one of them holds the job back,
/// the pending reason says so.
const HARMLESS_FIELDS: [&str; 17] = [
    "CWD",
    "Specified CWD",
    "Input File",
    "Output File",
    "Error File",
    "Copy Files",
    "Notify when",
    "Re-runnable",
    "Not Re-runnable",
    "Checkpoint",
    "Requested Resources",
    "Dependency Condition",
    "Specified Start Time",
    "Login Shell",
    "Pre-execute Command",
    "Post-execute Command",
    "User Priority",
];

/// What LSF says about the job that the user asked about, or what the user would submit.
#[derive(Default)]
pub struct Record {
    /// The job's id, or the options of a request that has not been submitted.
    pub name: String,
    /// LSF's word for the job's state, such as `PEND`. `None` for a request that has not been submitted.
    pub status: Option<String>,
    /// `None` if the job has not been submitted, and we cannot tell which queue it would go to.
    pub queue: Option<String>,
    /// The host from which the job was or would be submitted, if that is known.
    pub from_host: Option<String>,
    /// The least number of tasks with which the job can start.
    pub tasks: u64,
    pub is_exclusive: bool,
    /// The hosts and groups of `bsub -m`.
    pub asked_hosts: Vec<String>,
    /// The resource requirement. That of a submitted job includes its queue's and its application profile's.
    pub requirement: String,
    /// LSF's pending reasons, one for each line.
    pub reasons: Vec<String>,
    /// What else the record has that may bear on where the job runs, worded for the user.
    pub unknown_fields: Vec<String>,
}

/// A job that holds slots and resources.
pub struct Running {
    pub id: String,
    /// Each of the job's hosts with its number of tasks. The host on which the job started comes first.
    pub hosts: Vec<(String, u64)>,
    /// The requirement with which the job was dispatched.
    pub requirement: String,
}

/// The jobs that have been read, and the one that is being read.
#[derive(Default)]
pub struct Jobs<'a> {
    /// The id of the job that the user asked about.
    wanted: Option<&'a str>,
    /// The text of the record that is being read.
    current: String,
    /// The text of the wanted job's record.
    found: Option<String>,
    /// Whether `found` comes from an earlier input, so that no later record may replace it.
    is_settled: bool,
    running: Vec<Running>,
    /// The ids in `running`, so that a job that appears in two inputs counts once.
    running_ids: HashSet<String>,
}

impl<'a> Jobs<'a> {
    /// Starts with nothing read. `wanted` is the id of a job, of an array, or of an element such as `7[2]`.
    pub fn new(wanted: Option<&'a str>) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Returns the id of the job that the user asked about.
    pub fn wanted(&self) -> Option<&'a str> {
        self.wanted
    }

    /// Returns the jobs that hold slots and whose records could be understood.
    pub fn running(&self) -> &[Running] {
        &self.running
    }

    /// Reads the next line of `bjobs -UF`, which must be trimmed and not empty. Fails if a record is too long.
    pub fn add_line(&mut self, line: &str) -> Result<()> {
        if id_of(line).is_some() {
            self.end_record();
        }
        self.current.extend([line, "\n"]);
        if self.current.len() > MAX_RECORD_BYTES { Err(Error::RecordTooLong) } else { Ok(()) }
    }

    /// Stores the last record of a file or command output.
    pub fn end_input(&mut self) {
        self.end_record();
        self.is_settled = self.found.is_some();
    }

    /// Stores the record that is being read if it is that of a running job, of the wanted job, or both. Of a wanted
    /// array it keeps the first element that waits, or else the last. Two records with the wanted job's id are joined,
    /// so that neither is believed.
    fn end_record(&mut self) {
        let text = std::mem::take(&mut self.current);
        let Some(id) = id_of(&text) else { return };
        if let Some(job) = parse_running(id, &text).filter(|_| self.running_ids.insert(id.to_owned())) {
            self.running.push(job);
        }
        let is_wanted = self.wanted == Some(id) || self.wanted == id.split('[').next();
        let waits = |text: &str| state_of(text).is_some_and(|(status, _)| WAITING_STATES.contains(&status));
        match &mut self.found {
            _ if !is_wanted || self.is_settled => {}
            Some(found) if id_of(found) == Some(id) && found.len() < MAX_RECORD_BYTES => *found += &text,
            Some(found) if waits(found) => {}
            found => *found = Some(text),
        }
    }

    /// Parses the record of the wanted job, or returns `None` if there was none. Fails if it cannot be understood.
    pub fn wanted_record(&self) -> Result<Option<Record>> {
        let Some((id, text)) = self.found.as_deref().and_then(|text| Some((id_of(text)?, text))) else {
            return Ok(None);
        };
        Record::parse(id, text).map(Some).map_err(|error| Error::from(error).in_job(id))
    }
}

impl Record {
    /// Whether the job has still to start.
    pub fn is_waiting(&self) -> bool {
        self.status.as_deref().is_none_or(|status| WAITING_STATES.contains(&status))
    }

    /// Makes the record of a job that has not been submitted. Without a queue, it goes to the default one. Fails if
    /// gpufence would refuse its requirement, or if the `site` has some queues but not the one that it names.
    pub fn imagine(submission: Submission, site: &Site) -> Result<Self, LsfError> {
        let Submission { tasks, requirement, queue } = submission;
        let queues = &site.queues;
        requirement::amounts(requirement).map_err(LsfError::InvalidRequirement)?;
        if let Some(name) = queue.filter(|name| !queues.is_empty() && queues.get(name).is_none()) {
            return Err(LsfError::NoSuchQueue(name.to_owned()));
        }
        let options = [("-q", queue), ("-R", Some(requirement).filter(|text| !text.is_empty()))];
        let options =
            options.into_iter().filter_map(|(name, value)| Some(format!(" {name} {}", quoted(value?))));
        Ok(Self {
            name: format!("-n {tasks}{}", options.collect::<String>()),
            queue: queue.or(queues.default_name()).map(str::to_owned),
            from_host: site.local_host.clone(),
            tasks: tasks.into(),
            requirement: requirement.to_owned(),
            ..Self::default()
        })
    }

    /// Parses the `text` of the job `id`. Only the state is read of a job that does not wait. Fails if one of LSF's
    /// lines is missing, wrapped or imitated.
    fn parse(id: &str, text: &str) -> Result<Self, LsfError> {
        let (status, queue) = state_of(text).ok_or(LsfError::UnclearJob)?;
        let mut record = Self {
            name: id.to_owned(),
            status: Some(status.to_owned()),
            queue: Some(queue.to_owned()),
            tasks: 1,
            ..Self::default()
        };
        if !record.is_waiting() {
            return Ok(record);
        }
        let (submission, rest) =
            after_only(text, SUBMITTED).and_then(|rest| rest.split_once('\n')).ok_or(LsfError::UnclearJob)?;
        record.add_submission(submission.strip_suffix(';').ok_or(LsfError::UnclearJob)?);
        record.requirement = line_after(text, "\nCombined:").ok_or(LsfError::UnclearJob)?.to_owned();

        let reasons = after_only(rest, "PENDING REASONS:\n").ok_or(LsfError::UnclearJob)?.lines();
        let is_heading = |line: &str| !line.contains(|c: char| c.is_lowercase());
        record.reasons = reasons.take_while(|line| !is_heading(line)).map(str::to_owned).collect();
        let others =
            [(": Reserved <", "the slots that it has reserved"), (", Service Class <", "its service class")];
        let others = others.into_iter().filter(|(marker, _)| text.contains(marker));
        record.unknown_fields.extend(others.map(|(_, what)| what.to_owned()));
        Ok(record)
    }

    /// Reads the line of the submission, from the name of the host up to the final semicolon, such as
    /// `n1>, CWD </tmp>, 4 Task(s), Specified Hosts <a>, <b>`.
    fn add_submission(&mut self, line: &str) {
        let (host, mut rest) = line.split_once('>').unwrap_or((line, ""));
        self.from_host = Some(host.to_owned());
        rest = rest.strip_prefix(" with hold").unwrap_or(rest);
        let mut last_label = "";
        while !rest.is_empty() {
            let (label, value);
            (label, value, rest) = split_field(rest.strip_prefix(", ").unwrap_or(rest));
            // A value without a label continues the list before it.
            last_label = if label.is_empty() { last_label } else { label };
            match (last_label, parse_tasks(label)) {
                (_, Some(tasks)) => self.tasks = tasks,
                ("Specified Hosts", _) => self.asked_hosts.push(value.to_owned()),
                ("Exclusive Execution", _) => self.is_exclusive = true,
                (label, _) if HARMLESS_FIELDS.iter().any(|known| label.starts_with(known)) => {}
                (label, _) => self.unknown_fields.push(format!("its `{label:.60}`")),
            }
        }
    }
}

/// Splits the first field, `LABEL` or `LABEL <VALUE>`, off a list with commas. Returns its label, its value or an empty
/// string, and the rest of the list, which is shorter than `fields` unless both are empty.
fn split_field(fields: &str) -> (&str, &str, &str) {
    let (field, rest) = fields.split_once(", ").unwrap_or((fields, ""));
    let Some(start) = field.find('<') else { return (field, "", rest) };
    let (label, after) = (fields[..start].trim(), &fields[start + 1..]);
    let (value, rest) = after.split_once(">, ").unwrap_or((after.trim_end_matches('>'), ""));
    (label, value, rest)
}

/// Parses a field such as `4 Task(s)` or `2-4 Processors Requested`, and returns its first number. Returns `None` for
/// any other field, and for zero.
fn parse_tasks(field: &str) -> Option<u64> {
    let numbers = field.strip_suffix(" Task(s)").or(field.strip_suffix(" Processors Requested"))?;
    numbers.split(['-', ',']).next()?.parse::<u32>().ok().filter(|&tasks| tasks > 0).map(u64::from)
}

/// Returns the id, such as `7` or `7[2]`, if `text` begins as a job's record does.
fn id_of(text: &str) -> Option<&str> {
    let (id, _) = text.strip_prefix("Job <")?.split_once(">,")?;
    let is_id = id.starts_with(|c: char| c.is_ascii_digit())
        && id.bytes().all(|byte| byte.is_ascii_digit() || b"[]".contains(&byte));
    is_id.then_some(id)
}

/// Returns the state and the queue from a job's record, or `None` unless it has them exactly once.
fn state_of(text: &str) -> Option<(&str, &str)> {
    let (status, rest) = after_only(text, ", Status <")?.split_once(">, Queue <")?;
    let (queue, _) = rest.split_once('>')?;
    [status, queue].iter().all(|word| !word.contains(char::is_whitespace)).then_some((status, queue))
}

/// Returns what follows `marker` in `text`, or `None` unless it appears exactly once.
fn after_only<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.split_once(marker).map(|(_, rest)| rest).filter(|rest| !rest.contains(marker))
}

/// Returns the trimmed rest of the line after `marker`, which is empty if LSF printed a dash. Returns `None` unless the
/// marker appears exactly once.
fn line_after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    let line = after_only(text, marker)?.lines().next()?.trim();
    Some(if line == "-" { "" } else { line })
}

/// Parses the record of a job that holds slots. Its hosts are in a line such as `DATE: Started 3 Task(s) on Host(s)
/// <2*a> <b>, ...` or `DATE: Started on <a>, ...`. Returns `None` for any other job, or if the record is unclear.
fn parse_running(id: &str, text: &str) -> Option<Running> {
    state_of(text).filter(|(status, _)| HOLDING_STATES.contains(status))?;
    let is_start = |line: &&str| {
        let event = line.split_once(": ").unwrap_or_default().1.to_ascii_lowercase();
        let event = event.trim_start_matches(|c: char| !c.is_alphabetic());
        event.starts_with("started ") || event.starts_with("dispatched ")
    };
    let line = after_only(text, SUBMITTED)?.lines().skip(1).find(is_start)?;
    let list = line[line.find('<')?..].split([',', ';']).next()?;

    let mut hosts = Vec::<(String, u64)>::new();
    let mut positions = BTreeMap::new();
    for entry in list.split_whitespace().map(|entry| entry.trim_matches(['<', '>'])) {
        let (tasks, host) = entry.split_once('*').unwrap_or(("1", entry));
        let position = *positions.entry(host).or_insert_with(|| {
            hosts.push((host.to_owned(), 0));
            hosts.len() - 1
        });
        hosts[position].1 += u64::from(tasks.parse::<u32>().ok()?);
    }
    Some(Running { id: id.to_owned(), hosts, requirement: line_after(text, "\nEffective:")?.to_owned() })
}
