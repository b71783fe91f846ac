//! The site's configuration for daemons and jobs, which a typo in the file must not stop.
//!
//! Root keeps a copy of each text that it has read without a mistake. While the file has a mistake, that copy
//! is used. The defaults never are, since they would offer GPUs that the site has withheld.

use std::fmt;
use std::path::Path;

use super::{Config, ConfigError, DEFAULT_PATH};
use crate::os::{stored, tree};

const LAST_GOOD: &str = "/var/lib/gpufence/last-good-config.json";
const FORMAT: u32 = 1;

/// Why the site's file is not used.
#[derive(Clone, Debug)]
pub struct Mistake {
    pub error: String,
    pub has_last_good: bool,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = if self.has_last_good {
            "the last good configuration stays in use"
        } else {
            "no earlier configuration is known, so no GPU job starts until the file is corrected"
        };
        write!(f, "{}; {effect}", self.error)
    }
}

impl Config {
    /// Reads the site's file, or else the last good configuration. See [`Config::is_unknown`] for neither.
    pub fn of_site() -> Self {
        Self::from_file_or_copy(DEFAULT_PATH.as_ref(), LAST_GOOD.as_ref())
    }

    fn from_file_or_copy(path: &Path, copy: &Path) -> Self {
        let last_good: Option<String> = stored::load(copy, FORMAT).ok().flatten();
        let read = || {
            let text = tree::read_text(path)?.unwrap_or_default();
            Ok::<_, ConfigError>((Self::parse(&text, path)?, text))
        };
        match read() {
            Ok((config, text)) => {
                if last_good.as_ref() != Some(&text) && stored::save(copy, FORMAT, &text).is_err() {
                    // An older copy would bring back settings that the site has changed since. A user can
                    // neither save nor remove it.
                    let _ = std::fs::remove_file(copy);
                }
                config
            }
            Err(error) => {
                let config = last_good.and_then(|text| Self::parse(&text, copy).ok());
                let mistake = Mistake { error: error.to_string(), has_last_good: config.is_some() };
                Self { mistake: Some(mistake), ..config.unwrap_or_default() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::examples::mixed_node;

    #[test]
    fn a_typo_keeps_the_last_good_settings_and_never_brings_the_defaults() {
        let folder = tempfile::tempdir().unwrap();
        let (path, copy) = (folder.path().join("config.toml"), folder.path().join("copy.json"));
        let offered_with = |text: &str| {
            std::fs::write(&path, text).unwrap();
            let mut node = mixed_node();
            Config::from_file_or_copy(&path, &copy).apply_to(&mut node);
            (node.offered().len(), node.warnings.len())
        };
        assert_eq!(offered_with("withold = ['gpu0']"), (0, 1));
        assert_eq!(offered_with("withhold = ['gpu0']"), (5, 0));
        assert_eq!(offered_with("withold = ['gpu0']"), (5, 1));
        assert_eq!(offered_with(""), (6, 0));
        assert_eq!(offered_with("["), (6, 1));
    }
}
