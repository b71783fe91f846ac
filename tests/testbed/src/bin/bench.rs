//! `make bench`: times gpufence beside its peers, on the same synthetic nodes and in one run.

use std::path::Path;
use std::process::ExitCode;

use serde_json::Value;
use testbed::cluster::{Cluster, Configuration};
use testbed::hardware::Hardware;
use testbed::machine::{Cgroups, Machine, Platform, as_user};
use testbed::nodes;
use testbed::supplies::{self, Root};

const ROCM_SMI: &str = "rocm-smi --showbus --showuniqueid";
const SRUN: &str = "srun --gpus=1 true";

fn main() -> ExitCode {
    let platform = Platform::for_slurm(Root::Benchmark, Cgroups::for_slurm_here());
    if let Some(obstacle) = platform.obstacle() {
        eprintln!("The benchmark cannot run: {obstacle}.");
        return ExitCode::from(2);
    }
    let payload = supplies::payload();
    println!("Medians in milliseconds, on synthetic nodes and cgroup {}.\n", platform.cgroups.name());

    println!(
        "{:<24}{:>15}{:>12}{:>14}{:>20}",
        "", "gpufence list", "rocm-smi", "times faster", "gpufence run true"
    );
    for (units, node) in [
        (8, nodes::mi355x("SPX", "NPS1", 1)),
        (32, nodes::partitioned()),
        (64, nodes::mi355x("CPX", "NPS1", 8)),
    ] {
        let machine = Machine::start(&platform, payload.path(), &node);
        assert_eq!(
            machine.ok(ROCM_SMI).matches("PCI Bus: 0000").count(),
            units,
            "rocm-smi must do the whole job"
        );
        // First, so that `list` finds a snapshot to look at, as it does on a compute node.
        let unit = if units == 8 { "gpu1" } else { "gpu1p1" };
        let run = median(times(&machine, &format!("gpufence run --units {unit} true"), 100));
        let [ours, theirs] =
            alternate(10, [&|| times(&machine, "gpufence list", 30), &|| times(&machine, ROCM_SMI, 3)]);
        println!(
            "{:<24}{ours:>15.2}{theirs:>12.1}{:>14.0}{run:>20.2}",
            format!("{units} AMD units"),
            theirs / ours
        );
    }

    println!("\n{SRUN:<40}{:>10}{:>14}{:>12}", "gpufence", "stock Slurm", "difference");
    for (name, node) in [
        ("32 AMD partitions", nodes::partitioned()),
        ("64 AMD partitions", nodes::mi355x("CPX", "NPS1", 8)),
        ("4 NVIDIA GPUs", nodes::four_k80()),
    ] {
        for (suffix, prolog_flags) in [("", ""), (", with an extern step", "PrologFlags=Contain")] {
            let [ours, stock] = [false, true]
                .map(|is_stock| cluster(&platform, payload.path(), &node, prolog_flags, is_stock));
            let srun = |cluster: &Cluster| parse_times(&cluster.ok(&as_user(&hyperfine(SRUN, 10))));
            let [ours, stock] = alternate(20, [&|| srun(&ours), &|| srun(&stock)]);
            println!(
                "{:<40}{ours:>10.1}{stock:>14.1}{:>+11.1}%",
                format!("{name}{suffix}"),
                100.0 * (ours / stock - 1.0)
            );
        }
    }
    ExitCode::SUCCESS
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

/// Takes turns, so that whatever else the machine does falls on both alike.
fn alternate(rounds: u32, contenders: [&dyn Fn() -> Vec<f64>; 2]) -> [f64; 2] {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        samples.iter_mut().zip(contenders).for_each(|(samples, contender)| samples.extend(contender()));
    }
    samples.map(median)
}

fn hyperfine(command: &str, runs: u32) -> String {
    format!(
        "hyperfine --shell=none --style=none --warmup=1 --runs={runs} --export-json=/tmp/times-$UID '{command}'; cat /tmp/times-$UID"
    )
}

fn times(machine: &Machine, command: &str, runs: u32) -> Vec<f64> {
    parse_times(&machine.ok(&hyperfine(command, runs)))
}

fn parse_times(json: &str) -> Vec<f64> {
    let report: Value = serde_json::from_str(json).unwrap();
    report["results"][0]["times"]
        .as_array()
        .unwrap()
        .iter()
        .map(|seconds| 1000.0 * seconds.as_f64().unwrap())
        .collect()
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
