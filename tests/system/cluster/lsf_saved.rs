//! On synthetic output in the formats of IBM's LSF, which `tests/scheduler_output/README.md` describes.
//!
//! The host `amd1` has 2 of 32 partitions free. `nv1` has 3 h100 free and one held by a `-gpu` job. `nv2` is closed,
//! and has 3 h100 and an unhealthy GPU. Job 103 waits for 4 partitions, and job 104 for 4 of LSF's own GPUs.

use std::fs;
use std::process::Command;

use serde_json::Value;
use testbed::machine::Output;

use super::counts;
use super::saved::{run_on, sample};
use crate::suite::{Folder, Named, assert_contains, named};

pub const TESTS: &[Named<fn()>] = named![
    units_are_counted_by_type_and_the_others_are_named,
    a_pending_job_is_told_who_holds_its_units,
    requests_get_the_verdict_that_the_counts_prove,
    what_is_not_modelled_makes_the_answer_unknown,
    files_are_read_however_they_were_saved,
    other_input_is_refused_by_name,
    a_jobs_text_stays_text,
    an_lsf_host_is_asked_and_kubectl_is_not_blamed,
];

/// Returns the stand-in output, with the jobs last.
fn files() -> [String; 4] {
    ["bhosts-l.txt", "bqueues-l.txt", "site.txt", "bjobs-UF.txt"]
        .map(|name| fs::read_to_string(sample("lsf_stand_in").join(name)).unwrap())
}

/// Runs a command on the stand-in output, after replacing the first text of each pair in it with the second.
#[track_caller]
fn run_changed(command: &[&str], changes: &[(&str, &str)]) -> Output {
    let mut files = files();
    for (old, new) in changes {
        assert!(files.concat().contains(old), "there is no {old:?} to replace");
        files = files.map(|text| text.replace(old, new));
    }
    run_on(command, &files)
}

/// Checks that the JSON report of `why` has this verdict, and this phrase in its headline.
#[track_caller]
fn assert_verdict(output: &Output, verdict: &str, phrase: &str) {
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_contains(report["headline"].as_str().unwrap(), phrase);
    assert_eq!(report["verdict"], verdict, "{}", report["headline"]);
}

fn units_are_counted_by_type_and_the_others_are_named() {
    let table = run_on(&["avail"], &files()[..1]).stdout;
    assert_eq!(
        ["mi355x_qpx", "h100", "(unknown type)"].map(|name| counts(&table, name)),
        ["32 2 2 30 0 0", "6 6 3 0 0 3", "2 1 0 1 0 1"]
    );
    assert_contains(&table, "h100: 3 GPUs barred on nv2: closed (bad fan)\n");
    assert_contains(&table, "1 GPU barred on nv2: unhealthy or drained, according to the elim; ");

    let one_type = run_changed(&["avail"], &[("gres_mi355x_qpx", "other")]).stdout;
    assert_contains(&one_type, "h100: 1 GPU barred on nv2: unhealthy");
    let exclusive = run_changed(&["avail"], &[("closed_Adm", "closed_Excl")]).stdout;
    assert_contains(&exclusive, "3 GPUs stranded on nv2: a job has the host to itself\n");
    assert_contains(
        &run_changed(&["avail"], &[("gres_", "own_")]).stdout,
        "LSF schedules by itself are not counted",
    );
}

fn a_pending_job_is_told_who_holds_its_units() {
    let output = run_on(&["why", "103"], &files());
    assert_eq!(output.status, 1);
    assert_contains(
        &output.stdout,
        "Job 103 must wait: no node has room; the nearest, amd1, lacks 2 mi355x_qpx GPUs.\n",
    );
    assert_contains(&output.stdout, "on amd1, held by job 101 (30 mi355x_qpx GPUs)\n");
    assert_contains(
        &output.stdout,
        "bmod -n 4 -R 'select[type == local] rusage[gres_gpu=2:gres_mi355x_qpx=2] span[hosts=1]' 103\n",
    );
    assert_eq!(run_on(&["why", "101"], &files()).stdout, "Job 101 does not wait: it is running.\n");
    let without_any_type =
        run_changed(&["why", "103"], &[(" gres_gpu ", " other "), (":gres_gpu=4.00/host", "")]);
    assert_contains(&without_any_type.stdout, " rusage[gres_mi355x_qpx=2] ");
    let native = run_on(&["why", "104", "--json"], &files());
    assert_verdict(&native, "unknown", "LSF's own scheduling of GPUs");
    assert_verdict(&native, "unknown", "LSF says: Job's requirements for resource reservation not satisfied");
}

fn requests_get_the_verdict_that_the_counts_prove() {
    for (tasks, requirement, verdict, phrase) in [
        ("1", "rusage[gres_gpu=3]", "fits_now", "on nv1."),
        ("1", "rusage[gres_h100=1:gres_gpu=4]", "must_wait", "nv1, lacks 1 GPU"),
        ("14", "rusage[gres_h100=3/host]", "fits_now", "on nv1."),
        ("15", "rusage[gres_h100=3/host]", "must_wait", "nv2 is closed (bad fan)"),
        ("5", "rusage[gres_gpu=1/task]", "fits_now", "on amd1 and nv1."),
        ("4", "rusage[gres_gpu=1/task] span[hosts=1]", "must_wait", "nv1, lacks 1 GPU"),
        ("4", "rusage[gres_gpu=2/host] span[ptile=2]", "fits_now", "on amd1 and nv1."),
        ("8", "span[ptile=2]", "never", "it needs 4 separate nodes"),
        ("1", "select[(ib) && (!fast)] rusage[gres_gpu=1]", "fits_now", "on nv1."),
        ("1", "select[model==AMD_EPYC] rusage[gres_gpu=3]", "must_wait", "amd1, lacks 1 GPU"),
        ("1", "rusage[gres_h100=1:mem=100]", "fits_now", "on nv1."),
        ("1", "select[hname!=nv2] rusage[gres_h100=1:mem=200]", "must_wait", "of memory"),
        ("1", "rusage[gres_h100=1:mem=300]", "never", "300 GiB of memory"),
        ("1", "rusage[gres_h100=5]", "never", "5 h100 GPUs"),
        ("1", "rusage[gres_h10=1]", "never", "the most similar name is h100"),
        // The GPU that the `-gpu` job holds, or the unhealthy one, may be the fourth h100.
        ("1", "rusage[gres_h100=4]", "unknown", "running jobs hold on nv1 and the unhealthy GPUs of nv2"),
        ("1", "select[hname!=nv2] rusage[gres_h100=1:mem=120]", "unknown", "the exact amount of free memory"),
        ("2", "rusage[gres_h100=2]", "unknown", "for each host or each task"),
        ("2", "rusage[gres_h100=2/job]", "unknown", "once for the whole job"),
        ("2", "rusage[gres_h100=1/task:gres_gpu=3/host]", "unknown", "with GPUs for each task"),
        ("1", "select[fast || ib]", "unknown", "`fast || ib` in its select[]"),
        ("1", "rusage[licence=1]", "unknown", "the licence that it reserves"),
        ("2", "same[model]", "unknown", "its same[]"),
        ("2", "span[block=2]", "unknown", "its span[block=2]"),
    ] {
        assert_verdict(
            &run_on(&["why", "--json", "-n", tasks, "-R", requirement], &files()),
            verdict,
            phrase,
        );
    }
}

fn what_is_not_modelled_makes_the_answer_unknown() {
    let reasons = " Job's requirements for resource reservation not satisfied (Resource: gres_mi355x_qpx): 2 hosts;\n \
        Closed by LSF administrator: 1 host;";
    let fits = [("=4.00/host", "=2.00/host"), (reasons, " New job is waiting for scheduling;")];
    let why = |changes: &[(&str, &str)]| run_changed(&["why", "103", "--json"], changes);
    assert_verdict(&why(&fits), "fits_now", "on amd1.");
    let new_job = "New job is waiting for scheduling";
    for (change, verdict, phrase) in [
        ((new_job, "The job has a specified start time"), "must_wait", "LSF says: The job has a specified"),
        (("Open:Active", "Open:Inact"), "must_wait", "its queue is inactive"),
        (("HOSTS:  amd1 nvidia/", "HOSTS: nv1 amd1+2"), "fits_now", "on amd1."),
        (("4 Task(s)", "4 Task(s), Exclusive Execution"), "must_wait", "exclusively in use"),
        (
            (new_job, "Dependency condition invalid or never satisfied"),
            "never",
            "LSF says: Dependency condition",
        ),
        ((new_job, "Resource (gres_gpu) limit defined on user reached"), "unknown", "limit defined on user"),
        (("4 Task(s)", "4 Task(s), Reservation <ana#0>"), "unknown", "its `Reservation`"),
        (("4 Task(s)", "4 Task(s), Specified Hosts <amd1>, <rack2>"), "unknown", "the hosts of its -m"),
        (("Active       -    -", "Active       -    8"), "unknown", "its queue's limits on job slots"),
        (("USERS: all", "RUN_WINDOW: 20:00-6:00"), "unknown", "its queue's RUN_WINDOW"),
        (("nvidia/", "~nv1"), "unknown", "its queue's HOSTS"),
        (("QUEUE: gpu", "QUEUE: cpu"), "unknown", "its queue"),
        (("60.00     -", "60.00     2"), "unknown", "each user's job slots"),
        (("(fast ib)", "(!fast ib)"), "unknown", "exclusive resources"),
        (("amd1                          X86", "amd2 X86"), "unknown", "lshosts -w"),
        (("Combined: select", "Combined: 2*{select"), "unknown", "the form of its resource requirement"),
    ] {
        assert_verdict(&why(&[fits[0], fits[1], change]), verdict, phrase);
    }

    let other_type = [("amd1                          X86_64", "amd1 ARM")];
    let on_mixed_types = run_changed(&["why", "--json", "-R", "select[hname!=nv1]"], &other_type);
    assert_verdict(&on_mixed_types, "unknown", "the type of host that LSF chooses");

    // Without room, something that we do not model may still start the job, or may keep it from ever starting.
    assert_verdict(&why(&[("USERS: all", "PREEMPTION: PREEMPTIVE")]), "unknown", "it depends on preemption");
    assert_verdict(&why(&[("Active       -    -", "Active       -    2")]), "unknown", "does not fit now");
    let too_large = ("=4.00/host", "=40.00/host");
    assert_verdict(&why(&[too_large]), "never", "40 mi355x_qpx GPUs");
    let down =
        "HOST  x\nSTATUS CPUF JL/U MAX NJOBS RUN SSUSP USUSP RSV\nunavail 1.00 - 8 0 0 0 0 0\nHOST  nv1";
    let facts =
        ("nv2                           X86", "x UNKNOWN_AUTO_DETECT UNKNOWN 1.0 - - - Yes ()\nnv2 X86");
    let with_host_down = [too_large, ("HOST  nv1", down), facts, ("amd1 nvidia/", "all")];
    let all_down =
        run_on(&["why", "--json", "-R", "rusage[gres_t4=1]"], &[down.trim_end_matches("HOST  nv1")]);
    assert_verdict(&all_down, "unknown", "the resources of hosts that are down");
    assert_verdict(&why(&with_host_down), "unknown", "the GPUs of x, for which LSF has no counts");
}

fn files_are_read_however_they_were_saved() {
    let (clean, text) = (run_on(&["why", "103"], &files()), files().concat());
    let windows = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [
        vec![text.as_bytes()],
        vec![windows.as_bytes()],
        vec![&utf16[..]],
        vec![text.replace('\n', " \t\n    ").as_bytes()],
        vec![text.trim_end().as_bytes()],
        vec![text.replace("Status <", "Status\u{a0}<").as_bytes()],
        vec![text.as_bytes(); 2],
        files().iter().rev().map(String::as_bytes).collect(),
    ] {
        let output = run_on(&["why", "103"], &variant);
        assert_eq!((output.status, &output.stdout), (1, &clean.stdout), "{}", output.stderr);
    }
}

fn other_input_is_refused_by_name() {
    let [hosts, .., jobs] = files();
    let wrapped = jobs.replace("4 Task(s), Requested Res", "4 Task(s), Reque\n                     sted Res");
    for (contents, expected) in [
        (vec![r#"{"COMMAND":"bhosts","HOSTS":1,"RECORDS":[{"HOST_NAME":"n1"}]}"#], "file0: it is LSF's JSON"),
        (
            vec!["HOST_NAME  STATUS  JL/U  MAX\nn1  ok  -  4\n"],
            "file0: line 1: it is one of LSF's short tables",
        ),
        (
            vec![&hosts, "JOBID  USER  STAT\n103  ana  PEND\n"],
            "file1: line 1: it is one of LSF's short tables",
        ),
        (vec![&hosts[..hosts.find("gres_h100").unwrap()]], "the record of the host amd1 is incomplete"),
        (
            vec![&hosts.replace("30.0", "30,0")],
            "line 12: `30,0` in the column gres_mi355x_qpx is not a number",
        ),
        (vec![&hosts.replace("30.0", "")], "line 12: this row does not have a value for each column"),
        (vec![&hosts], "there is no job 103 in the input"),
        (vec![&hosts, &wrapped], "job 103: its record is not as `bjobs -UF` prints it"),
        (vec![&format!("{jobs}{hosts}")], "there is no host in the input"),
        (
            vec![&format!("Job <1>, {}", format!("{}\n", "x".repeat(1 << 20)).repeat(17))],
            "the limit of 16 MiB",
        ),
    ] {
        let output = run_on(&["why", "103"], &contents);
        assert_eq!((output.status, output.stdout.as_str()), (2, ""), "{expected}");
        assert_contains(&output.stderr, expected);
    }
    assert_contains(&run_on(&["why", "-q", "gpus"], &files()).stderr, "there is no queue gpus");
    assert_contains(&run_on(&["why", "-R", "rusage[gres_gpu=0.5]"], &files()).stderr, "fraction");
    assert_contains(&run_on(&["why", "-n", "2"], &["NodeName=a CPUTot=1"]).stderr, "are for LSF");
}

fn a_jobs_text_stays_text() {
    let clean = run_on(&["why", "103"], &files()).stdout;
    let host = format!("<x\n{}>", files()[0].replace("30.0", " 0.0"));
    assert_eq!(run_changed(&["why", "103"], &[("<train>", &host)]).stdout, clean);
    for imitation in [
        ("<tune>", "<x>, Status <DONE>, Queue <gpu>"),
        ("<./tune.sh>", "<x\n Combined: rusage[gres_gpu=1]\n>"),
        ("<train>", "<x\nJob <103>, Status <DONE>, Queue <gpu>"),
    ] {
        assert_contains(&run_changed(&["why", "103"], &[imitation]).stderr, "imitates part of it");
    }
    let changes = [("bad fan", "\u{1b}[2J"), ("nv2", "n';x"), ("Closed by", "\u{1b}]0;x\u{7}")];
    for command in [&["why", "104"][..], &["why", "104", "--json"], &["avail"], &["avail", "--nodes"]] {
        let output = run_changed(command, &changes).stdout;
        assert!(
            output.contains("[2J") && !output.contains(|c: char| c.is_control() && c != '\n'),
            "{output:?}"
        );
    }
    let opening = run_changed(&["why", "-n", "15", "-R", "rusage[gres_h100=1/host]"], &changes).stdout;
    assert_contains(&opening, r"badmin hopen 'n'\'';x'");
}

/// Scripts stand for the commands of LSF and Kubernetes, and print the stand-in output.
fn an_lsf_host_is_asked_and_kubectl_is_not_blamed() {
    let folder = Folder::empty();
    let scripts = r#"for name in bhosts bjobs bqueues; do echo "/bin/cat $0/$name-*" >$name; done
        echo "/bin/cat $0/site.txt" >lshosts
        echo 'echo RESOURCE_RESERVE_PER_TASK = N | /bin/sed "1ilsb.params configuration"' >bparams
        echo 'echo refused by kubectl >&2; exit 1' >kubectl; sed -i '1i#!/bin/sh' *; chmod +x *
        echo "LSB_CONFDIR=$PWD/batch" >lsf.conf; mkdir -p batch/example/configdir
        printf '%s\n' 'Begin ReservationUsage' 'RESOURCE METHOD' 'gres_h100 PER_TASK' 'End ReservationUsage' \
            >batch/example/configdir/lsb.resources"#;
    let in_folder = |script: &str| {
        let mut shell = Command::new("sh");
        testbed::supplies::run(
            shell.args(["-ec", script]).arg(sample("lsf_stand_in")).current_dir(folder.0.path()),
        );
    };
    let ask = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpufence"));
        command.args(["--config", "/dev/null"]).args(arguments).env_clear().env("PBS_CONF_FILE", "/dev/null");
        let output =
            command.env("PATH", folder.0.path()).env("LSF_ENVDIR", folder.0.path()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains("kubectl"), "{text}");
        text
    };
    in_folder(scripts);
    assert_eq!(counts(&ask(&["avail"]), "h100"), "6 6 3 0 0 3");
    assert_eq!(ask(&["why", "103"]), run_on(&["why", "103"], &files()).stdout);
    assert_contains(&ask(&["why", "train"]), "`train` is not the id of an LSF job");
    // lsb.resources counts an h100 for each task, and leaves `gres_gpu` to be counted for each host.
    assert_contains(&ask(&["why", "-n", "4", "-R", "rusage[gres_h100=1]"]), "must wait: nv2 is closed");
    assert_contains(&ask(&["why", "-n", "4", "-R", "rusage[gres_gpu=3]"]), "fits now, on nv1.");

    in_folder("printf '%s\n' '#!/bin/sh' 'echo LSF is down >&2; exit 255' >bhosts");
    assert_contains(&ask(&["avail"]), "`bhosts -l`: LSF is down");
}
