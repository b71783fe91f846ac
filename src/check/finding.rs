//! A mistake, where it is, what it will cause, and its cure.

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

use crate::text::lines::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    /// It could not be read, so it may be wrong.
    Unchecked,
    Advice,
}

/// What all findings of one id have in common. Sites filter by id, so none is ever renamed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Kind {
    pub id: &'static str,
    pub severity: Severity,
    pub effect: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub kind: Kind,
    /// `FILE:LINE`, a file, or what else is meant.
    pub place: String,
    pub problem: String,
    pub cure: Vec<Step>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum Step {
    /// With no `lines`, they are deleted.
    Replace {
        file: String,
        line: usize,
        last_line: usize,
        lines: Vec<String>,
    },
    Append {
        file: String,
        lines: Vec<String>,
    },
    /// As root.
    Run {
        command: String,
    },
    /// What only a person can do.
    Other {
        text: String,
    },
}

pub const fn error(id: &'static str, effect: &'static str) -> Kind {
    Kind { id, severity: Severity::Error, effect }
}

pub const fn advice(id: &'static str, effect: &'static str) -> Kind {
    Kind { id, severity: Severity::Advice, effect }
}

pub const fn unchecked(id: &'static str) -> Kind {
    Kind { id, severity: Severity::Unchecked, effect: "a mistake there would go unnoticed" }
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Unchecked => "unchecked",
            Self::Advice => "advice",
        }
    }
}

impl Kind {
    pub fn at(self, place: impl Display, problem: impl Display, cure: Step) -> Finding {
        Finding { kind: self, place: place.to_string(), problem: problem.to_string(), cure: vec![cure] }
    }

    /// For a cure that edits the file with the mistake.
    pub fn in_file(self, problem: impl Display, cure: Step) -> Finding {
        let place = match &cure {
            Step::Replace { file, line, .. } => format!("{file}:{line}"),
            Step::Append { file, .. } => file.clone(),
            Step::Run { .. } | Step::Other { .. } => "this host".to_owned(),
        };
        self.at(place, problem, cure)
    }

    /// The same mistake, where it does harm only if `is_harmful`.
    pub fn error_if(self, is_harmful: bool) -> Self {
        Self { severity: if is_harmful { Severity::Error } else { Severity::Advice }, ..self }
    }
}

impl Finding {
    pub fn then(mut self, step: Step) -> Self {
        self.cure.push(step);
        self
    }
}

pub fn replace<T: Display>(place: &Place, lines: impl IntoIterator<Item = T>) -> Step {
    let (file, lines) = (place.file.display().to_string(), lines.into_iter().map(|line| line.to_string()));
    Step::Replace { file, line: place.line, last_line: place.last_line, lines: lines.collect() }
}

pub fn delete(place: &Place) -> Step {
    replace::<&str>(place, [])
}

pub fn append<T: Display>(file: &Path, lines: impl IntoIterator<Item = T>) -> Step {
    Step::Append {
        file: file.display().to_string(),
        lines: lines.into_iter().map(|line| line.to_string()).collect(),
    }
}

pub fn run(command: impl Into<String>) -> Step {
    Step::Run { command: command.into() }
}

pub fn other(text: impl Into<String>) -> Step {
    Step::Other { text: text.into() }
}
