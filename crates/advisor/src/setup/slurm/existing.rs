//! Reads what a site's slurm.conf and gres.conf say about one node.

use std::path::{Path, PathBuf};

use gpufence::slurm::controller::CONF_VARIABLE;
use gpufence::slurm::gres::{self, Gres};
use gpufence::slurm::hostlist::{HostList, HostListError};
use kernel::files::ReadError;
use model::inventory::Unit;

use super::conf::{self, ConfError, Line};
use super::lines::list_contains;

/// The copy of slurm.conf that a configless slurmd fetches from the controller. That slurmd uses it even if
/// there is another slurm.conf.
pub const CONFIGLESS_COPY: &str = "/run/slurm/conf/slurm.conf";
/// Where we look for slurm.conf, in this order, if the environment does not name it.
const USUAL_PLACES: [&str; 5] = [
    CONFIGLESS_COPY,
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
];
/// The keys that start a line about particular nodes or a partition. The other keys on such a line are not
/// cluster-wide settings.
const RECORD_KEYS: [&str; 4] = ["NodeName", "PartitionName", "NodeSet", "DownNodes"];

/// The site's Slurm configuration as it is today, as far as it concerns one node.
#[derive(Default)]
pub struct ExistingConfig {
    /// The path of slurm.conf.
    pub path: PathBuf,
    /// All lines of slurm.conf and of the files that it includes.
    pub slurm_conf: Vec<Line>,
    /// The node's name in Slurm, or `None` if slurm.conf does not list the node.
    pub node_name: Option<String>,
    /// The node's line in slurm.conf, with the pairs of earlier `NodeName=DEFAULT` lines put before its own.
    pub node_line: Option<Line>,
    /// All lines of gres.conf and of the files that it includes.
    pub gres_conf: Vec<Line>,
    /// The lines of gres.conf that describe a resource of the node.
    pub gres_lines: Vec<GresLine>,
}

/// A line of gres.conf that describes a resource.
pub struct GresLine {
    pub line: Line,
    /// The value of `Name=` in lower case, such as `gpu`.
    pub name: String,
    /// The device files in `File=`, `Files=` or `MultipleFiles=`.
    pub files: HostList,
}

/// Finds this machine's slurm.conf: the path in `SLURM_CONF`, whether or not it exists, or else the first of the usual
/// places that exists.
pub fn find_slurm_conf() -> Option<PathBuf> {
    let usual = || USUAL_PLACES.iter().map(PathBuf::from).find(|path| path.exists());
    std::env::var_os(CONF_VARIABLE).map(PathBuf::from).or_else(usual)
}

impl ExistingConfig {
    /// Reads the slurm.conf at `path`, and the gres.conf beside it, for the node whose Slurm name or host name is
    /// `name`. A missing slurm.conf is an error, but a missing gres.conf counts as empty. It is no error if slurm.conf
    /// does not list the node; `node_name` and `node_line` are then `None`.
    pub fn read(path: &Path, name: &str) -> Result<Self, ConfError> {
        let missing = || ReadError { path: path.to_owned(), cause: std::io::ErrorKind::NotFound.into() };
        let slurm_conf = conf::read(path)?.ok_or_else(missing)?;
        let found = find_node_line(&slurm_conf, name)?;
        let name = found.as_ref().map_or(name, |(name, _)| name);
        let mut gres_lines = Vec::new();
        let gres_conf = conf::read(&path.with_file_name("gres.conf"))?.unwrap_or_default();
        for line in &gres_conf {
            let is_for_node = line.get("NodeName").is_none() || host_list(line, "NodeName")?.contains(name);
            if let Some(name) = line.get("Name").filter(|_| is_for_node).map(str::to_ascii_lowercase) {
                let key = ["Files", "MultipleFiles"].into_iter().find(|key| line.get(key).is_some());
                gres_lines.push(GresLine {
                    name,
                    files: host_list(line, key.unwrap_or("File"))?,
                    line: line.clone(),
                });
            }
        }
        let (node_name, node_line) = found.unzip();
        Ok(Self { path: path.to_owned(), node_name, node_line, slurm_conf, gres_conf, gres_lines })
    }

    /// Returns the last line of slurm.conf that sets `key` for the whole cluster, ignoring the key's case. Lines about
    /// nodes or partitions do not count.
    pub fn setting_line(&self, key: &str) -> Option<&Line> {
        let mut settings =
            self.slurm_conf.iter().filter(|line| !RECORD_KEYS.iter().any(|start| line.starts_with(start)));
        settings.rfind(|line| line.get(key).is_some())
    }

    /// Returns the value of the cluster-wide setting `key` in slurm.conf.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.setting_line(key)?.get(key)
    }

    /// Whether the site keeps its accounting in slurmdbd.
    pub fn has_database(&self) -> bool {
        list_contains(self.setting("AccountingStorageType"), "slurmdbd")
    }

    /// Yields the lines of slurm.conf whose first key is `key`, such as `PartitionName`.
    pub fn records<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Line> {
        self.slurm_conf.iter().filter(move |line| line.starts_with(key))
    }

    /// Returns the line that gives the node its value of `key`, as it is written: the node's own line, or else the last
    /// `NodeName=DEFAULT` before it that has the key.
    pub fn line_with_node_setting(&self, key: &str) -> Option<&Line> {
        let own = self
            .slurm_conf
            .iter()
            .position(|line| self.node_line.as_ref().is_some_and(|node| node.place == line.place))?;
        let is_default = |line: &&Line| line.starts_with("NodeName") && line.sets_defaults();
        let defaults = self.slurm_conf[..own].iter().rev().filter(is_default);
        [&self.slurm_conf[own]].into_iter().chain(defaults).find(|line| line.get(key).is_some())
    }

    /// Returns the node's `Gres=` value as it is written, on its own line or in `NodeName=DEFAULT`. It is empty if the
    /// node has none or is not in slurm.conf.
    pub fn gres_text(&self) -> &str {
        self.node_line.as_ref().and_then(|line| line.get("Gres")).unwrap_or_default()
    }

    /// Returns the parsed entries of the node's `Gres=`.
    pub fn gres(&self) -> Vec<Gres> {
        Gres::parse_list(self.gres_text())
    }

    /// Returns the node's first `Name=gpu` line in gres.conf that lists a device file which belongs to `unit` alone.
    pub fn gres_line_for(&self, unit: &Unit) -> Option<&Line> {
        self.gpu_lines().find(|listed| listed.covers(unit)).map(|listed| &listed.line)
    }

    /// Yields the node's `Name=gpu` lines in gres.conf.
    pub fn gpu_lines(&self) -> impl Iterator<Item = &GresLine> {
        self.gres_lines.iter().filter(|listed| listed.name == "gpu")
    }
}

impl GresLine {
    /// Whether this line describes GPUs or shares of them (`shard` or `mps`), and not some other resource.
    pub fn is_for_gpus(&self) -> bool {
        self.name == "gpu" || gres::SHARED.contains(&self.name.as_str())
    }

    /// Returns how many devices the line's files stand for. All of `MultipleFiles=` make one device.
    pub fn device_count(&self) -> u64 {
        if self.line.get("MultipleFiles").is_some() { 1 } else { self.files.count() }
    }

    /// Whether this line lists a device file that belongs to `unit` alone.
    pub fn covers(&self, unit: &Unit) -> bool {
        unit.unshared_files().any(|file| self.files.contains(&file.path()))
    }
}

/// Parses the line's value for `key` as a list such as `gpu[01-16]`. A missing key gives an empty list.
pub fn host_list(line: &Line, key: &str) -> Result<HostList, ConfError> {
    line.get(key).unwrap_or_default().parse().map_err(|problem: HostListError| line.malformed(problem))
}

/// Finds the first line of slurm.conf that has `name` in its `NodeName` or `NodeHostname`. Returns the node's name in
/// Slurm, and the line with the pairs of earlier `NodeName=DEFAULT` lines put before its own. Fails if that line or an
/// earlier one has a malformed list of names.
fn find_node_line(lines: &[Line], name: &str) -> Result<Option<(String, Line)>, ConfError> {
    let mut defaults = Vec::new();
    for line in lines.iter().filter(|line| line.starts_with("NodeName")) {
        if line.sets_defaults() {
            defaults.extend_from_slice(&line.pairs);
            continue;
        }
        let (nodes, hosts) = (host_list(line, "NodeName")?, host_list(line, "NodeHostname")?);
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
