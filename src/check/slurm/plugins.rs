//! Whether Slurm loads gpufence, as `gres/gpu` and as the guard.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Site, unreadable};
use crate::check::finding::{Finding, Kind, append, error, other, replace};
use crate::slurm::site::conf::ConfError;
use crate::slurm::site::lines::{PLUGIN, STOCK_PLUGINS_UNKNOWN};
use crate::text::lines::{self, Place};

const NOT_INSTALLED: Kind =
    error("slurm-not-installed", "this host runs stock Slurm, and gpufence fences nothing");
const MISSING_FOLDER: Kind =
    error("slurm-plugin-dir-missing", "slurmd and every Slurm command refuse the configuration");
const ORDER: Kind =
    error("slurm-plugin-dir-order", "slurmd does not load gpufence and its own plugins, so no job runs here");
const NO_GUARD: Kind =
    error("slurm-guard-missing", "the first job runs without our fence, and the node drains");
const OPTIONAL: Kind = error("slurm-guard-optional", "Slurm runs a step that the guard has refused");

const MAX_PLUGSTACK_FILES: usize = 256;

pub fn findings(site: &Site) -> Vec<Finding> {
    let plugin = site.paths.our_plugins().join(PLUGIN);
    let Ok(library) = fs::canonicalize(&plugin) else {
        let cure = other(
            "Install gpufence's package, or run `make install`; `cargo install` gives only the command.",
        );
        return vec![NOT_INSTALLED.at(plugin.display(), "the plugin is not installed", cure)];
    };
    let is_ours = |path: &Path| fs::canonicalize(path).is_ok_and(|file| file == library);
    let listed = site.existing.setting("PluginDir").into_iter().flat_map(|value| value.split(':'));
    let folders: Vec<_> = listed.filter(|folder| !folder.is_empty()).map(Path::new).collect();
    let of_guard = guard(site, &folders, &is_ours).unwrap_or_else(|error| Some(unreadable(&error)));
    plugin_dir(site, &folders, &is_ours).into_iter().chain(of_guard).collect()
}

fn plugin_dir(site: &Site, folders: &[&Path], is_ours: &dyn Fn(&Path) -> bool) -> Option<Finding> {
    let has_ours = |folder: &Path| is_ours(&folder.join(PLUGIN));
    let theirs: Vec<_> =
        folders.iter().copied().filter(|folder| folder.is_dir() && !has_ours(folder)).collect();
    let has_stock = theirs.iter().any(|folder| folder.join(PLUGIN).exists());
    let first = folders.iter().find(|folder| folder.join(PLUGIN).exists());
    let (kind, problem) = match (folders.iter().find(|folder| !folder.is_dir()), first) {
        (Some(missing), _) => {
            (MISSING_FOLDER, format!("PluginDir names {}, which is no folder here", missing.display()))
        }
        _ if !folders.iter().any(|folder| has_ours(folder)) => {
            (ORDER, "PluginDir lacks gpufence's folder".to_owned())
        }
        (_, Some(first)) if !has_ours(first) => {
            (ORDER, format!("PluginDir has {} before gpufence's folder", first.display()))
        }
        _ if !has_stock => (ORDER, "PluginDir lacks the folder with Slurm's own plugins".to_owned()),
        _ => return None,
    };
    let ours = site.paths.our_plugins();
    let stock = site.paths.stock_plugins.as_deref().unwrap_or(STOCK_PLUGINS_UNKNOWN.as_ref());
    let right = [ours.as_path()].into_iter().chain(theirs).chain((!has_stock).then_some(stock));
    let right: Vec<_> = right.map(Path::to_string_lossy).collect();
    Some(kind.in_file(problem, site.set("PluginDir", &right.join(":"))))
}

fn guard(
    site: &Site,
    folders: &[&Path],
    is_ours: &dyn Fn(&Path) -> bool,
) -> Result<Option<Finding>, ConfError> {
    let path = site
        .existing
        .path
        .with_file_name("")
        .join(site.existing.setting("PlugStackConfig").unwrap_or("plugstack.conf"));
    let is_guard = |plugin: &str| {
        let mut candidates = folders.iter().map(|folder| folder.join(plugin)).chain([PathBuf::from(plugin)]);
        candidates.find(|file| file.is_absolute() && file.exists()).is_some_and(|file| is_ours(&file))
    };
    let mut stack = Vec::new();
    read_stack(&path, &mut stack, &mut 0)?;
    Ok(match stack.iter().find(|(_, _, plugin)| is_guard(plugin)) {
        Some((_, true, _)) => None,
        Some((place, false, plugin)) => {
            Some(OPTIONAL.in_file("the guard is optional", replace(place, [format!("required {plugin}")])))
        }
        None => Some(NO_GUARD.in_file("no line loads the guard", append(&path, [site.paths.guard_line()]))),
    })
}

/// Adds each plugin, and whether it is required.
fn read_stack(
    path: &Path,
    stack: &mut Vec<(Place, bool, String)>,
    files: &mut usize,
) -> Result<(), ConfError> {
    let lines = match lines::read(path) {
        Err(error) if error.cause.kind() == ErrorKind::NotFound => return Ok(()),
        lines => lines?,
    };
    for (place, line) in lines {
        let malformed = |problem: String| ConfError::Malformed(place.clone(), problem);
        let mut words = line.split_whitespace();
        // Slurm takes these words in lower case only.
        match (words.next(), words.next()) {
            (Some("include"), Some(pattern)) => {
                // To Slurm, `**` is no more than `*`.
                let pattern = path.with_file_name("").join(pattern).to_string_lossy().replace("**", "*");
                let found = glob::glob(&pattern);
                for included in found.map_err(|error| malformed(error.to_string()))?.flatten() {
                    *files += 1;
                    if *files > MAX_PLUGSTACK_FILES {
                        return Err(malformed(format!(
                            "include goes past the limit of {MAX_PLUGSTACK_FILES} files"
                        )));
                    }
                    read_stack(&included, stack, files)?;
                }
            }
            (Some(how @ ("required" | "optional")), Some(plugin)) => {
                stack.push((place, how == "required", plugin.to_owned()))
            }
            _ => {
                return Err(malformed(
                    "expected `required`, `optional` or `include`, in lower case, and a path".to_owned(),
                ));
            }
        }
    }
    Ok(())
}
