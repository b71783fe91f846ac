//! Explains why a job waits, and what would let it start.

mod causes;
mod changes;
mod nearest;

use serde::Serialize;

use super::fit::{Fit, Load, Placement, Scenario};
use super::model::{Cluster, Node, Scheduler};
use super::request::{Change, Chunk, PendingReason, Request};
pub use super::request::{Fix, Job};
use super::resource::{self, Amounts, Resource};
use crate::text::words::{all_of, some_of};
pub use nearest::Group;

/// The most fixes that we offer for bars, taints and labels. A changed request may come on top.
const MAX_FIXES: usize = 12;
/// The cluster as it is.
const AS_IT_IS: Scenario =
    Scenario { load: Load::Now, ignores_outages: false, ignores_taints: false, shares_labels: false };
/// The cluster with every node back in service.
const IN_SERVICE: Scenario = Scenario { ignores_outages: true, ..AS_IT_IS };
/// The cluster with every node in service, every taint tolerated and every forgotten label added.
const ALL_FIXED: Scenario =
    Scenario { load: Load::Now, ignores_outages: true, ignores_taints: true, shares_labels: true };
/// The scenarios in which we look for a fix, with the smallest change first.
const FIX_SCENARIOS: [Scenario; 4] = [
    Scenario { shares_labels: true, ..AS_IT_IS },
    IN_SERVICE,
    Scenario { ignores_taints: true, ..AS_IT_IS },
    ALL_FIXED,
];

/// The short answer to whether a job can start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// There is room, and the scheduler gives no reason against the job.
    FitsNow,
    /// The nodes could run the job if they were idle and in service, or the scheduler's policy holds it back.
    MustWait,
    /// The present nodes cannot run the job as it is, whichever jobs end.
    Never,
    /// The answer depends on something that we do not model.
    Unknown,
    /// The job is running or has ended.
    NotWaiting,
}

/// The report of `gpufence why`, in the shape of its JSON.
#[derive(Serialize)]
pub struct Explanation {
    /// The version of the JSON format.
    schema: u32,
    scheduler: Scheduler,
    job: String,
    pub verdict: Verdict,
    /// Whether there is room for the job, leaving the scheduler's policy aside. `None` if we cannot tell.
    fits_now: Option<bool>,
    /// The verdict and its main cause, in a sentence or two.
    pub headline: String,
    /// What the job asks for, with one entry for each chunk.
    pub asks: Vec<String>,
    /// The nodes that are nearest to having room, and what they lack.
    pub nearest: Vec<Group>,
    /// A phrase that counts the nodes which `nearest` leaves out.
    pub other_nodes: Option<String>,
    pub notes: Vec<String>,
    /// The largest reduced request that would fit now.
    pub largest_now: Option<String>,
    #[serde(rename = "cures")]
    pub fixes: Vec<Fix>,
    /// The scheduler's reason for not starting the job, in its own words.
    scheduler_reason: Option<String>,
}

/// Decides whether the job can start on the cluster, and gathers the causes and fixes to show to the user. A job that
/// is not waiting gets the verdict `NotWaiting`, with no causes or fixes.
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
        fixes: Vec::new(),
        scheduler_reason: job
            .pending_reason
            .as_ref()
            .map(|(PendingReason::NoRoom(text) | PendingReason::Policy(text))| text.clone()),
    };
    let nodes: Vec<_> = cluster.nodes.iter().collect();
    // If the scheduler reports no room, it has already tried the other ways to divide the job.
    let has_tried = matches!(job.pending_reason, Some(PendingReason::NoRoom(_)));
    let fit = if has_tried { AS_IT_IS.fit_chunks(&nodes, request) } else { AS_IT_IS.fit(&nodes, request) };
    let (verdict, statement) = match (&job.not_waiting, fit) {
        (Some(state), _) => (Verdict::NotWaiting, format!("does not wait: it {state}")),
        (_, Fit::Yes(placements)) => explanation.explain_room(cluster, job, &placements),
        (_, Fit::Maybe) => explanation
            .unknown_verdict("it fits only if the scheduler divides it differently among the nodes"),
        (_, Fit::No { chunk, placed }) => {
            explanation.explain_lack_of_room(cluster, job, &request.chunks[chunk], placed)
        }
    };
    let subject = if cluster.scheduler == Scheduler::Kubernetes { "Pod" } else { "Job" };
    Explanation { verdict, headline: format!("{subject} {} {statement}.", job.name), ..explanation }
}

impl Explanation {
    /// Returns a sentence, without a full stop, that quotes up to 600 characters of the scheduler's reason, or says
    /// that it gives none.
    fn quote_scheduler(&self) -> String {
        let name = self.scheduler.name();
        let said = self
            .scheduler_reason
            .as_ref()
            .map(|reason| format!("{name} says: {:.600}", reason.trim_end_matches('.')));
        said.unwrap_or_else(|| format!("{name} gives no reason"))
    }

    /// Returns the verdict `Unknown`, and a headline that blames `cause`, which is something we do not model.
    fn unknown_verdict(&self, cause: &str) -> (Verdict, String) {
        (
            Verdict::Unknown,
            format!("may or may not fit: {cause}, which gpufence does not model. {}", self.quote_scheduler()),
        )
    }

    /// Sets the notes for a job that fits on `placements`, and `fits_now` unless the job uses something that we do not
    /// model. Returns the verdict and the headline without its subject. The verdict is `Unknown` in that case or if the
    /// scheduler found no room, `MustWait` if policy holds the job, and otherwise `FitsNow`.
    fn explain_room(&mut self, cluster: &Cluster, job: &Job, placements: &[Placement]) -> (Verdict, String) {
        let (nodes, said) = (some_of(&changes::node_names(placements)), self.quote_scheduler());
        self.notes.clone_from(&cluster.caveats);
        if !job.request.unmodelled.is_empty() {
            let used = all_of(job.request.unmodelled.iter().cloned());
            return self.unknown_verdict(&format!("there is room on {nodes}, but it depends on {used}"));
        }
        self.fits_now = Some(true);
        match job.pending_reason {
            None => (Verdict::FitsNow, format!("fits now, on {nodes}")),
            Some(PendingReason::Policy(_)) => (
                Verdict::MustWait,
                format!(
                    "must wait for a cause that gpufence does not model, although there is room on {nodes}. {said}"
                ),
            ),
            Some(PendingReason::NoRoom(_)) => {
                self.notes.push("Either the scheduler has not looked at it again since room became free, or it applies a policy that gpufence does not model, such as priority, limits, reservations or affinity.".to_owned());
                (Verdict::Unknown, format!("seems to fit now, on {nodes}, but {said}"))
            }
        }
    }

    /// Fills in the nearest nodes, notes, fixes and largest request for a job that does not fit now, and returns the
    /// verdict and the headline without its subject. `chunk` is the first chunk that did not fit, and `placed` of its
    /// pieces did.
    ///
    /// The verdict is `Never` if the job would not fit even with all nodes idle and in service. Otherwise it is
    /// `MustWait`, or `Unknown` if the scheduler may overbook. It is also `Unknown` if the request says that we cannot
    /// tell those two apart.
    fn explain_lack_of_room(
        &mut self,
        cluster: &Cluster,
        job: &Job,
        chunk: &Chunk,
        placed: u64,
    ) -> (Verdict, String) {
        let request = &job.request;
        let candidates = nearest::rank(cluster, request, chunk);
        let nodes: Vec<_> = candidates.iter().map(|candidate| candidate.node).collect();
        (self.nearest, self.other_nodes) = nearest::group_nodes(cluster, &candidates);
        if let Some(PendingReason::Policy(_)) = job.pending_reason {
            self.notes.push(format!(
                "Policy that gpufence does not model also applies. {}.",
                self.quote_scheduler()
            ));
        }

        let can_ever_run = !IN_SERVICE.with_load(Load::Idle).fit(&nodes, request).is_refused();
        let mut placements = place_after_fixes(&nodes, request, Load::Now);
        if placements.is_none() && !can_ever_run {
            placements = place_after_fixes(&nodes, request, Load::Idle);
        }
        let placements = placements.unwrap_or_default();
        let needed = changes::needed_changes(&placements, request);
        // Do not send a job to nodes with a special role, such as the control plane, if others could run it.
        if !(can_ever_run && needed.iter().any(tolerates_node_role)) {
            self.fixes
                .extend(needed.iter().filter_map(|change| job.fix_writer.fix_for(change)).take(MAX_FIXES));
            self.fixes.dedup();
        }
        // Under LSF, what we do not model is often part of the request's size, so no smaller size is sure to fit.
        let is_size_known = cluster.scheduler != Scheduler::Lsf || request.unmodelled.is_empty();
        let largest = changes::largest_that_fits(&nodes, request, AS_IT_IS).filter(|_| is_size_known);
        self.largest_now = largest.as_ref().map(describe_chunk);

        let (verdict, cause, new_request) = if can_ever_run {
            if request.outlook_depends_on.is_none() {
                self.notes.push(causes::whether_waiting_helps(cluster.scheduler, &nodes, request));
            }
            let is_only_barred =
                !needed.is_empty() && needed.iter().all(|change| matches!(change, Change::RemoveBar(..)));
            let cause = if is_only_barred {
                changes::describe(&needed, &placements)
            } else {
                causes::describe_shortage(&candidates, chunk, placed)
            };
            (Verdict::MustWait, cause, largest)
        } else if !needed.is_empty() {
            (Verdict::Never, changes::describe(&needed, &placements), largest)
        } else if let Some(unknown) = changes::find_unknown_name(&nodes, chunk) {
            (Verdict::Never, unknown.cause, unknown.corrected.filter(|_| request.chunks.len() == 1))
        } else {
            let smaller = largest
                .or_else(|| changes::largest_that_fits(&nodes, request, IN_SERVICE.with_load(Load::Idle)));
            (Verdict::Never, causes::describe_oversized_job(&candidates, request, chunk), smaller)
        };
        self.fixes.extend(new_request.and_then(|chunk| job.fix_writer.fix_for(&Change::Request(&chunk))));
        let may_ever_run = can_ever_run || request.outlook_depends_on.is_some();
        if let Some(overbooking) = request.may_overbook.as_ref().filter(|_| may_ever_run) {
            return self.unknown_verdict(&format!("{cause}, but {overbooking}"));
        }
        self.fits_now = Some(false);
        if let Some(doubt) = &request.outlook_depends_on {
            let outlook = format!("gpufence cannot tell whether it ever will, as that depends on {doubt}");
            return (
                Verdict::Unknown,
                format!("does not fit now: {cause}. {outlook}. {}", self.quote_scheduler()),
            );
        }
        (verdict, format!("{}: {cause}", if can_ever_run { "must wait" } else { "can never run as asked" }))
    }
}

/// Returns where the job would run under `load` in the first of [`FIX_SCENARIOS`] in which it certainly fits, or `None`
/// if there is no such scenario.
fn place_after_fixes<'a>(nodes: &[&'a Node], request: &'a Request, load: Load) -> Option<Vec<Placement<'a>>> {
    FIX_SCENARIOS.iter().find_map(|scenario| scenario.with_load(load).fit(nodes, request).placements())
}

/// Whether the change would make a pod tolerate a `node-role.` taint, which sets nodes aside for a special
/// role.
fn tolerates_node_role(change: &Change) -> bool {
    matches!(change, Change::Tolerate(taints) if taints.iter().any(|taint| taint.key.starts_with("node-role.")))
}

/// Describes what a chunk asks for, such as `2 times 1 GPU and 4 CPUs, where partition=p`. Only conditions
/// that require a single value are mentioned. What several pieces need only once on a node is named apart.
fn describe_chunk(chunk: &Chunk) -> String {
    let whole = chunk.whole.iter().map(|resource| {
        if *resource == Resource::Cpu { "all of a node's CPUs" } else { "all of a node's memory" }
    });
    let (once, each): (Amounts, Amounts) = chunk
        .amounts
        .clone()
        .into_iter()
        .partition(|(resource, _)| chunk.times_needed(resource, chunk.count) < chunk.count);
    let once = (!once.is_empty()).then(|| format!("{} on each node", resource::describe_all(&once)));
    let amounts = [resource::describe_all(&each)].into_iter().chain(whole.map(str::to_owned)).chain(once);
    let amounts = amounts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join(", with ");
    let times = if chunk.count == 1 { String::new() } else { format!("{} times ", chunk.count) };
    let conditions = all_of(
        chunk.conditions.iter().filter(|condition| condition.value().is_some()).map(ToString::to_string),
    );
    let place = if conditions.is_empty() { conditions } else { format!(", where {conditions}") };
    format!("{times}{}{place}", if amounts.is_empty() { "no resources" } else { &amounts })
}
