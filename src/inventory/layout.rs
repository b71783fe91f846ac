//! The cheap check that an inventory still describes the node.
//!
//! Discovery notes a few things that a repartition or a driver reload would change. All of them
//! can be read from inside a fence.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::os::tree::{ReadError, Tree};
use crate::os::watchdog;

/// What AMD's mode files say when the firmware gives no mode: always in a virtual function, and elsewhere
/// for a moment.
pub const UNKNOWN_MODE: &str = "UNKNOWN";
/// How long the checks of a launch may wait for a driver.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout(Vec<(Witness, Option<String>)>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Witness {
    Text(String),
    Folder(String),
    Link(String),
    /// The major that `/proc/devices` lists for a driver.
    Major(String),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("the GPU layout has changed: {0}")]
pub struct LayoutChanged(String);

/// A witness that no longer says what it said.
pub struct Change {
    pub witness: Witness,
    before: Option<String>,
    pub now: Option<String>,
}

impl From<Change> for LayoutChanged {
    fn from(change: Change) -> Self {
        Self(change.witness.describe(change.before.as_deref(), change.now.as_deref()))
    }
}

impl Layout {
    /// Reads `witness`, remembers the answer and passes it on.
    pub fn watch(&mut self, tree: &Tree, witness: Witness) -> Result<Option<String>, ReadError> {
        let value = witness.read(tree)?;
        self.remember(witness, value.clone());
        Ok(value)
    }

    /// Notes what `witness` says, or is known to say when it can be read.
    pub fn remember(&mut self, witness: Witness, value: Option<String>) {
        self.0.push((witness, value));
    }

    /// Adds the witnesses of an earlier discovery that this one did not get to, as for a GPU that did not answer.
    pub fn complete_from(&mut self, earlier: &Self) {
        let is_missing = |(witness, _): &&(Witness, _)| self.0.iter().all(|(known, _)| known != witness);
        let missing: Vec<_> = earlier.0.iter().filter(is_missing).cloned().collect();
        self.0.extend(missing);
    }

    /// Like [`Tree::names`], remembering the answer.
    pub fn watch_folder(&mut self, tree: &Tree, folder: &str) -> Result<Vec<String>, ReadError> {
        let names = tree.names(folder)?;
        self.0.push((Witness::Folder(folder.to_owned()), Some(names.join(" "))));
        Ok(names)
    }

    /// Checks the layout against this machine. What a driver does not answer in time counts as unchanged.
    pub fn check_live(&self) -> Result<(), LayoutChanged> {
        let check = || self.check(&Tree::live());
        // Only these witnesses are served by a GPU's driver, which can block the read.
        let can_block = self.0.iter().any(|(witness, _)| matches!(witness, Witness::Text(_)));
        if can_block { watchdog::run(CHECK_TIMEOUT, check).unwrap_or(Ok(())) } else { check() }
    }

    /// Checks the layout against `tree`. For this machine's, call it under the [`watchdog`].
    pub fn check(&self, tree: &Tree) -> Result<(), LayoutChanged> {
        self.changes(tree, |_| true).into_iter().next().map_or(Ok(()), |change| Err(change.into()))
    }

    /// Reads the witnesses that `is_wanted` picks, and returns those that have changed.
    pub fn changes(&self, tree: &Tree, is_wanted: impl Fn(&Witness) -> bool) -> Vec<Change> {
        let wanted = self.0.iter().filter(|(witness, _)| is_wanted(witness));
        let changes = wanted.filter_map(|(witness, before)| {
            // AMD's mode files cannot be read during a reset, which changes no layout.
            let now = witness.read(tree).ok()?;
            let is_unknown = [before, &now].iter().any(|value| value.as_deref() == Some(UNKNOWN_MODE));
            (now != *before && !is_unknown).then(|| Change {
                witness: witness.clone(),
                before: before.clone(),
                now,
            })
        });
        changes.collect()
    }
}

impl Witness {
    fn read(&self, tree: &Tree) -> Result<Option<String>, ReadError> {
        Ok(match self {
            Self::Text(path) => tree.text(path)?,
            Self::Folder(path) => Some(tree.names(path)?.join(" ")),
            Self::Link(path) => tree.link(path).map(|target| target.display().to_string()),
            Self::Major(driver) => tree.text("proc/devices")?.and_then(|devices| {
                let mut entries = devices.lines().filter_map(|line| line.trim().split_once(' '));
                entries.find(|(_, name)| name == driver).map(|(major, _)| major.to_owned())
            }),
        })
    }

    fn describe(&self, before: Option<&str>, now: Option<&str>) -> String {
        let (before, now) = (before.unwrap_or("absent"), now.unwrap_or("absent"));
        match self {
            Self::Folder(path) => format!("/{path} has other entries than before"),
            Self::Text(path) | Self::Link(path) => format!("/{path} was {before} and is {now}"),
            Self::Major(driver) => format!("the major of {driver} was {before} and is {now}"),
        }
    }
}
