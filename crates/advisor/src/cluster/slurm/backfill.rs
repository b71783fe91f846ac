//! Works out how long the nodes that have room stay free, before a reservation or a job of higher priority needs them.
//!
//! Slurm starts a job ahead of its turn only if its time limit ends before then.

use std::collections::BTreeSet;

use gpufence::slurm::hostlist::HostList;

use super::reasons;
use super::reservation::positions_of;
use super::rules::Subject;
use super::site::Site;
use super::time::Moment;
use crate::cluster::fit::Scenario;
use crate::cluster::model::Node;
use crate::cluster::request::Request;

/// The minutes that we leave spare in a window, for the user to make the change and for Slurm to look at the job.
const SPARE_MINUTES: u64 = 2;
/// The default of `bf_resolution`, the seconds to which Slurm rounds its plans.
const DEFAULT_RESOLUTION: u64 = 60;

/// Something that needs nodes from a certain time on.
struct Booking {
    start: Moment,
    /// What happens then, worded to go before `at 14:30`.
    event: String,
}

/// The pending jobs and the reservations that have a claim on nodes before a job does.
pub struct Ahead {
    /// The pending jobs that go before it and want the same nodes, the first of them first.
    pub rivals: Vec<u64>,
    /// Whether the rivals may take the room that there is, because Slurm has no plan for some of them.
    pub has_unplanned_rivals: bool,
    bookings: Vec<Booking>,
    /// For each node, the position in `bookings` of the first that needs it.
    first_bookings: Vec<Option<usize>>,
}

/// The time for which a job could have its room.
pub struct Window {
    /// The minutes until the room is needed.
    pub minutes: u64,
    /// The longest time limit that is sure to fit, which may be zero.
    pub safe_minutes: u64,
    /// What ends the window and when, such as `maintenance (the reservation m1) starts at 14:30`.
    pub cause: String,
}

impl Ahead {
    /// Finds the reservations to come and the jobs that go before `job`. `nodes` must be sorted by name.
    pub fn of(job: &Subject, nodes: &[Node], site: &Site) -> Self {
        let rivals = find_rivals(job, nodes, site);
        let has_backfill = site.setting("SchedulerType").is_none_or(|name| name == "sched/backfill");
        let mut ahead = Self {
            rivals,
            has_unplanned_rivals: false,
            bookings: Vec::new(),
            first_bookings: vec![None; nodes.len()],
        };
        for id in ahead.rivals.clone() {
            let plan = site.others.pending[&id].plan.as_ref().filter(|_| has_backfill);
            match plan.and_then(|(start, list)| Some((*start, list.parse::<HostList>().ok()?))) {
                Some((start, list)) => ahead.book(
                    &list,
                    nodes,
                    Booking { start, event: format!("job {id}, of higher priority, is to start") },
                ),
                None => ahead.has_unplanned_rivals = true,
            }
        }
        let own = job.record.get("Reservation");
        for reservation in site
            .reservations()
            .filter(|other| !other.is_active && !other.is_partial && Some(&*other.name) != own)
        {
            if let Some(start) = reservation.start.filter(|_| reservation.end > site.now) {
                ahead.book(
                    &reservation.nodes,
                    nodes,
                    Booking { start, event: format!("{} starts", reservation.title()) },
                );
            }
        }
        ahead
    }

    /// Notes that the nodes in `list` are needed for `booking`.
    fn book(&mut self, list: &HostList, nodes: &[Node], booking: Booking) {
        for position in positions_of(list, nodes) {
            let first = &mut self.first_bookings[position];
            if first.is_none_or(|first| self.bookings[first].start > booking.start) {
                *first = Some(self.bookings.len());
            }
        }
        self.bookings.push(booking);
    }

    /// Returns the nodes that nothing needs before `end`. With `None`, those that nothing needs at all.
    pub fn free_until<'a>(&self, nodes: &'a [Node], end: Option<Moment>) -> Vec<&'a Node> {
        let is_free = |first: Option<usize>| {
            first.is_none_or(|first| end.is_some_and(|end| self.bookings[first].start >= end))
        };
        nodes
            .iter()
            .zip(&self.first_bookings)
            .filter(|&(_, &first)| is_free(first))
            .map(|(node, _)| node)
            .collect()
    }

    /// Whether the request fits now on the nodes that are [`Self::free_until`] `end`.
    pub fn has_room_until(&self, end: Option<Moment>, nodes: &[Node], request: &Request) -> bool {
        Scenario::default().fit_chunks(&self.free_until(nodes, end), request).placements().is_some()
    }

    /// Returns the longest window of a request that fits now, or `None` if nothing ends it or the time is unknown.
    pub fn window(&self, nodes: &[Node], request: &Request, site: &Site) -> Option<Window> {
        let fits = |end| self.has_room_until(end, nodes, request);
        let now = site.now.filter(|_| !self.bookings.is_empty() && !fits(None))?;
        let firsts: BTreeSet<_> =
            self.first_bookings.iter().flatten().map(|&first| (self.bookings[first].start, first)).collect();
        let firsts = Vec::from_iter(firsts);
        let last_that_fits = firsts.partition_point(|&(start, _)| fits(Some(start))).checked_sub(1)?;
        let Booking { start, event } = &self.bookings[firsts[last_that_fits].1];

        let minutes = now.minutes_until(*start);
        let safe = minutes.saturating_sub(spare_minutes(site));
        let safe_minutes = if safe > 60 { safe - safe % 5 } else { safe };
        Some(Window { minutes, safe_minutes, cause: format!("{event} at {}", start.describe(site.now)) })
    }
}

/// Returns by how many minutes a time limit must be shorter than a window, for the job to be sure to start in it.
pub fn spare_minutes(site: &Site) -> u64 {
    let parameters = site.setting("SchedulerParameters").unwrap_or_default();
    let seconds = |name| {
        parameters.split(',').find_map(|pair| pair.strip_prefix(name)?.parse::<u32>().ok()).map(u64::from)
    };
    SPARE_MINUTES
        + (seconds("bf_resolution=").unwrap_or(DEFAULT_RESOLUTION) + seconds("bf_interval=").unwrap_or(0))
            / 60
}

/// Returns the pending jobs that Slurm would start before `job`, in any partition that shares a node with its own. Slurm
/// goes by the partition's tier, then by priority, and then by age. We do not know what priority a job
/// would have in a partition that is new to it, and put it last there.
fn find_rivals(job: &Subject, nodes: &[Node], site: &Site) -> Vec<u64> {
    if site.others.pending.is_empty() {
        return Vec::new();
    }
    let own = job.owner.partition;
    let mut neighbours = BTreeSet::new();
    for part in nodes.iter().map(|node| &node.parts[0]) {
        if own.is_empty() || part.label_values("partition").any(|name| name == own) {
            neighbours.extend(part.label_values("partition"));
        }
    }
    let tier_of = |name: &str| {
        site.partitions.get(name).and_then(|partition| partition.number("PriorityTier").ok()?).unwrap_or(1)
    };
    let tiers: Vec<_> = neighbours.into_iter().map(|name| (name, tier_of(name))).collect();
    let number = |key| job.record.number(key).ok().flatten();
    let own_id = number("JobId").unwrap_or(u64::MAX);
    let own_rank = (
        tier_of(own),
        number("Priority").filter(|_| !job.is_new_here).unwrap_or(0),
        std::cmp::Reverse(own_id),
    );

    let mut ranks = Vec::new();
    for (&id, other) in &site.others.pending {
        let shared =
            tiers.iter().filter(|(name, _)| other.partitions.split(',').any(|theirs| theirs == *name));
        let rank = shared.map(|&(_, tier)| (tier, other.priority, std::cmp::Reverse(id))).max();
        let is_active = other.priority > 0 && (reasons::is_competing(&other.reason) || other.plan.is_some());
        ranks.extend(rank.filter(|&rank| id != own_id && is_active && rank > own_rank));
    }
    ranks.sort_unstable();
    ranks.into_iter().rev().map(|(.., id)| id.0).collect()
}
