//! Reads `pbsnodes -av`, `qstat -f`, `-Qf` and `-Bf`, and `qmgr`'s list of resources.

mod job;
pub mod records;
mod resources;

use std::collections::{BTreeMap, HashMap, HashSet};

use super::input::{Input, Outcome, Query};
use super::model::{Bar, BarKind, Cluster, Exclusivity, Gpus, Holder, Node, Part, Scheduler, Sharing};
use super::request::Job;
use super::resource::Resource;
use crate::config::PbsConfig;
use records::Attributes;
pub use records::{Kind, recognises};
use resources::{Meaning, Resources};

const DOWN: [&str; 8] =
    ["down", "stale", "state-unknown", "unresolvable", "busy", "provisioning", "wait-provisioning", "sleep"];

pub struct Reports<'a> {
    wanted: Option<&'a str>,
    resources: Resources<'a>,
    /// In the server's order, in which the scheduler tries them.
    vnodes: Vec<(String, Attributes)>,
    /// Those of the input that is being read.
    incoming: Vec<(String, Attributes)>,
    has_merged_view: bool,
    queues: BTreeMap<String, Attributes>,
    server: Option<Attributes>,
    job: Option<(String, Attributes)>,
    holders: Vec<Holder>,
    running: HashSet<String>,
}

impl<'a> Reports<'a> {
    pub fn new(wanted: Option<&'a str>, names: &'a PbsConfig) -> Self {
        Self {
            wanted,
            resources: Resources { names, definitions: BTreeMap::new() },
            vnodes: Vec::new(),
            incoming: Vec::new(),
            has_merged_view: false,
            queues: BTreeMap::new(),
            server: None,
            job: None,
            holders: Vec::new(),
            running: HashSet::new(),
        }
    }

    pub fn queries(&self) -> Vec<Query> {
        let resources = Query { is_needed: false, ..Query::needed("qmgr -c", Some("list resource")) };
        let mut queries = vec![Query::needed("pbsnodes -av -F json", None), resources];
        if self.wanted.is_some() {
            queries.push(Query::needed("qstat -f -F json --", self.wanted));
            queries
                .extend(["-Qf", "-Bf", "-f"].map(|what| Query::optional(&format!("qstat {what} -F json"))));
        }
        queries
    }

    pub fn read_text(&mut self, input: &mut Input) -> Outcome<()> {
        records::read_text(input, |kind, name, attributes| self.take(kind, name, attributes))?;
        self.accept_vnodes();
        Ok(())
    }

    pub fn read_json(&mut self, kind: Kind, input: &mut Input) -> Outcome<()> {
        records::read_json(kind, input, |kind, name, attributes| self.take(kind, name, attributes))?;
        self.accept_vnodes();
        Ok(())
    }

    fn take(&mut self, kind: Kind, name: String, attributes: Attributes) {
        match kind {
            Kind::Vnode => self.incoming.push((name, attributes)),
            Kind::Queue => self.queues.entry(name).or_default().0.extend(attributes.0),
            Kind::Server => self.server.get_or_insert_default().0.extend(attributes.0),
            Kind::Resource => self.resources.definitions.entry(name).or_default().0.extend(attributes.0),
            Kind::Job if self.wanted.is_some_and(|wanted| is_named(&name, wanted)) => {
                self.job.get_or_insert((name, Attributes::default())).1.0.extend(attributes.0);
            }
            Kind::Job
                if self.wanted.is_some()
                    && (attributes.is("job_state", "R") || attributes.is("job_state", "E")) =>
            {
                if self.running.insert(name.clone()) {
                    self.take_holder(&name, attributes.get("exec_vnode").unwrap_or_default());
                }
            }
            Kind::Job | Kind::Other => {}
        }
    }

    /// Without `-v`, pbsnodes merges a host's vnodes, which hides what each one lacks.
    fn accept_vnodes(&mut self) {
        let incoming = std::mem::take(&mut self.incoming);
        let is_merged =
            |(_, vnode): &(String, Attributes)| vnode.0.iter().any(|(_, value)| value == "<various>");
        if incoming.iter().any(is_merged) {
            self.has_merged_view = true;
        } else {
            self.vnodes.extend(incoming);
        }
    }

    /// From a text such as `(a:ncpus=4+a[0]:ngpus=1)+(b:ncpus=1)`.
    fn take_holder(&mut self, id: &str, exec_vnode: &str) {
        for share in exec_vnode.split('+') {
            let mut words = share.trim_matches(['(', ')']).split(':');
            let place = words.next().unwrap_or_default().to_owned();
            let amounts = words.filter_map(|word| {
                match word.split_once('=').map(|(name, value)| self.resources.meaning(name, value))? {
                    Ok(Meaning::Amount(resource, amount)) => Some((resource, amount)),
                    _ => None,
                }
            });
            self.holders.push(Holder {
                name: format!("job {id}"),
                place,
                amounts: amounts.collect(),
                is_lasting: false,
            });
        }
    }

    pub fn finish(mut self) -> Outcome<(Cluster, Option<Job>)> {
        if self.vnodes.is_empty() {
            let problem = if self.has_merged_view {
                "pbsnodes was run without -v"
            } else {
                "there is no vnode in the input"
            };
            return Err(format!("{problem}; give the output of `pbsnodes -av -F json`"));
        }
        let (mut nodes, mut places, mut seen) = (Vec::<Node>::new(), HashMap::new(), HashSet::new());
        for (name, vnode) in
            std::mem::take(&mut self.vnodes).into_iter().filter(|(name, _)| seen.insert(name.clone()))
        {
            let host = vnode.get("resources_available.host").or(vnode.get("Mom")).unwrap_or(&name).to_owned();
            let part = self.part(&name, &vnode).map_err(|problem| format!("vnode {name}: {problem}"))?;
            let place = *places.entry(host.clone()).or_insert(nodes.len());
            nodes.extend((place == nodes.len()).then_some(Node { name: host, parts: Vec::new() }));
            nodes[place].parts.push(part);
        }
        let job = match (self.wanted, &self.job) {
            (_, Some((id, attributes))) => {
                let site = job::Site {
                    resources: &self.resources,
                    queues: &self.queues,
                    server: self.server.as_ref(),
                    nodes: &nodes,
                };
                Some(job::job(id, attributes, &site).map_err(|problem| format!("job {id}: {problem}"))?)
            }
            (Some(wanted), None) => return Err(format!("there is no job {wanted} in the input")),
            (None, None) => None,
        };
        Ok((Cluster { scheduler: Scheduler::Pbs, nodes, holders: self.holders, gaps: Vec::new() }, job))
    }

    fn part(&self, name: &str, vnode: &Attributes) -> Outcome<Part> {
        let mut part = Part { name: name.to_owned(), ..Part::default() };
        // `@other` draws on another vnode's stock, which is counted there.
        for (name, value) in vnode.below("resources_available.").filter(|(_, value)| !value.starts_with('@'))
        {
            match self.resources.meaning(name, value)? {
                Meaning::Amount(resource, total) => part.set_totals([(resource, total)].into()),
                Meaning::Label(values) => values.split(',').for_each(|value| part.label(name, value.trim())),
            }
        }
        for (name, value) in BTreeMap::from_iter(vnode.below("resources_assigned.")) {
            if let Ok(Meaning::Amount(resource, used)) = self.resources.meaning(name, value) {
                part.use_up(&resource, used, false);
            }
        }
        vnode.get("queue").into_iter().for_each(|queue| part.label("queue", queue));
        if part.stock_of(&Resource::AnyGpu).total > 0 {
            let type_name =
                part.values(&self.resources.names.type_resource.0).next().unwrap_or("gpu").to_owned();
            part.gpus.push(Gpus { type_name, resource: Resource::AnyGpu, unhealthy: 0 });
        }

        let states: Vec<_> = vnode.get("state").ok_or("it has no state")?.split(',').map(str::trim).collect();
        let has = |some: &[&str]| states.iter().copied().find(|state| some.contains(state));
        part.bars.extend(
            has(&["offline", "maintenance"]).map(|_| Bar::new(BarKind::Offline, vnode.get("comment"))),
        );
        part.bars.extend(
            has(&DOWN).map(|state| Bar::new(BarKind::Down, Some(state).filter(|&state| state != "down"))),
        );
        part.bars.extend(has(&["resv-exclusive"]).map(|_| Bar::new(BarKind::Reserved, vnode.get("resv"))));
        (part.is_taken, part.has_jobs) =
            (has(&["job-busy", "job-exclusive"]).is_some(), vnode.get("jobs").is_some());
        let (how, what) =
            vnode.get("sharing").and_then(|sharing| sharing.split_once('_')).unwrap_or_default();
        let exclusivity = job::exclusivity(what).filter(|_| how != "ignore").unwrap_or(Exclusivity::Shared);
        part.sharing = Sharing { exclusivity, is_forced: ["force", "ignore"].contains(&how) };
        Ok(part)
    }
}

/// People leave out the server, or give its full name.
fn is_named(id: &str, wanted: &str) -> bool {
    let starts = |long: &str, short: &str| {
        long.strip_prefix(short).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    starts(id, wanted) || starts(wanted, id)
}
