//! Checks LSF's own GPU support. LSF should find the GPUs, so that it dispatches `-gpu` jobs, and leave the fence to us.

use model::config::DEFAULT_PATH;
use model::inventory::{UnitKind, UnitRef};

use super::serverdir;
use crate::check::finding::{Finding, Kind, advice, delete, error, manual, replace};
use crate::check::{Host, config_toml};
use crate::setup::lsf::site::Site;
use crate::setup::lsf::stanzas::gpu_types_line;
use crate::text::lines;

const ENFORCED: Kind = error(
    "lsf-native-gpu",
    "LSF's own device filter takes away a job's units, and opens the GPUs that gpufence has closed",
);
const NO_UNITS: Kind = advice("lsf-native-pool", "a `-gpu` job that LSF sends to this host is refused");
const NOT_DETECTED: Kind = advice("lsf-native-off", "LSF sends no `-gpu` job to this host");

const ENFORCE: &str = "LSB_RESOURCE_ENFORCE";
const AUTOCONFIG: &str = "LSF_GPU_AUTOCONFIG";

/// Reports it if LSF enforces GPUs itself, and if `-gpu` jobs cannot run on this host. IBM's LSF detects GPUs unless
/// `LSF_GPU_AUTOCONFIG` is `N`. volclava never does, so there only a setting that is written out is looked at.
pub fn findings(host: &Host, site: &Site) -> Vec<Finding> {
    let of_detection = match lines::setting(&site.settings, AUTOCONFIG) {
        Some((place, value)) if value.eq_ignore_ascii_case("N") => {
            let finding = NOT_DETECTED.in_file(format!("{AUTOCONFIG} is off"), delete(place));
            Some(finding.then(manual("Then restart LSF's daemons.")))
        }
        None if !serverdir::is_ibms(site) => None,
        _ => check_gpu_types(host),
    };
    check_enforcement(site).into_iter().chain(of_detection).collect()
}

/// Reports it if `LSB_RESOURCE_ENFORCE` has `gpu`. The fix keeps the setting's other words.
fn check_enforcement(site: &Site) -> Option<Finding> {
    let (place, value) = lines::setting(&site.settings, ENFORCE)?;
    let (gpu, rest): (Vec<_>, Vec<_>) =
        value.split_whitespace().partition(|word| word.eq_ignore_ascii_case("gpu"));
    let fix = replace(place, (!rest.is_empty()).then(|| format!("{ENFORCE}=\"{}\"", rest.join(" "))));
    let caution = manual("GPU hosts without gpufence need an lsf.conf of their own that keeps the line.");
    (!gpu.is_empty()).then(|| ENFORCED.in_file(format!("{ENFORCE} has gpu"), fix).then(caution))
}

/// Reports it if the host offers units, but none that a `-gpu` job may be given: no whole GPU, and none of a type in
/// `lsf.gpu_types`. The fix adds the host's types to that setting.
fn check_gpu_types(host: &Host) -> Option<Finding> {
    let listed = &host.machine.config.lsf.gpu_types;
    let is_given = |found: &UnitRef| {
        found.unit.kind == UnitKind::Whole || listed.iter().any(|name| name.is(&found.unit.type_name))
    };
    let offered = host.inventory.offered();
    if offered.is_empty() || offered.iter().any(is_given) {
        return None;
    }
    let problem = "this host has no whole GPU, and lsf.gpu_types names none of its types";
    let line = gpu_types_line(host.inventory.counts().into_keys());
    let choice = manual(
        "This setting is optional. With it, a `-gpu` job gets one unit of these types for each GPU that it asks for.",
    );
    let merge = manual(format!("Merge `{line}` into the [lsf] section of {DEFAULT_PATH}."));
    let fix = config_toml::append_step(&["[lsf]".to_owned(), line]).unwrap_or(merge);
    Some(NO_UNITS.at(DEFAULT_PATH, problem, fix).then(choice))
}
