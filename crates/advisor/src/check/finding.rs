//! The result of a check: a mistake, where it is, what it will cause, and how to fix it.

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

use crate::text::lines::Place;

/// How serious a finding is. Reports list findings in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Jobs will fail, wait or run unfenced, or the node will drain.
    Error,
    /// Something could not be read or tested, so it may be wrong.
    Unchecked,
    /// The site works, but loses something. Advice does not make the check fail.
    Advice,
}

/// A kind of finding: the parts that all findings with the same id have in common.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Kind {
    /// The name of the kind, such as `gpu-unhealthy`. Sites filter findings by it, so it is never renamed.
    pub id: &'static str,
    pub severity: Severity,
    /// What happens if the mistake is not fixed.
    pub effect: &'static str,
}

/// One mistake that a check found, or one thing that it could not check.
#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub kind: Kind,
    /// Where the mistake is: `FILE:LINE`, a file, or a description such as `hardware`.
    pub place: String,
    /// What is wrong.
    pub problem: String,
    /// The steps that fix the mistake, in the order in which to take them.
    #[serde(rename = "cure")]
    pub fix: Vec<Step>,
}

/// One step of a fix.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum Step {
    /// Replace the lines from `line` to `last_line` of `file` with `lines`. If `lines` is empty, delete them.
    Replace { file: String, line: usize, last_line: usize, lines: Vec<String> },
    /// Add `lines` at the end of `file`.
    Append { file: String, lines: Vec<String> },
    /// Run a shell command as root.
    Run { command: String },
    /// Follow an instruction that only a person can carry out.
    #[serde(rename = "other")]
    Manual { text: String },
}

/// Defines a kind of finding that is an error.
pub const fn error(id: &'static str, effect: &'static str) -> Kind {
    Kind { id, severity: Severity::Error, effect }
}

/// Defines a kind of finding that is only advice.
pub const fn advice(id: &'static str, effect: &'static str) -> Kind {
    Kind { id, severity: Severity::Advice, effect }
}

/// Defines a kind of finding for something that could not be checked.
pub const fn unchecked(id: &'static str) -> Kind {
    Kind {
        id,
        severity: Severity::Unchecked,
        effect: "this was not checked, so a mistake in it would go unnoticed",
    }
}

impl Severity {
    /// Returns the word that reports print for this severity.
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Unchecked => "unchecked",
            Self::Advice => "advice",
        }
    }
}

impl Kind {
    /// Makes a finding of this kind at `place`, with a fix of one step.
    pub fn at(self, place: impl Display, problem: impl Display, fix: Step) -> Finding {
        Finding { kind: self, place: place.to_string(), problem: problem.to_string(), fix: vec![fix] }
    }

    /// Makes a finding of this kind whose place is the file, or the line, that `fix` edits. If `fix` edits no file, the
    /// place is `this host`.
    pub fn in_file(self, problem: impl Display, fix: Step) -> Finding {
        let place = match &fix {
            Step::Replace { file, line, .. } => format!("{file}:{line}"),
            Step::Append { file, .. } => file.clone(),
            Step::Run { .. } | Step::Manual { .. } => "this host".to_owned(),
        };
        self.at(place, problem, fix)
    }

    /// Returns this kind as an error if `is_harmful`, and as advice otherwise. Some mistakes do harm only at
    /// some sites.
    pub fn error_if(self, is_harmful: bool) -> Self {
        Self { severity: if is_harmful { Severity::Error } else { Severity::Advice }, ..self }
    }
}

impl Finding {
    /// Adds `step` to the end of the finding's fix.
    pub fn then(mut self, step: Step) -> Self {
        self.fix.push(step);
        self
    }
}

/// Makes a step that replaces the line at `place`, including its continuation lines, with `lines`.
pub fn replace<T: Display>(place: &Place, lines: impl IntoIterator<Item = T>) -> Step {
    let (file, lines) = (place.file.display().to_string(), lines.into_iter().map(|line| line.to_string()));
    Step::Replace { file, line: place.line, last_line: place.last_line, lines: lines.collect() }
}

/// Makes a step that deletes the line at `place`, including its continuation lines.
pub fn delete(place: &Place) -> Step {
    replace::<&str>(place, [])
}

/// Makes a step that adds `lines` at the end of `file`.
pub fn append<T: Display>(file: &Path, lines: impl IntoIterator<Item = T>) -> Step {
    Step::Append {
        file: file.display().to_string(),
        lines: lines.into_iter().map(|line| line.to_string()).collect(),
    }
}

/// Makes a step that runs a shell command as root.
pub fn run(command: impl Into<String>) -> Step {
    Step::Run { command: command.into() }
}

/// Makes a step that tells the administrator in words what to do.
pub fn manual(text: impl Into<String>) -> Step {
    Step::Manual { text: text.into() }
}
