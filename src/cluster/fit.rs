//! Whether a request fits, on the cluster as it is or as it could be.

use std::collections::HashMap;

use super::model::{Bar, BarKind, Exclusivity, Node, Part};
use super::request::{Arrangement, Chunk, Condition, Leeway, Request, Scope};
use super::resource::{self, Amounts, Resource};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Load {
    #[default]
    Now,
    /// Once every job that ends by itself has.
    Lasting,
    None,
}

/// The default is the cluster as it is.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub load: Load,
    /// Drains and the like.
    pub lifts_passing_bars: bool,
    pub lifts_taints: bool,
    /// As if each part had the labels of its node's other parts.
    pub shares_labels: bool,
}

/// Why a part gives nothing to a chunk.
#[derive(PartialEq)]
pub enum Obstacle<'a> {
    Unmet(&'a Condition),
    Bar(&'a Bar),
    Taken,
}

pub struct Share<'a> {
    pub node: &'a Node,
    pub part: &'a Part,
    pub chunk: &'a Chunk,
}

pub enum Fit<'a> {
    Yes(Vec<Share<'a>>),
    /// Not as the chunks are cut, but the scheduler has leeway and the sums allow it.
    Maybe,
    /// With how many pieces of that chunk found room.
    No {
        chunk: usize,
        placed: u64,
    },
}

/// What earlier chunks of the job have taken, by node and part.
type Taken = HashMap<(usize, usize), Amounts>;

impl<'a> Fit<'a> {
    pub fn shares(self) -> Option<Vec<Share<'a>>> {
        if let Self::Yes(shares) = self { Some(shares) } else { None }
    }

    pub fn is_no(&self) -> bool {
        matches!(self, Self::No { .. })
    }
}

impl View {
    pub fn with(self, load: Load) -> Self {
        Self { load, ..self }
    }

    pub fn free(self, part: &Part, resource: &Resource) -> u64 {
        let stock = part.stock_of(resource);
        match self.load {
            Load::Now => stock.free(),
            Load::Lasting => stock.total.saturating_sub(stock.lasting),
            Load::None => stock.total,
        }
    }

    pub fn free_in(self, parts: &[&Part], resource: &Resource) -> u64 {
        parts.iter().fold(0, |sum, part| sum.saturating_add(self.free(part, resource)))
    }

    /// With a set of alternatives, the first unmet condition of the first stands for them all.
    pub fn unmet<'a>(
        self,
        node: &Node,
        part: &Part,
        chunk: &'a Chunk,
    ) -> impl Iterator<Item = &'a Condition> {
        let fails = move |condition: &&Condition| {
            !(condition.holds_on(part) || (self.shares_labels && can_borrow(node, part, condition)))
        };
        let none_holds = chunk.alternatives.iter().all(|set| set.iter().any(|condition| fails(&condition)));
        let of_alternatives =
            chunk.alternatives.first().filter(|_| none_holds).and_then(|set| set.iter().find(fails));
        chunk.conditions.iter().filter(fails).chain(of_alternatives)
    }

    pub fn obstacles<'a>(
        self,
        node: &Node,
        part: &'a Part,
        request: &Request,
        chunk: &'a Chunk,
    ) -> impl Iterator<Item = Obstacle<'a>> {
        let bars = part.bars.iter().filter(move |bar| {
            let is_lifted =
                if bar.kind == BarKind::Tainted { self.lifts_taints } else { self.lifts_passing_bars };
            let is_tolerated = |taint| request.tolerations.iter().any(|toleration| toleration.covers(taint));
            !is_lifted && !bar.taint.as_ref().is_some_and(is_tolerated)
        });
        let is_taken = self.load == Load::Now && is_taken(node, part, request);
        bars.map(Obstacle::Bar)
            .chain(is_taken.then_some(Obstacle::Taken))
            .chain(self.unmet(node, part, chunk).map(Obstacle::Unmet))
    }

    pub fn open_parts<'a>(self, node: &'a Node, request: &Request, chunk: &Chunk) -> Vec<&'a Part> {
        node.parts.iter().filter(|part| self.obstacles(node, part, request, chunk).next().is_none()).collect()
    }

    pub fn fit<'a>(self, nodes: &[&'a Node], request: &'a Request) -> Fit<'a> {
        match (self.fit_as_cut(nodes, request), &request.leeway) {
            (Fit::No { .. }, Some(leeway)) if self.sums_allow(nodes, request, leeway) => Fit::Maybe,
            (fit, _) => fit,
        }
    }

    /// Takes the first nodes that have room, chunk by chunk, as the schedulers do.
    pub fn fit_as_cut<'a>(self, nodes: &[&'a Node], request: &'a Request) -> Fit<'a> {
        match request.arrangement {
            Arrangement::OneNode => {
                let tries = nodes.chunks(1).map(|node| self.place(node, request));
                let furthest = |fit: &Fit| {
                    if let Fit::No { chunk, placed } = *fit { (chunk, placed) } else { (usize::MAX, 0) }
                };
                tries.rev().max_by_key(furthest).unwrap_or(Fit::No { chunk: 0, placed: 0 })
            }
            _ => self.place(nodes, request),
        }
    }

    fn place<'a>(self, nodes: &[&'a Node], request: &'a Request) -> Fit<'a> {
        let (mut taken, mut shares) = (Taken::new(), Vec::new());
        let mut is_used = vec![false; nodes.len()];
        for (index, chunk) in request.chunks.iter().enumerate() {
            let mut left = chunk.count;
            for (at, node) in nodes.iter().enumerate() {
                let wanted = if request.arrangement == Arrangement::NodeEach {
                    left.min((!is_used[at]).into())
                } else {
                    left
                };
                if wanted > 0 {
                    let (count, parts) = self.draw(node, at, request, chunk, wanted, &mut taken);
                    shares.extend(parts.into_iter().map(|part| Share { node, part, chunk }));
                    (left, is_used[at]) = (left - count, is_used[at] || count > 0);
                }
            }
            if left > 0 {
                return Fit::No { chunk: index, placed: chunk.count - left };
            }
        }
        Fit::Yes(shares)
    }

    /// Takes up to `wanted` pieces of a chunk from one node. Tells how many, and from which parts.
    fn draw<'a>(
        self,
        node: &'a Node,
        at: usize,
        request: &Request,
        chunk: &Chunk,
        wanted: u64,
        taken: &mut Taken,
    ) -> (u64, Vec<&'a Part>) {
        let open = self.open_parts(node, request, chunk);
        let key = |part: &Part| (at, std::ptr::from_ref(part) as usize);
        let left = |taken: &Taken, part: &Part, resource: &Resource| {
            let gone = taken.get(&key(part)).and_then(|amounts| amounts.get(resource));
            self.free(part, resource).saturating_sub(gone.copied().unwrap_or(0))
        };
        let needs = needs(chunk, &open);
        let pieces = |(resource, need): (&Resource, &u64)| {
            open.iter().fold(0u64, |sum, part| sum.saturating_add(left(taken, part, resource))) / need
        };
        let count = needs.iter().map(pieces).fold(if open.is_empty() { 0 } else { wanted }, u64::min);
        if count == 0 {
            return (0, Vec::new());
        }
        for (resource, need) in needs {
            let mut need = need * count;
            for part in &open {
                let amount = need.min(left(taken, part, &resource));
                if amount > 0 {
                    resource::add(taken.entry(key(part)).or_default(), resource.clone(), amount);
                    need -= amount;
                }
            }
        }
        let drawn_on: Vec<_> = open.iter().copied().filter(|part| taken.contains_key(&key(part))).collect();
        (count, if drawn_on.is_empty() { open[..1].to_vec() } else { drawn_on })
    }

    fn sums_allow(self, nodes: &[&Node], request: &Request, leeway: &Leeway) -> bool {
        let least = Chunk { amounts: leeway.least_per_node.clone(), ..request.chunks[0].clone() };
        let has_least = |open: &Vec<&Part>| {
            !open.is_empty()
                && needs(&least, open).iter().all(|(resource, &need)| self.free_in(open, resource) >= need)
        };
        let eligible: Vec<_> =
            nodes.iter().map(|node| self.open_parts(node, request, &least)).filter(has_least).collect();
        let has_total = |(resource, &total): (&Resource, &u64)| {
            let mut free: Vec<_> = eligible.iter().map(|open| self.free_in(open, resource)).collect();
            free.sort_unstable();
            free.into_iter()
                .rev()
                .take(leeway.max_nodes.try_into().unwrap_or(usize::MAX))
                .fold(0, u64::saturating_add)
                >= total
        };
        eligible.len() as u64 >= least.count && leeway.total.iter().all(has_total)
    }
}

/// What one piece of a chunk needs from these parts. No amount is zero.
pub fn needs(chunk: &Chunk, parts: &[&Part]) -> Amounts {
    let mut needs = chunk.amounts.clone();
    for resource in &chunk.whole {
        let need = needs.entry(resource.clone()).or_default();
        *need = View::default().with(Load::None).free_in(parts, resource).max(*need);
    }
    needs.retain(|_, need| *need > 0);
    needs
}

/// Whether the part lacks a label only because nobody copied it from another part of its node.
fn can_borrow(node: &Node, part: &Part, condition: &Condition) -> bool {
    let is_forgotten = match condition.scope {
        Scope::Node => part.values(&condition.key).next().is_none(),
        Scope::GpuType => part.gpus.is_empty(),
        Scope::Part => false,
    };
    is_forgotten && condition.value().is_some() && node.parts.iter().any(|other| condition.holds_on(other))
}

fn is_taken(node: &Node, part: &Part, request: &Request) -> bool {
    let asked = request.exclusivity.filter(|_| !part.sharing.is_forced);
    part.is_taken
        || match asked.unwrap_or(part.sharing.exclusivity) {
            Exclusivity::Shared => false,
            Exclusivity::Part => part.has_jobs,
            Exclusivity::Node => node.parts.iter().any(|part| part.has_jobs),
        }
}
