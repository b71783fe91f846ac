//! LSF's configuration files, and gpufence's parts on this host. LSF itself is not asked.

mod conf;
mod resources;

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use super::Subject;
use super::finding::{Finding, Kind, advice, error, other, replace, run, unchecked};
use crate::fence::{Hierarchy, denial};
use crate::lsf::protocol::SOCKET;
use crate::lsf::{self, daemons, site_config};
use crate::os::tree::{ReadError, Tree};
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

pub fn is_here() -> bool {
    settings_file().exists()
}

fn settings_file() -> PathBuf {
    let of_sbatchd = || {
        daemons::sbatchd()
            .and_then(|daemon| daemon.argument_after("-d").or_else(|| daemon.variable("LSF_ENVDIR")))
    };
    PathBuf::from(std::env::var_os("LSF_ENVDIR").or_else(of_sbatchd).unwrap_or("/etc".into()))
        .join("lsf.conf")
}

fn unreadable(error: ReadError) -> Finding {
    UNREADABLE.at(error.path.display(), error.cause, other("Run this as root, in LSF's environment."))
}

pub fn findings(subject: &Subject) -> Vec<Finding> {
    let path = settings_file();
    let settings = match lines::read(&path) {
        Ok(settings) => settings,
        Err(error) => return vec![unreadable(error)],
    };
    let folder = |name| {
        std::env::var_os(name).map(PathBuf::from).or_else(|| Some(lines::setting(&settings, name)?.1.into()))
    };
    let mut findings = Vec::new();
    findings.extend(
        resources(subject, &folder("LSF_CONFDIR").unwrap_or(path.with_file_name("")))
            .unwrap_or_else(|error| vec![unreadable(error)]),
    );
    if let Some(folder) = folder("LSB_CONFDIR") {
        findings.extend(queues(subject, &folder).unwrap_or_else(|error| vec![unreadable(error)]));
    }
    if !subject.inventory.is_empty() {
        let unknown = || {
            UNREADABLE.at(path.display(), "LSF_SERVERDIR is not set", other("Run this in LSF's environment."))
        };
        findings.extend(
            folder("LSF_SERVERDIR").map_or_else(|| vec![unknown()], |folder| links(subject, &folder)),
        );
        findings.extend(service().into_iter().chain(denial()).chain(native_gpus(&settings)));
    }
    findings
}

fn resources(subject: &Subject, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let shared_file = folder.join("lsf.shared");
    let shared = conf::read(&shared_file)?;
    let is_here = |path: &PathBuf| path.exists();
    let clusters =
        conf::sections(&shared, "Cluster").into_iter().flat_map(|section| section.body.iter().skip(1));
    let cluster_file = clusters
        .filter_map(|(_, row)| Some(folder.join(format!("lsf.cluster.{}", conf::cells(row).first()?))))
        .find(is_here);
    let cluster_file = cluster_file.unwrap_or(folder.join("lsf.cluster.NAME"));
    let cluster = conf::read(&cluster_file)?;
    let names = subject.inventory.counts().into_keys().map(lsf::resources::of_type);
    let of_name = |name: String| {
        [
            resources::declaration(&shared_file, &shared, &name),
            resources::location(&cluster_file, &cluster, &name),
        ]
    };
    Ok(names.flat_map(of_name).flatten().collect())
}

fn native_gpus(settings: &Lines) -> Vec<Finding> {
    const ENFORCE: &str = "LSB_RESOURCE_ENFORCE";
    let is_gpu = |word: &&str| word.eq_ignore_ascii_case("gpu");
    let enforced = lines::setting(settings, ENFORCE)
        .filter(|(_, value)| value.split_whitespace().any(|word| is_gpu(&word)));
    let of_filter = enforced.map(|(place, value)| {
        let rest: Vec<_> = value.split_whitespace().filter(|word| !is_gpu(word)).collect();
        NATIVE.in_file(
            format!("{ENFORCE} has gpu"),
            replace(place, (!rest.is_empty()).then(|| format!("{ENFORCE}=\"{}\"", rest.join(" ")))),
        )
    });
    let detected =
        lines::setting(settings, "LSF_GPU_AUTOCONFIG").filter(|(_, value)| value.eq_ignore_ascii_case("Y"));
    let of_pool = detected.map(|(place, _)| {
        NATIVE_POOL.in_file(
            "LSF offers this host's GPUs to `-gpu` jobs too",
            replace(place, ["LSF_GPU_AUTOCONFIG=N"]),
        )
    });
    let caution = || other("Hosts that stay with `-gpu` need an lsf.conf of their own that keeps the line.");
    of_filter.into_iter().chain(of_pool).map(|finding| finding.then(caution())).collect()
}

/// IBM keeps the file in `CLUSTER/configdir`, and volclava in the folder itself.
fn queues(subject: &Subject, folder: &Path) -> Result<Vec<Finding>, ReadError> {
    let of_clusters = Tree::at(folder)
        .names("")?
        .into_iter()
        .map(|cluster| folder.join(cluster).join("configdir/lsb.queues"));
    let lines =
        conf::read(&of_clusters.into_iter().find(|path| path.exists()).unwrap_or(folder.join("lsb.queues")))?;
    let mut findings = Vec::new();
    for queue in conf::sections(&lines, "Queue") {
        let name = lines::setting(queue.body, "QUEUE_NAME").map_or("a queue", |(_, name)| name);
        for (key, ours, mark) in site_config::queue_settings(&subject.prefix) {
            let cure = match lines::setting(queue.body, key) {
                Some((_, value)) if value.contains(mark) => continue,
                Some((place, theirs)) if key == "PRE_EXEC" => {
                    replace(place, [format!("{key} = {ours} && {theirs}")])
                }
                Some((place, theirs)) => {
                    replace(place, [format!("{key} = {}", ours.replace("%USRCMD", &with_command(theirs)))])
                }
                None => replace(&queue.end.0, [&format!("{key} = {ours}"), &queue.end.1]),
            };
            findings.push(QUEUE.in_file(format!("{name} lacks our {key}"), cure));
        }
    }
    Ok(findings)
}

fn with_command(starter: &str) -> String {
    if starter.contains("%USRCMD") { starter.to_owned() } else { format!("{starter} %USRCMD") }
}

fn links(subject: &Subject, folder: &Path) -> Vec<Finding> {
    let ours = |name| subject.prefix.join(site_config::FILES).join(name);
    let leads_to = |link, name| {
        fs::canonicalize(folder.join(link))
            .is_ok_and(|file| fs::canonicalize(ours(name)).is_ok_and(|own| own == file))
    };
    let word = |path: PathBuf| quoted(&path.to_string_lossy());
    let link = |link, name| run(format!("ln -sf {} {}", word(ours(name)), word(folder.join(link))));
    // Another installation of ours is no file of the site's.
    let is_the_sites = |link| {
        folder.join(link).exists()
            && !fs::read_link(folder.join(link))
                .is_ok_and(|target| target.to_string_lossy().contains(site_config::FILES))
    };
    let mut findings = Vec::new();
    // IBM's MELIM starts every `elim.*`. volclava has none, and starts only `elim`.
    let elim = if folder.join("melim").exists() { "elim.gpufence" } else { "elim" };
    if !leads_to(elim, "elim.gpufence") {
        let cure = if is_the_sites(elim) {
            other(format!("Move your own {elim} away, and check again."))
        } else {
            link(elim, "elim.gpufence")
        };
        findings.push(LINK.at(folder.display(), format!("its {elim} is not our elim"), cure));
    }
    if !leads_to("eexec", "eexec") {
        let mut finding = LINK.at(folder.display(), "its eexec is not ours", link("eexec", "eexec"));
        if is_the_sites("eexec") {
            finding.cure.insert(
                0,
                run(format!(
                    "mv --backup=numbered {} {}",
                    word(folder.join("eexec")),
                    word(folder.join("eexec.site"))
                )),
            );
        }
        findings.push(finding);
    }
    findings
}

fn service() -> Option<Finding> {
    let error = UnixStream::connect(SOCKET).err()?;
    Some(SERVICE.at(
        SOCKET,
        format!("the service does not answer: {error}"),
        run("systemctl restart gpufence-lsf"),
    ))
}

fn denial() -> Option<Finding> {
    if !rustix::process::geteuid().is_root() {
        return Some(UNREADABLE.at(
            "sbatchd and res",
            "only root can find LSF's daemons",
            other("Run this as root."),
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
