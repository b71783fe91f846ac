//! Gets a scheduler's output, from its commands or from saved files, recognises its format, and passes it to
//! the parser for that scheduler.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpufence::config::PbsConfig;
use kernel::command;

use super::access::Caller;
use super::error::{Error, LsfError, Result, SlurmError};
use super::input::{self, Input};
use super::model::{Cluster, Scheduler};
use super::request::Job;
use super::{kubernetes, lsf, pasted, pbs, slurm};

/// The programs that we look for, in order. Slurm comes first because it ships a `pbsnodes` of its own.
const CLIENTS: [(Scheduler, &str); 5] = [
    (Scheduler::Slurm, "scontrol"),
    (Scheduler::Pbs, "pbsnodes"),
    (Scheduler::Lsf, lsf::CLIENT),
    (Scheduler::Kubernetes, "kubectl"),
    (Scheduler::Kubernetes, "oc"),
];
/// How many unknown members a top-level JSON object may have before we decide that no scheduler wrote it.
const MAX_UNKNOWN_MEMBERS: usize = 64;
/// How many lines of other text, such as a title or a date, may come before a scheduler's output.
const MAX_TITLE_LINES: usize = 8;

/// Whether a file or a command's output had anything but white space in it.
enum Content {
    Empty,
    Parsed,
}

/// Which job the user asked about.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// No job: only the nodes are wanted.
    None,
    /// The job with this id, or the pod with this name.
    Job(&'a str),
    /// The caller's pending jobs.
    OwnJobs,
    /// An imaginary Slurm job with this `--gres`, for a request that Slurm would refuse to accept.
    Gres(&'a str),
    /// An imaginary LSF job.
    Submission(Submission<'a>),
}

/// The options of `bsub` with which an imaginary LSF job would be submitted.
#[derive(Clone, Copy)]
pub struct Submission<'a> {
    /// The number of tasks, which must not be zero.
    pub tasks: u32,
    /// The resource requirement, which may be empty.
    pub requirement: &'a str,
    /// `None` stands for the default queue.
    pub queue: Option<&'a str>,
}

/// Collects the output of one scheduler from several files or commands, and builds the cluster from it.
pub struct Reader<'a> {
    wanted: Wanted<'a>,
    /// The partition or queue to which `avail` keeps, or that of an imaginary Slurm job.
    route: Option<&'a str>,
    /// The user who asks, once we know that the input is not saved output.
    caller: Option<Caller>,
    /// The scheduler that the input so far came from. `None` until some input has been recognised.
    scheduler: Option<Scheduler>,
    slurm: slurm::Reports<'a>,
    pbs: pbs::Reports<'a>,
    lsf: lsf::Reports<'a>,
    kubernetes: kubernetes::Reports<'a>,
    /// A note for the user about each line of other text that was skipped.
    skipped: Vec<String>,
}

impl Wanted<'_> {
    /// Returns the only scheduler that the job can belong to, if that is clear: Slurm for `--gres`, LSF for a
    /// submission, and Kubernetes for a name that does not start with a digit, as job ids do.
    fn implied_scheduler(self) -> Option<Scheduler> {
        match self {
            Self::Job(name) if !name.starts_with(|c: char| c.is_ascii_digit()) => Some(Scheduler::Kubernetes),
            Self::Gres(_) => Some(Scheduler::Slurm),
            Self::Submission(_) => Some(Scheduler::Lsf),
            _ => None,
        }
    }
}

impl<'a> Reader<'a> {
    /// Makes a reader that looks for the `wanted` job. `resources` names PBS's resources for GPU count and
    /// type.
    pub fn new(wanted: Wanted<'a>, resources: &'a PbsConfig) -> Self {
        let job = if let Wanted::Job(name) = wanted { Some(name) } else { None };
        let (slurm, pbs) = (slurm::Reports::new(wanted), pbs::Reports::new(job, resources));
        Self {
            wanted,
            route: None,
            caller: None,
            scheduler: None,
            slurm,
            pbs,
            lsf: lsf::Reports::new(job),
            kubernetes: kubernetes::Reports::new(job),
            skipped: Vec::new(),
        }
    }

    /// Keeps to one partition or queue, if one is given.
    pub fn within(self, route: Option<&'a str>) -> Self {
        Self { route, ..self }
    }

    /// Reads saved output from files, in any order, and returns the cluster and the wanted jobs.
    /// Fails if any file is unreadable, empty or not understood, if the files are from different schedulers,
    /// or if they have no node or lack the wanted job.
    pub fn read_files(mut self, paths: &[PathBuf]) -> Result<(Cluster, Vec<Job>)> {
        for path in paths {
            self.read_file(path)
                .map_err(|cause| Error::InFile { path: path.clone(), cause: cause.into() })?;
        }
        let skipped = std::mem::take(&mut self.skipped);
        let (mut cluster, job) = self.finish()?;
        cluster.caveats.extend(skipped.into_iter().take(MAX_TITLE_LINES));
        Ok((cluster, job))
    }

    /// Parses one file of saved output. An empty or oversized file is an error.
    fn read_file(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(Error::Io)?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > input::MAX_BYTES) {
            return Err(Error::TooLarge);
        }
        match self.read(Input::saved(file))? {
            Content::Parsed => Ok(()),
            Content::Empty => Err(Error::Empty),
        }
    }

    /// Runs a scheduler's commands, each within `timeout`, and returns the cluster and the wanted job. Unless a
    /// scheduler is `chosen` or follows from the wanted job, each installed one is tried in turn.
    ///
    /// The next client is tried only if the first command fails before any output is recognised. After that, a required
    /// command's failure is an error and an optional one's is ignored. It is also an error if the wanted job is not
    /// found. Where LSF is installed, Kubernetes is asked only if it is chosen or a pod is named, and its failure is
    /// reported only if it is chosen.
    pub fn query_scheduler(
        self,
        chosen: Option<Scheduler>,
        timeout: Duration,
    ) -> Result<(Cluster, Vec<Job>)> {
        let implied = self.wanted.implied_scheduler();
        match (self.wanted, implied) {
            (Wanted::Job(name), Some(Scheduler::Kubernetes)) => {
                let not_an_id = || LsfError::NotAJobId(name.to_owned()).into();
                match chosen {
                    Some(Scheduler::Lsf) => Err(not_an_id()),
                    None if find_program_folder(lsf::CLIENT).is_some() => {
                        self.query_clients(implied, timeout).map_err(|error| match error {
                            Error::NoClientFound(_) | Error::AllClientsFailed(_) => not_an_id(),
                            other => other,
                        })
                    }
                    _ => self.query_clients(chosen.or(implied), timeout),
                }
            }
            _ => self.query_clients(chosen.or(implied), timeout),
        }
    }

    /// Tries the installed clients of the scheduler `only`, or else of all, as [`Self::query_scheduler`] describes. No
    /// client is tried after LSF's.
    fn query_clients(mut self, only: Option<Scheduler>, timeout: Duration) -> Result<(Cluster, Vec<Job>)> {
        let clients = CLIENTS.into_iter().filter(|&(scheduler, _)| only.is_none_or(|only| only == scheduler));
        let mut failures = Vec::new();
        for (scheduler, client) in clients.clone() {
            let Some(folder) = find_program_folder(client) else { continue };
            let queries = match scheduler {
                Scheduler::Slurm => self.slurm.queries(),
                Scheduler::Pbs => self.pbs.queries(),
                Scheduler::Lsf => {
                    self.lsf.read_local_settings();
                    self.lsf.queries(!matches!(self.wanted, Wanted::None))
                }
                Scheduler::Kubernetes => self.kubernetes.queries(client),
            };
            match self.run_query(&folder, &queries[0], timeout) {
                Ok(()) => self.scheduler = Some(scheduler),
                // Nothing has been parsed yet, so the next client can still start afresh.
                Err(failure) if self.scheduler.is_none() => {
                    failures.push(failure);
                    if scheduler == Scheduler::Lsf {
                        break;
                    }
                    continue;
                }
                Err(failure) => return Err(failure),
            }
            let mut has_all_listings = true;
            for query in &queries[1..] {
                let outcome = self.run_query(&folder, query, timeout);
                has_all_listings &= outcome.is_ok();
                if query.is_required {
                    outcome?;
                }
            }
            match scheduler {
                Scheduler::Slurm => self.slurm.use_live_commands(&folder, timeout, has_all_listings),
                _ => self.caller = Some(Caller::of_this_process()),
            }
            return self.finish();
        }
        if failures.is_empty() {
            Err(Error::NoClientFound(clients.map(|(_, client)| client).collect()))
        } else {
            Err(Error::AllClientsFailed(failures))
        }
    }

    /// Runs one command from `folder` and parses its output as it arrives. Empty output is not an error. If Kubernetes
    /// forbids the command, those that ask for less run in its place.
    fn run_query(&mut self, folder: &Path, query: &input::Query, timeout: Duration) -> Result<()> {
        let mut command = Command::new(folder.join(&query.words[0]));
        command.envs(slurm::ENVIRONMENT);
        let streamed =
            command::stream(command.args(&query.words[1..]), timeout, |output| self.read(Input::new(output)));
        let outcome = streamed.map_err(Error::Io).and_then(|parsed| parsed.map(drop));
        if let Some(fallbacks) =
            outcome.as_ref().err().and_then(|error| self.kubernetes.queries_after_refusal(error))
        {
            return fallbacks.iter().try_for_each(|query| {
                self.run_query(folder, query, timeout)
                    .or_else(|error| if query.is_required { Err(error) } else { Ok(()) })
            });
        }
        outcome.map_err(|cause| Error::InCommand { command: query.words.join(" "), cause: cause.into() })
    }

    /// Recognises the format of one file or command output from its beginning, parses all of it, and keeps the result
    /// for [`Self::finish`]. Prompts are skipped, and so are a few lines of a title. With nothing else, it gives
    /// `Content::Empty`. An unknown format is an error, and so is output from a different scheduler than before.
    fn read(&mut self, mut input: Input) -> Result<Content> {
        let mut content = Content::Empty;
        let mut titles = Vec::new();
        loop {
            let preview = input.preview()?;
            let Some(first_line) = preview.lines().next() else { break };
            if first_line.contains('\r') && !input.rest().contains(&b'\n') {
                return Err(Error::OnlyCarriageReturns);
            }
            pasted::refuse_other_output(first_line)?;
            if self.read_recognised(&preview, &mut input)? {
                content = Content::Parsed;
                let skipped =
                    titles.drain(..).map(|(_, title)| format!("This line was skipped: {title:.80}"));
                self.skipped.extend(skipped);
                continue;
            }
            slurm::refuse_accounts_without_heading(first_line).map_err(|error| input.locate(error))?;
            titles.push((input.line_number(), first_line.to_owned()));
            // A field or a setting is no title, but the rest of a record whose beginning is missing.
            if titles.len() > MAX_TITLE_LINES || first_line.contains('=') {
                break;
            }
            input.skip_line();
        }
        match (titles.into_iter().next(), &content) {
            (None, _) => Ok(content),
            (Some((_, start)), Content::Empty) => Err(Error::UnknownText(start)),
            (Some((line, start)), Content::Parsed) => Err(Error::UnknownText(start).at_line(line)),
        }
    }

    /// Parses the output that begins with `preview`: one JSON object, or all the remaining text. Returns false, and
    /// consumes nothing, if no scheduler's output begins like that.
    fn read_recognised(&mut self, preview: &str, input: &mut Input) -> Result<bool> {
        if preview.starts_with('{') {
            self.read_json(input)?;
        } else if slurm::recognises(preview.as_bytes()) {
            self.set_scheduler(Scheduler::Slurm)?;
            self.slurm.read(input)?;
        } else if lsf::recognises(preview.as_bytes()) {
            self.set_scheduler(Scheduler::Lsf)?;
            self.lsf.read(input)?;
        } else if pbs::recognises(preview) {
            self.set_scheduler(Scheduler::Pbs)?;
            self.pbs.read_text(input)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Consumes one top-level JSON object, tells from its members whether PBS or Kubernetes wrote it, and stores what
    /// it lists. A single pod or node is accepted too. Slurm's or LSF's JSON is an error, as is any other object.
    fn read_json(&mut self, input: &mut Input) -> Result<()> {
        let mut other_members = serde_json::Map::new();
        let mut has_list = false;
        input.for_each_member(b"{}", |input| {
            let key = input.read_key()?;
            match (pbs::Kind::from_json_key(&key), input.peek()?) {
                (_, Some(b'[')) if key == "items" => {
                    self.set_scheduler(Scheduler::Kubernetes)?;
                    input.for_each_member(b"[]", |input| self.kubernetes.read_object(input))?;
                    has_list = true;
                }
                (Some(kind), Some(b'{')) => {
                    self.set_scheduler(Scheduler::Pbs)?;
                    self.pbs.read_json(kind, input)?;
                    has_list = true;
                }
                (_, Some(b'[')) if ["nodes", "jobs"].contains(&key.as_str()) => {
                    return Err(SlurmError::JsonOutput.into());
                }
                (_, Some(b'[')) if key == "RECORDS" => return Err(LsfError::JsonOutput.into()),
                _ => {
                    other_members.insert(key, input.read_record(|input| kubernetes::parse_json(input))?);
                    if other_members.len() > MAX_UNKNOWN_MEMBERS {
                        return Err(Error::UnknownFormat);
                    }
                }
            }
            Ok(())
        })?;
        if has_list {
            Ok(())
        } else if other_members.contains_key("pbs_version") {
            // PBS had no objects to list.
            self.set_scheduler(Scheduler::Pbs)
        } else if other_members.get("kind").is_some_and(kubernetes::is_known_kind) {
            self.set_scheduler(Scheduler::Kubernetes)?;
            let single_object = serde_json::Value::from(other_members).to_string();
            self.kubernetes.read_object(&mut Input::new(single_object.as_bytes()))
        } else {
            Err(Error::UnknownFormat)
        }
    }

    /// Records which scheduler the input comes from. Fails if earlier input came from a different one.
    fn set_scheduler(&mut self, found: Scheduler) -> Result<()> {
        let earlier = *self.scheduler.get_or_insert(found);
        if earlier == found { Ok(()) } else { Err(Error::MixedSchedulers { found, earlier }) }
    }

    /// Builds the cluster and the wanted jobs from all the input that has been parsed.
    /// Fails if there is no node, if the wanted job is missing, or if an imaginary job is for another
    /// scheduler.
    fn finish(self) -> Result<(Cluster, Vec<Job>)> {
        let (route, caller) = (self.route, self.caller.as_ref());
        let (cluster, job) = match (self.scheduler.ok_or(Error::NoInput)?, self.wanted) {
            (Scheduler::Lsf, Wanted::Submission(submission)) => {
                self.lsf.finish(Some(submission), route, caller)
            }
            (_, Wanted::Submission(_)) => Err(Error::SubmissionWithoutLsf),
            (Scheduler::Slurm, _) => return self.slurm.finish(route),
            (_, Wanted::Gres(_)) => Err(Error::GresWithoutSlurm),
            (scheduler, Wanted::OwnJobs) => Err(Error::OwnJobsWithoutSlurm(scheduler)),
            (Scheduler::Pbs, _) => self.pbs.finish(route, caller),
            (Scheduler::Lsf, _) => self.lsf.finish(None, route, caller),
            (Scheduler::Kubernetes, _) if route.is_some() => Err(Error::RouteWithKubernetes),
            (Scheduler::Kubernetes, _) => self.kubernetes.finish(),
        }?;
        Ok((cluster, Vec::from_iter(job)))
    }
}

/// Returns the first absolute folder that contains `program`. It searches `PATH`, `LSF_BINDIR` and then PBS's own
/// folder, because those schedulers' commands are often not on `PATH`.
pub(super) fn find_program_folder(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(std::env::var_os("LSF_BINDIR").map(PathBuf::from))
        .chain(std::iter::once_with(crate::setup::pbs_conf::commands).flatten())
        .find(|folder| folder.is_absolute() && folder.join(program).is_file())
}
