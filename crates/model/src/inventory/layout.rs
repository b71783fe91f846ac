//! What discovery notes so that a launch can tell cheaply whether an inventory still describes the node.
//!
//! An indicator is something that a repartition or a driver reload would change. Each can be read from inside
//! a fence.

use serde::{Deserialize, Serialize};

/// What AMD's mode files say when the firmware gives no mode. A virtual function always says so, and any other
/// GPU may for a moment.
pub const UNKNOWN_MODE: &str = "UNKNOWN";

/// The indicators that a discovery read, each with its value then. `None` stands for one that was absent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout(Vec<(Indicator, Option<String>)>);

/// Something to read that changes when the node's units do. Paths are relative to `/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Indicator {
    /// The content of a file. A GPU's driver serves it, and can block the read.
    Text(String),
    /// The names in a folder.
    Folder(String),
    /// The target of a symbolic link.
    Link(String),
    /// The major that `/proc/devices` lists for the driver of this name.
    Major(String),
}

/// An indicator that no longer has the value that discovery read.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("the GPU layout has changed: {}", self.describe())]
pub struct LayoutChange {
    pub indicator: Indicator,
    before: Option<String>,
    pub now: Option<String>,
}

impl LayoutChange {
    /// Says which indicator has changed and how, for an administrator.
    fn describe(&self) -> String {
        let [before, now] = [&self.before, &self.now].map(|value| value.as_deref().unwrap_or("absent"));
        match &self.indicator {
            Indicator::Folder(path) => format!("entries have been added to or removed from /{path}"),
            Indicator::Text(path) | Indicator::Link(path) => format!("/{path} was {before} and is {now}"),
            Indicator::Major(driver) => format!("the major of {driver} was {before} and is {now}"),
        }
    }
}

impl Layout {
    /// Adds an indicator with the value that later checks expect. An earlier value of the same indicator is not
    /// replaced.
    pub fn remember(&mut self, indicator: Indicator, value: Option<String>) {
        self.0.push((indicator, value));
    }

    /// Adds the indicators of an earlier discovery that this one did not read, as for a GPU that did not answer.
    pub fn complete_from(&mut self, earlier: &Self) {
        let is_known = |indicator| self.indicators().any(|known| known == indicator);
        let missing: Vec<_> =
            earlier.0.iter().filter(|(indicator, _)| !is_known(indicator)).cloned().collect();
        self.0.extend(missing);
    }

    /// Returns the indicators without their values.
    pub fn indicators(&self) -> impl Iterator<Item = &Indicator> {
        self.0.iter().map(|(indicator, _)| indicator)
    }

    /// Reads each indicator that `is_wanted` picks, and returns those whose value has changed.
    ///
    /// One that cannot be read, or whose old or new value is [`UNKNOWN_MODE`], counts as unchanged. That happens during
    /// a reset, which changes no layout.
    pub fn changes<E>(
        &self,
        is_wanted: impl Fn(&Indicator) -> bool,
        read: impl Fn(&Indicator) -> Result<Option<String>, E>,
    ) -> Vec<LayoutChange> {
        let mut changes = Vec::new();
        for (indicator, before) in self.0.iter().filter(|(indicator, _)| is_wanted(indicator)) {
            let Ok(now) = read(indicator) else { continue };
            let is_unknown = [before, &now].iter().any(|value| value.as_deref() == Some(UNKNOWN_MODE));
            if now != *before && !is_unknown {
                changes.push(LayoutChange { indicator: indicator.clone(), before: before.clone(), now });
            }
        }
        changes
    }
}
