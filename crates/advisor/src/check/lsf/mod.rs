//! Checks LSF's configuration files, and the parts of gpufence that LSF needs on this host. It runs no LSF
//! command.

pub mod conf;
pub mod resources;

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use engine::discover::tree::Tree;
use gpufence::lsf::protocol::SOCKET;
use gpufence::lsf::{self, daemons};
use kernel::fence::{Hierarchy, denial};
use kernel::files::ReadError;

use super::Host;
use super::finding::{Finding, Kind, advice, error, manual, replace, run, unchecked};
use crate::setup;
use crate::text::lines;
use crate::text::words::quoted;
use conf::Lines;

const UNREADABLE: Kind = unchecked("lsf-unreadable");
const SERVICE: Kind = error("lsf-service-down", "every job that reserves units goes back to pending");
const OPEN: Kind = error("lsf-daemon-open", "`lsrun`, and jobs of queues without our lines, open every GPU");
const LINK: Kind =
    error("lsf-link-missing", "without the elim LSF counts no unit, and without eexec some jobs get none");
const NATIVE: Kind =
    error("lsf-native-gpu", "LSF hands out the same devices, and its filter lifts our denial");
const NATIVE_POOL: Kind = advice("lsf-native-pool", "a `-gpu` job that is sent to this host opens no GPU");
const QUEUE: Kind =
    advice("lsf-queue-lines", "its jobs get no variables, and run without GPUs if their grant fails");

/// Whether this machine has an lsf.conf.
pub fn is_configured() -> bool {
    lsf_conf_path().exists()
}

/// Returns the path of lsf.conf: in `LSF_ENVDIR`, or else in the folder that the running sbatchd uses, or
/// else in `/etc`.
fn lsf_conf_path() -> PathBuf {
    let sbatchd_folder = || {
        daemons::sbatchd()
            .and_then(|daemon| daemon.argument_after("-d").or_else(|| daemon.variable("LSF_ENVDIR")))
    };
    PathBuf::from(std::env::var_os("LSF_ENVDIR").or_else(sbatchd_folder).unwrap_or("/etc".into()))
        .join("lsf.conf")
}

/// Turns a failure to read one of LSF's files into a finding.
fn unreadable(error: ReadError) -> Finding {
    UNREADABLE.at(error.path.display(), error.cause, manual("Run this as root, in LSF's environment."))
}

/// Runs all LSF checks. If lsf.conf cannot be read, that is the only finding. The queues are skipped, without a
/// finding, if `LSB_CONFDIR` is not set. The links, our service, LSF's daemons and its own GPU support are checked only
/// on a host with GPUs.
pub fn findings(host: &Host) -> Vec<Finding> {
    let path = lsf_conf_path();
    let settings = match lines::read(&path) {
        Ok(settings) => settings,
        Err(error) => return vec![unreadable(error)],
    };
    let folder = |name| {
        std::env::var_os(name).map(PathBuf::from).or_else(|| Some(lines::setting(&settings, name)?.1.into()))
    };
    let mut findings = Vec::new();
    findings.extend(
        check_resources(host, &folder("LSF_CONFDIR").unwrap_or(path.with_file_name("")))
            .unwrap_or_else(|error| vec![unreadable(error)]),
    );
    if let Some(folder) = folder("LSB_CONFDIR") {
        findings.extend(check_queues(host, &folder).unwrap_or_else(|error| vec![unreadable(error)]));
    }
    if !host.inventory.is_empty() {
        let unknown = || {
            UNREADABLE.at(
                path.display(),
                "LSF_SERVERDIR is not set",
                manual("Run this in LSF's environment."),
            )
        };
        findings.extend(
            folder("LSF_SERVERDIR").map_or_else(|| vec![unknown()], |folder| check_links(host, &folder)),
        );
        findings.extend(
            check_service().into_iter().chain(check_daemons_denied()).chain(check_native_gpus(&settings)),
        );
    }
    findings
}

/// Checks that lsf.shared declares a resource for each GPU type that this host offers, and that the cluster's file
/// gives this host its own count of it. That file is the first `lsf.cluster.NAME` that exists for a cluster in
/// lsf.shared. Fails if either file is missing from `folder` or unreadable, even on a host without GPUs.
fn check_resources(host: &Host, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let shared_file = folder.join("lsf.shared");
    let shared = conf::read(&shared_file)?;
    let exists = |path: &PathBuf| path.exists();
    let clusters =
        conf::sections(&shared, "Cluster").into_iter().flat_map(|section| section.body.iter().skip(1));
    let cluster_file = clusters
        .filter_map(|(_, row)| Some(folder.join(format!("lsf.cluster.{}", conf::cells(row).first()?))))
        .find(exists);
    let cluster_file = cluster_file.unwrap_or(folder.join("lsf.cluster.NAME"));
    let cluster = conf::read(&cluster_file)?;
    let names = host.inventory.counts().into_keys().map(lsf::resources::of_type);
    let check_resource = |name: String| {
        [
            resources::check_declaration(&shared_file, &shared, &name),
            resources::check_location(&cluster_file, &cluster, &name),
        ]
    };
    Ok(names.flat_map(check_resource).flatten().collect())
}

/// Reports the settings in lsf.conf that turn on LSF's own GPU support, which competes with gpufence for the
/// same GPUs.
fn check_native_gpus(settings: &Lines) -> Vec<Finding> {
    const ENFORCE: &str = "LSB_RESOURCE_ENFORCE";
    let is_gpu = |word: &&str| word.eq_ignore_ascii_case("gpu");
    let enforced = lines::setting(settings, ENFORCE)
        .filter(|(_, value)| value.split_whitespace().any(|word| is_gpu(&word)));
    let enforcement_finding = enforced.map(|(place, value)| {
        let rest: Vec<_> = value.split_whitespace().filter(|word| !is_gpu(word)).collect();
        NATIVE.in_file(
            format!("{ENFORCE} has gpu"),
            replace(place, (!rest.is_empty()).then(|| format!("{ENFORCE}=\"{}\"", rest.join(" ")))),
        )
    });
    let detected =
        lines::setting(settings, "LSF_GPU_AUTOCONFIG").filter(|(_, value)| value.eq_ignore_ascii_case("Y"));
    let autoconfig_finding = detected.map(|(place, _)| {
        NATIVE_POOL.in_file(
            "LSF offers this host's GPUs to `-gpu` jobs too",
            replace(place, ["LSF_GPU_AUTOCONFIG=N"]),
        )
    });
    let caution = || manual("Hosts that stay with `-gpu` need an lsf.conf of their own that keeps the line.");
    enforcement_finding.into_iter().chain(autoconfig_finding).map(|finding| finding.then(caution())).collect()
}

/// Checks that every queue in lsb.queues has our `PRE_EXEC` and `JOB_STARTER`; a fix keeps the site's own value too.
/// `folder` is `LSB_CONFDIR`. The first `CLUSTER/configdir/lsb.queues` below it is read, as in IBM's LSF, or else the
/// file in the folder itself, as in volclava. Fails if there is no such file or it cannot be read.
fn check_queues(host: &Host, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let cluster_files = Tree::at(folder)
        .names("")?
        .into_iter()
        .map(|cluster| folder.join(cluster).join("configdir/lsb.queues"));
    let lines = conf::read(
        &cluster_files.into_iter().find(|path| path.exists()).unwrap_or(folder.join("lsb.queues")),
    )?;
    let mut findings = Vec::new();
    for queue in conf::sections(&lines, "Queue") {
        let name = lines::setting(queue.body, "QUEUE_NAME").map_or("a queue", |(_, name)| name);
        for setup::lsf::QueueSetting { key, value: ours, marker } in setup::lsf::queue_settings(&host.prefix)
        {
            let fix = match lines::setting(queue.body, key) {
                Some((_, value)) if value.contains(marker) => continue,
                Some((place, theirs)) if key == "PRE_EXEC" => {
                    replace(place, [format!("{key} = {ours} && {theirs}")])
                }
                Some((place, theirs)) => replace(
                    place,
                    [format!("{key} = {}", ours.replace("%USRCMD", &with_user_command(theirs)))],
                ),
                None => replace(&queue.end.0, [&format!("{key} = {ours}"), &queue.end.1]),
            };
            findings.push(QUEUE.in_file(format!("{name} lacks our {key}"), fix));
        }
    }
    Ok(findings)
}

/// Adds `%USRCMD`, LSF's placeholder for the job's command, to the end of a job starter that lacks it.
fn with_user_command(starter: &str) -> String {
    if starter.contains("%USRCMD") { starter.to_owned() } else { format!("{starter} %USRCMD") }
}

/// Checks that the elim and the eexec in `folder`, which is `LSF_SERVERDIR`, are links to ours. A fix never
/// overwrites a file that belongs to the site.
fn check_links(host: &Host, folder: &Path) -> Vec<Finding> {
    let ours = |name| host.prefix.join(setup::lsf::FILES).join(name);
    let links_to_ours = |link, name| {
        fs::canonicalize(folder.join(link))
            .is_ok_and(|file| fs::canonicalize(ours(name)).is_ok_and(|own| own == file))
    };
    let shell_word = |path: PathBuf| quoted(&path.to_string_lossy());
    let link =
        |link, name| run(format!("ln -sf {} {}", shell_word(ours(name)), shell_word(folder.join(link))));
    // A link to another installation of gpufence does not belong to the site, and may be replaced.
    let belongs_to_site = |link| {
        folder.join(link).exists()
            && !fs::read_link(folder.join(link))
                .is_ok_and(|target| target.to_string_lossy().contains(setup::lsf::FILES))
    };
    let mut findings = Vec::new();
    // IBM's LSF has a MELIM, which starts every `elim.*`. volclava has no MELIM, and starts only `elim`.
    let elim = if folder.join("melim").exists() { "elim.gpufence" } else { "elim" };
    if !links_to_ours(elim, "elim.gpufence") {
        let fix = if belongs_to_site(elim) {
            manual(format!("Move your own {elim} away, and check again."))
        } else {
            link(elim, "elim.gpufence")
        };
        findings.push(LINK.at(folder.display(), format!("its {elim} is not our elim"), fix));
    }
    if !links_to_ours("eexec", "eexec") {
        let mut finding = LINK.at(folder.display(), "its eexec is not ours", link("eexec", "eexec"));
        if belongs_to_site("eexec") {
            finding.fix.insert(
                0,
                run(format!(
                    "mv --backup=numbered {} {}",
                    shell_word(folder.join("eexec")),
                    shell_word(folder.join("eexec.site"))
                )),
            );
        }
        findings.push(finding);
    }
    findings
}

/// Reports it if the gpufence-lsf service does not accept a connection on its socket.
fn check_service() -> Option<Finding> {
    let error = UnixStream::connect(SOCKET).err()?;
    Some(SERVICE.at(
        SOCKET,
        format!("the service does not answer: {error}"),
        run("systemctl restart gpufence-lsf"),
    ))
}

/// Reports the first LSF daemon that is not seen to be in the denial, the cgroup in which no GPU opens; what it starts
/// could open every GPU. A user other than root gets a finding that this is unchecked. Nothing is reported if the
/// cgroup hierarchy, or that daemon's program, cannot be found.
fn check_daemons_denied() -> Option<Finding> {
    if !kernel::users::is_root() {
        return Some(UNREADABLE.at(
            "sbatchd and res",
            "only root can find LSF's daemons",
            manual("Run this as root."),
        ));
    }
    let hierarchy = Hierarchy::find().ok()?;
    let daemon = daemons::outside_jobs(&hierarchy)
        .find(|daemon| !hierarchy.cgroup_of(daemon.pid).is_ok_and(|cgroup| denial::is_denied(&cgroup)))?;
    Some(OPEN.at(
        daemon.program()?.display(),
        format!("process {} is outside the denial", daemon.pid),
        run("gpufence lsf deny"),
    ))
}
