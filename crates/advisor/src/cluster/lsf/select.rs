//! Works out which hosts an LSF job may use, from its queue, its `-m` and the `select[]` of its requirement.

use std::collections::BTreeSet;

use super::doubts::Doubts;
use super::hosts::Host;
use super::jobs::Record;
use super::site::Facts;
use super::units::Supply;
use crate::cluster::model::Node;
use crate::cluster::request::{Condition, Test};

/// The most terms of `select[]` that we evaluate, so that a long requirement takes a bounded time.
const MAX_TERMS: usize = 64;
/// How deeply we follow parentheses.
const MAX_DEPTH: usize = 16;
/// What an answer depends on if the input lacks the facts about some host.
const NO_FACTS: &str = "the hosts' types (add the output of `lshosts -w`)";

/// Turns a job's restrictions into labels on the nodes and conditions on those labels.
pub struct Selection<'a> {
    pub job: &'a Record,
    pub supply: &'a Supply<'a>,
    /// A node for each of the supply's hosts, in the same order.
    pub nodes: &'a mut [Node],
    pub doubts: &'a mut Doubts,
    /// The conditions so far. One that every host meets is left out.
    pub conditions: Vec<Condition>,
}

impl Selection<'_> {
    /// Returns the conditions that a host must meet. `selects` are the contents of the requirement's `select[]`
    /// sections. Whatever we cannot evaluate rules no host out, and is noted as a doubt.
    pub fn into_conditions(mut self, selects: &[&str]) -> Vec<Condition> {
        self.add_queue();
        self.add_asked_hosts();
        let mut terms = Vec::new();
        selects.iter().for_each(|select| split_terms(select, MAX_DEPTH, &mut terms));
        if self.job.status.is_none() {
            self.add_default_type(&mut terms);
        }
        for (number, term) in terms.into_iter().enumerate() {
            if number >= MAX_TERMS || self.add_term(term).is_none() {
                self.doubts.may_restrict(format!("`{term:.60}` in its select[]"));
            }
        }
        let all_facts = self.supply.hosts.iter().filter_map(|host| self.supply.site.hosts.get(&host.name));
        if all_facts.flat_map(|facts| &facts.resources).any(|name| name.starts_with('!')) {
            self.doubts.may_restrict("hosts with exclusive resources");
        }
        self.conditions
    }

    /// Adds to the `terms` of a job that has not been submitted the `type == local` that LSF would add. LSF leaves it
    /// out for some kinds of term, so beside any term but one on the type it is a doubt if the hosts' types differ.
    fn add_default_type(&mut self, terms: &mut Vec<&str>) {
        let types: BTreeSet<_> = self.supply.site.hosts.values().map(|facts| &facts.host_type).collect();
        if terms.iter().any(|term| split_comparison(term).is_some_and(|(key, ..)| key == "type")) {
            return;
        }
        if terms.is_empty() || types.len() <= 1 {
            terms.push("type == local");
        } else {
            self.doubts.may_restrict(
                "the type of host that LSF chooses (add type==any or another type to its select[])",
            );
        }
    }

    /// Keeps the job on the hosts of its queue.
    fn add_queue(&mut self) {
        let Supply { hosts, site, .. } = self.supply;
        let name = self.job.queue.as_deref().unwrap_or_default();
        let Some(queue) = site.queues.get(name) else {
            let advice =
                if site.queues.is_empty() { "add the output of `bqueues -l`" } else { "name it with -q" };
            return self.doubts.may_restrict(format!("its queue ({advice})"));
        };
        match queue.hosts().and_then(|list| site.expand(&list, hosts)) {
            Some(allowed) => self.require(("queue", name), |host| allowed.contains(&host.name)),
            None => self.doubts.may_restrict("its queue's HOSTS"),
        }
    }

    /// Keeps the job on the hosts of its `-m`, if it has that option.
    fn add_asked_hosts(&mut self) {
        let list: Vec<_> = self.job.asked_hosts.iter().map(String::as_str).collect();
        match self.supply.site.expand(&list, self.supply.hosts) {
            _ if list.is_empty() => {}
            Some(allowed) => self.add_name_test(Test::In(allowed)),
            None => self.doubts.may_restrict("the hosts of its -m"),
        }
    }

    /// Adds one term of `select[]`. Returns `None` unless it compares `type`, `model` or `hname` with a name, or tests
    /// a Boolean resource that some host has.
    fn add_term(&mut self, term: &str) -> Option<()> {
        let Some((key, is_equal, value)) = split_comparison(term) else { return self.add_boolean(term) };
        match (key, value) {
            ("type" | "model", "any") if is_equal => {}
            ("type", _) if is_equal => self.add_kind(key, value, |facts| &facts.host_type)?,
            ("model", _) if is_equal => self.add_kind(key, value, |facts| &facts.model)?,
            // LSF may know a host under other names too, so only the name that it prints is understood.
            ("hname", _) if self.supply.hosts.iter().any(|host| host.name == value) => {
                let names = BTreeSet::from([value.to_owned()]);
                self.add_name_test(if is_equal { Test::In(names) } else { Test::NotIn(names) });
            }
            _ => return None,
        }
        Some(())
    }

    /// Requires a type or a model, which `fact` picks from a host's facts. The `value` `local` stands for that of the
    /// submitting host. Returns `None` if that host is unknown and the hosts differ.
    fn add_kind(&mut self, key: &str, value: &str, fact: fn(&Facts) -> &String) -> Option<()> {
        let Supply { hosts, site, .. } = self.supply;
        let of_host = |name: &String| site.hosts.get(name).map(|facts| fact(facts).as_str());
        let Some(mut kinds) = hosts.iter().map(|host| of_host(&host.name)).collect::<Option<BTreeSet<_>>>()
        else {
            self.doubts.may_restrict(NO_FACTS);
            return Some(());
        };
        // LSF does not know the kind of a host that has never been up.
        let is_unknown = |kind: &str| kind.starts_with("UNKNOWN");
        kinds.retain(|kind| !is_unknown(kind));
        let wanted = match (value, self.job.from_host.as_ref().and_then(of_host)) {
            ("local", Some(local)) => local,
            ("local", None) => *kinds.first().filter(|_| kinds.len() == 1)?,
            _ => value,
        };
        self.require((key, wanted), |host| {
            of_host(&host.name).is_some_and(|kind| kind == wanted || is_unknown(kind))
        });
        Some(())
    }

    /// Adds a term such as `fast` or `!fast`. Returns `None` unless the name is that of a Boolean resource which some
    /// host has, and we have the facts about every host.
    fn add_boolean(&mut self, term: &str) -> Option<()> {
        let Supply { hosts, site, .. } = self.supply;
        let name = term.strip_prefix('!').unwrap_or(term).trim();
        let has = |host: &Host| Some(site.hosts.get(&host.name)?.resources.iter().any(|own| own == name));
        let answers: Vec<_> = hosts.iter().map(has).collect::<Option<_>>()?;
        answers.contains(&true).then(|| {
            let is_wanted = !term.starts_with('!');
            self.require((name, if is_wanted { "yes" } else { "no" }), |host| has(host) == Some(is_wanted));
        })
    }

    /// Gives the label `key=value` to the hosts that pass `test`, and requires it. It does nothing if all pass.
    fn require(&mut self, (key, value): (&str, &str), test: impl Fn(&Host) -> bool) {
        if self.supply.hosts.iter().all(&test) {
            return;
        }
        for (_, node) in self.supply.hosts.iter().zip(self.nodes.iter_mut()).filter(|(host, _)| test(host)) {
            node.parts[0].add_label(key, value);
        }
        self.conditions.push(Condition::one_of(key, [value]));
    }

    /// Labels each node with its name, unless it has that label already, and requires the name to pass `test`.
    fn add_name_test(&mut self, test: Test) {
        for Node { name, parts } in self.nodes.iter_mut() {
            if parts[0].label_values("hname").next().is_none() {
                parts[0].add_label("hname", name);
            }
        }
        self.conditions.push(Condition::new("hname", test));
    }
}

/// Adds to `terms` the parts of `expression` that `&&` joins, without the parentheses around them. An expression with
/// any other way to join terms, or one that is nested more than `depth` deep, is added whole.
fn split_terms<'a>(expression: &'a str, depth: usize, terms: &mut Vec<&'a str>) {
    let expression = expression.trim();
    let (mut level, mut start, mut parts) = (0, 0, Vec::new());
    let (mut is_enclosed, mut has_choice) = (expression.starts_with('('), false);
    for (at, byte) in expression.bytes().enumerate() {
        level += i64::from(byte == b'(') - i64::from(byte == b')');
        is_enclosed &= level > 0 || (byte == b')' && at + 1 == expression.len());
        has_choice |= level == 0 && b"|,".contains(&byte);
        if level == 0 && at >= start && expression.as_bytes()[at..].starts_with(b"&&") {
            parts.push(&expression[start..at]);
            start = at + 2;
        }
    }
    parts.push(&expression[start..]);
    match parts[..] {
        [""] => {}
        _ if depth == 0 || level != 0 || has_choice => terms.push(expression),
        [_] if is_enclosed => split_terms(&expression[1..expression.len() - 1], depth - 1, terms),
        [_] => terms.push(expression),
        _ => parts.into_iter().for_each(|part| split_terms(part, depth - 1, terms)),
    }
}

/// Splits a term such as `type == any` or `hname != 'n1'` into its key, whether it tests for equality, and its value
/// without quotes. Returns `None` for any other operator, or if the value is not a plain name.
fn split_comparison(term: &str) -> Option<(&str, bool, &str)> {
    let operator = ["!=", "==", "="].into_iter().find(|operator| term.contains(operator))?;
    let (key, value) = term.split_once(operator)?;
    let value = value.trim().trim_matches(['"', '\'']);
    let is_name = value.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    is_name.then_some((key.trim(), operator != "!=", value))
}
