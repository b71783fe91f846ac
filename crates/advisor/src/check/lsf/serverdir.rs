//! Checks that `LSF_SERVERDIR` has our eexec, elim and esub, and that lsf.conf turns the esub on.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpufence::lsf::resources::ANY_TYPE;
use kernel::files;

use super::UNREADABLE;
use crate::check::Host;
use crate::check::finding::{Finding, Kind, advice, append, error, manual, replace, run};
use crate::setup::lsf::site::Site;
use crate::setup::lsf::{ESUB_NAME, ESUB_SETTING, FILES, serverdir_script};
use crate::text::lines;
use crate::text::words::quoted_path;

const MISSING: Kind = error("lsf-link-missing", "LSF does not call gpufence");
const ESUB_OFF: Kind = advice(
    "lsf-esub-off",
    "LSF sends a job that asks for any type to a host whose units other jobs hold, and it goes back to pending",
);

/// The line by which each of our copies is recognised. `serverdir.sh` looks for it too.
const SIGNATURE: &str = "# This file belongs to gpufence.";
/// A larger file cannot be one of our copies.
const MAX_COPY_BYTES: u64 = 1 << 16;

/// A file of ours that `LSF_SERVERDIR` must have.
struct SharedFile {
    /// Its name in `LSF_SERVERDIR`.
    name: &'static str,
    /// What it is, for messages.
    role: &'static str,
    /// The program that it must run, relative to the installation prefix.
    program: &'static str,
    /// What happens without it.
    effect: &'static str,
}

const EEXEC: SharedFile = SharedFile {
    name: "eexec",
    role: "eexec",
    program: "bin/gpufence",
    effect: "remote tasks, and the jobs of a queue without gpufence's lines, get no units",
};
const ELIM: SharedFile = SharedFile {
    name: "elim.gpufence",
    role: "elim",
    program: "lib/gpufence/lsf/elim.gpufence",
    effect: "LSF counts no unit on this host",
};
const ESUB: SharedFile = SharedFile {
    name: "esub.gpufence",
    role: "esub",
    program: "bin/gpufence",
    effect: "lsf.conf names an esub that LSF cannot run",
};

/// Whether the installation is IBM's LSF, going by its MELIM, which volclava lacks. It is false if `LSF_SERVERDIR` is
/// not set.
pub fn is_ibms(site: &Site) -> bool {
    site.folder("LSF_SERVERDIR").is_some_and(|folder| folder.join("melim").exists())
}

/// Whether `folder`, which is an `LSF_SERVERDIR`, has our eexec. LSF's jobs then ask the service for their units.
pub fn has_our_eexec(folder: &Path) -> bool {
    let path = folder.join(EEXEC.name);
    is_ours(&path, &files::read_limited(&path, MAX_COPY_BYTES).unwrap_or_default())
}

/// Whether the file at `path`, which holds `text`, is one of our copies or a link that release 0.2.0 made.
fn is_ours(path: &Path, text: &str) -> bool {
    fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains(FILES))
        || text.lines().any(|line| line == SIGNATURE)
}

/// Whether lsf.conf lists our esub among those that run for every job.
pub fn is_esub_on(site: &Site) -> bool {
    lines::setting(&site.settings, ESUB_SETTING)
        .is_some_and(|(_, names)| names.split_whitespace().any(|name| name == ESUB_NAME))
}

/// Advises the site to turn our esub on, unless it is. The fix keeps the site's own esubs.
pub fn check_esub_on(site: &Site) -> Option<Finding> {
    if is_esub_on(site) {
        return None;
    }
    let fix = match lines::setting(&site.settings, ESUB_SETTING) {
        Some((place, own)) => {
            replace(place, [format!("{ESUB_SETTING}=\"{}\"", format!("{own} {ESUB_NAME}").trim())])
        }
        None => append(&site.path, [format!("{ESUB_SETTING}={ESUB_NAME}")]),
    };
    Some(ESUB_OFF.in_file(format!("{ANY_TYPE} is declared, and {ESUB_SETTING} lacks {ESUB_NAME}"), fix))
}

/// Checks the files that this host needs in `LSF_SERVERDIR`: the elim and the eexec if it has GPUs, and the esub if
/// lsf.conf names it. If it needs any and the folder is not set, the finding is that they are unchecked.
pub fn findings(host: &Host, site: &Site) -> Vec<Finding> {
    let mut needed = Vec::new();
    if !host.inventory.is_empty() {
        // IBM's MELIM starts every `elim.*`. volclava starts only `elim`.
        needed.extend([if is_ibms(site) { ELIM } else { SharedFile { name: "elim", ..ELIM } }, EEXEC]);
    }
    if is_esub_on(site) {
        needed.push(ESUB);
    }
    match site.folder("LSF_SERVERDIR") {
        Some(folder) => needed.iter().filter_map(|file| file.check(&folder, &host.prefix)).collect(),
        None if needed.is_empty() => Vec::new(),
        None => {
            let fix = manual("Source LSF's profile.lsf, and check again.");
            vec![UNREADABLE.at(site.path.display(), "LSF_SERVERDIR is not set", fix)]
        }
    }
}

impl SharedFile {
    /// Reports it unless `folder` has this file as an executable copy for the gpufence under `prefix`, or as the link
    /// that release 0.2.0 made. The fix never overwrites a file that belongs to the site.
    fn check(&self, folder: &Path, prefix: &Path) -> Option<Finding> {
        let (path, program) = (folder.join(self.name), prefix.join(self.program));
        let text = files::read_limited(&path, MAX_COPY_BYTES).unwrap_or_default();
        let has_line = |wanted: &str| text.lines().any(|line| line == wanted);
        let is_the_sites = path.exists() && !is_ours(&path, &text);
        let runs_our_program = has_line(&format!("program={}", program.display()))
            || fs::canonicalize(&path)
                .is_ok_and(|file| fs::canonicalize(&program).is_ok_and(|own| own == file));
        let is_executable = fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o005 == 0o005);

        let Self { name, role, .. } = self;
        let problem = if !path.exists() {
            format!("this folder lacks gpufence's {role}, {name}")
        } else if runs_our_program && is_executable {
            return None;
        } else if is_the_sites {
            format!("the {name} in this folder is not gpufence's {role}")
        } else if runs_our_program {
            format!("not every user may run the {name} in this folder")
        } else {
            format!(
                "the {name} in this folder does not run {}, which is where gpufence is installed on this host",
                program.display()
            )
        };
        let add = run(format!("{} add {}", serverdir_script(prefix), quoted_path(folder)));
        // The script keeps the site's eexec, and has ours run it. It cannot do that for the other files.
        let fix = if is_the_sites && self.name != EEXEC.name {
            manual(format!("Move your own {name} out of this folder, and check again."))
        } else {
            add
        };
        Some(Kind { effect: self.effect, ..MISSING }.at(folder.display(), problem, fix))
    }
}
