//! Parses two attributes of a PBS job: `schedselect`, which is what it asked for, and `exec_vnode`, which is
//! what the scheduler gave it. Both are lists of chunks, the sets of resources that must come from one host.

use kernel::host_name::is_same_host;

use crate::config::PbsConfig;

/// Returns the name of a unit's vnode, such as `host[gpu0]`. A bare number would not do, since PBS's own
/// cgroups hook would take `host[0]` for one of its vnodes.
pub fn vnode_of(host: &str, unit: &str) -> String {
    format!("{host}[{unit}]")
}

/// Returns the unit's name in a `vnode` of the form `host[gpu...]`, or `None` for any other form or host. It does not
/// check that the unit exists.
pub fn unit_of<'a>(host: &str, vnode: &'a str) -> Option<&'a str> {
    vnode.strip_prefix(host)?.strip_prefix('[')?.strip_suffix(']').filter(|unit| unit.starts_with("gpu"))
}

/// Returns the name of the GPU that has this `unit`, such as `gpu2` for `gpu2p3`, `gpu2m0` and `gpu2`.
pub fn gpu_of_unit(unit: &str) -> &str {
    let suffix_start = unit.strip_prefix("gpu").and_then(|rest| rest.find(['p', 'm']));
    suffix_start.map_or(unit, |start| &unit[.."gpu".len() + start])
}

/// Returns the vnodes, on any host, from which the job gets GPUs. Under `place=exclhost`, `exec_vnode` also
/// lists vnodes that supply none, and those are left out.
pub fn gpu_vnodes<'a>(exec_vnode: &'a str, names: &PbsConfig) -> Vec<&'a str> {
    gpu_counts(exec_vnode, names).into_iter().map(|(vnode, _)| vnode).collect()
}

/// Returns each entry of `exec_vnode` that supplies GPUs, as its vnode and its count. A vnode that supplies several chunks
/// comes several times.
pub fn gpu_counts<'a>(exec_vnode: &'a str, names: &PbsConfig) -> Vec<(&'a str, usize)> {
    let with_count = |entry| Some((split_outside_quotes(entry, ':').next()?, gpu_count(entry, names)?));
    vnode_entries(exec_vnode).filter_map(with_count).collect()
}

/// Returns the units' vnodes, on any host, from which the job gets any resource. This replaces [`gpu_vnodes`] when the
/// name of the resource that counts GPUs is unknown.
pub fn used_unit_vnodes(exec_vnode: &str) -> Vec<&str> {
    let supplying = vnode_entries(exec_vnode).filter_map(|entry| Some(entry.split_once(':')?.0));
    supplying.filter(|vnode| vnode.contains("[gpu")).collect()
}

/// Returns the vnodes of `exec_vnode` that are on `host`, going by `exec_host`, which names the host of each chunk, as in
/// `a.example:15002/0*4+b.example:15002/0`. The case and the domain of a name do not matter.
pub fn vnodes_on<'a>(host: &str, exec_vnode: &'a str, exec_host: &str) -> Vec<&'a str> {
    let is_here =
        |chunk_host: &str| is_same_host(chunk_host.split([':', '/']).next().unwrap_or_default(), host);
    let local_chunks =
        exec_vnode.split(")+").zip(exec_host.split('+')).filter(|(_, chunk_host)| is_here(chunk_host));
    local_chunks
        .flat_map(|(chunk, _)| vnode_entries(chunk))
        .filter_map(|entry| entry.split(':').next())
        .collect()
}

/// Splits `exec_vnode` into entries of one vnode and what it supplies, such as `host[gpu0]:ngpus=1`.
fn vnode_entries(exec_vnode: &str) -> impl Iterator<Item = &str> {
    split_outside_quotes(exec_vnode, '+').map(|entry| entry.trim_matches(['(', ')']))
}

/// Returns the GPU types that the job's `schedselect` asks for. Returns `None` if any type will do, because a
/// chunk with GPUs names no type or no chunk has GPUs.
pub fn wanted_types<'a>(select: &'a str, names: &PbsConfig) -> Option<Vec<&'a str>> {
    let chunks = split_outside_quotes(select, '+').filter(|chunk| gpu_count(chunk, names).is_some());
    let values: Vec<_> =
        chunks.map(|chunk| resource_value(chunk, &names.type_resource.0)).collect::<Option<_>>()?;
    Some(values.iter().flat_map(|value| value.split(',')).map(str::trim).collect())
        .filter(|_| !values.is_empty())
}

/// Returns the GPU count of a chunk or of a vnode's entry, or `None` unless it has one above zero.
fn gpu_count(chunk: &str, names: &PbsConfig) -> Option<usize> {
    resource_value(chunk, &names.count_resource.0)?.parse().ok().filter(|&count| count > 0)
}

/// Returns the first value that `chunk` gives `resource`, without quotes, or `None` if it gives none. The case of the
/// name does not matter.
fn resource_value<'a>(chunk: &'a str, resource: &str) -> Option<&'a str> {
    let mut settings = split_outside_quotes(chunk, ':').filter_map(|setting| setting.split_once('='));
    let (_, value) = settings.find(|(name, _)| name.trim().eq_ignore_ascii_case(resource))?;
    Some(value.trim().trim_matches(['"', '\'']))
}

/// Splits `text` at each `separator` that is not inside single or double quotes.
fn split_outside_quotes(text: &str, separator: char) -> impl Iterator<Item = &str> {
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
        assert_eq!(vnodes_on("h2", given, "h.example:15002/0*0+H2.example:15002/0*0"), ["h2[gpu2m1]"]);
        assert_eq!(gpu_counts("(h[1]:ncpus=4:ngpus=3)", &PbsConfig::default()), [("h[1]", 3)]);
    }

    #[test]
    fn a_units_name_starts_with_that_of_its_gpu() {
        assert_eq!(["gpu2p3", "gpu12m0", "gpu7"].map(gpu_of_unit), ["gpu2", "gpu12", "gpu7"]);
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
