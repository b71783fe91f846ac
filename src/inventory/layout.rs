//! The cheap check that an inventory still describes the node.
//!
//! Discovery notes a few things that a repartition or a driver reload would change. All of them
//! can be read from inside a fence.

use serde::{Deserialize, Serialize};

use crate::os::tree::{ReadError, Tree};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout(Vec<(Witness, Option<String>)>);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Witness {
    Text(String),
    Folder(String),
    Link(String),
    /// The major that `/proc/devices` lists for a driver.
    Major(String),
}

#[derive(Debug, thiserror::Error)]
#[error("the GPU layout has changed: {0}")]
pub struct LayoutChanged(String);

impl Layout {
    /// Reads `witness`, remembers the answer and passes it on.
    pub fn watch(&mut self, tree: &Tree, witness: Witness) -> Result<Option<String>, ReadError> {
        let value = witness.read(tree)?;
        self.0.push((witness, value.clone()));
        Ok(value)
    }

    /// Like [`Tree::names`], remembering the answer.
    pub fn watch_folder(&mut self, tree: &Tree, folder: &str) -> Result<Vec<String>, ReadError> {
        let names = tree.names(folder)?;
        self.0.push((Witness::Folder(folder.to_owned()), Some(names.join(" "))));
        Ok(names)
    }

    pub fn check(&self, tree: &Tree) -> Result<(), LayoutChanged> {
        for (witness, before) in &self.0 {
            // AMD's mode files cannot be read during a reset, which changes no layout.
            let Ok(now) = witness.read(tree) else { continue };
            if now != *before {
                return Err(LayoutChanged(witness.describe(before.as_deref(), now.as_deref())));
            }
        }
        Ok(())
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
