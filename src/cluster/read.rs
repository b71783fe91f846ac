//! Gets a scheduler's reports, from its commands or from files, and hands each to its reader.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::input::{self, Input, Outcome};
use super::model::{Cluster, Scheduler};
use super::request::Job;
use super::{kubernetes, pbs, slurm};
use crate::config::PbsConfig;
use crate::os::deadline;
use crate::text::lines;

const UNKNOWN: &str =
    "it is not the output of `scontrol show`, `pbsnodes -av`, `qstat -f`, `qmgr` or `kubectl get -o json`";

/// Which job to look out for.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    None,
    Job(&'a str),
    /// One that Slurm would not accept, by its `--gres`.
    Gres(&'a str),
}

pub struct Reader<'a> {
    wanted: Wanted<'a>,
    scheduler: Option<Scheduler>,
    slurm: slurm::Reports<'a>,
    pbs: pbs::Reports<'a>,
    kubernetes: kubernetes::Reports<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(wanted: Wanted<'a>, resources: &'a PbsConfig) -> Self {
        let job = if let Wanted::Job(name) = wanted { Some(name) } else { None };
        let (slurm, pbs) = (slurm::Reports::new(job), pbs::Reports::new(job, resources));
        Self { wanted, scheduler: None, slurm, pbs, kubernetes: kubernetes::Reports::new(job) }
    }

    pub fn read_files(mut self, paths: &[PathBuf]) -> Outcome<(Cluster, Option<Job>)> {
        for path in paths {
            let mut read = || {
                let file = File::open(path).map_err(|error| error.to_string())?;
                if file.metadata().is_ok_and(|metadata| metadata.len() > input::MAX_BYTES) {
                    return Err(input::too_large());
                }
                if self.read(file)? { Ok(()) } else { Err("it is empty".to_owned()) }
            };
            read().map_err(|problem| format!("{}: {problem}", path.display()))?;
        }
        self.finish()
    }

    /// Without `chosen`, from the first scheduler whose commands are here and answer.
    pub fn ask(mut self, chosen: Option<Scheduler>, patience: Duration) -> Outcome<(Cluster, Option<Job>)> {
        let implied = match self.wanted {
            Wanted::Job(name) if !name.starts_with(|c: char| c.is_ascii_digit()) => {
                Some(Scheduler::Kubernetes)
            }
            Wanted::Gres(_) => Some(Scheduler::Slurm),
            _ => None,
        };
        // Slurm has a `pbsnodes` of its own, so it comes first.
        let clients = [
            (Scheduler::Slurm, "scontrol"),
            (Scheduler::Pbs, "pbsnodes"),
            (Scheduler::Kubernetes, "kubectl"),
            (Scheduler::Kubernetes, "oc"),
        ];
        let clients: Vec<_> = clients
            .into_iter()
            .filter(|&(scheduler, _)| chosen.or(implied).is_none_or(|one| one == scheduler))
            .collect();
        let mut failures = Vec::new();
        for &(scheduler, client) in &clients {
            let Some(folder) = folder_with(client) else { continue };
            let queries = match scheduler {
                Scheduler::Slurm => self.slurm.queries(),
                Scheduler::Pbs => self.pbs.queries(),
                Scheduler::Kubernetes => self.kubernetes.queries(client),
            };
            match self.run(&folder, &queries[0], patience) {
                Err(failure) if self.scheduler.is_none() => failures.push(failure),
                first => {
                    first?;
                    self.scheduler = Some(scheduler);
                    for query in &queries[1..] {
                        self.run(&folder, query, patience)
                            .or_else(|failure| if query.is_needed { Err(failure) } else { Ok(()) })?;
                    }
                    return self.finish();
                }
            }
        }
        let names: Vec<_> = clients.iter().map(|&(_, client)| client).collect();
        let none = || format!("found none of {} on PATH; --from reads their saved output", names.join(", "));
        Err(if failures.is_empty() { none() } else { failures.join("; ") })
    }

    fn run(&mut self, folder: &Path, query: &input::Query, patience: Duration) -> Outcome<()> {
        let mut command = Command::new(folder.join(&query.words[0]));
        let outcome = deadline::stream(command.args(&query.words[1..]), patience, |output| self.read(output));
        let outcome = outcome.map_err(|error| error.to_string()).and_then(|read| read.map(drop));
        outcome.map_err(|problem| format!("`{}`: {problem}", query.words.join(" ")))
    }

    /// False if it is empty.
    fn read(&mut self, reader: impl Read) -> Outcome<bool> {
        let mut input = Input::new(reader);
        match input.peek()? {
            None => return Ok(false),
            Some(b'{') => {
                while input.peek()?.is_some() {
                    self.read_json(&mut input)?;
                }
            }
            Some(_) if input.rest().contains(&b'\r') && !input.rest().contains(&b'\n') => {
                return Err(lines::ONLY_CARRIAGE_RETURNS.to_owned());
            }
            Some(_) if slurm::recognises(input.rest()) => {
                self.claim(Scheduler::Slurm)?;
                self.slurm.read(&mut input)?;
            }
            Some(_) if pbs::recognises(input.rest()) => {
                self.claim(Scheduler::Pbs)?;
                self.pbs.read_text(&mut input)?;
            }
            Some(_) => return Err(UNKNOWN.to_owned()),
        }
        Ok(true)
    }

    fn read_json(&mut self, input: &mut Input) -> Outcome<()> {
        let mut others = serde_json::Map::new();
        let mut is_known = false;
        input.for_members(b"{}", |input| {
            let key = input.key()?;
            match (pbs::Kind::of_json_key(&key), input.peek()?) {
                (_, Some(b'[')) if key == "items" => {
                    self.claim(Scheduler::Kubernetes)?;
                    input.for_members(b"[]", |input| self.kubernetes.read_object(input))?;
                }
                (Some(kind), Some(b'{')) => {
                    self.claim(Scheduler::Pbs)?;
                    self.pbs.read_json(kind, input)?;
                }
                (_, Some(b'[')) if ["nodes", "jobs"].contains(&key.as_str()) => {
                    return Err("it is Slurm's JSON; give the plain output of `scontrol --details show node` and `job`".to_owned());
                }
                _ => {
                    others.insert(key, input.record(|input| kubernetes::parse(input))?);
                    return if others.len() > 64 { Err(UNKNOWN.to_owned()) } else { Ok(()) };
                }
            }
            is_known = true;
            Ok(())
        })?;
        if is_known {
            Ok(())
        } else if others.contains_key("pbs_version") {
            self.claim(Scheduler::Pbs)
        } else if others.get("kind").is_some_and(|kind| kind == "Pod" || kind == "Node") {
            self.claim(Scheduler::Kubernetes)?;
            self.kubernetes
                .read_object(&mut Input::new(serde_json::Value::from(others).to_string().as_bytes()))
        } else {
            Err(UNKNOWN.to_owned())
        }
    }

    fn claim(&mut self, scheduler: Scheduler) -> Outcome<()> {
        match *self.scheduler.get_or_insert(scheduler) {
            earlier if earlier == scheduler => Ok(()),
            earlier => {
                Err(format!("it is from {}, and what came before from {}", scheduler.name(), earlier.name()))
            }
        }
    }

    fn finish(mut self) -> Outcome<(Cluster, Option<Job>)> {
        match (self.scheduler.ok_or("there is nothing to read")?, self.wanted) {
            (Scheduler::Slurm, wanted) => {
                if let Wanted::Gres(gres) = wanted {
                    self.slurm.suppose(gres)?;
                }
                self.slurm.finish()
            }
            (_, Wanted::Gres(_)) => Err("--gres is for Slurm".to_owned()),
            (Scheduler::Pbs, _) => self.pbs.finish(),
            (Scheduler::Kubernetes, _) => self.kubernetes.finish(),
        }
    }
}

/// PBS's commands are often not on `PATH`.
fn folder_with(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(std::iter::once_with(crate::pbs::settings::commands).flatten())
        .find(|folder| folder.is_absolute() && folder.join(program).is_file())
}
