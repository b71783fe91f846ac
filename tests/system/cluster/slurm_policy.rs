//! Slurm's policy, on a real controller with a database and backfill.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::Value;
use testbed::cluster::{Cluster, Configuration};
use testbed::nodes;

use super::slurm::start_stock_nodes;
use super::{counts, why, why_json};
use crate::suite::{Named, Site, assert_contains, is_long, named};

pub const TESTS: &[Named<fn(&Site)>] = named![policy_is_explained_and_the_advice_works];
/// These wait most of the time, so the hundred seeds are divided among four controllers.
pub const LONG_TESTS: &[Named<fn(&Site)>] = named![seeds_from_0, seeds_from_25, seeds_from_50, seeds_from_75];

/// Each node's name, type and number of GPUs. Each has 8 CPUs and 8000 MiB.
const NODES: [(&str, &str, u8); 3] = [("n1", "a100", 4), ("n2", "a100", 4), ("n3", "t4", 2)];
/// Lifts every limit that a test sets, and puts the partitions and the nodes back as they began.
const RESET: &str = "none=gres/gpu=-1,gres/gpu:a100=-1,cpu=-1
sacctmgr -iQ modify qos normal,shared set MaxWall=-1 MaxJobsPU=-1 MaxTRESPU=$none MaxTRES=$none GrpTRES=$none Flags=-1 || true
sacctmgr -iQ modify account lab set GrpTRES=$none || true
sacctmgr -iQ modify user nobody set MaxJobs=-1 MaxTRES=$none || true
scontrol update partition=p nodes=n[1-3] maxtime=unlimited maxnodes=unlimited allowaccounts=all qos= state=up
scontrol update partition=short nodes=n[2-3] maxtime=60 allowaccounts=all state=up";
/// Ends the jobs of root's that hold or want the nodes, and the reservations.
const EMPTY: &str = "scancel --user=root; scontrol update nodename=n[1-3] state=resume 2>/dev/null || true
for name in $(scontrol -o show reservation | grep -oP '^ReservationName=\\K\\S+'); do scontrol delete reservation=$name; done";

/// Starts the nodes, the partitions `p` and `short`, and the account `lab` of the ordinary user.
fn start(site: &Site) -> Cluster {
    let machine = site.machine(&nodes::without_gpus());
    let mut files = Configuration::as_printed(&machine);
    let mut lines = String::new();
    for (number, (name, model, gpus)) in NODES.into_iter().enumerate() {
        files.gres_conf += &format!("NodeName={name} Name=gpu Type={model} File=/dev/fake[0-{}]\n", gpus - 1);
        lines += &format!(
            "NodeName={name} NodeAddr=127.0.0.1 Port={} Sockets=1 CoresPerSocket=8 ThreadsPerCore=1 RealMemory=8000 Gres=gpu:{model}:{gpus}\n",
            7001 + number
        );
    }
    files.slurm_conf += "PartitionName=short Nodes=n[2-3] MaxTime=60\nDefMemPerCPU=100
        AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageEnforce=limits,qos
        AccountingStorageTRES=gres/gpu,gres/gpu:a100\n";
    let cluster = start_stock_nodes(machine, files, &lines, NODES.len());
    cluster.ok("sacctmgr -iQ add qos shared; sacctmgr -iQ add account science,other; sacctmgr -iQ add account lab parent=science
        sacctmgr -iQ add user nobody account=lab");
    cluster.wait_until("scontrol show assoc_mgr flags=assoc | grep -q UserName=nobody");
    cluster
}

/// Returns the command that submits a job which runs until it is cancelled, and prints its id.
fn sbatch(options: &str) -> String {
    format!("sbatch --parsable --output=/dev/null --chdir=/ {options} --wrap='exec sleep 900'")
}

fn submit(cluster: &Cluster, options: &str) -> String {
    cluster.user(&sbatch(options)).trim().to_owned()
}

fn state(cluster: &Cluster, job: &str) -> String {
    cluster.ok(&format!("squeue --noheader --states=all --format=%T --jobs={job}")).trim().to_owned()
}

/// Waits for what `squeue` prints of a job in this `format` to match `pattern`.
#[track_caller]
fn wait_for(cluster: &Cluster, job: &str, format: &str, pattern: &str) {
    cluster.wait_until(&format!("squeue --noheader --format={format} --jobs={job} | grep -q '{pattern}'"));
}

/// Waits until the backfill scheduler has made a whole new pass, or for 3 s, since it makes none without need.
fn let_slurm_schedule(cluster: &Cluster) {
    cluster.ok(
        "passes() { sdiag | awk '/^Backfilling/ { is_in = 1 } is_in && /Total cycles/ { print $3; exit }'; }
        before=$(passes); for _ in {1..10}; do sleep 0.3; (($(passes) < before + 2)) || break; done",
    );
}

fn cancel_all(cluster: &Cluster) {
    cluster.ok(&format!("scancel --user=nobody; {EMPTY}"));
    cluster.wait_for_empty_queue();
}

/// Runs the last command that `why` prints for the job, as its owner, and sees the job start.
#[track_caller]
fn assert_last_fix_starts(cluster: &Cluster, job: &str, explanation: &str) {
    cluster.user(super::last_fix(explanation));
    wait_for(cluster, job, "%T", "RUNNING");
}

fn policy_is_explained_and_the_advice_works(site: &Site) {
    let cluster = start(site);
    limits_are_given_with_their_figures(&cluster);
    a_shorter_time_limit_starts_a_job_before_a_reservation_or_its_turn(&cluster);
    the_callers_jobs_are_explained_with_few_calls(&cluster);
    try_seeds(&cluster, if is_long() { 0..0 } else { 1..3 });
}

fn limits_are_given_with_their_figures(cluster: &Cluster) {
    cluster.ok("sacctmgr -iQ modify qos normal set MaxTRESPU=gres/gpu=4; scontrol update partition=short allowaccounts=other");
    let first = submit(cluster, "--time=60 --gres=gpu:a100:3");
    wait_for(cluster, &first, "%T", "RUNNING");
    let job = submit(cluster, "--time=60 --gres=gpu:a100:2");
    wait_for(cluster, &job, "%r", "QOSMaxGRESPerUser");
    let explanation = why(cluster, &job);
    assert_contains(
        &explanation,
        &format!(
            "must wait: you use 3 of your 4 GPUs in the QOS normal, in job {first}, and it needs 2 GPUs"
        ),
    );
    assert_eq!(counts(&cluster.user("gpufence avail"), "a100"), "8 5 1 3 0 4");
    assert_contains(
        &cluster.user("gpufence avail --partition=short"),
        "the partition short does not admit the account lab",
    );
    assert_contains(
        &why(cluster, "--gres=gpu:t4:1 -p short"),
        "can never run as asked: the partition short does not admit",
    );
    assert_last_fix_starts(cluster, &job, &explanation);

    // A job whose CPUs have been cut can still start steps.
    cluster.ok("salloc -I --no-shell -w n3 -c6");
    let job = cluster.user(
        "sbatch --parsable --output=/tmp/steps --chdir=/ -w n3 -c4 --wrap='srun echo step; exec sleep 900'",
    );
    assert_last_fix_starts(cluster, job.trim(), &why(cluster, job.trim()));
    cluster.wait_until("[[ -s /tmp/steps ]]");
    assert_eq!(cluster.ok("cat /tmp/steps"), "step\n");
    cancel_all(cluster);
    cluster.ok(RESET);
}

fn a_shorter_time_limit_starts_a_job_before_a_reservation_or_its_turn(cluster: &Cluster) {
    cluster.ok("scontrol create reservation reservationname=m starttime=now+3hours duration=60 users=root flags=maint nodes=all");
    let job = submit(cluster, "--time=8:00:00 --gres=gpu:a100:1");
    let explanation = why(cluster, &job);
    assert_contains(&explanation, "must wait: maintenance (the reservation m) starts at ");
    assert_contains(&explanation, "With a time limit of 2 hours 55 minutes, it would start now. ");
    assert_contains(&explanation, "a user cannot raise the limit again");
    assert_last_fix_starts(cluster, &job, &explanation);
    cancel_all(cluster);

    // A large job waits for a node on which one GPU is busy for two hours, and the other three are kept for it.
    cluster.ok("salloc -I --no-shell -w n1 --time=2:00:00 --gres=gpu:1; salloc -I --no-shell -w n2 --time=9:00:00 --gres=gpu:4");
    let large = cluster.ok(&sbatch("--time=12:00:00 --gres=gpu:a100:4")).trim().to_owned();
    let job = submit(cluster, "--nice=100 --time=8:00:00 --gres=gpu:a100:2");
    wait_for(cluster, &job, "%S", "^2");
    let explanation = why(cluster, &job);
    assert_contains(&explanation, &format!("must wait: job {large}, of higher priority, is to start at "));
    assert_contains(&explanation, "The scheduler expects it to start at 2");
    assert_contains(&explanation, &format!("scontrol update jobid={job} gres=gpu:t4:2\n"));
    assert_last_fix_starts(cluster, &job, &explanation);
    cancel_all(cluster);
}

fn the_callers_jobs_are_explained_with_few_calls(cluster: &Cluster) {
    assert_eq!(why(cluster, ""), "You have no pending job.\n");
    let held = submit(cluster, "--hold");
    let orphan = submit(cluster, &format!("--time=5 --dependency=afterok:{held}"));
    let array = submit(cluster, "--array=1-9%1 --time=5");
    cluster.user(&format!("for _ in {{1..12}}; do {}; done", sbatch("--begin=now+1hour")));
    wait_for(cluster, &array, "%r", "JobArrayTaskLimit");
    cluster.ok("mkdir /tmp/bin; touch /tmp/calls; chmod 666 /tmp/calls
        for name in scontrol sbatch sacctmgr; do
            printf '#!/bin/sh\\necho $0 >>/tmp/calls\\nexec %s \"$@\"\\n' $(command -v $name) >/tmp/bin/$name; chmod 755 /tmp/bin/$name
        done");
    let brief = cluster.user_may_fail("PATH=/tmp/bin:$PATH gpufence why").stdout;
    assert_contains(&brief, &format!("Job {held} must wait: it is held, and its owner can release it"));
    assert_contains(
        &brief,
        &format!("Job {orphan} must wait: it depends on afterok:{held}, and job {held} is held"),
    );
    assert_contains(&brief, &format!("Job {array}_[2-9] must wait: its array may run 1 task at once"));
    assert_contains(&brief, "Not shown: 5 later jobs, for which Slurm says BeginTime (5).");
    assert_eq!(cluster.ok("wc -l </tmp/calls").trim(), "8");

    cluster.ok(&format!("scancel {held}"));
    wait_for(cluster, &orphan, "%r", "DependencyNeverSatisfied");
    let explanation = why(cluster, &orphan);
    assert_contains(
        &explanation,
        &format!("can never run as asked: its dependency afterok:{held} has failed"),
    );
    assert_last_fix_starts(cluster, &orphan, &explanation);
    cancel_all(cluster);
}

fn seeds_from_0(site: &Site) {
    try_seeds(&start(site), 0..25);
}

fn seeds_from_25(site: &Site) {
    try_seeds(&start(site), 25..50);
}

fn seeds_from_50(site: &Site) {
    try_seeds(&start(site), 50..75);
}

fn seeds_from_75(site: &Site) {
    try_seeds(&start(site), 75..100);
}

/// Returns a script that sets random limits, reservations and node states, and starts and queues jobs of root's.
fn random_setting(random: &mut Rng) -> String {
    let mut lines = vec![RESET.to_owned()];
    for _ in 0..random.u8(1..=3) {
        let (gpus, qos) = (random.u8(1..=5), random.choice(["normal", "shared"]).unwrap());
        let limit = match random.u8(..6) {
            0 => format!("MaxWall={}", 60 * random.u32(1..=4)),
            1 => format!("MaxTRES=gres/gpu={gpus}"),
            2 => format!("MaxTRESPU=gres/gpu:a100={gpus}"),
            3 => format!("MaxTRESPU=gres/gpu={gpus},cpu={}", random.u8(3..=12)),
            4 => format!("GrpTRES=gres/gpu={}", gpus + 3),
            _ => format!("MaxJobsPU={}", random.u8(1..=2)),
        };
        lines.push(match random.u8(..10) {
            0 => format!("sacctmgr -iQ modify account lab set GrpTRES=gres/gpu={gpus}"),
            1 => format!("sacctmgr -iQ modify user nobody set MaxTRES=gres/gpu={gpus}"),
            2 => format!(
                "scontrol update partition=p maxtime={} maxnodes={}",
                60 * random.u32(2..=6),
                random.u8(1..=2)
            ),
            3 => "sacctmgr -iQ modify qos normal set Flags=OverPartQOS,PartitionTimeLimit".to_owned(),
            4 => format!(
                "scontrol update partition=short allowaccounts={}",
                random.choice(["science", "other"]).unwrap()
            ),
            _ => format!("sacctmgr -iQ modify qos {qos} set {limit}; scontrol update partition=p qos=shared"),
        });
    }
    let nodes = random.choice(["all", "n1", "n[1-2]", "n3"]).unwrap();
    let start = random.choice(["now", "now+40minutes", "now+3hours", "now+3hours"]).unwrap();
    if random.u8(..3) > 0 {
        let flags = random.choice(["maint", "ignore_jobs"]).unwrap();
        lines.push(format!("scontrol create reservation starttime={start} duration=120 users=root flags={flags} nodes={nodes}"));
    }
    for (name, _, gpus) in NODES {
        let (gpus, cpus, minutes) =
            (random.u8(1..=gpus), random.u8(1..=6), random.choice([30, 30, 150]).unwrap());
        lines.push(match random.u8(..8) {
            0 => format!("scontrol update nodename={name} state=drain reason=test"),
            1..=4 => format!("salloc -I --no-shell -w {name} -c{cpus} --time={minutes} --gres=gpu:{gpus}"),
            _ => String::new(),
        });
    }
    lines.extend(
        random.bool().then(|| sbatch(&format!("-N{} --time=60 --gres=gpu:a100:4", random.u8(1..=2)))),
    );
    // Slurm refuses some of these, and then the cluster is just another one.
    format!("set +e\n{}\ntrue", lines.join("\n"))
}

fn random_job(random: &mut Rng) -> String {
    let gpus = match random.u8(..4) {
        0 => format!("t4:{}", random.u8(1..=2)),
        1 => random.u8(1..=4).to_string(),
        _ => format!("a100:{}", random.u8(1..=4)),
    };
    let shape = random.choice([
        "--gres=gpu:",
        "--gres=gpu:",
        "--gres=gpu:",
        "-N1 --gpus=",
        "-N2 --gres=gpu:",
        "--exclusive --gres=gpu:",
    ]);
    let partition = random.choice(["p", "p", "p", "short", "p,short"]).unwrap();
    let (cpus, minutes) = (random.u8(1..=5), random.choice([20, 50, 200, 480]).unwrap());
    let memory = random.choice(["", "--mem=3000", "--mem-per-cpu=900"]).unwrap();
    format!("--nice=100 -p {partition} -c{cpus} --time={minutes} {memory} {}{gpus}", shape.unwrap())
}

/// Tries one cluster for each seed, and prints how often each kind of claim was checked.
fn try_seeds(cluster: &Cluster, seeds: std::ops::Range<u64>) {
    let mut checked = BTreeMap::<String, usize>::new();
    for seed in seeds.clone() {
        let mut random = Rng::with_seed(seed);
        let setting = random_setting(&mut random);
        cluster.ok(&setting);
        let options = [(); 3].map(|()| random_job(&mut random));
        let submitted =
            options.iter().map(|options| cluster.user_may_fail(&sbatch(options)).stdout.trim().to_owned());
        let jobs: Vec<_> = submitted.filter(|job| !job.is_empty()).collect();
        let story = format!("seed {seed}, jobs {jobs:?}\n{setting}\n{}", options.join("\n"));
        let mut trial = Trial { cluster, story, turn: seed as usize, checked: &mut checked };
        let_slurm_schedule(cluster);
        let reports: Vec<_> = jobs.iter().map(|job| (job.as_str(), trial.follow_advice(job))).collect();
        trial.check_on_empty_cluster(&reports);
        cancel_all(cluster);
    }
    println!("{checked:?}");
    let has_enough = |claim| checked.get(claim).is_some_and(|&count| count >= seeds.clone().count() / 5);
    assert!(seeds.is_empty() || ["never", "starts now"].into_iter().all(has_enough), "{checked:?}");
}

/// The checks on one seeded cluster.
struct Trial<'a> {
    cluster: &'a Cluster,
    /// What was done to the cluster, for the message of a failure.
    story: String,
    /// Counts the fixes that were chosen, so that each of a job's fixes has its turn on some cluster.
    turn: usize,
    checked: &'a mut BTreeMap<String, usize>,
}

impl Trial<'_> {
    /// Asks why the job waits. If a change is said to start it now, makes it and sees the job start. Returns the answer.
    fn follow_advice(&mut self, job: &str) -> Value {
        let report = why_json(self.cluster, job);
        self.count(report["verdict"].as_str().unwrap());
        if let Some(fix) = self.choose(&report, |fix| fix["starts"] == "now") {
            self.assert_fix_starts(job, &report, &fix);
            self.count("starts now");
            let_slurm_schedule(self.cluster);
        }
        report
    }

    /// Empties the cluster. Each job that must wait has to run then, and none that can never run may. With a printed
    /// change, that one has to run too.
    fn check_on_empty_cluster(&mut self, reports: &[(&str, Value)]) {
        let cluster = self.cluster;
        let pending: Vec<_> = reports.iter().filter(|(job, _)| state(cluster, job) == "PENDING").collect();
        let (never, others): (Vec<_>, Vec<_>) =
            pending.into_iter().partition(|(_, report)| report["verdict"] == "never");
        let waiting: Vec<_> =
            others.into_iter().filter(|(_, report)| report["verdict"] == "must_wait").collect();
        for (job, report) in
            reports.iter().filter(|(job, _)| never.iter().chain(&waiting).all(|(kept, _)| kept != job))
        {
            let was_advised = report["cures"].as_array().unwrap().iter().any(|fix| fix["starts"] == "now");
            assert!(
                report["verdict"] != "never" || was_advised,
                "job {job} has started\n{report:#}\n{}",
                self.story
            );
            cluster.ok(&format!("scancel {job}"));
        }
        cluster.ok(EMPTY);
        for (job, report) in waiting {
            self.assert_starts(job, report, &Value::Null);
            cluster.ok(&format!("scancel {job}"));
        }
        if !never.is_empty() {
            cluster.wait_until_no_job_runs();
            let_slurm_schedule(cluster);
        }
        for (job, report) in &never {
            assert_eq!(state(cluster, job), "PENDING", "{report:#}\n{}", self.story);
        }
        for (job, report) in never {
            let is_own = |fix: &Value| fix["what"].as_str().unwrap().starts_with("With ");
            let Some(fix) = self.choose(report, is_own) else { continue };
            self.assert_fix_starts(job, report, &fix);
            self.count("could run");
            cluster.ok(&format!("scancel {job}"));
        }
    }

    /// Returns one of the report's fixes that pass `test`, if any does.
    fn choose(&mut self, report: &Value, test: impl Fn(&Value) -> bool) -> Option<Value> {
        let fixes: Vec<_> = report["cures"].as_array().unwrap().iter().filter(|fix| test(fix)).collect();
        self.turn += 1;
        Some(fixes[self.turn.checked_rem(fixes.len())?].clone())
    }

    /// Changes the job as its owner, and sees it start. If the fix is to submit it again, the new job is ended afterwards.
    fn assert_fix_starts(&self, job: &str, report: &Value, fix: &Value) {
        let paste = fix["paste"].as_str().unwrap();
        if paste.starts_with("scontrol") {
            self.cluster.user(paste);
            return self.assert_starts(job, report, fix);
        }
        self.cluster.user(&format!("scancel {job}"));
        let new_job = submit(self.cluster, paste);
        self.assert_starts(&new_job, report, fix);
        self.cluster.user(&format!("scancel {new_job}"));
    }

    /// Fails unless the job runs within a minute, which leaves room for a busy machine.
    fn assert_starts(&self, job: &str, report: &Value, fix: &Value) {
        let wait = format!(
            "until [[ $(squeue -h -o %T -j {job}) == RUNNING ]]; do ((SECONDS < 60)) || exit; sleep 0.2; done"
        );
        let has_started = self.cluster.run(&wait).status == 0;
        let shown = || {
            self.cluster.ok(&format!("scontrol show job {job}; squeue -o '%i %u %P %T %r %S %Y %l %b %Q %N'"))
        };
        assert!(
            has_started,
            "job {job} has not started after {fix}\n{report:#}\n{}\n{}",
            self.story,
            shown()
        );
    }

    fn count(&mut self, claim: &str) {
        *self.checked.entry(claim.to_owned()).or_default() += 1;
    }
}
