//! `gpufence why` on a synthetic cluster, against `jq length` on the same file.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use testbed::machine::{Machine, Platform};
use testbed::nodes;

use crate::timing::middle_mean;

const JOBS_PER_NODE: usize = 10;

pub fn run(platform: &Platform, payload: &Path) {
    let folder = payload.join("opt/data");
    fs::create_dir(&folder).unwrap();
    let machine = Machine::start(platform, payload, &nodes::without_gpus());
    println!(
        "{:<32}{:>10}{:>12}{:>8}{:>12}{:>12}",
        "gpufence why", "gpufence", "jq length", "times", "memory, MB", "input, MB"
    );
    for size in [1_000, 10_000] {
        for (scheduler, job, write) in
            [("Kubernetes", "app-0", kubernetes as fn(&Path, usize)), ("PBS", "0", pbs)]
        {
            write(&folder.join("input"), size);
            let measure = |command: &str, runs| {
                let script = format!(
                    "command time --quiet --format='%e %M' {command} /opt/data/input 2>&1 >/tmp/answer || (($? == 1))"
                );
                let samples: Vec<Vec<f64>> = (0..runs)
                    .map(|_| {
                        machine.ok(&script).split_whitespace().map(|word| word.parse().unwrap()).collect()
                    })
                    .collect();
                (
                    1000.0 * middle_mean(samples.iter().map(|sample| sample[0]).collect()),
                    samples[0][1] / 1000.0,
                )
            };
            let (ours, memory) = measure(&format!("gpufence why {job} --from"), 5);
            assert!(machine.ok("head -1 /tmp/answer").contains("must wait: no node has room"));
            let (jq, _) = measure("jq length", 1);
            let megabytes = fs::metadata(folder.join("input")).unwrap().len() / 1_000_000;
            println!(
                "{:<32}{ours:>10.0}{jq:>12.0}{:>8.1}{memory:>12.0}{megabytes:>12}",
                format!("{scheduler}, {size} nodes"),
                jq / ours
            );
        }
    }
    fs::remove_dir_all(folder).unwrap();
}

/// Indented as `kubectl` and `pbsnodes` do, as the member `key` of a document.
fn write_list(
    file: &mut impl Write,
    key: &str,
    brackets: [char; 2],
    members: impl Iterator<Item = (String, Value)>,
) {
    write!(file, "{{\n    \"{key}\": {}", brackets[0]).unwrap();
    for (index, (name, member)) in members.enumerate() {
        let mut text = Vec::new();
        let formatter = serde_json::ser::PrettyFormatter::with_indent(b"    ");
        member.serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter)).unwrap();
        let text = String::from_utf8(text).unwrap().replace('\n', "\n        ");
        write!(file, "{}\n        {name}{text}", if index > 0 { "," } else { "" }).unwrap();
    }
    writeln!(file, "\n    {}\n}}", brackets[1]).unwrap();
}

/// The first pod waits, and each other takes a tenth of its node.
fn kubernetes(path: &Path, size: usize) {
    let time = "2026-01-02T03:04:05Z";
    let conditions = |kinds: &[&str]| {
        Vec::from_iter(
            kinds.iter().map(|kind| json!({"lastTransitionTime": time, "status": "True", "type": kind})),
        )
    };
    let node = |number| {
        let stock = json!({"cpu": "64", "ephemeral-storage": "95087093603", "memory": "527000000Ki", "nvidia.com/gpu": "8", "pods": "110"});
        let labels: Value =
            (0..20).map(|label| (format!("feature.node.kubernetes.io/cpu-{label}"), "true")).collect();
        let images = Vec::from_iter((0..10).map(|image| json!({"names": [format!("registry.example/image-{image}@sha256:{image:064}")], "sizeBytes": 1 << 30})));
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"creationTimestamp": time, "labels": labels, "name": format!("node-{number}")},
            "spec": {}, "status": {"allocatable": stock, "capacity": stock, "conditions": conditions(&["Ready"]), "images": images}})
    };
    let pod = |number: usize| {
        let cpu = if number == 0 { "32".to_owned() } else { format!("{}m", 6000 + number % 397) };
        let resources = json!({"limits": {"memory": "16Gi"}, "requests": {"cpu": cpu, "memory": "16Gi"}});
        let variables = Vec::from_iter(
            (0..4).map(|variable| json!({"name": format!("SETTING_{variable}"), "value": "some value"})),
        );
        let container = json!({"env": variables, "image": "registry.example/app:1.2.3", "name": "main", "resources": resources,
            "volumeMounts": [{"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": "access", "readOnly": true}]});
        let status = json!({"containerID": format!("containerd://{number:064}"), "name": "main", "ready": true, "resources": resources, "state": {"running": {"startedAt": time}}});
        json!({"apiVersion": "v1", "kind": "Pod",
            "metadata": {"creationTimestamp": time, "labels": {"app": "app"}, "name": format!("app-{number}"), "namespace": format!("team-{}", number % 50)},
            "spec": {"containers": [container], "nodeName": if number == 0 { String::new() } else { format!("node-{}", number % size) }, "restartPolicy": "Never",
                "tolerations": [{"effect": "NoExecute", "key": "node.kubernetes.io/not-ready", "operator": "Exists", "tolerationSeconds": 300}]},
            "status": {"conditions": conditions(&["Initialized", "Ready", "ContainersReady", "PodScheduled"]), "containerStatuses": [status], "phase": "Running"}})
    };
    let items =
        (0..size).map(node).chain((0..JOBS_PER_NODE * size).map(pod)).map(|item| (String::new(), item));
    write_list(&mut BufWriter::new(File::create(path).unwrap()), "items", ['[', ']'], items);
}

fn pbs(path: &Path, size: usize) {
    let vnode = |number| {
        let name = format!("node{number}");
        let stock = json!({"arch": "linux", "gpu_model": "h100", "host": name, "mem": "512gb", "ncpus": 64, "ngpus": 8, "vnode": name});
        let vnode = json!({"Mom": name, "Port": 15002, "ntype": "PBS", "state": "free", "jobs": [format!("{number}.head")], "resources_available": stock,
            "resources_assigned": {"mem": "167772160kb", "ncpus": 60 + number % 3}, "sharing": "default_shared"});
        (format!("{name:?}:"), vnode)
    };
    let job = |number: usize| {
        let (time, select) = ("Thu Dec 31 22:22:15 2026", "1:mem=16gb:ncpus=6:ngpus=1");
        let variables: Value = ["HOME", "LANG", "LOGNAME", "PATH", "WORKDIR", "SYSTEM", "QUEUE", "HOST"]
            .iter()
            .map(|name| (format!("PBS_O_{name}"), "/home/user01/run"))
            .collect();
        let job = json!({"Job_Name": "job", "Job_Owner": "user01@head", "job_state": if number == 0 { "Q" } else { "R" }, "queue": "workq", "server": "head",
            "ctime": time, "mtime": time, "qtime": time, "etime": time, "Error_Path": "head:/home/user01/run/job.e1", "Output_Path": "head:/home/user01/run/job.o1",
            "exec_vnode": format!("(node{}:mem=16777216kb:ncpus=6)", number % size), "Hold_Types": "n", "Priority": 0, "Rerunable": "True",
            "resources_used": {"cpupercent": 0, "cput": "00:00:00", "mem": "0kb", "ncpus": 6, "walltime": "00:00:00"},
            "Resource_List": {"mem": "16gb", "ncpus": 6, "nodect": 1, "place": "free", "select": select, "walltime": "168:00:00"},
            "schedselect": select, "Variable_List": variables, "Submit_arguments": format!("-l select={select} job.sh"), "project": "_pbs_project_default"});
        (format!("\"{number}.head\":"), job)
    };
    let mut file = BufWriter::new(File::create(path).unwrap());
    write_list(&mut file, "nodes", ['{', '}'], (0..size).map(vnode));
    write_list(&mut file, "Jobs", ['{', '}'], (0..JOBS_PER_NODE * size).map(job));
}
