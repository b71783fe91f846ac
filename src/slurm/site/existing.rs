//! What a site's slurm.conf and gres.conf say about one node.

use std::path::{Path, PathBuf};

use super::conf::{self, ConfError, Line};
use crate::inventory::Unit;
use crate::os::tree::ReadError;
use crate::slurm::controller::CONF_VARIABLE;
use crate::slurm::gres::Gres;
use crate::text::hostlist::HostList;

/// A configless slurmd uses this, whatever else is there.
pub const CACHE: &str = "/run/slurm/conf/slurm.conf";
const USUAL_PLACES: [&str; 5] = [
    CACHE,
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
];
/// Keys on these lines belong to the thing that the line describes.
const RECORDS: [&str; 4] = ["NodeName", "PartitionName", "NodeSet", "DownNodes"];

#[derive(Default)]
pub struct Existing {
    pub path: PathBuf,
    pub slurm_conf: Vec<Line>,
    /// The node's, in Slurm.
    pub name: Option<String>,
    /// The node's line, with the pairs of `NodeName=DEFAULT` before its own.
    pub node: Option<Line>,
    /// gres.conf's lines for the node.
    pub gres_lines: Vec<GresLine>,
}

pub struct GresLine {
    pub line: Line,
    /// In lower case.
    pub name: String,
    pub files: HostList,
}

/// This machine's slurm.conf.
pub fn find() -> Option<PathBuf> {
    let usual = || USUAL_PLACES.iter().map(PathBuf::from).find(|path| path.exists());
    std::env::var_os(CONF_VARIABLE).map(PathBuf::from).or_else(usual)
}

impl Existing {
    /// `name` is the node's name or its host's.
    pub fn read(path: &Path, name: &str) -> Result<Self, ConfError> {
        let missing = || ReadError { path: path.to_owned(), cause: std::io::ErrorKind::NotFound.into() };
        let slurm_conf = conf::read(path)?.ok_or_else(missing)?;
        let found = node_line(&slurm_conf, name)?;
        let name = found.as_ref().map_or(name, |(name, _)| name);
        let mut gres_lines = Vec::new();
        for line in conf::read(&path.with_file_name("gres.conf"))?.unwrap_or_default() {
            let is_for_node = line.get("NodeName").is_none() || list(&line, "NodeName")?.contains(name);
            if let Some(name) = line.get("Name").filter(|_| is_for_node).map(str::to_ascii_lowercase) {
                let key = ["Files", "MultipleFiles"].into_iter().find(|key| line.get(key).is_some());
                gres_lines.push(GresLine { name, files: list(&line, key.unwrap_or("File"))?, line });
            }
        }
        let (name, node) = found.unzip();
        Ok(Self { path: path.to_owned(), name, node, slurm_conf, gres_lines })
    }

    /// The line that sets `key` for the whole cluster. The last one wins.
    pub fn line_of(&self, key: &str) -> Option<&Line> {
        let mut settings =
            self.slurm_conf.iter().filter(|line| !RECORDS.iter().any(|start| line.starts_with(start)));
        settings.rfind(|line| line.get(key).is_some())
    }

    pub fn setting(&self, key: &str) -> Option<&str> {
        self.line_of(key)?.get(key)
    }

    pub fn gres_text(&self) -> &str {
        self.node.as_ref().and_then(|line| line.get("Gres")).unwrap_or_default()
    }

    pub fn gres(&self) -> Vec<Gres> {
        Gres::parse_list(self.gres_text())
    }

    pub fn line_for(&self, unit: &Unit) -> Option<&Line> {
        self.gpu_lines().find(|listed| listed.names(unit)).map(|listed| &listed.line)
    }

    pub fn gpu_lines(&self) -> impl Iterator<Item = &GresLine> {
        self.gres_lines.iter().filter(|listed| listed.name == "gpu")
    }
}

impl GresLine {
    pub fn names(&self, unit: &Unit) -> bool {
        unit.unshared_files().any(|file| self.files.contains(&file.path()))
    }
}

pub fn list(line: &Line, key: &str) -> Result<HostList, ConfError> {
    line.get(key).unwrap_or_default().parse().map_err(|problem: String| line.malformed(problem))
}

/// With the node's name.
fn node_line(lines: &[Line], name: &str) -> Result<Option<(String, Line)>, ConfError> {
    let mut defaults = Vec::new();
    for line in lines.iter().filter(|line| line.starts_with("NodeName")) {
        if line.pairs[0].1.eq_ignore_ascii_case("DEFAULT") {
            defaults.extend_from_slice(&line.pairs);
            continue;
        }
        let (nodes, hosts) = (list(line, "NodeName")?, list(line, "NodeHostname")?);
        let by_host = || {
            nodes.names().into_iter().zip(hosts.names()).find(|(_, host)| host == name).map(|(node, _)| node)
        };
        if let Some(name) =
            nodes.contains(name).then(|| name.to_owned()).or_else(|| hosts.contains(name).then(by_host)?)
        {
            defaults.extend_from_slice(&line.pairs);
            return Ok(Some((name, Line { place: line.place.clone(), pairs: defaults })));
        }
    }
    Ok(None)
}
