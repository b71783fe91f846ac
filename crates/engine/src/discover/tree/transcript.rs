//! A record of everything that was read from a tree, so that the reads can be replayed on another machine.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

/// The result of each read of a file, a folder or a link. A path that is not listed did not exist.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transcript {
    pub files: Answers<String>,
    pub folders: Answers<Vec<String>>,
    pub links: Answers<String>,
}

/// The results of one kind of read, by path relative to `/`.
pub type Answers<T> = BTreeMap<String, Answer<T>>;

/// The recorded result of one read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Answer<T> {
    Content(T),
    Failure { error: String, errno: Option<i32> },
}

impl<T: Clone> Answer<T> {
    /// Converts the result of a read into its record. Returns `None` for a missing path, which is not
    /// recorded.
    pub fn of(outcome: &io::Result<T>) -> Option<Self> {
        match outcome {
            Ok(content) => Some(Self::Content(content.clone())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => Some(Self::Failure { error: error.to_string(), errno: error.raw_os_error() }),
        }
    }

    /// Converts a record back into the result of the read. No record means that the path was not found.
    pub fn replay(answer: Option<&Self>) -> io::Result<T> {
        match answer {
            Some(Self::Content(content)) => Ok(content.clone()),
            Some(Self::Failure { errno: Some(number), .. }) => Err(io::Error::from_raw_os_error(*number)),
            Some(Self::Failure { error, .. }) => Err(io::Error::other(error.clone())),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }
}
