//! Checks that Slurm loads gpufence twice: as its `gres/gpu` plugin, and as the guard, which is the SPANK
//! plugin that fences each step.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Site, unreadable};
use crate::check::finding::{Finding, Kind, append, error, manual, replace};
use crate::setup::slurm::conf::{ConfError, SyntaxError};
use crate::setup::slurm::lines::{PLUGIN, STOCK_PLUGINS_UNKNOWN};
use crate::text::lines::{self, Place};

const NOT_INSTALLED: Kind =
    error("slurm-not-installed", "this host runs stock Slurm, and gpufence fences nothing");
const MISSING_FOLDER: Kind =
    error("slurm-plugin-dir-missing", "slurmd and every Slurm command refuse the configuration");
const ORDER: Kind = error(
    "slurm-plugin-dir-order",
    "slurmd cannot load both gpufence and Slurm's own plugins, so no job runs here",
);
/// The step that keeps an administrator from starting half of the set-up.
pub const FIX_ALL_FIRST: &str = "Fix the other errors too before you restart slurmd or reconfigure.";
/// What follows from a `PluginDir` or a plugstack.conf without gpufence, if neither has it.
const RUNS_STOCK: &str = NOT_INSTALLED.effect;
const NO_GUARD: Kind =
    error("slurm-guard-missing", "the first job runs without our fence, and the node drains");
const OPTIONAL: Kind = error("slurm-guard-optional", "Slurm runs a step that the guard has refused");

/// The most files that plugstack.conf may include. The limit ends a loop of includes.
const MAX_PLUGSTACK_FILES: usize = 256;

/// A line of plugstack.conf that loads a SPANK plugin.
struct SpankPlugin {
    place: Place,
    necessity: Necessity,
    /// The plugin's file as the line gives it: an absolute path, or a name to look up in `PluginDir`.
    file: String,
}

/// Whether a step fails when a SPANK plugin refuses it (`required`), or runs anyway (`optional`).
#[derive(PartialEq)]
enum Necessity {
    Required,
    Optional,
}

/// Checks that gpufence's Slurm plugin is installed, and that `PluginDir` and plugstack.conf load it. If it is not
/// installed, that is the only finding.
pub fn findings(site: &Site) -> Vec<Finding> {
    let plugin = site.paths.our_plugins().join(PLUGIN);
    let Ok(library) = fs::canonicalize(&plugin) else {
        let fix = manual(
            "Install gpufence's package, or run `make install`; `cargo install` gives only the command.",
        );
        return vec![NOT_INSTALLED.at(plugin.display(), "the plugin is not installed", fix)];
    };
    let is_ours = |path: &Path| fs::canonicalize(path).is_ok_and(|file| file == library);
    let listed = site.existing.setting("PluginDir").into_iter().flat_map(|value| value.split(':'));
    let folders: Vec<_> = listed.filter(|folder| !folder.is_empty()).map(Path::new).collect();
    let mut guard_finding =
        check_guard(site, &folders, &is_ours).unwrap_or_else(|error| Some(unreadable(&error)));
    let mut folder_finding = check_plugin_dir(site, &folders, &is_ours);
    // With neither our plugin nor the guard, Slurm works as it did before gpufence was installed.
    let first_plugin = folders.iter().map(|folder| folder.join(PLUGIN)).find(|file| file.exists());
    let loads_stock = first_plugin.map_or(folders.is_empty(), |file| !is_ours(&file));
    if let (Some(folder), Some(guard)) = (&mut folder_finding, &mut guard_finding) {
        if loads_stock && (folder.kind.id, guard.kind.id) == (ORDER.id, NO_GUARD.id) {
            (folder.kind.effect, guard.kind.effect) = (RUNS_STOCK, RUNS_STOCK);
            folder.fix.push(manual(FIX_ALL_FIRST));
        }
    }
    folder_finding.into_iter().chain(guard_finding).collect()
}

/// Whether `finding` is a mistake in `PluginDir` with which Slurm's own commands may fail.
pub fn stops_commands(finding: &Finding) -> bool {
    [MISSING_FOLDER.id, ORDER.id].contains(&finding.kind.id) && finding.kind.effect != RUNS_STOCK
}

/// Reports the first mistake in the `folders` of `PluginDir`. All must exist, ours must be the first that has a
/// `gres/gpu` plugin, and Slurm's own must be among them. The fix puts ours first and drops those that do not exist.
/// `is_ours` tells whether a file is gpufence's library.
fn check_plugin_dir(site: &Site, folders: &[&Path], is_ours: &dyn Fn(&Path) -> bool) -> Option<Finding> {
    let has_ours = |folder: &Path| is_ours(&folder.join(PLUGIN));
    let site_folders: Vec<_> =
        folders.iter().copied().filter(|folder| folder.is_dir() && !has_ours(folder)).collect();
    let has_stock = site_folders.iter().any(|folder| folder.join(PLUGIN).exists());
    let first = folders.iter().find(|folder| folder.join(PLUGIN).exists());
    let (kind, problem) = match (folders.iter().find(|folder| !folder.is_dir()), first) {
        (Some(missing), _) => (
            MISSING_FOLDER,
            format!("PluginDir names {}, which is not a folder on this host", missing.display()),
        ),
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
    let corrected = [ours.as_path()].into_iter().chain(site_folders).chain((!has_stock).then_some(stock));
    let corrected: Vec<_> = corrected.map(Path::to_string_lossy).collect();
    Some(kind.in_file(problem, site.set_step("PluginDir", &corrected.join(":"))))
}

/// Checks that plugstack.conf, or the file that `PlugStackConfig` names, loads our guard as a `required` plugin. A
/// missing file is a finding, and an unreadable or malformed one is an error. A plugin with a relative path is looked
/// up in `folders`, and `is_ours` tells whether a file is gpufence's library.
fn check_guard(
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
    read_plugstack(&path, &mut stack, &mut 0)?;
    Ok(match stack.iter().find(|plugin| is_guard(&plugin.file)) {
        Some(plugin) if plugin.necessity == Necessity::Required => None,
        Some(SpankPlugin { place, file, .. }) => Some(OPTIONAL.in_file(
            "the guard, gpufence's SPANK plugin, is loaded as optional",
            replace(place, [format!("required {file}")]),
        )),
        None => Some(NO_GUARD.in_file(
            "no line loads the guard, which is gpufence's SPANK plugin",
            append(&path, [site.paths.guard_line()]),
        )),
    })
}

/// Reads plugstack.conf, and the files that it includes, and adds each plugin to `stack`. A missing file counts as
/// empty, as does a pattern that matches nothing. Fails on an unreadable file, on a malformed line, or once the running
/// total `files_included` exceeds [`MAX_PLUGSTACK_FILES`].
fn read_plugstack(
    path: &Path,
    stack: &mut Vec<SpankPlugin>,
    files_included: &mut usize,
) -> Result<(), ConfError> {
    let lines = match lines::read(path) {
        Err(error) if error.cause.kind() == ErrorKind::NotFound => return Ok(()),
        lines => lines?,
    };
    for (place, line) in lines {
        let malformed = |problem: SyntaxError| ConfError::Malformed(place.clone(), problem);
        let mut words = line.split_whitespace();
        // Slurm accepts these keywords only in lower case.
        match (words.next(), words.next()) {
            (Some("include"), Some(pattern)) => {
                // Slurm treats `**` like `*`, whereas the glob crate would descend into folders.
                let pattern = path.with_file_name("").join(pattern).to_string_lossy().replace("**", "*");
                let matches = glob::glob(&pattern).map_err(|error| malformed(error.into()))?;
                for included in matches.flatten() {
                    *files_included += 1;
                    if *files_included > MAX_PLUGSTACK_FILES {
                        return Err(malformed(SyntaxError::TooManyPlugstackFiles {
                            limit: MAX_PLUGSTACK_FILES,
                        }));
                    }
                    read_plugstack(&included, stack, files_included)?;
                }
            }
            (Some("required"), Some(file)) => {
                stack.push(SpankPlugin { place, necessity: Necessity::Required, file: file.to_owned() })
            }
            (Some("optional"), Some(file)) => {
                stack.push(SpankPlugin { place, necessity: Necessity::Optional, file: file.to_owned() })
            }
            _ => return Err(malformed(SyntaxError::ExpectedPlugstackKeyword)),
        }
    }
    Ok(())
}
