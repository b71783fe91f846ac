//! Checks that stock Slurm finds the node's GPUs, as it must in audit mode, and that slurmd survives its `AutoDetect`,
//! as it must in any mode.

use std::collections::BTreeSet;
use std::io;
use std::process::Command;
use std::time::Duration;

use engine::discover::tree::Tree;
use gpufence::slurm::controller::CONF_VARIABLE;
use gpufence::slurm::hostlist::HostList;
use gpufence::slurm::release::Release;
use kernel::command;
use kernel::users::is_root;
use model::inventory::Inventory;

use super::gres_conf::{REFUSED, names_node, remove_node_step};
use super::{Site, UNREADABLE};
use crate::check::finding::{Finding, Kind, append, error, manual, replace};
use crate::setup::slurm::conf::Line;
use crate::setup::slurm::existing::GresLine;
use crate::setup::slurm::stock;

pub const INVALID: Kind =
    error("slurm-audit-invalid", "Slurm marks the node invalid, or jobs open GPUs that are not theirs");

/// The values of `AutoDetect` that look for GPUs. Slurm accepts any value that contains one of them.
const DETECTORS: [&str; 6] = ["nvml", "rsmi", "oneapi", "nrt", "nvidia", "full"];
/// The first release that refuses a resource whose cores are not whole sockets.
const WHOLE_SOCKETS_ONLY: Release = Release::new(24, 11, 0);
/// How long `slurmd -G` may take. It loads the vendor's library.
const DETECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// What came of asking slurmd which GPUs it detects.
enum Detection {
    /// It printed this.
    Found(String),
    /// It stopped or crashed, for this cause.
    Fails(String),
    NotAsked(String),
}

/// Reports it if slurmd fails at the `AutoDetect` of the node called `name`, or if in audit mode stock Slurm would not
/// find the GPUs that slurm.conf gives to it.
pub fn finding(site: &Site, name: &str, inventory: &Inventory) -> Option<Finding> {
    if inventory.offered().is_empty() || !inventory.all_faults().is_empty() {
        return None;
    }
    let lines = || site.existing.gres_conf.iter().filter(|line| line.get("AutoDetect").is_some());
    let own_line = lines().find(|line| names_node(line, name));
    let line = own_line.or_else(|| lines().rfind(|line| line.starts_with("AutoDetect")));
    let value = line.and_then(|line| line.get("AutoDetect")).unwrap_or("off").to_ascii_lowercase();
    let problem = match line.filter(|_| DETECTORS.iter().any(|detector| value.contains(detector))) {
        Some(line) => match ask_slurmd(site, name) {
            Detection::Found(log) if site.is_audit => {
                format!("with AutoDetect={value}, {}", describe_bad_detection(site, &log, inventory)?)
            }
            Detection::Found(_) => return None,
            Detection::Fails(cause) => {
                let fix = match own_line {
                    Some(line) => replace(&line.place, [line.with("AutoDetect", "off")]),
                    None => append(&line.place.file, [format!("NodeName={name} AutoDetect=off")]),
                };
                return Some(REFUSED.at(
                    &line.place,
                    format!("with AutoDetect={value}, `slurmd -G` fails: {cause}"),
                    fix,
                ));
            }
            Detection::NotAsked(cause) => {
                let problem = format!("slurmd was not asked what AutoDetect finds: {cause}");
                let fix = manual("Start munged, and check again as root and without --release.");
                return site.is_audit.then(|| UNREADABLE.at(&line.place, problem, fix));
            }
        },
        None if !site.is_audit => return None,
        None if value == "off" => describe_unlisted_gpu(site, inventory)?,
        None => format!(
            "Slurm does not know AutoDetect={value:.40}, and {}",
            describe_unlisted_gpu(site, inventory)?
        ),
    };
    Some(with_stock_lines(site, name, inventory, problem))
}

/// Makes a finding whose fix replaces the node's lines for GPUs with those that `gpufence config slurm --stock` prints.
fn with_stock_lines(site: &Site, name: &str, inventory: &Inventory, problem: String) -> Finding {
    let path = site.existing.path.with_file_name("gres.conf");
    let has_gpus = |line: &Line| {
        let mut for_gpus = site.existing.gres_lines.iter().filter(|listed| listed.is_for_gpus());
        for_gpus.any(|listed| listed.line.place == line.place)
    };
    let is_replaced = |line: &&Line| has_gpus(line) || (line.get("Name").is_none() && names_node(line, name));
    // The last line comes first, so that each step's line numbers still hold.
    let mut fix: Vec<_> = site
        .existing
        .gres_conf
        .iter()
        .rev()
        .filter(is_replaced)
        .map(|line| remove_node_step(line, name))
        .collect();
    let text = stock::gres_conf(inventory, name, &site.existing, Some(&Tree::live()));
    fix.push(append(&path, text.lines().filter(|line| !line.starts_with('#'))));
    Finding { kind: INVALID, place: path.display().to_string(), problem, fix }
}

/// Says why the node's lines in gres.conf do not give stock Slurm exactly the offered units, if they do not.
fn describe_unlisted_gpu(site: &Site, inventory: &Inventory) -> Option<String> {
    let offered = inventory.offered();
    for found in &offered {
        match site.existing.gres_line_for(found.unit) {
            None => return Some(format!("no line of gres.conf has the file of {}", found.unit.name)),
            Some(line) if line.get("Type").is_none() => {
                return Some(format!("{} has no Type=, and so matches no GPU in slurm.conf", line.place));
            }
            Some(_) => {}
        }
    }
    let devices: u64 = site.existing.gpu_lines().map(GresLine::device_count).sum();
    (devices != offered.len() as u64)
        .then(|| format!("gres.conf lists {devices} GPUs, and the node offers {}", offered.len()))
}

/// Runs `slurmd -G`, which prints the GPUs that slurmd would report and exits.
fn ask_slurmd(site: &Site, name: &str) -> Detection {
    if !is_root() || !site.is_installed {
        return Detection::NotAsked("only root can ask it, and only about the installed release".to_owned());
    }
    let run = |program| {
        let mut slurmd = Command::new(program);
        slurmd.args(["-G", "-N", name]).env(CONF_VARIABLE, &site.existing.path);
        command::output(&mut slurmd, DETECTION_TIMEOUT, 1 << 20)
    };
    let is_missing = |cause: &io::Error| cause.kind() == io::ErrorKind::NotFound;
    let output = match run("slurmd")
        .or_else(|cause| if is_missing(&cause) { run("/usr/sbin/slurmd") } else { Err(cause) })
    {
        Ok(output) => output,
        Err(cause) => return Detection::NotAsked(cause.to_string()),
    };
    let log = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    match log.lines().find(|line| line.contains("fatal: ")) {
        _ if output.status.success() => Detection::Found(log.into_owned()),
        _ if log.to_ascii_lowercase().contains("munge") => {
            Detection::NotAsked("munged does not answer".to_owned())
        }
        Some(fatal) => Detection::Fails(fatal.to_owned()),
        None if output.status.code().is_none() => Detection::Fails(output.status.to_string()),
        None => Detection::NotAsked(log.lines().last().unwrap_or("it failed").to_owned()),
    }
}

/// Says what is wrong with the GPUs in the `log` of `slurmd -G`, if anything is.
fn describe_bad_detection(site: &Site, log: &str, inventory: &Inventory) -> Option<String> {
    let value =
        |line: &str, key: &str| Some(line.split(' ').find_map(|word| word.strip_prefix(key))?.to_owned());
    let gpus: Vec<_> = log
        .lines()
        .filter(|line| line.contains("Gres Name=gpu ") && value(line, "File=").is_some())
        .collect();
    let found: usize = gpus.iter().filter_map(|line| value(line, "Count=")?.parse::<usize>().ok()).sum();
    let offered = inventory.offered().len();
    if found != offered {
        return Some(format!("slurmd finds {found} of the {offered} GPUs in slurm.conf"));
    }
    let mut cores = gpus.iter().filter_map(|line| value(line, "Cores=")).filter(|cores| cores != "(null)");
    cores
        .find_map(|cores| describe_bad_cores(site, &cores))
        .map(|problem| format!("a GPU's Cores= {problem}"))
}

/// Says, in words that follow the key's name, why Slurm refuses `list` as the cores of a device on this node. The
/// topology is the machine's, unless `SlurmdParameters` has Slurm take that of the node's line.
pub fn describe_bad_cores(site: &Site, list: &str) -> Option<String> {
    let numbers = format!("[{}]", list.trim_matches(['[', ']'])).parse::<HostList>();
    let Ok(numbers) = numbers else { return Some("is not a list of cores such as 0-15".to_owned()) };
    let listed: BTreeSet<u64> = numbers.names().iter().filter_map(|number| number.parse().ok()).collect();
    let machine = stock::cores_in(&Tree::live(), "cpu/online")?;
    let packages: BTreeSet<_> = machine.iter().map(|&(package, _)| package).collect();
    let parameters = site.existing.setting("SlurmdParameters").unwrap_or_default().to_ascii_lowercase();
    let is_overridden = parameters.contains("config_overrides") || parameters.contains("as_socket");
    let line = site.existing.node_line.as_ref().filter(|_| is_overridden);
    let configured = line.and_then(|line| line.get("CoresPerSocket")?.parse::<u32>().ok()).map(u64::from);
    let cores = machine.len() as u64;
    let per_socket = configured.or(cores.checked_div(packages.len() as u64)).filter(|&count| count > 0)?;
    if listed.last().is_some_and(|&last| last >= cores) {
        return Some(format!(
            "goes past the last core, {}; Slurm numbers cores here, and not threads",
            cores - 1
        ));
    }
    let is_partly_listed = |socket: &u64| {
        listed.range(socket * per_socket..(socket + 1) * per_socket).count() as u64 != per_socket
    };
    let socket = listed.iter().map(|core| core / per_socket).find(is_partly_listed)?;
    let (first, last) = (socket * per_socket, (socket + 1) * per_socket - 1);
    let is_refused = site.release.is_none_or(|release| release >= WHOLE_SOCKETS_ONLY);
    is_refused.then(|| format!("has only some of the cores {first}-{last}, which make one socket"))
}
