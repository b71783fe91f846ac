//! Compares `why` with real volclava on seeded clusters.
//!
//! Several clusters share one mbatchd, each as a queue with hosts of its own. The hosts run volclava's real daemons,
//! and a stand-in for the elim that reports seeded totals.

use fastrand::Rng;
use serde_json::Value;
use testbed::machine::{Machine, as_user};
use testbed::{lsf, nodes};

use super::{assert_agreement, why_json};
use crate::suite::{self, Named, Site, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![verdicts_agree_when_amounts_are_for_each_host, verdicts_agree_when_amounts_are_for_each_task];

/// How many requests are tried on each cluster.
const ROUNDS: usize = 4;
/// A command that prints a checksum of the units that are reserved on each host.
const USAGE_CHECKSUM: &str = "bhosts -l | grep -A2 gres_ | grep Reserved | cksum";

/// One host of a seeded cluster.
struct Host {
    name: String,
    /// The host's type, its job slots and its Boolean resources.
    settings: String,
    /// The number of units of the types `a` and `b`.
    units: [u8; 2],
    /// How many units of the type `a` a job holds that asked for any type. The elim leaves them out of `gres_a`.
    untyped: u8,
    /// The options of the jobs that run there from the start.
    holders: Vec<String>,
    is_closed: bool,
}

/// One seeded cluster, with the options of the requests to try on it.
struct Cluster {
    queue: String,
    hosts: Vec<Host>,
    requests: Vec<String>,
}

/// What gpufence said of one request, and whether volclava started it.
struct Trial {
    options: String,
    /// The reports on the request before it was submitted and on the held job, as far as each could be made.
    reports: Vec<Value>,
    /// The job's id, unless `bsub` refused it.
    job: Option<String>,
    has_started: bool,
}

impl Host {
    /// Makes a host with some running jobs, which fit whether reservations are for each host or for each task.
    fn seeded(name: String, random: &mut Rng) -> Self {
        let (slots, units) = (random.u8(3..=6), [random.u8(2..=8), random.u8(..=8)]);
        let kind = if random.u8(..8) == 0 { "other" } else { "linux" };
        let settings = format!("{kind} {slots} {}", random.choice(["", "fast"]).unwrap());
        let (mut holders, mut untyped) = (Vec::new(), 0);
        let [a, b] = units.map(|count| random.u8(..=count));
        match random.u8(..6) {
            0 | 1 => holders.push(format!("-R 'rusage[gres_a={a}:gres_b={b}:gres_gpu={}]'", a + b)),
            2 | 3 => {
                untyped = a;
                holders.push(format!("-R 'rusage[gres_gpu={a}]'"));
            }
            _ => {}
        }
        match random.u8(..8) {
            0 if holders.is_empty() => holders.push("-x".to_owned()),
            1..=3 => holders.push(format!("-n {}", random.u8(1..slots))),
            _ => {}
        }
        Self { name, settings, units, untyped, holders, is_closed: random.u8(..8) == 0 }
    }

    /// Returns a command that makes the host's elim report its units, less `untyped` of the type `a`.
    fn report(&self, untyped: u8) -> String {
        let ([a, b], name) = (self.units, &self.name);
        let record = format!("3 gres_a {} gres_b {b} gres_gpu {}", a - untyped, a + b);
        format!("echo {record} >/tmp/cluster/new; mv /tmp/cluster/new /tmp/cluster/elim/{name}\n")
    }
}

impl Cluster {
    /// Makes a cluster of one to three hosts, and the requests for it.
    fn seeded(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let host_count = random.u8(1..=4).min(3);
        let hosts: Vec<_> =
            (0..host_count).map(|host| Host::seeded(format!("c{seed}h{host}"), random)).collect();
        let queue = format!("c{seed}");
        let requests =
            (0..ROUNDS).map(|_| format!("-q {queue} {}", seeded_request(&hosts, random))).collect();
        Self { queue, hosts, requests }
    }
}

/// Returns the options of a request for GPUs, perhaps with a span, conditions, memory, `-x` or `-m`.
fn seeded_request(hosts: &[Host], random: &mut Rng) -> String {
    let (host, count) = (&random.choice(hosts).unwrap().name, random.u8(..4).max(1));
    let usage = match random.u8(..6) {
        0 => format!("gres_a={count}"),
        1 => format!("gres_a=1:gres_b=1:gres_gpu={}", count + 1),
        2 | 3 => format!("gres_{}={count}:gres_gpu={count}", random.choice(["a", "b"]).unwrap()),
        _ => format!("gres_gpu={}", count + random.u8(..3)),
    };
    let memory = match random.u8(..16) {
        0 => ":mem=90000000",
        1..=4 => ":mem=10",
        _ => "",
    };
    let select = match random.u8(..10) {
        0 => "select[fast && type==local] ".to_owned(),
        1 => "select[!fast && type==any] ".to_owned(),
        2 => format!("select[hname!={host} && type==any] "),
        _ => String::new(),
    };
    let span = random.choice(["", "", " span[hosts=1]", " span[ptile=1]", " span[ptile=2]"]).unwrap();
    let other = match random.u8(..10) {
        0 => " -x".to_owned(),
        1 => format!(" -m {host}"),
        _ => String::new(),
    };
    format!("-n {} -R '{select}rusage[{usage}{memory}]{span}'{other}", random.u8(..=4).max(1))
}

/// Starts volclava with the clusters, and their running jobs. `per_task` is the value of `RESOURCE_RESERVE_PER_TASK`.
fn start(site: &Site, clusters: &[Cluster], per_task: &str) -> Machine {
    let machine = site.machine(&nodes::without_gpus());
    let hosts = || clusters.iter().flat_map(|cluster| &cluster.hosts);
    let queue = |name: &str, hosts: &str| {
        format!("Begin Queue\nQUEUE_NAME = {name}\nHOSTS = {hosts}\nEXCLUSIVE = Y\nEnd Queue\n")
    };
    let (mut queues, mut groups) = (queue("n1", "n1"), String::new());
    for cluster in clusters {
        let names: Vec<_> = cluster.hosts.iter().map(|host| host.name.as_str()).collect();
        groups += &format!("{}_hosts ({})\n", cluster.queue, names.join(" "));
        queues += &queue(&cluster.queue, &format!("{}_hosts", cluster.queue));
    }
    let rows: String = hosts().map(|host| format!("{} {}\n", host.name, host.settings)).collect();
    let timing = "MBD_SLEEP_TIME=1\nSBD_SLEEP_TIME=1\nJOB_ACCEPT_INTERVAL=0";
    for (file, text) in [
        ("hosts", rows),
        ("lsb.queues", queues),
        ("lsb.hosts", format!("Begin HostGroup\nGROUP_NAME GROUP_MEMBER\n{groups}End HostGroup\n")),
        (
            "lsb.params",
            format!("Begin Parameters\n{timing}\nRESOURCE_RESERVE_PER_TASK={per_task}\nEnd Parameters\n"),
        ),
    ] {
        machine.write(&format!("/tmp/cluster/{file}"), text);
    }
    machine.ok("mkdir /tmp/cluster/elim");
    machine.ok(&hosts().map(|host| host.report(host.untyped)).collect::<String>());
    machine.ok(&format!("lsf-many-hosts.sh {}", lsf::installation().unwrap().display()));
    machine.wait_until(&format!("(($(timeout 5 bhosts | grep -c ' ok ') == {}))", hosts().count() + 1));
    hosts().for_each(|host| wait_for_units(&machine, host, host.untyped));

    for (cluster, host) in
        clusters.iter().flat_map(|cluster| cluster.hosts.iter().map(move |host| (cluster, host)))
    {
        for options in &host.holders {
            submit(&machine, &format!("-q {} -m {} {options}", cluster.queue, host.name), "sleep 9000")
                .unwrap();
        }
    }
    machine.wait_until("! bjobs -u all | grep -q PEND");
    for host in hosts().filter(|host| host.is_closed) {
        machine.ok(&format!("badmin hclose {}", host.name));
    }
    machine
}

/// Waits until mbatchd has the host's units of the type `a`, less `untyped` of them, and none is reserved.
fn wait_for_units(machine: &Machine, host: &Host, untyped: u8) {
    let ([a, b], name) = (host.units, &host.name);
    let counts = format!(" {}.0 +{b}.0 +{}.0", a - untyped, a + b);
    machine.wait_until(&format!("bhosts -l {name} | tr -d '\\n' | grep -qE '{counts} +Reserved'"));
}

/// Submits a command as an ordinary user, and returns the job's id, or `None` if the job is too large for `bsub`.
fn submit(machine: &Machine, options: &str, command: &str) -> Option<String> {
    let output =
        machine.run(&as_user(&format!("cd /tmp/home; HOME=$PWD bsub -o /dev/null {options} {command}")));
    assert!(output.status == 0 || output.stderr.contains("Too many"), "{options}: {output:?}");
    output.stdout.split(['<', '>']).nth(1).map(str::to_owned)
}

/// Waits until the scheduler has looked at every job that waits now, by running two later jobs one after the other.
fn wait_for_scheduler(machine: &Machine) {
    for _ in 0..2 {
        let job = submit(machine, "-q n1", "true").unwrap();
        machine.wait_until(&format!("! bjobs {job} | grep -q PEND"));
    }
}

/// Whether the job is still pending.
fn is_pending(machine: &Machine, job: &str) -> bool {
    machine.ok(&format!("bjobs {job}")).contains(" PEND ")
}

/// Asks gpufence about each of the requests, which must be for different clusters, and then lets volclava try them. The
/// jobs are gone when it returns.
fn try_requests<'a>(machine: &Machine, requests: impl Iterator<Item = &'a String>) -> Vec<Trial> {
    let usage_before = machine.ok(USAGE_CHECKSUM);
    let ask = |options: &String| {
        let job = submit(machine, &format!("-H {options}"), "sleep 9000");
        // `why` has no options for `-x` and `-m`, which come after the requirement.
        let imagined = options.ends_with('\'').then_some(options);
        let reports =
            imagined.into_iter().chain(&job).map(|arguments| why_json(machine, arguments)).collect();
        Trial { options: options.clone(), reports, job, has_started: false }
    };
    let mut trials: Vec<_> = requests.map(ask).collect();
    let jobs: Vec<_> = trials.iter().filter_map(|trial| trial.job.clone()).collect();
    jobs.iter().for_each(|job| _ = machine.ok(&as_user(&format!("bresume {job}"))));
    wait_for_scheduler(machine);
    for trial in &mut trials {
        let Some(job) = &trial.job else { continue };
        trial.has_started = !is_pending(machine, job);
        if !trial.has_started {
            // Now the job has volclava's own pending reasons.
            trial.reports.push(why_json(machine, job));
        }
    }
    // A signal to a job that is still starting can be lost.
    let jobs = jobs.join(" ");
    machine.wait_until(&format!(
        "! bjobs {jobs} | grep -qE 'RUN|PEND' || {{ bkill -s KILL {jobs}; sleep 1; false; }}"
    ));
    // mbatchd shows a job's reservations until it next fetches the hosts' load.
    machine.wait_until(&format!("sleep 0.5; [[ $({USAGE_CHECKSUM}) == '{}' ]]", usage_before.trim()));
    trials
}

/// Ends all jobs and opens all hosts. Then each request that had to wait must run, and none that could never run may.
/// Returns how many there were of each.
fn check_on_the_empty_cluster(machine: &Machine, clusters: &[Cluster], trials: &[Trial]) -> [usize; 2] {
    let hosts = || clusters.iter().flat_map(|cluster| &cluster.hosts);
    machine.run("bkill -s KILL -u all 0");
    machine.ok(&format!("badmin hopen all\n{}", hosts().map(|host| host.report(0)).collect::<String>()));
    hosts().for_each(|host| wait_for_units(machine, host, 0));
    let submit_all = |verdict: &str| -> Vec<_> {
        let has_verdict = |trial: &&Trial| trial.reports.iter().any(|report| report["verdict"] == verdict);
        let pending = trials.iter().filter(|trial| !trial.has_started).filter(has_verdict);
        pending.map(|trial| (&trial.options, submit(machine, &trial.options, "true"))).collect()
    };
    let waiting = submit_all("must_wait");
    for (options, job) in &waiting {
        let job =
            job.as_ref().unwrap_or_else(|| panic!("bsub refuses a job that only had to wait: {options}"));
        machine.wait_until(&format!("bjobs {job} | grep -qE 'RUN|DONE' || {{ : {options}; false; }}"));
    }
    let never = submit_all("never");
    wait_for_scheduler(machine);
    for (options, job) in &never {
        assert!(
            job.as_ref().is_none_or(|job| is_pending(machine, job)),
            "it could never run, but did: {options}"
        );
    }
    [waiting.len(), never.len()]
}

/// Compares gpufence with volclava on 6 clusters from `first_seed` on, or on 25 under `make soak`. `per_task` is the
/// value of `RESOURCE_RESERVE_PER_TASK`.
fn compare(site: &Site, first_seed: u64, per_task: &str) {
    let seeds = first_seed..first_seed + if suite::is_long() { 25 } else { 6 };
    let clusters: Vec<_> = seeds.map(Cluster::seeded).collect();
    let machine = start(site, &clusters, per_task);
    let round = |round| try_requests(&machine, clusters.iter().map(move |cluster| &cluster.requests[round]));
    let trials: Vec<_> = (0..ROUNDS).flat_map(round).collect();

    let mut cases = Vec::new();
    for Trial { options, reports, has_started, .. } in &trials {
        cases.extend(reports.iter().map(|report| (options.clone(), report.clone(), *has_started)));
    }
    for (_, report, _) in cases.iter().filter(|(_, report, _)| report["fits_now"].is_null()) {
        println!("Unanswered: {}", report["headline"]);
    }
    assert_agreement(&cases, cases.len() * 9 / 10);
    let [waiting, never] = check_on_the_empty_cluster(&machine, &clusters, &trials);
    let (all, started) = (trials.len(), trials.iter().filter(|trial| trial.has_started).count());
    println!("Of {all} requests, {started} started, {waiting} had to wait and {never} could never run.");
    assert!(waiting > 0 && never > 0);
}

fn verdicts_agree_when_amounts_are_for_each_host(site: &Site) {
    compare(site, 0, "N");
}

fn verdicts_agree_when_amounts_are_for_each_task(site: &Site) {
    compare(site, 25, "Y");
}
