//! The targets for Slurm's lists and configuration files.

use std::hint::black_box;

use advisor::setup::slurm::existing::ExistingConfig;
use advisor::setup::slurm::lines::required_gres;
use gpufence::slurm::gres::{self, Gres};
use gpufence::slurm::hostlist::{self, HostList};
use model::examples::mixed_node;

use crate::Outcome;
use crate::files::Folder;

/// The longest host list that is expanded. Longer ones would take most of the fuzzer's time.
const MAX_EXPANDED_NAMES: u64 = 256;

/// Parses a host list. It must contain each name that it expands to, and folding those names must keep them.
pub fn host_list(input: &[u8]) -> Outcome {
    let list: HostList = std::str::from_utf8(input)?.parse()?;
    if list.count() > MAX_EXPANDED_NAMES {
        return Ok(());
    }
    let names = list.names();
    assert_eq!(names.len() as u64, list.count());
    for name in &names {
        assert!(list.contains(name), "the list expands to {name:?}, and does not contain it");
    }
    // Some names cannot be folded into a valid list, such as those that end in more than ten digits.
    if let Ok(folded) = hostlist::fold(&names).parse::<HostList>() {
        assert_eq!(folded.names(), names);
    }
    Ok(())
}

/// Parses a value of `Gres=`. Each entry with an ordinary name and type must read the same after it is printed.
pub fn gres_value(input: &[u8]) -> Outcome {
    let entries = Gres::parse_list(std::str::from_utf8(input)?);
    black_box(gres::compare(&entries, &mixed_node()));
    for entry in entries {
        let printed = entry.to_string();
        if !printed.contains(|c: char| c.is_whitespace() || "(),".contains(c)) {
            assert_eq!(Gres::parse_list(&printed), [entry]);
        }
    }
    Ok(())
}

/// Reads a slurm.conf, a gres.conf and a file that they may include, for the node `n1`. Each line must have a
/// pair, and a node that is found must be one that its line names.
pub fn conf_files(input: &[u8]) -> Outcome {
    let folder = Folder::empty();
    let path = folder.write_conf_files(&["slurm.conf", "gres.conf", "more.conf"], input);
    let existing = ExistingConfig::read(&path, "n1")?;
    for line in existing.slurm_conf.iter().chain(existing.gres_lines.iter().map(|listed| &listed.line)) {
        assert!(!line.pairs.is_empty(), "{} has no pair", line.place);
        black_box(line.to_string());
    }
    if let (Some(name), Some(line)) = (&existing.node_name, &existing.node_line) {
        let listed: HostList = line.get("NodeName").unwrap().parse().unwrap();
        assert!(listed.contains(name), "`{line}` does not name {name}");
    }
    black_box((existing.setting("GresTypes"), required_gres(&mixed_node(), &existing)));
    Ok(())
}
