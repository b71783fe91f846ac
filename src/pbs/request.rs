//! Reads what a job asked for and what the scheduler gave it.

use crate::config::PbsConfig;

/// The vnode of a unit. The stock hook would take `host[0]` for one of its own.
pub fn vnode_of(host: &str, unit: &str) -> String {
    format!("{host}[{unit}]")
}

pub fn unit_of<'a>(host: &str, vnode: &'a str) -> Option<&'a str> {
    vnode.strip_prefix(host)?.strip_prefix('[')?.strip_suffix(']').filter(|unit| unit.starts_with("gpu"))
}

/// The vnodes of all hosts that supply GPUs. Under `place=exclhost`, `exec_vnode` lists others too.
pub fn gpu_vnodes<'a>(exec_vnode: &'a str, names: &PbsConfig) -> Vec<&'a str> {
    parts(exec_vnode)
        .filter(|part| has_gpus(part, names))
        .filter_map(|part| split(part, ':').next())
        .collect()
}

/// The units' vnodes that supply anything, for when the name of the resource that counts GPUs is unknown.
pub fn used_unit_vnodes(exec_vnode: &str) -> Vec<&str> {
    let supplying = parts(exec_vnode).filter_map(|part| Some(part.split_once(':')?.0));
    supplying.filter(|vnode| vnode.contains("[gpu")).collect()
}

/// Whether `host` runs the job's script. Its vnodes come first.
pub fn is_primary_host(host: &str, exec_vnode: &str) -> bool {
    let of_host = |part: &str| part.split([':', '[']).next() == Some(host);
    let first_chunk = exec_vnode.split(')').next().unwrap_or_default();
    parts(first_chunk).any(of_host)
}

/// Returns each vnode with what it supplies, such as `host[gpu0]:ngpus=1`.
fn parts(exec_vnode: &str) -> impl Iterator<Item = &str> {
    split(exec_vnode, '+').map(|part| part.trim_matches(['(', ')']))
}

/// The types that `schedselect` names, or `None` if some chunk takes any.
pub fn wanted_types<'a>(select: &'a str, names: &PbsConfig) -> Option<Vec<&'a str>> {
    let chunks = split(select, '+').filter(|chunk| has_gpus(chunk, names));
    let values: Vec<_> = chunks.map(|chunk| value(chunk, &names.type_resource.0)).collect::<Option<_>>()?;
    Some(values.iter().flat_map(|value| value.split(',')).map(str::trim).collect())
        .filter(|_| !values.is_empty())
}

fn has_gpus(chunk: &str, names: &PbsConfig) -> bool {
    value(chunk, &names.count_resource.0)
        .is_some_and(|count| count.parse::<u64>().is_ok_and(|count| count > 0))
}

fn value<'a>(chunk: &'a str, resource: &str) -> Option<&'a str> {
    let mut settings = split(chunk, ':').filter_map(|setting| setting.split_once('='));
    let (_, value) = settings.find(|(name, _)| name.trim().eq_ignore_ascii_case(resource))?;
    Some(value.trim().trim_matches(['"', '\'']))
}

/// A separator within quotes is text.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut open_quote = None;
    text.split(move |c| {
        match open_quote {
            Some(quote) if c == quote => open_quote = None,
            None if c == '"' || c == '\'' => open_quote = Some(c),
            _ => {}
        }
        c == separator && open_quote.is_none()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_vnodes_that_supply_a_gpu_count() {
        let given = "(h:ncpus=4+h[gpu0]:ngpus=1+h[gpu1]+h[gpu3]:ngpus=0)+(h2[gpu2m1]:ncpus=0:ngpus=1)";
        let vnodes = gpu_vnodes(given, &PbsConfig::default());
        assert_eq!(vnodes, ["h[gpu0]", "h2[gpu2m1]"]);
        assert_eq!(vnodes.iter().map(|vnode| unit_of("h", vnode)).collect::<Vec<_>>(), [Some("gpu0"), None]);
        assert_eq!(used_unit_vnodes(given), ["h[gpu0]", "h[gpu3]", "h2[gpu2m1]"]);
        assert_eq!(["h", "h2"].map(|host| is_primary_host(host, given)), [true, false]);
    }

    #[test]
    fn a_type_binds_only_if_every_gpu_chunk_has_one() {
        let types = |select| wanted_types(select, &PbsConfig::default());
        assert_eq!(
            types("1:ncpus=1+2:NGPUS=1:gpu_model=t4+1:ngpus=1:gpu_model=\"a+b\""),
            Some(vec!["t4", "a+b"])
        );
        assert_eq!(types("1:ngpus=1:gpu_model=t4+1:ngpus=1"), None);
        assert_eq!(types("1:ngpus=1:note='x:gpu_model=t4'"), None);
    }
}
