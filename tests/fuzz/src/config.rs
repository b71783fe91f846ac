//! The target for gpufence's own configuration.

use engine::config_file::{self, ConfigError};
use gpufence::config::Config;
use model::examples::mixed_node;

use crate::Outcome;

/// Reads a config.toml. An error must point to a line of the file, and a GPU that the file withholds must not be
/// offered.
pub fn config_toml(input: &[u8]) -> Outcome {
    let text = std::str::from_utf8(input)?;
    let parsed = config_file::parse::<Config>(text, "config.toml".as_ref());
    if let Err(ConfigError::Malformed { line, .. }) = &parsed {
        assert!((1..=text.split('\n').count()).contains(line), "the file has no line {line}");
    }
    let config = parsed?.node;
    let mut inventory = mixed_node();
    config.apply_to(&mut inventory);
    for offered in inventory.offered() {
        let is_withheld = config.withhold.iter().any(|selector| selector.matches(offered.gpu));
        assert!(!is_withheld, "{} is both withheld and offered", offered.unit.name);
    }
    Ok(())
}
