//! On saved output, as commands really print it and as people save it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use testbed::machine::Output;

use super::counts;
use crate::suite::{Folder, Named, assert_contains, gpufence, named};

pub const TESTS: &[Named<fn()>] = named![
    the_missing_label_is_named_and_the_offline_host_is_not,
    a_busy_type_is_told_from_a_missing_one,
    what_pbs_prints_badly_is_read,
    files_are_read_however_they_were_saved,
    slurms_spellings_of_gres_are_read,
    slurms_spellings_of_exclusive_are_read,
    a_job_that_is_too_large_is_told_what_the_nodes_have,
    other_input_is_refused_with_the_file_and_the_cause,
    names_and_comments_stay_text,
    thousands_of_nodes_fold_into_a_few_lines,
    a_scheduler_that_fails_or_hangs_is_named,
];

const TICKET: [&str; 4] = ["pbsnodes-av.json", "qstat-f.as-user.json", "qstat-Qf.json", "qstat-Bf.json"];

pub fn sample(name: &str) -> PathBuf {
    testbed::supplies::project().join("tests/scheduler_output").join(name)
}

fn run(command: &[&str], files: impl IntoIterator<Item = PathBuf>) -> Output {
    let files: Vec<_> = files.into_iter().collect();
    gpufence(
        &[command, &["--from"], &files.iter().map(|file| file.to_str().unwrap()).collect::<Vec<_>>()]
            .concat(),
    )
}

pub fn run_on<T: AsRef<[u8]>>(command: &[&str], contents: &[T]) -> Output {
    let folder = Folder::empty();
    let save = |(number, content): (usize, &T)| {
        let path = folder.join(&format!("file{number}"));
        fs::write(&path, content).unwrap();
        path
    };
    run(command, contents.iter().enumerate().map(save))
}

pub fn label_missing(files: &[&str]) -> Output {
    run(&["why", "1"], files.iter().map(|name| sample("label_missing").join(name)))
}

fn the_missing_label_is_named_and_the_offline_host_is_not() {
    let output = label_missing(&TICKET);
    assert_eq!(output.status, 1);
    let headline = output.stdout.lines().next().unwrap();
    assert_contains(
        headline,
        "can never run as asked: it needs qlist=devGpuHost on every vnode that it uses",
    );
    assert_contains(headline, "node0115[0], node0115[1], node0115[2] and 5 more");
    assert_contains(&output.stdout, "node0115[6],node0115[7] resources_available.qlist = devGpuHost'");
    assert!(!output.stdout.contains("node0073"));
    let as_text =
        ["pbsnodes-a.json", "pbsnodes-av.txt", "qstat-f.txt", "qstat-Qf.txt", "qmgr-list-resource.txt"];
    assert_eq!(label_missing(&as_text).stdout, output.stdout);
    // The queue adds the label, so without its defaults there is no telling.
    assert_contains(&label_missing(&TICKET[..2]).stdout, "may or may not fit");
}

fn a_busy_type_is_told_from_a_missing_one() {
    let [nodes, job, queues] =
        [0, 1, 2].map(|file| fs::read_to_string(sample("typed").join(TICKET[file])).unwrap());
    let why = |job: &str| run_on(&["why", "49.head.example.org"], &[nodes.as_str(), job, &queues]).stdout;
    assert_contains(&why(&job), "must wait: no node has room; the nearest, node0115, lacks 1 GPU.\n");
    let misspelt = why(&job.replace("gpu_model=a100", "gpu_model=T4"));
    assert_contains(
        &misspelt,
        "can never run as asked: no node has gpu_model=T4; the most similar name is t4.\n",
    );
    assert_contains(&misspelt, "qalter -l select=1:ngpus=1:ncpus=1:gpu_model=t4 49.head\n");
    assert_eq!(counts(&run_on(&["avail"], &[&nodes]).stdout, "a100_1g.10gb"), "1 0 0 1 0 0");
}

fn what_pbs_prints_badly_is_read() {
    for (release, job) in [("19.1.3", "4"), ("23.06", "79")] {
        let files = [
            sample("typed/pbsnodes-av.json"),
            sample("typed/qstat-Qf.json"),
            sample(&format!("{release}-odd-values.qstat-f.json")),
        ];
        assert_contains(
            &run(&["why", job], files).stdout,
            "there is room on node0115. PBS says: it is held (Hold_Types=u).",
        );
    }
    let repeated = r#"{"pbs_version":"22","Queue":{"gpu-devel":{"default_chunk":{"qlist":"devGpuHost"},"default_chunk":{"mem":"1gb"},"comment":"a\q"}}}"#;
    let [nodes, job] =
        [0, 1].map(|file| fs::read_to_string(sample("label_missing").join(TICKET[file])).unwrap());
    assert_contains(
        &run_on(&["why", "1"], &[nodes.as_str(), &job, repeated]).stdout,
        "it needs qlist=devGpuHost",
    );
}

pub const SLURM_NODES: &str = "NodeName=old CoresPerSocket=4
   CPUAlloc=4 CPUTot=8
   Gres=gpu:4
   GresUsed=gpu:(null):4(IDX:0-3)
   State=MIXED ThreadsPerCore=1

NodeName=new CPUAlloc=2 CPUEfctv=8 CPUTot=9 Gres=gpu:a100_1g.10gb:3(S:0,1),gpu:h100:2(S:0-1),shard:h100:8 \
GresUsed=gpu:a100_1g.10gb:2(IDX:0,2),gpu:h100:0(IDX:N/A),shard:h100:3(0/4,3/4) State=MIXED+PLANNED Partitions=p
";

pub fn pods(nodes: usize) -> String {
    let node = |number| {
        let stock = json!({"cpu": "8", "memory": "8Gi", "pods": "9", "nvidia.com/gpu": "2"});
        json!({"kind": "Node", "metadata": {"name": format!("n{number}")}, "status": {"allocatable": stock}})
    };
    let pod = |name: String, node: String, cpu: usize| {
        let resources = json!({"requests": {"cpu": format!("{cpu}m"), "nvidia.com/gpu": "1"}});
        json!({"kind": "Pod", "metadata": {"name": name}, "spec": {"nodeName": node, "containers": [{"resources": resources}]}})
    };
    let holders =
        (0..nodes).map(|number| pod(format!("p{number}"), format!("n{number}"), 7500 + number % 400));
    let items: Vec<_> =
        (0..nodes).map(node).chain(holders).chain([pod("late".into(), String::new(), 2000)]).collect();
    serde_json::to_string_pretty(&json!({"items": items, "kind": "List"})).unwrap()
}

fn files_are_read_however_they_were_saved() {
    let pbs = ["pbsnodes-av.json", "pbsnodes-av.txt"]
        .map(|name| fs::read_to_string(sample("label_missing").join(name)).unwrap());
    for text in pbs.into_iter().chain([SLURM_NODES.to_owned(), pods(2)]) {
        let (clean, windows) =
            (run_on(&["avail", "--nodes"], &[&text]), format!("\u{feff}\r\n{}", text.replace('\n', "\r\n")));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for variant in [
            vec![windows.as_bytes()],
            vec![&utf16[..]],
            vec![text.replace('\n', " \t\n").as_bytes()],
            vec![text.trim_end().as_bytes()],
            vec![text.as_bytes(); 2],
        ] {
            let output = run_on(&["avail", "--nodes"], &variant);
            assert_eq!((output.status, &output.stdout), (0, &clean.stdout), "{}", output.stderr);
        }
    }
}

fn slurms_spellings_of_gres_are_read() {
    let table = run_on(&["avail"], &[SLURM_NODES]).stdout;
    assert_eq!(
        ["gpu", "a100_1g.10gb", "h100"].map(|name| counts(&table, name)),
        ["4 0 0 4 0 0", "3 1 1 2 0 0", "2 1 1 1 0 0"]
    );
    for gres in ["gpu:h100:2", "gres:gpu:h100:2", "gres/gpu:h100:2", "gres/gpu:h100=2"] {
        let job = format!(
            "JobId=9 ArrayJobId=7 ArrayTaskId=2-5%1 JobName=x\n   JobState=PENDING Reason=Priority\n   TresPerNode={gres}\n"
        );
        let explanation = run_on(&["why", "7_3"], &[SLURM_NODES, &job]).stdout;
        assert_contains(
            &explanation,
            "Job 7_3 must wait: no node has room; the nearest, new, lacks 1 h100 GPU.\n",
        );
        assert_contains(&explanation, "Slurm says: Priority.");
    }
}

fn slurms_spellings_of_exclusive_are_read() {
    for (sharing, verdict) in [
        ("OverSubscribe=OK", "fits_now"),
        ("OverSubscribe=NO Exclusive=NO", "fits_now"),
        ("OverSubscribe=NO", "must_wait"),
        ("OverSubscribe=NO Exclusive=NODE", "must_wait"),
        ("OverSubscribe=USER", "unknown"),
        ("OverSubscribe=NO Exclusive=USER", "unknown"),
    ] {
        let job =
            format!("JobId=9 JobName=x\n   JobState=PENDING\n   {sharing}\n   TresPerNode=gpu:h100:1\n");
        let report = run_on(&["why", "9", "--json"], &[SLURM_NODES, &job]).stdout;
        assert_contains(&report, &format!(r#""verdict": "{verdict}""#));
    }
}

fn a_job_that_is_too_large_is_told_what_the_nodes_have() {
    let explanation = run_on(&["why", "--gres=gpu:h100:3"], &[SLURM_NODES]).stdout;
    assert_contains(&explanation, "old: has no h100\n");
    assert_contains(&explanation, "new: has only 2 h100 GPUs in total\n");

    let node = |name| {
        format!("{name}\n  state = free\n  resources_available.ncpus = 64\n  resources_available.ngpus = 8\n")
    };
    let nodes = [node("a"), node("b")];
    for (node_count, select, place, expected) in [
        (1, "2:ngpus=8", "free", "it needs 16 GPUs, and the only node that qualifies has 8.\n"),
        (2, "3:ngpus=8", "free", "it needs 24 GPUs, and the 2 nodes that qualify together have 16.\n"),
        (2, "3:ngpus=1", "scatter", "it needs 3 separate nodes, and only 2 nodes qualify.\n"),
        (2, "3:ngpus=5", "free", "its pieces cannot all be placed on the 2 nodes that qualify"),
    ] {
        let job = format!(
            "Job Id: 1.s\n  job_state = Q\n  schedselect = {select}\n  Resource_List.place = {place}\n"
        );
        assert_contains(&run_on(&["why", "1"], &[nodes[..node_count].concat(), job]).stdout, expected);
    }
}

fn other_input_is_refused_with_the_file_and_the_cause() {
    let pbs_nodes = fs::read_to_string(sample("label_missing/pbsnodes-av.json")).unwrap();
    let posing = format!("JobId=1 JobName=x\n\n{SLURM_NODES}");
    for (contents, expected) in [
        (vec![""], "file0: it is empty"),
        (vec![&SLURM_NODES.replace('\n', "\r")], "file0: its lines end in carriage returns"),
        (vec!["apiVersion: v1\nitems:\n- kind: Node\n"], "file0: it is Kubernetes's YAML"),
        (vec![r#"{"meta": {}, "nodes": []}"#], "file0: it is Slurm's JSON"),
        (vec![&pbs_nodes[..1000]], "file0: line 28: the output ends in the middle"),
        (
            vec![&pods(1).replace("\"8Gi\"", "\"8 GB\"")],
            "file0: line 3: n0: `8 GB` is not a quantity of memory",
        ),
        (vec![&pods(1).replace("\"n0\"", "n0")], "file0: line 6: expected ident"),
        (vec![&SLURM_NODES.replace("GresUsed", "Other")], "run scontrol with --details"),
        (vec![&posing], "file0: line 4: something else follows the jobs"),
        (vec![SLURM_NODES, &pbs_nodes], "file1: it is from PBS, and what came before from Slurm"),
        (vec![&format!("{{\"items\": [\"{}", "x".repeat(17 << 20))], "longer than the limit of 16 MiB"),
    ] {
        let output = run_on(&["avail"], &contents);
        assert_eq!((output.status, output.stdout.as_str()), (2, ""), "{expected}");
        assert_contains(&output.stderr, expected);
    }
    assert_contains(&label_missing(&["pbsnodes-a.json"]).stderr, "pbsnodes was run without -v");
    let folder = Folder::empty();
    fs::File::create(folder.join("huge")).unwrap().set_len(17 << 30).unwrap();
    assert_contains(
        &run(&["avail"], [folder.join("huge")]).stderr,
        "huge: it is larger than the limit of 16 GiB",
    );
}

fn names_and_comments_stay_text() {
    let nodes = r#"{"nodes": {"a'; touch x; '": {"state": "offline", "comment": "\u001b[2J\u009b", "resources_available": {"ncpus": 1, "ngpus": 1}}}}"#;
    let job = r#"{"Jobs": {"1.s": {"job_state": "Q", "comment": "\u001b]0;x\u0007\u009b", "schedselect": "1:ngpus=1"}}}"#;
    for command in [&["why", "1"][..], &["why", "1", "--json"], &["avail"], &["avail", "--nodes"]] {
        let output = run_on(command, &[nodes, job]).stdout;
        assert!(
            output.contains("offline") && !output.contains(|c: char| c.is_control() && c != '\n'),
            "{output:?}"
        );
    }
    assert!(!run_on(&["why", "1"], &[nodes, job]).stdout.contains("qmgr"));
    let slurm_nodes = "NodeName=a';x CPUTot=1 Gres=gpu:1 State=IDLE+DRAIN";
    let cured = run_on(&["why", "--gres=gpu:1"], &[slurm_nodes]).stdout;
    assert_contains(&cured, r"scontrol update 'nodename=a'\'';x' state=resume");
}

fn thousands_of_nodes_fold_into_a_few_lines() {
    let explanation = run_on(&["why", "late"], &[pods(4000)]).stdout;
    assert_contains(
        &explanation,
        "must wait: no node has room; the free GPUs of n0 are stranded, as it lacks 1.5 CPUs.\n",
    );
    assert_contains(&explanation, "n0, n1200, n1600 and 7 more: each lacks 1.5 CPUs\n");
    assert_contains(&explanation, "Not shown: 3940 nodes no closer to having room\n");
    assert!(explanation.lines().count() < 25, "{explanation}");
    assert_contains(
        &run_on(&["avail"], &[pods(4000)]).stdout,
        "4000 GPUs stranded on n0, n1, n10 and 3997 more: no CPU is free\n",
    );
}

/// Scripts stand for the schedulers' commands.
fn a_scheduler_that_fails_or_hangs_is_named() {
    let folder = Folder::empty();
    let scripts = "echo 'echo no controller >&2; exit 1' >scontrol; echo '/bin/sleep 100' >oc; sed -i '1i#!/bin/sh' *; chmod +x *";
    testbed::supplies::run(Command::new("sh").args(["-c", scripts]).current_dir(folder.0.path()));
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpufence"));
    command
        .args(["avail", "--timeout=1"])
        .env_clear()
        .env("PATH", folder.0.path())
        .env("PBS_CONF_FILE", "/dev/null");
    let errors = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert_contains(
        &errors,
        "show node`: no controller; `oc get nodes,pods --all-namespaces --output=json`: it did not answer within 1 s",
    );
}
