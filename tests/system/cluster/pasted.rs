//! Output that people have copied from a terminal, cut short, or taken from another command.

use std::fs;
use std::time::{Duration, Instant};

use super::counts;
use super::saved::{SLURM_NODES, pods, run_on, sample};
use crate::suite::{Named, assert_contains, named};

pub const TESTS: &[Named<fn()>] = named![
    prompts_margins_and_fences_change_nothing,
    a_title_is_skipped_and_mentioned,
    other_output_is_refused_by_name,
    a_damaged_record_is_refused,
    a_command_of_several_lines_stays_text,
    ids_are_taken_as_the_tools_print_them,
    allocated_tres_stands_in_for_details_only_if_it_tells,
    long_lists_are_refused_quickly,
];

const PBS_NODE: &str = "g1\n     Mom = g1\n     state = free\n     resources_available.ncpus = 8\n     resources_available.ngpus = 4\n\n";

/// A waiting Slurm job that asks for one h100. `start` follows its id, and `middle` comes before its request.
fn slurm_job(start: &str, middle: &str) -> String {
    format!(
        "JobId=9 {start}\n   UserId=ann(1001)\n   JobState=PENDING\n{middle}   WorkDir=/home/ann\n   TresPerNode=gres/gpu:h100:1\n\n"
    )
}

#[track_caller]
fn assert_refused(command: &[&str], files: &[&str], expected: &str) {
    let output = run_on(command, files);
    assert_eq!((output.status, output.stdout.as_str()), (2, ""), "{expected}");
    assert_contains(&output.stderr, expected);
}

fn prompts_margins_and_fences_change_nothing() {
    let pbs = ["pbsnodes-av.json", "pbsnodes-av.txt"]
        .map(|name| fs::read_to_string(sample("label_missing").join(name)).unwrap());
    for text in pbs.into_iter().chain([SLURM_NODES.to_owned(), pods(2)]) {
        let with_margin =
            |margin: &str| text.lines().map(|line| format!("{margin}{line}\n")).collect::<String>();
        let prompt = "[ann@login ~]$";
        let mut variants = vec![
            format!("{prompt} cat saved\n{text}\n{prompt} "),
            format!("```console\n$ cat first\n{text}\n$ cat second\n{text}\n```\n"),
            format!("    {prompt} cat saved\n{}", with_margin("    ")),
            with_margin("\t"),
            with_margin("  ").trim_start().to_owned(),
            text.lines().map(|line| format!("{}\n", line.trim_start())).collect(),
            text.replace('\n', "\n\n"),
        ];
        if !text.starts_with('{') {
            variants.extend([with_margin("> "), text.replace("  ", "\u{a0} ")]);
        }
        let clean = run_on(&["avail", "--nodes"], &[&text]).stdout;
        for (number, variant) in variants.iter().enumerate() {
            let output = run_on(&["avail", "--nodes"], &[variant]);
            assert_eq!(output.stdout, clean, "variant {number}: {}", output.stderr);
        }
    }
}

fn a_title_is_skipped_and_mentioned() {
    let table = run_on(&["avail"], &[format!("Our nodes on Monday:\n\n{PBS_NODE}")]).stdout;
    assert_eq!(counts(&table, "gpu"), "4 4 4 0 0 0");
    assert_contains(&table, "This line was skipped: Our nodes on Monday:");
}

fn other_output_is_refused_by_name() {
    let after_nodes = format!("{SLURM_NODES}\n$ squeue\n   JOBID PARTITION NAME\n");
    for (text, expected) in [
        ("$ sinfo\nPARTITION AVAIL  TIMELIMIT\ngpu* up infinite\n", "the table of `sinfo`"),
        (&after_nodes, "line 10: it is the table of `squeue`"),
        ("Job id            Name             User\n", "the table of `qstat`"),
        ("Name:               g1\nRoles:              <none>\n", "`kubectl describe`"),
        ("NAME   STATUS   ROLES\n", "a table of `kubectl get`"),
        ("g1\n     state = free\n     np = 32\n     ntype = cluster\n     gpus = 4\n", "Torque's `pbsnodes`"),
        ("HOSTNAME                ARCH         NCPU\n", "Grid Engine"),
        ("Mon Jan  4 2027\n+-----+\n| NVIDIA-SMI 550.54 |\n", "`nvidia-smi`"),
        ("NodeName=g[1-4] CPUs=8 Gres=gpu:4 State=UNKNOWN\n", "not slurm.conf"),
        ("Dear all,\n\nmy job waits.\n", "none of which begins with `Dear all,`"),
    ] {
        assert_refused(&["avail"], &[text], expected);
    }
}

fn a_damaged_record_is_refused() {
    let node = SLURM_NODES.split("\n\n").next().unwrap();
    let without_first_line = |text: &str| text.split_once('\n').unwrap().1.to_owned();
    for (text, expected) in [
        (without_first_line(SLURM_NODES), "none of which begins with `CPUAlloc=4"),
        (format!("{node}\n\n{}", without_first_line(node)), "CPUTot comes twice"),
        (node.split("   State").next().unwrap().to_owned(), "the record has been cut short"),
        (node.replace("Gres=gpu", "Gres=g\npu"), "line 4: `pu:4` is not part of a record"),
        (format!("{node}\n\n{PBS_NODE}"), "Mom = g1` is not part of a record"),
        (format!("{PBS_NODE}{}", without_first_line(PBS_NODE)), "state comes twice"),
        (format!("Job Id: 1.s\n    job_state = Q\n\n{PBS_NODE}"), "something else follows the jobs"),
    ] {
        assert_refused(&["avail"], &[&text], expected);
    }
}

fn a_command_of_several_lines_stays_text() {
    let script = "cd /data\n\nNodeName=$(hostname)\nTresPerNode=gres/gpu:99 x = 1\n   N=2\nPartitionName=a";
    let clean = run_on(&["why", "9"], &[SLURM_NODES, &slurm_job("JobName=x", "")]).stdout;
    assert_contains(&clean, "fits now");
    for job in [
        slurm_job("JobName=x", &format!("   Command=bash -c {script}\n")),
        slurm_job("JobName=x", &format!("   Command=(null)\n   SubmitLine=sbatch --wrap {script}\n")),
        slurm_job(&format!("JobName={script}"), ""),
        format!(
            "JobId=9 JobName=x UserId=a JobState=PENDING Command={script} WorkDir=/ TresPerNode=gpu:h100:1\n"
        ),
    ] {
        let another = job.replace("JobId=9", "JobId=8");
        let output = run_on(&["why", "9"], &[SLURM_NODES, &format!("{another}{job}")]);
        assert_eq!(output.stdout, clean, "{job}{}", output.stderr);
    }
}

fn ids_are_taken_as_the_tools_print_them() {
    let array = slurm_job("ArrayJobId=7 ArrayTaskId=3-10%2 JobName=x", "");
    let pbs_job = "Job Id: 7[].head.example.org\n    job_state = Q\n    schedselect = 1:ngpus=1\n";
    let found = |id: &str, files: [&str; 2]| run_on(&["why", id], &files).status != 2;
    for id in ["7_[3-10%2]", "7_[3,5-", "7_4", "9.batch"] {
        assert!(found(id, [SLURM_NODES, &array]), "{id}");
    }
    for id in ["7", "7[]", "7.head", "7[].head.exa*", "7[].head@head"] {
        assert!(found(id, [PBS_NODE, pbs_job]), "{id}");
    }
    assert!(!found("7_[11-12]", [SLURM_NODES, &array]));
    assert!(!["77", "7[1]", "7.other"].iter().any(|id| found(id, [PBS_NODE, pbs_job])));
}

fn allocated_tres_stands_in_for_details_only_if_it_tells() {
    let node = |gres: &str, tracked: &str, used: &str| {
        format!(
            "NodeName=g\n   CPUAlloc=1 CPUTot=8\n   Gres={gres}\n   State=MIXED\n   Partitions=p\n   CfgTRES=cpu=8{tracked}\n   AllocTRES=cpu=1{used}\n"
        )
    };
    let (two_types, both) = ("gpu:a:4,gpu:b:2", ",gres/gpu=6,gres/gpu:a=4,gres/gpu:b=2");
    for (text, expected) in [
        (node("gpu:a:4(S:0)", ",gres/gpu=4", ",gres/gpu=3"), "4 1 1 3 0 0"),
        (node("gpu:a:4", ",gres/gpu=4,gres/gpu:a=4", ",gres/gpu=3,gres/gpu:a=3"), "4 1 1 3 0 0"),
        (node("gpu:a:4", ",gres/gpu=4", ""), "4 4 4 0 0 0"),
        (node(two_types, both, ",gres/gpu=3,gres/gpu:a=1,gres/gpu:b=2"), "4 3 3 1 0 0"),
    ] {
        assert_eq!(counts(&run_on(&["avail"], &[&text]).stdout, "a"), expected, "{text}");
    }
    for text in [
        node("gpu:a:4", "", ""),
        node(two_types, ",gres/gpu=6", ",gres/gpu=3"),
        node("gpu:a:4,shard:8", ",gres/gpu=4", ""),
    ] {
        assert_refused(&["avail"], &[&text], "run scontrol with --details");
    }
}

fn long_lists_are_refused_quickly() {
    let features =
        |separator| (0..100_000).map(|number| format!("f{number}")).collect::<Vec<_>>().join(separator);
    let node = format!("NodeName=g CPUTot=1 State=IDLE AvailableFeatures={}\n", features(","));
    let job = |field: String| slurm_job("JobName=x", &format!("   {field}\n"));
    let start = Instant::now();
    assert_refused(&["avail"], &[&node], "AvailableFeatures has more than the limit of 1000 entries");
    for (field, expected) in [
        (format!("Features={}", features("&")), "Features has more than the limit of 1000 entries"),
        (format!("ExcNodeList={}[1-1000000]", "n".repeat(4000)), "longer than the limit of 32 MiB"),
    ] {
        assert_refused(&["why", "9"], &[SLURM_NODES, &job(field)], expected);
    }
    let vnode = format!("g\n  state = free\n  resources_available.tags = {}\n", features(","));
    assert_refused(&["avail"], &[&vnode], "a vnode's resource has more than the limit of 1000 entries");
    let pbs_job = format!("Job Id: 1.s\n  job_state = Q\n  schedselect = 1:{}=x\n", features("=x:"));
    assert_refused(&["why", "1"], &[PBS_NODE, &pbs_job], "a chunk of a job's select has more than the limit");
    let labels = pods(1).replacen(
        "\"name\"",
        &format!("\"labels\": {{\"{}\": \"\"}}, \"name\"", features("\": \"\", \"")),
        1,
    );
    assert_refused(&["avail"], &[&labels], "list of labels has more than the limit");
    assert!(start.elapsed() < Duration::from_secs(15));
}
