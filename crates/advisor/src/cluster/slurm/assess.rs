//! Brings together the room and the rules for one Slurm job, or for a changed form of it.

use super::accounts::split_bracket;
use super::backfill::{self, Ahead, Window};
use super::others::user_number;
use super::record::Record;
use super::rules::{Caps, Findings, Subject};
use super::site::Site;
use super::time::{Moment, describe_minutes};
use super::{job, node, reservation};
use crate::cluster::error::Result;
use crate::cluster::fit::Scenario;
use crate::cluster::model::{Node, Part};
use crate::cluster::policy::{Hindrance, Outlook};
use crate::cluster::request::{Condition, Request, Toleration};
use crate::cluster::resource::Resource;
use crate::text::words::{counted, some_of};

/// The most partitions of one job that we look at.
const MAX_PARTITIONS: usize = 16;

/// The nodes and the settings of the cluster on which jobs are assessed.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    /// The nodes, sorted by name.
    pub nodes: &'a [Node],
    pub site: &'a Site,
}

/// How soon a job can start. The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prospect {
    /// There is room, and we have seen all that could stand in its way.
    StartsNow,
    /// There is room, and nothing that we have seen stands in its way.
    FitsNow,
    Waits,
    /// It waits for a person, or we cannot tell for what.
    Stalls,
    Never,
}

/// What the room and the rules mean for a job in one partition.
pub struct Assessment {
    pub partition: String,
    pub request: Request,
    pub findings: Findings,
    pub prospect: Prospect,
    /// The time limit that Slurm plans with.
    pub minutes: u64,
    pub ahead: Ahead,
    /// Set if there is room, but not for as long as the job's time limit.
    pub short_window: Option<Window>,
}

impl Situation<'_> {
    /// Assesses a job in each of its partitions, since it must fit within one, and returns the best outcome. `is_new`
    /// says that Slurm has not accepted it into them. Fails if its record cannot be understood.
    pub fn assess(self, record: &Record, is_new: bool) -> Result<Assessment> {
        let mut partitions = record.get("Partition").unwrap_or_default().split(',');
        let mut best = self.assess_in(record, partitions.next().unwrap_or_default(), is_new)?;
        for partition in partitions.by_ref().take(MAX_PARTITIONS - 1) {
            let other = self.assess_in(record, partition, is_new)?;
            if other.prospect < best.prospect {
                best = other;
            }
        }
        if partitions.next().is_some() {
            best.request.opaque = Some(format!("it names more than {MAX_PARTITIONS} partitions"));
        }
        Ok(best)
    }

    /// Assesses a job in one partition, whose name is empty if the job has none.
    fn assess_in(self, record: &Record, partition: &str, is_new: bool) -> Result<Assessment> {
        let Self { nodes, site } = self;
        let mut request = job::parse_request(record, partition, site)?;
        let of_reservations = self.apply_reservations(record, &mut request);
        self.apply_nodes(partition, &mut request);

        let job = Subject::new(record, &request, partition, is_new, self);
        let mut findings = Findings::about(&job, site);
        findings.hindrances.extend(of_reservations);
        let (ahead, minutes) = (Ahead::of(&job, nodes, site), job.demand.minutes);
        let all_nodes = Vec::from_iter(nodes);
        let has_room = Scenario::default().fit_chunks(&all_nodes, &request).placements().is_some();
        let window = has_room.then(|| ahead.window(nodes, &request, site)).flatten();
        let is_tight =
            window.as_ref().is_some_and(|window| window.minutes < minutes + backfill::spare_minutes(site));
        let short_window = window.filter(|window| window.minutes < minutes);
        findings.hindrances.extend(short_window.as_ref().map(|window| describe_window(window, minutes)));
        if has_room && site.now.is_none() && !ahead.has_room_until(None, nodes, &request) {
            findings
                .may_delay("how soon its nodes are reserved, as the input does not show the time".to_owned());
        }
        if short_window.is_none() && (job.reason == "Priority" || ahead.has_unplanned_rivals) {
            findings.hindrances.push(describe_rivals(&ahead.rivals));
        }

        let gravest = findings.hindrances.iter().map(|hindrance| hindrance.outlook).max();
        let is_certain =
            request.unmodelled.is_empty() && !findings.may_meet_limit && !is_tight && self.sees_everything();
        let prospect = match gravest {
            Some(Outlook::Never) => Prospect::Never,
            _ if !has_room && Scenario::AT_BEST.fit(&all_nodes, &request).is_refused() => {
                if request.never_depends_on.is_some() { Prospect::Stalls } else { Prospect::Never }
            }
            Some(Outlook::NeedsPerson | Outlook::Unclear) => Prospect::Stalls,
            None if has_room && is_certain => Prospect::StartsNow,
            None | Some(Outlook::MayDelay) if has_room && request.unmodelled.is_empty() => Prospect::FitsNow,
            _ => Prospect::Waits,
        };
        Ok(Assessment {
            partition: partition.to_owned(),
            request,
            findings,
            prospect,
            minutes,
            ahead,
            short_window,
        })
    }

    /// Whether the input has all the jobs, reservations, partitions and settings, and we know the time.
    fn sees_everything(self) -> bool {
        let site = self.site;
        let has_jobs = site.live.as_ref().map_or(site.others.count() > 1, |live| live.has_all_listings);
        let has_listings =
            site.reservations.is_some() && !site.partitions.is_empty() && !site.settings.is_empty();
        has_jobs && has_listings && site.now.is_some() && !site.hides("jobs") && !site.hides("reservations")
    }

    /// Lets the request use the reservations that the job may use, and keeps it within one that it names. Returns the
    /// hindrances that come from reservations.
    fn apply_reservations(self, record: &Record, request: &mut Request) -> Vec<Hindrance> {
        let site = self.site;
        let tolerate = |name: Option<&str>| Toleration {
            key: reservation::KEY.to_owned(),
            operator: if name.is_some() { "Equal" } else { "Exists" }.to_owned(),
            value: name.unwrap_or_default().to_owned(),
            ..Toleration::default()
        };
        let partial = site.reservations().filter(|other| other.is_partial && other.end > site.now);
        let mut hindrances = Vec::from_iter(
            partial
                .take(1)
                .map(|other| Hindrance::new(Outlook::MayDelay, format!("the cores of {}", other.title()))),
        );
        let Some(name) = record.get("Reservation") else {
            // A magnetic reservation draws in the jobs that may use it, although they do not name it.
            if let Some(magnetic) =
                site.reservations().find(|other| other.is_active && other.has_any(&["MAGNETIC"]))
            {
                let [user, account] = ["UserId", "Account"].map(|key| record.get(key).unwrap_or_default());
                let mut accounts =
                    site.accounts.names_above(user_number(user).unwrap_or(u32::MAX), account, "");
                accounts.push(account);
                let is_for_it = magnetic.admits(split_bracket(user).0, &accounts, site.caller());
                request.tolerations.extend(is_for_it.then(|| tolerate(Some(&magnetic.name))));
            }
            return hindrances;
        };
        let Some(own) = site.reservations().find(|own| own.name == name) else {
            request.tolerations.push(tolerate(None));
            request
                .unmodelled
                .push("its reservation (add the output of `scontrol show reservation`)".to_owned());
            return hindrances;
        };
        request.tolerations.push(tolerate(Some(name).filter(|_| !own.has_any(&["MAINT", "OVERLAP"]))));
        if own.is_partial || own.has_any(&["FLEX", "ANY_NODES"]) {
            request.unmodelled.push(format!("how it may use {}", own.title()));
            request.may_overbook =
                own.is_partial.then(|| "it may use the cores of its reservation".to_owned());
        } else {
            request.chunks[0].conditions.push(Condition::one_of(reservation::KEY, [name]));
        }
        if let Some(start) =
            own.start.filter(|&start| !own.is_active && Some(start) > site.now && !own.has_any(&["FLEX"]))
        {
            hindrances.push(Hindrance::new(
                Outlook::Passes,
                format!("its reservation {name} starts at {}", start.describe(site.now)),
            ));
        }
        hindrances
    }

    /// Adds to the request what follows from the nodes of its `partition`: that the input lacks some, that some belong
    /// to one user, and that a job which takes whole nodes cannot have one with a GPU out of service.
    fn apply_nodes(self, partition: &str, request: &mut Request) {
        let is_member = |part: &&Part| {
            partition.is_empty() || part.label_values("partition").any(|name| name == partition)
        };
        let members: Vec<_> = self.nodes.iter().map(|node| &node.parts[0]).filter(is_member).collect();
        let total =
            self.site.partitions.get(partition).and_then(|record| record.number("TotalNodes").ok()?);
        if total.map_or(members.is_empty(), |total| total > members.len() as u64) {
            let what = format!("the nodes of the partition {partition} that are not in the input");
            request.may_overbook.get_or_insert(format!("it depends on {what}"));
            request.never_depends_on = Some(what);
        }
        if let Some(part) = members.iter().find(|part| part.label_values(node::INCOMPLETE).next().is_some()) {
            let what = format!("what {} has once it matches slurm.conf again", part.name);
            request.never_depends_on.get_or_insert(what);
        }
        if members.iter().any(|part| part.label_values(node::OWNER).next().is_some()) {
            request.unmodelled.push("the nodes that one user or group has to itself".to_owned());
        }
        let chunk = &mut request.chunks[0];
        if chunk.whole.contains(&Resource::Cpu) && members.iter().any(|part| !part.outages.is_empty()) {
            chunk.whole.push(Resource::AnyGpu);
        }
    }

    /// Returns a sentence about the nodes that a job cannot have whole because a GPU is out of service, if it wants any.
    pub fn note_on_whole_nodes(self, request: &Request) -> Option<String> {
        let chunk = Some(&request.chunks[0]).filter(|chunk| chunk.whole.contains(&Resource::AnyGpu))?;
        let parts = self.nodes.iter().map(|node| &node.parts[0]);
        let eligible = parts.filter(|part| chunk.conditions.iter().all(|condition| condition.holds_on(part)));
        let outages =
            eligible.filter_map(|part| Some(format!("{} ({})", part.name, part.outages.first()?.cause)));
        let outages = Some(Vec::from_iter(outages)).filter(|outages| !outages.is_empty())?;
        let rule = "An --exclusive job needs all of a node's GPUs, so it goes elsewhere while one is barred";
        Some(format!("{rule}, as on {}.", some_of(&outages)))
    }
}

impl Assessment {
    /// Returns when the job's time limit would end if it started now, with some minutes to spare.
    pub fn end(&self, site: &Site) -> Option<Moment> {
        Some(site.now?.plus_minutes(self.minutes + backfill::spare_minutes(site)))
    }

    /// Returns the size to which the limits would have the job cut: for it to start now if `is_for_now`, and otherwise
    /// for it to start at all.
    pub fn caps(&self, is_for_now: bool) -> &Caps {
        if is_for_now { &self.findings.caps_now } else { &self.findings.caps }
    }
}

/// Says that the room is needed before a time limit of this many `minutes` would end.
fn describe_window(window: &Window, minutes: u64) -> Hindrance {
    let limit = describe_minutes(minutes);
    Hindrance::new(Outlook::Passes, format!("{}, before its time limit ({limit}) would end", window.cause))
}

/// Says which jobs go first.
fn describe_rivals(rivals: &[u64]) -> Hindrance {
    Hindrance::new(
        Outlook::Queued,
        match rivals {
            [] => "jobs of higher priority go first".to_owned(),
            [only] => format!("job {only} has a higher priority and goes first"),
            [first, ..] => format!(
                "{} of higher priority go first, starting with job {first}",
                counted(rivals.len(), "job")
            ),
        },
    )
}
