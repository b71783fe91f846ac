//! `gpufence config slurm` on a site's existing files.

use std::fs;

use testbed::cluster::printed_part;
use testbed::machine::Output;
use testbed::nodes;

use crate::suite::{Folder, Named, assert_contains, named};

pub const TESTS: &[Named<fn()>] = named![
    the_sites_types_and_other_settings_are_kept,
    gres_conf_decides_where_names_cannot,
    a_type_that_cannot_be_kept_is_named_with_its_uses,
];

fn config(folder: &Folder, files: &[(&str, &str)], options: &[&str]) -> Output {
    files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    let path = folder.join("slurm.conf");
    let start = [
        "config",
        "slurm",
        "--node",
        "gpu07",
        "--slurm-plugins",
        "/stock",
        "--slurm-conf",
        path.to_str().unwrap(),
    ];
    folder.run(&[&start, options].concat())
}

fn settings(output: &Output) -> String {
    let part = printed_part(&output.stdout, "/etc/gpufence/config.toml");
    part.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect::<Vec<_>>().join("\n")
}

fn the_sites_types_and_other_settings_are_kept() {
    let folder = Folder::of(&nodes::mig_and_whole());
    let gres = "gpu:H100:2,gpu:a100:1,gpu:3g.20gb:1,gpu:1g.5gb:2,nic:2";
    let nodes = format!(
        "NodeName=DEFAULT Gres=gpu:t4:1\nNodeName=cpu1\nnodename=DEFAULT \\\n  gres={gres}\nNodeName=gpu[01-16]\n"
    );
    let main =
        "GresTypes=gpu,nic # both\r\nTaskPlugin=affinity\r\nPluginDir=/site:/stock\r\ninclude nodes.conf\r\n";
    let output = config(&folder, &[("slurm.conf", main), ("nodes.conf", &nodes)], &[]);
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    let renames = "[types]\n\"a100_1g.5gb\" = \"1g.5gb\"\n\"a100_3g.20gb\" = \"3g.20gb\"\n\"a100_40gb\" = \"a100\"\n\"h100\" = \"H100\"";
    assert_eq!(settings(&output), renames);
    let node_line = format!("NodeName=gpu07 Gres={gres}");
    for line in [
        &node_line,
        "GresTypes=gpu,nic",
        "TaskPlugin=affinity,task/cgroup",
        "PluginDir=/usr/local/lib/gpufence/slurm:/site:/stock",
    ] {
        assert_contains(&output.stdout, &format!("\n{line}\n"));
    }

    let saved = config(
        &folder,
        &[("config.toml", renames)],
        &["--config", folder.join("config.toml").to_str().unwrap()],
    );
    assert!(saved.stdout.starts_with("### slurm.conf") && saved.stdout.contains(&node_line), "{saved:?}");
}

fn gres_conf_decides_where_names_cannot() {
    let folder = Folder::of(&nodes::both_vendors());
    let gres_conf = "NodeName=gpu[01-09] Name=gpu Type=small File=/dev/nvidia0\nNodeName=gpu10 Name=gpu Type=small File=/dev/nvidia1
        Name=GPU Type=big File=/dev/nvidia1\n";
    let output = config(
        &folder,
        &[("slurm.conf", "NodeName=gpu07 Gres=gpu:big:1,gpu:small:1"), ("gres.conf", gres_conf)],
        &[],
    );
    let expected =
        "withhold = [\"0000:03:00.0\", \"0000:63:00.0\"]\n[types]\n\"l40s\" = \"big\"\n\"t4\" = \"small\"";
    assert_eq!(settings(&output), expected);
    let lines = "NodeName=gpu07 AutoDetect=off Name=gpu Type=big File=/dev/nvidia1 Flags=nvidia_gpu_env\n\
        NodeName=gpu07 AutoDetect=off Name=gpu Type=small File=/dev/nvidia0 Flags=nvidia_gpu_env\n";
    assert!(config(&folder, &[], &["--stock"]).stdout.ends_with(lines));
}

fn a_type_that_cannot_be_kept_is_named_with_its_uses() {
    let folder = Folder::of(&nodes::partitioned());
    let main = "NodeName=gpu07 Gres=gpu:mi355x:8,shard:64\nPartitionName=p TRESBillingWeights=\"CPU=1,GRES/gpu:mi355x=8\"\n";
    let output = config(&folder, &[("slurm.conf", main)], &[]);
    assert_contains(&output.stdout, "\nNodeName=gpu07 Gres=gpu:mi355x_qpx:32,shard:64\n");
    assert_contains(&output.stderr, "slurm.conf:1: no type of this node could be matched to gpu:mi355x:8");
    assert_contains(
        &output.stderr,
        &format!("and TRESBillingWeights at {}:2", folder.join("slurm.conf").display()),
    );
}
