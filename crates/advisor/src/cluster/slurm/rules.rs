//! Applies the limits of a job's partition, QOS and associations, and works out the size that they would allow.

use std::collections::BTreeMap;

use super::assess::Situation;
use super::limits::{Applied, Demand, Limits, Measure, Owner, tres_of};
use super::others::user_number;
use super::record::Record;
use super::site::Site;
use super::time::{UNLIMITED, parse_minutes};
use super::{partition, reasons};
use crate::cluster::model::Node;
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::request::{Chunk, Request};
use crate::cluster::resource::{Amounts, Resource};

/// A job in one partition, as the rules see it.
pub struct Subject<'a> {
    pub record: &'a Record,
    pub owner: Owner<'a>,
    /// Slurm's reason for not starting it, or an empty string.
    pub reason: &'a str,
    /// Whether Slurm has yet to accept it into this partition.
    pub is_new_here: bool,
    /// Whether it names other partitions too, so that its reason may be about one of those.
    pub has_other_partitions: bool,
    pub demand: Demand,
    /// The least that it needs on each node.
    pub least_on_node: &'a Amounts,
    request: &'a Request,
    /// The most that it would get of each resource that it takes whole, by Slurm's name.
    of_whole_nodes: BTreeMap<String, u64>,
}

/// The largest time limit and size with which a job would keep within the limits that it now exceeds.
#[derive(Default)]
pub struct Caps {
    pub minutes: Option<u64>,
    pub nodes: Option<u64>,
    pub on_node: Amounts,
}

/// What the rules say about a job.
#[derive(Default)]
pub struct Findings {
    pub hindrances: Vec<Hindrance>,
    /// The size with which the job could run some day.
    pub caps: Caps,
    /// The size that is left under the limits at present.
    pub caps_now: Caps,
    /// Whether a limit of a QOS or an association holds the job back.
    pub is_at_limit: bool,
    /// Whether a limit that we cannot work out may hold the job back.
    pub may_meet_limit: bool,
}

impl<'a> Subject<'a> {
    /// Describes the job that has this `record` and `request` in the `partition`.
    pub fn new(
        record: &'a Record,
        request: &'a Request,
        partition: &'a str,
        is_new_here: bool,
        Situation { nodes, site }: Situation,
    ) -> Self {
        let text = |key| record.get(key).unwrap_or_default();
        let user = user_number(text("UserId")).unwrap_or(u32::MAX);
        let chunk = &request.chunks[0];
        let least_on_node =
            request.flexibility.as_ref().map_or(&chunk.amounts, |flexibility| &flexibility.min_per_node);
        let mut total: Amounts = least_on_node
            .iter()
            .map(|(resource, amount)| (resource.clone(), amount.saturating_mul(chunk.count)))
            .collect();
        total.extend(request.flexibility.iter().flat_map(|flexibility| flexibility.total.clone()));

        // A job with a minimum time starts with as little as that, if it must.
        let of_partition = |key| site.partitions.get(partition)?.get(key).and_then(parse_minutes);
        let minutes = parse_minutes(text("TimeMin")).or(parse_minutes(text("TimeLimit")));
        let minutes =
            minutes.or(of_partition("DefaultTime")).or(of_partition("MaxTime")).unwrap_or(UNLIMITED);
        let owner = Owner { user, account: text("Account"), qos: text("QOS"), partition };
        let demand = Demand::new(&total, chunk.count, minutes);
        Self {
            record,
            owner,
            reason: text("Reason"),
            is_new_here,
            has_other_partitions: text("Partition").contains(','),
            demand,
            least_on_node,
            request,
            of_whole_nodes: of_whole_nodes(chunk, nodes),
        }
    }

    /// Whether the job has a time limit of its own. Otherwise Slurm gives it one that the limits allow.
    fn has_time_limit(&self) -> bool {
        self.record.get("TimeLimit").and_then(parse_minutes).is_some()
    }

    /// Returns the most that the job may come to take of `tres`, or `None` if we cannot tell.
    fn most(&self, tres: &str, site: &Site) -> Option<u64> {
        let least = |tres: &str| self.demand.least_of(tres);
        let (chunk, nodes) = (&self.request.chunks[0], self.demand.nodes);
        let is_typed = chunk.amounts.keys().any(|resource| matches!(resource, Resource::Gpu(_)));
        // Slurm gives out whole cores.
        let spare_threads = site.max_threads.saturating_sub(1).saturating_mul(nodes);
        let most = match tres {
            "billing" => return None,
            "cpu" => least(tres).saturating_add(spare_threads),
            "mem" if self.record.get("MinMemoryCPU").is_some() => {
                least(tres).saturating_add(spare_threads.saturating_mul(least(tres) / least("cpu").max(1)))
            }
            _ if tres.starts_with("gres/gpu:") && !is_typed => least("gres/gpu"),
            _ => least(tres),
        };
        Some(most.max(self.of_whole_nodes.get(tres).copied().unwrap_or(0)))
    }
}

/// Returns what a job gets of the resources that it takes whole, if it runs on the largest of the `nodes` that it may use.
/// With all of a node's CPUs come all of its GRES.
fn of_whole_nodes(chunk: &Chunk, nodes: &[Node]) -> BTreeMap<String, u64> {
    let is_whole = |resource: &Resource| {
        chunk.whole.contains(if *resource == Resource::Memory { resource } else { &Resource::Cpu })
    };
    let parts = nodes.iter().map(|node| &node.parts[0]).filter(|_| !chunk.whole.is_empty());
    let mut most = Amounts::new();
    for part in parts.filter(|part| chunk.conditions.iter().all(|condition| condition.holds_on(part))) {
        for (resource, stock) in part.stock.iter().filter(|(resource, _)| is_whole(resource)) {
            let known = most.entry(resource.clone()).or_default();
            *known = stock.total.saturating_mul(chunk.count).max(*known);
        }
    }
    Demand::new(&most, chunk.count, 0).least
}

impl Caps {
    /// Lowers the cap on the time limit to `minutes`, if that is given and lower.
    pub fn lower_minutes(&mut self, minutes: Option<u64>) {
        self.minutes = self.minutes.into_iter().chain(minutes).min();
    }

    /// Lowers the cap on the number of nodes likewise.
    pub fn lower_nodes(&mut self, nodes: Option<u64>) {
        self.nodes = self.nodes.into_iter().chain(nodes).min();
    }

    /// Lowers the cap on a resource for each node.
    pub fn lower_on_node(&mut self, resource: Resource, amount: u64) {
        let cap = self.on_node.entry(resource).or_insert(amount);
        *cap = amount.min(*cap);
    }

    /// Lowers the cap that would bring the job's `need` under a limit down to `allowed`.
    fn lower_for(&mut self, job: &Subject, limit: &Applied, need: u64, allowed: u64) {
        let is_counted =
            |resource: &&Resource| tres_of(resource).is_some_and(|(name, _)| name == limit.limit.tres);
        let resource = job.least_on_node.keys().find(is_counted);
        match (limit.measure, resource.and_then(|resource| Some((resource, tres_of(resource)?.1)))) {
            (Measure::Minimum | Measure::Jobs, _) => {}
            (Measure::Time | Measure::MinutesPerJob | Measure::RunMinutes | Measure::Budget, _) => {
                self.lower_minutes(allowed.checked_div(need / job.demand.minutes.max(1)));
            }
            (Measure::PerNode, Some((resource, unit))) => {
                self.lower_on_node(resource.clone(), allowed.saturating_mul(unit))
            }
            (_, Some((resource, unit))) => {
                self.lower_on_node(resource.clone(), (allowed / job.demand.nodes).saturating_mul(unit));
            }
            (_, None) => self.lower_nodes(Some(allowed).filter(|_| limit.limit.tres == "node")),
        }
    }
}

impl Findings {
    /// Applies the rules of its partition and the limits of accounting to a job.
    pub fn about(job: &Subject, site: &Site) -> Self {
        let mut findings = Self::default();
        partition::check(job, site, &mut findings);
        let is_enforced = site.setting_has("AccountingStorageEnforce", "limits");
        findings.may_meet_limit = is_enforced.is_none();
        // Without the settings, a job that waits for a limit shows that limits are enforced.
        let is_any_at_limit =
            || site.others.pending.values().any(|other| reasons::is_about_accounting(&other.reason));
        if is_enforced.unwrap_or_else(is_any_at_limit) {
            let limits = Limits::on(job.owner, site);
            findings.may_meet_limit |= !limits.is_complete;
            limits.applied.iter().for_each(|limit| findings.apply(limit, job, site));
        }
        findings
    }

    /// Notes something that we do not model and that may delay the job.
    pub fn may_delay(&mut self, what: String) {
        self.hindrances.push(Hindrance::new(Outlook::MayDelay, what));
    }

    /// Compares the job with one limit.
    fn apply(&mut self, limit: &Applied, job: &Subject, site: &Site) {
        let (need, max, left) =
            (limit.need(job.demand.least_of(&limit.limit.tres), &job.demand), limit.limit.max, limit.left());
        let is_confirmed = reasons::is_about_accounting(job.reason);
        let most = job.most(&limit.limit.tres, site).map(|amount| limit.need(amount, &job.demand));
        let in_use =
            || format!("{}, and it needs {}", limit.describe_use(job.owner, site), limit.describe(need));
        let (outlook, cause) = match limit.measure {
            Measure::Minimum if need >= max => return,
            Measure::Minimum if most.is_none_or(|most| most >= max) && !job.reason.starts_with("QOSMin") => {
                return self.may_meet_limit = true;
            }
            Measure::Minimum => (Outlook::Never, limit.describe_excess(need)),
            Measure::Time if !job.has_time_limit() || job.reason == "Resources" => return,
            _ if need <= max && limit.measure != Measure::Budget && most.is_some_and(|most| most > max) => {
                let cause =
                    limit.describe_excess(most.unwrap_or(need)).replacen("asks for", "may be given", 1);
                (Outlook::Unclear, cause)
            }
            _ if need <= left => return self.may_meet_limit |= most.is_none_or(|most| most > left),
            // An administrator can exempt one job from a limit on time, and nothing shows that.
            Measure::Time if job.reason == "Priority" => (Outlook::Unclear, limit.describe_excess(need)),
            Measure::MinutesPerJob | Measure::RunMinutes if !job.has_time_limit() => {
                return self.may_meet_limit = true;
            }
            // A budget may be renewed, and most sites let a job start while any of it is left.
            Measure::Budget if is_confirmed || left == 0 => (Outlook::Unclear, in_use()),
            Measure::Budget => return self.may_meet_limit = true,
            _ if need > max => (Outlook::Never, limit.describe_excess(need)),
            // Jobs that share a node count it once.
            _ if limit.limit.tres == "node" && !is_confirmed => return self.may_meet_limit = true,
            _ => (Outlook::Passes, in_use()),
        };
        self.is_at_limit = true;
        if need > max {
            self.caps.lower_for(job, limit, need, max);
        }
        self.caps_now.lower_for(job, limit, need, left);
        self.hindrances
            .push(Hindrance::new(if limit.is_doubtful { Outlook::Unclear } else { outlook }, cause));
    }
}
