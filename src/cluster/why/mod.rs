//! Why a job waits, and what would start it.

mod changes;
mod nearest;

use serde::Serialize;

use super::fit::{Fit, Load, Share, View};
use super::model::{Cluster, Node, Scheduler};
use super::request::{Chunk, Fix, Objection, Request};
pub use super::request::{Cure, Job};
use super::resource::{self, Resource};
use crate::text::words::{all_of, counted, some_of};
pub use nearest::Group;
use nearest::{Distance, Lack};

const MAX_CURES: usize = 12;
const AS_IT_IS: View =
    View { load: Load::Now, lifts_passing_bars: false, lifts_taints: false, shares_labels: false };
const IN_SERVICE: View = View { lifts_passing_bars: true, ..AS_IT_IS };
/// The least change first.
const MENDED: [View; 4] = [
    View { shares_labels: true, ..AS_IT_IS },
    IN_SERVICE,
    View { lifts_taints: true, ..AS_IT_IS },
    View { load: Load::Now, lifts_passing_bars: true, lifts_taints: true, shares_labels: true },
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    FitsNow,
    MustWait,
    Never,
    Unknown,
    NotWaiting,
}

#[derive(Serialize)]
pub struct Explanation {
    schema: u32,
    scheduler: Scheduler,
    job: String,
    pub verdict: Verdict,
    /// Whether there is room, policy aside. `None` if we cannot tell.
    fits_now: Option<bool>,
    pub headline: String,
    pub asks: Vec<String>,
    pub nearest: Vec<Group>,
    pub other_nodes: Option<String>,
    pub notes: Vec<String>,
    pub largest_now: Option<String>,
    pub cures: Vec<Cure>,
    scheduler_reason: Option<String>,
}

pub fn explain(cluster: &Cluster, job: &Job) -> Explanation {
    let request = &job.request;
    let mut explanation = Explanation {
        schema: 1,
        scheduler: cluster.scheduler,
        job: job.name.clone(),
        verdict: Verdict::NotWaiting,
        fits_now: None,
        headline: String::new(),
        asks: request.chunks.iter().map(describe_chunk).collect(),
        nearest: Vec::new(),
        other_nodes: None,
        notes: Vec::new(),
        largest_now: None,
        cures: Vec::new(),
        scheduler_reason: job
            .objection
            .as_ref()
            .map(|(Objection::Room(text) | Objection::Policy(text))| text.clone()),
    };
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    // If the scheduler finds no room, it has tried the other ways to divide the job.
    let has_tried = matches!(job.objection, Some(Objection::Room(_)));
    let fit = if has_tried { AS_IT_IS.fit_as_cut(&nodes, request) } else { AS_IT_IS.fit(&nodes, request) };
    let (verdict, statement) = match (&job.not_waiting, fit) {
        (Some(state), _) => (Verdict::NotWaiting, format!("does not wait: it {state}")),
        (_, Fit::Yes(shares)) => explanation.with_room(cluster, job, &shares),
        (_, Fit::Maybe) => explanation.in_doubt("it fits only if it is divided otherwise over the nodes"),
        (_, Fit::No { chunk, placed }) => {
            explanation.without_room(cluster, job, &request.chunks[chunk], placed)
        }
    };
    let subject = if cluster.scheduler == Scheduler::Kubernetes { "Pod" } else { "Job" };
    Explanation { verdict, headline: format!("{subject} {} {statement}.", job.name), ..explanation }
}

impl Explanation {
    fn own_words(&self) -> String {
        let name = self.scheduler.name();
        let said = self
            .scheduler_reason
            .as_ref()
            .map(|reason| format!("{name} says: {:.600}", reason.trim_end_matches('.')));
        said.unwrap_or_else(|| format!("{name} gives no reason"))
    }

    fn in_doubt(&self, cause: &str) -> (Verdict, String) {
        (
            Verdict::Unknown,
            format!("may or may not fit: {cause}, which gpufence does not model. {}", self.own_words()),
        )
    }

    fn with_room(&mut self, cluster: &Cluster, job: &Job, shares: &[Share]) -> (Verdict, String) {
        let (nodes, said) = (some_of(&changes::node_names(shares)), self.own_words());
        self.notes.clone_from(&cluster.gaps);
        if !job.request.unmodelled.is_empty() {
            let used = all_of(job.request.unmodelled.iter().cloned());
            return self.in_doubt(&format!("there is room on {nodes}, but it depends on {used}"));
        }
        self.fits_now = Some(true);
        match job.objection {
            None => (Verdict::FitsNow, format!("fits now, on {nodes}")),
            Some(Objection::Policy(_)) => (
                Verdict::MustWait,
                format!(
                    "must wait for a cause that gpufence does not model, although there is room on {nodes}. {said}"
                ),
            ),
            Some(Objection::Room(_)) => {
                self.notes.push("Either the scheduler has not looked since, or policy that gpufence does not model applies, such as priority, limits, reservations or affinity.".to_owned());
                (Verdict::Unknown, format!("seems to fit now, on {nodes}, but {said}"))
            }
        }
    }

    fn without_room(
        &mut self,
        cluster: &Cluster,
        job: &Job,
        chunk: &Chunk,
        placed: u64,
    ) -> (Verdict, String) {
        let request = &job.request;
        let distances = nearest::rank(cluster, request, chunk);
        let nodes: Vec<_> = distances.iter().map(|distance| distance.node).collect();
        (self.nearest, self.other_nodes) = nearest::fold(cluster, &distances);
        if let Some(Objection::Policy(_)) = job.objection {
            self.notes
                .push(format!("Policy that gpufence does not model also applies. {}.", self.own_words()));
        }

        let can_ever_run = !IN_SERVICE.with(Load::None).fit(&nodes, request).is_no();
        let mend = |load| MENDED.iter().find_map(|view| view.with(load).fit(&nodes, request).shares());
        let mended =
            mend(Load::Now).or_else(|| (!can_ever_run).then(|| mend(Load::None))?).unwrap_or_default();
        let fixes = changes::fixes(&mended, request);
        // Nodes with a role of their own are no place to send a job that has others.
        let is_for_a_role = |fix: &Fix| matches!(fix, Fix::Tolerate(taints) if taints.iter().any(|taint| taint.key.starts_with("node-role.")));
        if !(can_ever_run && fixes.iter().any(is_for_a_role)) {
            self.cures.extend(fixes.iter().filter_map(|fix| job.dialect.cure(fix)).take(MAX_CURES));
            self.cures.dedup();
        }
        let largest = changes::largest(&nodes, request, AS_IT_IS);
        self.largest_now = largest.as_ref().map(describe_chunk);

        let (verdict, cause, ask) = if can_ever_run {
            self.notes.push(outlook(cluster.scheduler, &nodes, request));
            let is_only_barred = !fixes.is_empty() && fixes.iter().all(|fix| matches!(fix, Fix::Lift(..)));
            let cause = if is_only_barred {
                changes::describe(&fixes, &mended)
            } else {
                shortage(&distances, chunk, placed)
            };
            (Verdict::MustWait, cause, largest)
        } else if !fixes.is_empty() {
            (Verdict::Never, changes::describe(&fixes, &mended), largest)
        } else if let Some((cause, respelt)) = changes::unknown_name(&nodes, chunk) {
            (Verdict::Never, cause, respelt.filter(|_| request.chunks.len() == 1))
        } else {
            let ask = largest.or_else(|| changes::largest(&nodes, request, IN_SERVICE.with(Load::None)));
            (Verdict::Never, excess(&distances, request, chunk), ask)
        };
        self.cures.extend(ask.and_then(|chunk| job.dialect.cure(&Fix::Ask(&chunk))));
        if let Some(overbooking) = request.may_overbook.as_ref().filter(|_| can_ever_run) {
            return self.in_doubt(&format!("{cause}, but {overbooking}"));
        }
        self.fits_now = Some(false);
        (verdict, format!("{}: {cause}", if can_ever_run { "must wait" } else { "can never run as asked" }))
    }
}

fn describe_chunk(chunk: &Chunk) -> String {
    let whole = chunk.whole.iter().map(|resource| {
        if *resource == Resource::Cpu { "all of a node's CPUs" } else { "all of a node's memory" }
    });
    let amounts = [resource::describe_all(&chunk.amounts)].into_iter().chain(whole.map(str::to_owned));
    let amounts = amounts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join(", with ");
    let times = if chunk.count == 1 { String::new() } else { format!("{} times ", chunk.count) };
    let conditions = all_of(
        chunk.conditions.iter().filter(|condition| condition.value().is_some()).map(ToString::to_string),
    );
    let place = if conditions.is_empty() { conditions } else { format!(", where {conditions}") };
    format!("{times}{}{place}", if amounts.is_empty() { "no resources" } else { &amounts })
}

fn outlook(scheduler: Scheduler, nodes: &[&Node], request: &Request) -> String {
    let (job, fits) = (scheduler.word_for_job(), |view: View| !view.fit(nodes, request).is_no());
    if fits(AS_IT_IS.with(Load::Lasting)) {
        format!("Waiting can help: there will be room when enough running {job}s have ended.")
    } else if fits(IN_SERVICE.with(Load::Lasting)) {
        "Waiting helps only if a node comes back into service.".to_owned()
    } else {
        format!("Waiting will not help: the {job}s that hold what it needs do not end by themselves.")
    }
}

/// For a job that the cluster could run if it were idle.
fn shortage(distances: &[Distance], chunk: &Chunk, placed: u64) -> String {
    let found = if placed > 0 {
        format!("there is room for {placed} of its {} pieces", chunk.count)
    } else {
        "no node has room".to_owned()
    };
    let could_serve =
        |distance: &&Distance| !distance.lacks.is_empty() && !distance.lacks.iter().any(Lack::is_hopeless);
    let Some(nearest) = distances.iter().find(could_serve) else {
        return format!("{found} beside the rest of the job");
    };
    let is_beside_gpus = |lack: &Lack| matches!(lack.resource(), Some(Resource::Cpu | Resource::Memory));
    let (name, lacks) = (&nearest.node.name, all_of(nearest.describe()));
    if chunk.wants_gpus() && nearest.lacks.iter().all(is_beside_gpus) {
        format!("{found}; the free GPUs of {name} are stranded, as it {lacks}")
    } else {
        format!("{found}; the nearest, {name}, {lacks}")
    }
}

/// For a job that is too large for the idle cluster.
fn excess(distances: &[Distance], request: &Request, chunk: &Chunk) -> String {
    let view = MENDED[3].with(Load::None);
    let pools: Vec<_> = distances
        .iter()
        .map(|distance| view.open_parts(distance.node, request, chunk))
        .filter(|open| !open.is_empty())
        .collect();
    if pools.is_empty() {
        return "no node meets all of its conditions".to_owned();
    }
    let which = if pools.len() < distances.len() { "node that it may use" } else { "node" };
    let least = request.leeway.as_ref().map_or(&chunk.amounts, |leeway| &leeway.least_per_node);
    let too_much = least.iter().filter_map(|(resource, &need)| {
        let most = pools.iter().map(|open| view.free_in(open, resource)).max()?;
        (most < need).then_some((resource, need, most))
    });
    if let Some((resource, need, most)) =
        resource::telling(too_much.collect(), |(resource, ..)| Some(resource)).first()
    {
        return format!(
            "it asks for {} on one node, and no {which} has more than {}",
            resource.describe(*need),
            resource.describe(*most)
        );
    }
    let able = distances.iter().filter(|distance| !distance.lacks.iter().any(Lack::is_hopeless)).count();
    match request.leeway.as_ref().filter(|leeway| leeway.max_nodes > 1) {
        Some(leeway) => format!(
            "the nodes that it may use cannot supply {} between them",
            resource::describe_all(&leeway.total)
        ),
        None if able == 0 => format!("no {which} has {} together", resource::describe_all(&chunk.amounts)),
        None => format!(
            "it needs more than the {} that could take a piece of it can supply",
            counted(able, "node")
        ),
    }
}
