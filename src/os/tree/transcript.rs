//! Everything that was read from a tree, with the outcome, so that it can be read again elsewhere.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

/// By path relative to `/`. What is not here did not exist.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transcript {
    pub files: Answers<String>,
    pub folders: Answers<Vec<String>>,
    pub links: Answers<String>,
}

pub type Answers<T> = BTreeMap<String, Answer<T>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Answer<T> {
    Content(T),
    Failure { error: String, errno: Option<i32> },
}

impl<T: Clone> Answer<T> {
    /// `None` for what does not exist.
    pub fn of(outcome: &io::Result<T>) -> Option<Self> {
        match outcome {
            Ok(content) => Some(Self::Content(content.clone())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => Some(Self::Failure { error: error.to_string(), errno: error.raw_os_error() }),
        }
    }

    pub fn replay(answer: Option<&Self>) -> io::Result<T> {
        match answer {
            Some(Self::Content(content)) => Ok(content.clone()),
            Some(Self::Failure { errno: Some(number), .. }) => Err(io::Error::from_raw_os_error(*number)),
            Some(Self::Failure { error, .. }) => Err(io::Error::other(error.clone())),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }
}
