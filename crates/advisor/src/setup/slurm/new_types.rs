//! Finds the limits and weights that name a node's earlier GPU types, and not the types that a repartition has brought.

use std::collections::BTreeSet;

use gpufence::slurm::commands::Commands;
use gpufence::slurm::gres::Gres;
use model::inventory::Inventory;

use super::existing::ExistingConfig;
use super::lines::names_gpu_type;
use crate::text::words::some_of;

/// For each table of the database, the columns that name a row, and those that can hold a limit on a GPU type.
const LIMIT_TABLES: [(&str, &str, &str); 2] = [
    (
        "qos",
        "Name",
        "GrpTRES,GrpTRESMins,GrpTRESRunMins,MaxTRES,MaxTRESMins,MaxTRESPerNode,MaxTRESPerUser,MaxTRESPerAccount",
    ),
    ("association", "Account,User", "GrpTRES,GrpTRESMins,GrpTRESRunMins,MaxTRES,MaxTRESMins,MaxTRESPerNode"),
];

/// A list of TRES, such as `cpu=1,gres/gpu:a100=2`, and where the site has it.
struct Setting {
    place: String,
    value: String,
}

/// Returns a sentence for each new type, which names the settings that mention an old type but not this one. The old
/// types are those in `configured`, and the new ones are the other types in `now`. The settings are those of slurm.conf
/// and, if the site has a database, its limits. If the limits cannot be read, a last sentence says so.
pub fn lacking_settings(
    configured: &[Gres],
    now: &Inventory,
    existing: &ExistingConfig,
    commands: &Commands,
) -> Vec<String> {
    let old_types: BTreeSet<_> =
        configured.iter().filter(|gres| gres.is_gpu()).filter_map(|gres| gres.type_name.as_deref()).collect();
    let mut settings = Vec::new();
    for line in &existing.slurm_conf {
        let setting = |(key, value): &(String, String)| Setting {
            place: format!("{key} at {}", line.place),
            value: value.clone(),
        };
        settings.extend(line.pairs.iter().filter(|(_, value)| value.contains(':')).map(setting));
    }
    let mut failure = None;
    if existing.has_database() {
        for (table, names, limits) in LIMIT_TABLES {
            let format = format!("format={names},{limits}");
            match commands.run("sacctmgr", &["--noheader", "--parsable2", "show", table, &format]) {
                Ok(rows) => {
                    settings.extend(rows.lines().flat_map(|row| limits_in(row, table, names, limits)))
                }
                Err(error) => failure = Some(format!("The limits in the database were not read: {error}.")),
            }
        }
    }
    settings.retain(|setting| old_types.iter().any(|name| names_gpu_type(&setting.value, name)));
    let lacks_of = |name: &str| {
        let lacking = settings.iter().filter(|setting| !names_gpu_type(&setting.value, name));
        let places: Vec<_> = lacking.map(|setting| &setting.place).collect();
        (!places.is_empty()).then(|| format!("The new type {name} is missing from {}.", some_of(&places)))
    };
    let new_types = now.counts().into_keys().filter(|name| !old_types.contains(name));
    new_types.filter_map(lacks_of).chain(failure).collect()
}

/// Returns the limits in one `row` of `table`, whose columns are `names` and then `limits`.
fn limits_in(row: &str, table: &str, names: &str, limits: &str) -> Vec<Setting> {
    let mut cells = row.split('|');
    let owner: Vec<_> =
        cells.by_ref().take(names.split(',').count()).filter(|cell| !cell.is_empty()).collect();
    let setting = |(limit, value): (&str, &str)| Setting {
        place: format!("{limit} of the {table} {}", owner.join("/")),
        value: value.to_owned(),
    };
    limits.split(',').zip(cells).filter(|(_, value)| !value.is_empty()).map(setting).collect()
}
