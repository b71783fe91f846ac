//! `srun` against stock Slurm.

use std::path::Path;

use serde_json::Value;
use testbed::cluster::{Cluster, Configuration};
use testbed::hardware::Hardware;
use testbed::machine::{Machine, Platform, as_user};
use testbed::nodes;

use crate::timing::{alternate, hyperfine, parse_times};

const SRUN: &str = "srun --gpus=1 true";

pub fn run(platform: &Platform, payload: &Path) {
    println!(
        "{SRUN:<40}{:>10}{:>14}{:>12}{:>22}",
        "gpufence", "stock Slurm", "difference", "slurmstepd's more kB"
    );
    let amd = [1, 8, 32, 64, 640].map(|units| (format!("{units} AMD units"), crate::command::node(units)));
    for (name, node) in amd.into_iter().chain([("4 NVIDIA GPUs".to_owned(), nodes::four_k80())]) {
        let kinds = [("", ""), (", with an extern step", "PrologFlags=Contain")];
        for (suffix, prolog_flags) in kinds.into_iter().take(if name.starts_with("32") { 2 } else { 1 }) {
            let [ours, stock] =
                [false, true].map(|is_stock| cluster(platform, payload, &node, prolog_flags, is_stock));
            let srun = |cluster: &Cluster| parse_times(&cluster.ok(&as_user(&hyperfine(SRUN, 10))));
            let memory = alternate(8, [&|| resident_kilobytes(&ours), &|| resident_kilobytes(&stock)]);
            let more_memory = memory[0] - memory[1];
            let [ours, stock] = alternate(20, [&|| srun(&ours), &|| srun(&stock)]);
            println!(
                "{:<40}{ours:>10.1}{stock:>14.1}{:>+11.1}%{more_memory:>22.0}",
                format!("{name}{suffix}"),
                100.0 * (ours / stock - 1.0)
            );
        }
    }
}

/// Of the task's parent, with the pages of files that other processes share.
fn resident_kilobytes(cluster: &Cluster) -> Vec<f64> {
    let status = cluster.user("srun --gpus=1 sh -c 'sleep 0.3; grep VmRSS /proc/$PPID/status'");
    vec![status.split_whitespace().nth(1).unwrap().parse().unwrap()]
}

/// Stock Slurm gets a gres.conf with the one file of each unit.
fn cluster(
    platform: &Platform,
    payload: &Path,
    node: &Hardware,
    prolog_flags: &str,
    is_stock: bool,
) -> Cluster {
    let machine = Machine::start(platform, payload, node);
    let mut files = Configuration::as_printed(&machine);
    files.replace_line("PrologFlags=", prolog_flags);
    if is_stock {
        files.use_stock_slurm();
        let report: Value = serde_json::from_str(&machine.ok("gpufence list --json")).unwrap();
        let units =
            report["gpus"].as_array().unwrap().iter().flat_map(|gpu| gpu["units"].as_array().unwrap());
        let line = |unit: &Value| {
            format!("Name=gpu Type={} File={}\n", unit["type"], unit["device_files"][0]).replace('"', "")
        };
        machine.write("/etc/slurm/gres.conf", units.map(line).collect::<String>());
    }
    Cluster::start_from(machine, &files)
}
