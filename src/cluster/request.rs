//! A waiting job: what it asks for, and how its scheduler words the changes that would start it.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::model::{Bar, Exclusivity, Part, Taint};
use super::resource::{Amounts, Resource};
use crate::text::words::some_of;

pub struct Job {
    pub name: String,
    /// What it does instead, such as `is running`, if it does not wait.
    pub not_waiting: Option<String>,
    pub request: Request,
    pub objection: Option<Objection>,
    pub dialect: Box<dyn Dialect>,
}

/// The scheduler's own reason.
pub enum Objection {
    /// That it lacks room.
    Room(String),
    Policy(String),
}

#[derive(Clone, Default)]
pub struct Request {
    pub chunks: Vec<Chunk>,
    pub arrangement: Arrangement,
    pub exclusivity: Option<Exclusivity>,
    pub tolerations: Vec<Toleration>,
    /// Where the scheduler may also divide the job otherwise than `chunks` do.
    pub leeway: Option<Leeway>,
    /// What it uses that we do not model, and that can only keep it from a node.
    pub unmodelled: Vec<String>,
    /// Why it may start where we see no room.
    pub may_overbook: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Arrangement {
    #[default]
    Free,
    OneNode,
    NodeEach,
}

/// `count` like pieces, each within one node.
#[derive(Clone, Default)]
pub struct Chunk {
    pub count: u64,
    pub amounts: Amounts,
    /// It needs all that the node has of these.
    pub whole: Vec<Resource>,
    pub conditions: Vec<Condition>,
    /// If there are any, one of these sets must hold too.
    pub alternatives: Vec<Vec<Condition>>,
}

#[derive(Clone)]
pub struct Leeway {
    pub least_per_node: Amounts,
    pub total: Amounts,
    pub max_nodes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub key: String,
    pub test: Test,
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

/// What a label describes, and so which parts of a node should have it in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Node,
    /// Parts without GPUs need the values of all those with.
    GpuType,
    Part,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

/// A change after which a job would fit.
pub enum Fix<'a> {
    /// On the named part.
    Lift(&'a str, &'a Bar),
    Tolerate(Vec<&'a Taint>),
    Label {
        key: &'a str,
        value: &'a str,
        parts: Vec<&'a Part>,
    },
    /// The job's one chunk, as it should be.
    Ask(&'a Chunk),
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Cure {
    pub what: String,
    pub paste: String,
}

pub trait Dialect {
    fn cure(&self, fix: &Fix) -> Option<Cure>;
}

impl Condition {
    pub fn new(key: &str, test: Test) -> Self {
        Self { key: key.to_owned(), test, scope: Scope::Node }
    }

    pub fn one_of<'a>(key: &str, values: impl IntoIterator<Item = &'a str>) -> Self {
        Self::new(key, Test::In(values.into_iter().map(str::to_owned).collect()))
    }

    /// The value that it asks for, if there is just one.
    pub fn value(&self) -> Option<&str> {
        match &self.test {
            Test::In(values) if values.len() == 1 => values.first().map(String::as_str),
            _ => None,
        }
    }

    pub fn holds_on(&self, part: &Part) -> bool {
        let mut values = part.values(&self.key);
        match &self.test {
            Test::In(wanted) => values.any(|value| wanted.contains(value)),
            Test::NotIn(unwanted) => !values.any(|value| unwanted.contains(value)),
            Test::Exists => values.next().is_some(),
            Test::Absent => values.next().is_none(),
            Test::Above(limit) => values.any(|value| value.parse().is_ok_and(|number: i64| number > *limit)),
            Test::Below(limit) => values.any(|value| value.parse().is_ok_and(|number: i64| number < *limit)),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, list) = (&self.key, |values: &BTreeSet<String>| some_of(&Vec::from_iter(values)));
        match (&self.test, self.value()) {
            (_, Some(value)) => write!(f, "{key}={value}"),
            (Test::In(values), _) => write!(f, "a {key} among {}", list(values)),
            (Test::NotIn(values), _) => write!(f, "a {key} other than {}", list(values)),
            (Test::Exists, _) => write!(f, "a {key}"),
            (Test::Absent, _) => write!(f, "an unset {key}"),
            (Test::Above(limit), _) => write!(f, "a {key} above {limit}"),
            (Test::Below(limit), _) => write!(f, "a {key} below {limit}"),
        }
    }
}

impl Toleration {
    pub fn covers(&self, taint: &Taint) -> bool {
        let has_value = match self.operator.as_str() {
            "" | "Equal" => self.value == taint.value,
            operator => operator == "Exists",
        };
        has_value
            && [&taint.key, ""].contains(&self.key.as_str())
            && [&taint.effect, ""].contains(&self.effect.as_str())
    }
}

impl Chunk {
    pub fn wants_gpus(&self) -> bool {
        self.amounts.iter().any(|(resource, &amount)| resource.is_gpu() && amount > 0)
    }
}

impl Cure {
    pub fn new(what: impl Into<String>, paste: String) -> Option<Self> {
        Some(Self { what: what.into(), paste })
    }
}
