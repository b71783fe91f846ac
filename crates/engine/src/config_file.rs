//! Reads the site's configuration file, and keeps a typo in it from stopping daemons and jobs.
//!
//! Root keeps a copy of each text that it has read without a mistake. While the file has a mistake, that copy is
//! used. The type `T` of the settings comes from the adapters, each of which has a section in the file.

use std::path::{Path, PathBuf};

use kernel::files::{self, ReadError};
use kernel::stored::Format;
use model::config::{Fallback, Mistake};
use serde::de::DeserializeOwned;

use crate::Engine;

const LAST_GOOD_FORMAT: Format<String> = Format::lasting(1);

/// Why a configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{}, line {line}: {problem}", path.display())]
    Malformed { path: PathBuf, line: usize, problem: String },
}

/// Reads the settings in the file at `path`. A missing file gives the defaults.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T, ConfigError> {
    parse(&files::read_text(path)?.unwrap_or_default(), path)
}

/// Parses the text of a configuration file. `path` is only for the error.
pub fn parse<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, ConfigError> {
    toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        ConfigError::Malformed { path: path.to_owned(), line, problem: error.message().to_owned() }
    })
}

impl Engine {
    /// Reads the settings in the file at `path`, and saves its text as the last good copy. A missing file counts as
    /// empty. If the copy cannot be saved, the older one is removed if possible, and no error is reported.
    ///
    /// If the file has a mistake or cannot be read, this returns that mistake too, and the settings are those of the
    /// copy. Without a usable copy they are the defaults, as mere placeholders, which the mistake says.
    pub fn load_config_or_last_good<T: DeserializeOwned + Default>(
        &self,
        path: &Path,
    ) -> (T, Option<Mistake>) {
        let copy = self.folders.lasting.join("last-good-config.json");
        let last_good = LAST_GOOD_FORMAT.load(&copy).ok().flatten();
        let read = || -> Result<_, ConfigError> {
            let text = files::read_text(path)?.unwrap_or_default();
            Ok((parse(&text, path)?, text))
        };
        match read() {
            Ok((settings, text)) => {
                if last_good.as_ref() != Some(&text) && LAST_GOOD_FORMAT.save(&copy, &text).is_err() {
                    // An older copy would bring back settings that the site has changed since. A user can
                    // neither save nor remove it.
                    let _ = std::fs::remove_file(copy);
                }
                (settings, None)
            }
            Err(error) => {
                let settings: Option<T> = last_good.and_then(|text| parse(&text, &copy).ok());
                let fallback = if settings.is_some() { Fallback::LastGoodCopy } else { Fallback::Nothing };
                (settings.unwrap_or_default(), Some(Mistake { description: error.to_string(), fallback }))
            }
        }
    }
}
