//! Finds a site's LSF files through its lsf.conf, and reads how LSF counts each resource.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use gpufence::lsf::requirement::Method;
use gpufence::lsf::{daemons, resources};
use kernel::files::{self, ReadError};
use kernel::host_name::{is_same_host, short_host_name};

use super::conf::{self, Lines};
use crate::text::lines;

/// The folder below `LSB_CONFDIR/CLUSTER` in which IBM's LSF keeps the `lsb.*` files.
const BATCH_SUBFOLDER: &str = "configdir";

/// One installation of LSF, as its lsf.conf describes it.
pub struct Site {
    /// The path of lsf.conf.
    pub path: PathBuf,
    /// The lines of lsf.conf.
    pub settings: Lines,
    /// Looks up a variable that takes the place of the folder of the same name in lsf.conf.
    variable: fn(&str) -> Option<OsString>,
}

/// Returns the path of this machine's lsf.conf: in `LSF_ENVDIR`, or else in the folder that the running sbatchd uses,
/// or else in `/etc`.
pub fn lsf_conf_path() -> PathBuf {
    let sbatchd_folder = || {
        daemons::sbatchd()
            .and_then(|daemon| daemon.argument_after("-d").or_else(|| daemon.variable("LSF_ENVDIR")))
    };
    PathBuf::from(std::env::var_os("LSF_ENVDIR").or_else(sbatchd_folder).unwrap_or("/etc".into()))
        .join("lsf.conf")
}

/// Returns the method of each resource in the `ReservationUsage` table of `LSB_CONFDIR/CLUSTER/configdir/lsb.resources`.
/// Only the lsf.conf in `lsf_conf_folder` says where that is, and never the environment.
///
/// The result is empty if there is no such file, as under volclava. It fails if lsf.conf is missing, if a file cannot
/// be read, and where [`Site::batch_folder`] or [`methods_in`] does.
pub fn reservation_methods(lsf_conf_folder: &Path) -> Result<BTreeMap<String, Method>, ReadError> {
    let site = Site::read(lsf_conf_folder.join("lsf.conf"), |_| None)?;
    match site.lsb_resources()? {
        Some(path) => methods_in(&conf::read_if_any(&path)?),
        None => Ok(BTreeMap::new()),
    }
}

/// Returns the method of each resource in the `ReservationUsage` tables among `lines`. A resource's first row counts,
/// and a row whose method is `-` or `()` gives none. An unknown method is an error for one of our resources, and is
/// passed over for any other.
pub fn methods_in(lines: &Lines) -> Result<BTreeMap<String, Method>, ReadError> {
    let mut methods = BTreeMap::new();
    for section in conf::sections(lines, "ReservationUsage") {
        for (place, cells) in section.rows() {
            let Some(name) = section.cell(&cells, "RESOURCE") else { continue };
            let word = section.cell(&cells, "METHOD").unwrap_or_default();
            if let Some(method) = parse_method(word) {
                methods.entry(name.to_owned()).or_insert(method);
            } else if resources::is_ours(name) && !["-", "()"].contains(&word) {
                let line = place.line;
                let problem =
                    format!("line {line}: the method of {name} must be PER_HOST, PER_TASK or PER_JOB");
                return Err(ReadError { path: place.file.to_path_buf(), cause: io::Error::other(problem) });
            }
        }
    }
    Ok(methods)
}

/// Reads a cell of the `METHOD` column, ignoring case. `PER_SLOT` is the older name of `PER_TASK`.
pub fn parse_method(word: &str) -> Option<Method> {
    match word.to_ascii_uppercase().as_str() {
        "PER_HOST" => Some(Method::Host),
        "PER_TASK" | "PER_SLOT" => Some(Method::Task),
        "PER_JOB" => Some(Method::Job),
        _ => None,
    }
}

impl Site {
    /// Reads this machine's lsf.conf. As for LSF's own commands, the environment overrides the folders that it names.
    pub fn here() -> Result<Self, ReadError> {
        Self::read(lsf_conf_path(), |name| std::env::var_os(name))
    }

    /// Reads the lsf.conf at `path`, and fails if it is missing or unreadable.
    fn read(path: PathBuf, variable: fn(&str) -> Option<OsString>) -> Result<Self, ReadError> {
        Ok(Self { settings: conf::read(&path)?, path, variable })
    }

    /// Returns the folder that a setting such as `LSF_SERVERDIR` names, or `None` if it is not set.
    pub fn folder(&self, name: &str) -> Option<PathBuf> {
        let in_file = || Some(lines::setting(&self.settings, name)?.1.into());
        (self.variable)(name).map(PathBuf::from).or_else(in_file)
    }

    /// Returns the folder with lsf.shared and the clusters' files: `LSF_CONFDIR`, or else the folder of lsf.conf.
    pub fn conf_folder(&self) -> PathBuf {
        self.folder("LSF_CONFDIR").unwrap_or(self.path.with_file_name(""))
    }

    /// Returns the path of the file that lists the hosts of `cluster`.
    pub fn cluster_file(&self, cluster: &str) -> PathBuf {
        self.conf_folder().join(format!("lsf.cluster.{cluster}"))
    }

    /// Returns the folder with the `lsb.*` files. That is `LSB_CONFDIR/CLUSTER/configdir` in IBM's LSF, and
    /// `LSB_CONFDIR` itself in volclava. An unset `LSB_CONFDIR` stands for `lsbatch` in [`Self::conf_folder`]. It fails
    /// if that cannot be listed, and where [`Self::own_cluster`] does.
    pub fn batch_folder(&self) -> Result<PathBuf, ReadError> {
        let top = self.folder("LSB_CONFDIR").unwrap_or(self.conf_folder().join("lsbatch"));
        let folder_of = |cluster: &str| top.join(cluster).join(BATCH_SUBFOLDER);
        let mut clusters = files::names_if_any(&top)?;
        clusters.retain(|cluster| folder_of(cluster).is_dir());
        Ok(self.own_cluster(clusters)?.map_or(top.clone(), |cluster| folder_of(&cluster)))
    }

    /// Returns the path of lsb.resources, which need not exist. It is `None` if the folders are laid out as in
    /// volclava, which reads no such file. It fails where [`Self::batch_folder`] does.
    pub fn lsb_resources(&self) -> Result<Option<PathBuf>, ReadError> {
        let folder = self.batch_folder()?;
        Ok(folder.ends_with(BATCH_SUBFOLDER).then(|| folder.join("lsb.resources")))
    }

    /// Picks this host's cluster among `clusters`, or `None` if there are none. Of several, it is the only one that has
    /// a cluster file, or else the first whose file lists this host. It fails if that leaves none, or if a file that it
    /// needs cannot be read.
    pub fn own_cluster(&self, mut clusters: Vec<String>) -> Result<Option<String>, ReadError> {
        if clusters.len() <= 1 {
            return Ok(clusters.pop());
        }
        let names = clusters.join(", ");
        clusters.retain(|cluster| self.cluster_file(cluster).exists());
        if clusters.len() == 1 {
            return Ok(clusters.pop());
        }
        for cluster in clusters {
            if lists_this_host(&conf::read(&self.cluster_file(&cluster))?) {
                return Ok(Some(cluster));
            }
        }
        let cause = io::Error::other(format!("no lsf.cluster file of the clusters {names} lists this host"));
        Err(ReadError { path: self.conf_folder(), cause })
    }
}

/// Whether a `Host` table among the lines of a cluster's file has a row for this host, ignoring case and domain.
fn lists_this_host(lines: &Lines) -> bool {
    let host = short_host_name();
    let is_this_host = |name: &str| is_same_host(name, &host);
    conf::sections(lines, "Host").iter().any(|table| table.column("HOSTNAME").any(is_this_host))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Writes a file below `folder`, and makes the folders above it.
    fn write(folder: &Path, name: &str, text: &str) {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), text).unwrap();
    }

    /// Returns a `ReservationUsage` table with these rows.
    fn usage(rows: &str) -> String {
        format!("Begin ReservationUsage\nMETHOD Resource RESERVE\n{rows}\nEnd ReservationUsage\n")
    }

    #[test]
    fn the_methods_are_those_of_this_hosts_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        assert!(reservation_methods(folder).is_err());
        write(folder, "lsf.conf", &format!("LSB_CONFDIR=\"{}/batch\"", folder.display()));
        write(folder, "batch/lsb.resources", &usage("PER_JOB gres_t4 N"));
        assert_eq!(reservation_methods(folder).unwrap(), BTreeMap::new());

        let rows = "per_slot gres_t4 N\n- mem Y\nPER_HOST gres_gpu N\nPER_JOB licence N\nODD other N";
        write(folder, "batch/ours/configdir/lsb.resources", &usage(rows));
        let expected = [("gres_t4", Method::Task), ("gres_gpu", Method::Host), ("licence", Method::Job)];
        let expected = BTreeMap::from(expected.map(|(name, method)| (name.to_owned(), method)));
        assert_eq!(reservation_methods(folder).unwrap(), expected);

        let hosts = |name: &str| format!("Begin Host\nHOSTNAME model\n{name}.example !\nEnd Host");
        write(folder, "batch/another/configdir/lsb.resources", &usage("PER_JOB gres_t4 N"));
        write(folder, "lsf.cluster.another", &hosts("not-this-host"));
        write(folder, "lsf.cluster.ours", &hosts("nor-this-one"));
        assert!(reservation_methods(folder).unwrap_err().to_string().contains("lists this host"));
        write(folder, "lsf.cluster.ours", &hosts(&short_host_name()));
        assert_eq!(reservation_methods(folder).unwrap(), expected);

        write(folder, "batch/ours/configdir/lsb.resources", &usage("PER_GPU gres_t4 N"));
        assert!(
            reservation_methods(folder).unwrap_err().to_string().contains("line 3: the method of gres_t4")
        );
    }
}
