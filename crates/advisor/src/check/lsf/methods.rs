//! Checks that LSF counts `gres_gpu` and each type by the same method: for each host, for each task or for the job.

use std::collections::BTreeMap;

use gpufence::lsf::requirement::Method;
use gpufence::lsf::resources::{ANY_TYPE, TYPE_PREFIX};
use kernel::files::ReadError;

use super::resources;
use crate::check::finding::{Finding, Kind, error, manual};
use crate::setup::lsf::conf::{self, Lines};
use crate::setup::lsf::site::{self, Site};

const DIFFERS: Kind = error(
    "lsf-method-differs",
    "a job of several tasks reserves two different numbers of units, so LSF miscounts those that are free",
);

/// Reports each type in lsf.shared that LSF counts by another method than `gres_gpu`. The method comes from
/// lsb.resources, or else from lsb.params. If the types agree with each other, there is one finding, whose fix changes
/// `gres_gpu`. Under volclava, which has one method for all resources, there is none. Fails if a file cannot be read.
pub fn findings(site: &Site) -> Result<Vec<Finding>, ReadError> {
    let Some(path) = site.lsb_resources()? else { return Ok(Vec::new()) };
    let lines = conf::read_if_any(&path)?;
    let listed = site::methods_in(&lines)?;
    let default = default_method(&conf::read_if_any(&path.with_file_name("lsb.params"))?);
    let shared = conf::read(&site.conf_folder().join("lsf.shared"))?;
    let tables = conf::sections(&shared, "Resource");
    let names = tables.iter().flat_map(|table| table.column("RESOURCENAME"));
    let mut types: BTreeMap<_, _> = names
        .filter(|name| name.starts_with(TYPE_PREFIX))
        .map(|name| (name, listed.get(name).copied().unwrap_or(default)))
        .collect();
    let Some(of_any_type) = types.remove(ANY_TYPE) else { return Ok(Vec::new()) };

    let do_types_agree = types.values().all(|method| Some(method) == types.values().next());
    let differing = types.iter().filter(|(_, method)| **method != of_any_type);
    let report = |(&name, &method): (&&str, &Method)| {
        let (to_change, wanted) = if do_types_agree { (ANY_TYPE, method) } else { (name, of_any_type) };
        let problem = format!("{name} is counted {}, and {ANY_TYPE} {}", word(method), word(of_any_type));
        let of_row = resources::check_method(&path, &lines, to_change, word(wanted))?;
        Some(Finding { kind: DIFFERS, problem, ..of_row }.then(manual("Then run `badmin reconfig`.")))
    };
    Ok(differing.filter_map(report).take(if do_types_agree { 1 } else { types.len() }).collect())
}

/// Returns the method of a resource that lsb.resources does not list, from the lines of lsb.params.
/// `RESOURCE_RESERVE_PER_SLOT` is the older name of the parameter, and counts if the newer is not set.
fn default_method(parameters: &Lines) -> Method {
    let value = conf::parameter(parameters, "RESOURCE_RESERVE_PER_TASK")
        .or_else(|| conf::parameter(parameters, "RESOURCE_RESERVE_PER_SLOT"));
    if value.is_some_and(|(_, value)| value.eq_ignore_ascii_case("Y")) { Method::Task } else { Method::Host }
}

/// Returns the word for `method` in the `METHOD` column of lsb.resources.
fn word(method: Method) -> &'static str {
    match method {
        Method::Host => "PER_HOST",
        Method::Task => "PER_TASK",
        Method::Job => "PER_JOB",
    }
}
