//! On a real controller.

use fastrand::Rng;
use testbed::cluster::{Cluster, Configuration};
use testbed::machine::Machine;
use testbed::nodes;

use super::{assert_agreement, counts, last_fix, why, why_json};
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] =
    named![each_cause_of_waiting_is_named, fits_now_agrees_with_the_scheduler];

fn submit(cluster: &Cluster, options: &str) -> String {
    let job = cluster.user(&format!("sbatch --parsable --output=/dev/null {options} --wrap='sleep 600'"));
    job.trim().to_owned()
}

fn each_cause_of_waiting_is_named(site: &Site) {
    let cluster = Cluster::start_with(site.machine(&nodes::mig_and_whole()), |files| {
        files.replace_line("GresTypes=", "GresTypes=gpu,shard");
        files.add_gres("shard:12");
    });
    let starts = |options: &str| cluster.user(&format!("srun --immediate=20 {options} true"));

    // Slurm accepts no job that no node could run.
    let misspelt = why(&cluster, "--gres gpu:a100_1g5gb:2");
    assert_contains(
        &misspelt,
        "can never run as asked: no node has GPUs of the type a100_1g5gb; the most similar name is a100_1g.5gb.\n",
    );
    starts(last_fix(&misspelt));
    let too_many = why(&cluster, "--gres gpu:h100:3");
    assert_contains(
        &too_many,
        "it asks for 3 h100 GPUs on one node, and no node has more than 2 h100 GPUs.\n",
    );
    assert_contains(last_fix(&too_many), "--gres=gpu:h100:2");

    cluster.wait_for_empty_queue();
    cluster.ok("scontrol update nodename=n1 state=drain reason='bad fan'");
    let job = submit(&cluster, r#"-c62 --gres=gpu:h100:1 --job-name="$(printf 'x\033[2J Reason=None')""#);
    let drained = why(&cluster, &job);
    assert_contains(&drained, &format!("Job {job} must wait: n1 is drained (bad fan).\n"));
    assert_contains(&drained, "Waiting helps only if a node comes back into service.");
    let table = cluster.user("gpufence avail");
    assert_eq!(counts(&table, "h100"), "2 2 0 0 0 2");
    assert_contains(&table, "h100: 2 GPUs barred on n1: drained (bad fan)\n");
    cluster.ok(drained.lines().find(|line| line.contains("scontrol update")).unwrap());
    cluster.wait_until(&format!("gpufence why {job} | grep -q 'does not wait: it is running on n1'"));

    let second = submit(&cluster, "-c4 --gres=gpu:a100_40gb:1");
    let stranded = why(&cluster, &second);
    assert_contains(
        &stranded,
        "must wait: no node has room; the free GPUs of n1 are stranded, as it lacks 2 CPUs.\n",
    );
    assert_contains(&stranded, &format!("on n1, held by job {job} (62 CPUs)\n"));
    assert_contains(&stranded, "The largest request that fits now: 1 a100_40gb GPU and 2 CPUs");
    assert_contains(&stranded, "With 1 a100_40gb GPU and 2 CPUs, it would start now:\n");
    cluster.user(last_fix(&stranded));
    cluster.wait_until(&format!("scontrol show job {second} | grep -q RUNNING"));
    cluster.ok(&format!("scancel {second}"));

    let held = submit(&cluster, "--hold --gres=shard:1");
    assert_contains(&why(&cluster, &held), "Slurm says: JobHeldUser.");
    cluster.ok(&format!("scontrol release {held}"));
    cluster.wait_until(&format!("scontrol show job {held} | grep -q RUNNING"));
    let table = cluster.user("gpufence avail");
    assert_contains(&table, "a100_40gb: 1 GPU stranded on n1: no CPU is free\n");
    let busy: u32 = ["h100", "a100_40gb", "a100_3g.20gb", "a100_1g.5gb"]
        .iter()
        .map(|name| counts(&table, name)[6..7].parse::<u32>().unwrap())
        .sum();
    assert_eq!(busy, 2, "{table}");

    cluster.user("scontrol -d show node >/tmp/nodes; scontrol -d --oneliner show job >/tmp/jobs");
    assert_eq!(cluster.user("gpufence avail --from /tmp/nodes /tmp/jobs"), table);
    assert_eq!(why(&cluster, &format!("{job} --from /tmp/nodes /tmp/jobs")), why(&cluster, &job));
}

const NODES: usize = 6;
const TYPES: [&str; 2] = ["a100", "a100_1g.10gb"];

/// Stock slurmds on one host, whose GPUs are files of gres.conf.
fn random_nodes(site: &Site, random: &mut Rng) -> Cluster {
    let machine = site.machine(&nodes::without_gpus());
    let mut files = Configuration::as_printed(&machine);
    let mut lines = String::new();
    for number in 1..=NODES {
        let counts = [random.u8(1..=4), random.u8(..3)];
        let types = TYPES.iter().zip(counts).zip([0, 4]).filter(|((_, count), _)| *count > 0);
        let gres: Vec<_> = types.clone().map(|((name, count), _)| format!("gpu:{name}:{count}")).collect();
        files.gres_conf.extend(types.map(|((name, count), first)| {
            format!("NodeName=n{number} Name=gpu Type={name} File=/dev/fake[{first}-{}]\n", first + count - 1)
        }));
        lines += &format!(
            "NodeName=n{number} NodeAddr=127.0.0.1 Port={} Sockets=1 CoresPerSocket={} ThreadsPerCore={} RealMemory={} Features={} Gres={}\n",
            7000 + number,
            random.u8(2..=8),
            random.u8(1..=2),
            1000 * random.u32(4..=12),
            ["red", "blue", "red,blue"][number % 3],
            gres.join(",")
        );
    }
    start_stock_nodes(machine, files, &lines, NODES)
}

/// Starts a stock slurmd for each of the `count` nodes from `n1` on that `lines` define. Their GPUs are `/dev/fake[0-7]`.
pub fn start_stock_nodes(machine: Machine, mut files: Configuration, lines: &str, count: usize) -> Cluster {
    machine.ok("for number in {0..7}; do mknod /dev/fake$number c 123 $number; done");
    files.use_stock_slurm();
    files.replace_line("NodeName=n1", &format!("SlurmdParameters=config_overrides\n{lines}"));
    for (start, line) in [
        ("SelectTypeParameters=", "SelectTypeParameters=CR_Core_Memory"),
        ("SlurmdSpoolDir=", "SlurmdSpoolDir=/run/spool/%n\nSlurmdPidFile=/run/%n.pid"),
        ("ProctrackType=", "ProctrackType=proctrack/linuxproc"),
        ("TaskPlugin=", ""),
        ("PrologFlags=", ""),
    ] {
        files.replace_line(start, line);
    }
    let cluster = Cluster::without_slurmd(machine, &files);
    cluster.ok(&format!("for number in {{1..{count}}}; do daemon.sh start slurmd -D -N n$number; done"));
    cluster
        .wait_until(&format!("[[ $(sinfo --noheader --partition=p --format='%D %t') == '{count} idle' ]]"));
    cluster
}

fn random_request(random: &mut Rng) -> String {
    let gpus = format!("{}{}", random.choice(["", "", "a100:", "a100_1g.10gb:"]).unwrap(), random.u8(1..=2));
    let cpus = random.u8(1..=4);
    let shape = match random.u8(..8) {
        0 => format!("-N2 -c{cpus} --gres=gpu:{gpus}"),
        1 => format!("-N1 -n2 -c{} --gpus-per-task={gpus}", cpus.div_ceil(2)),
        2 => format!("-N1 --gpus={gpus} --cpus-per-gpu={cpus}"),
        3 => format!("-N1 --exclusive --gpus-per-node={gpus}"),
        4 => format!("-n{} --gpus={}", random.u8(2..=5), random.u8(2..=5)),
        _ => format!("-c{cpus} --gres=gpu:{gpus}"),
    };
    let memory = match random.u8(..8) {
        0 => String::new(),
        1 => format!("--mem-per-gpu={}G", random.u8(1..=3)),
        2 | 3 => format!("--mem-per-cpu={}M", 300 * random.u32(1..=4)),
        _ => format!("--mem={}M", 700 * random.u32(1..=6)),
    };
    format!(
        "{shape} {memory} {}",
        random.choice(["", "", "", "-C red", "-C 'red&blue'", "--exclude=n[1-3]"]).unwrap()
    )
}

/// Each case has other nodes in the partition, and other jobs on them.
fn fits_now_agrees_with_the_scheduler(site: &Site) {
    let mut random = Rng::with_seed(7);
    let cluster = random_nodes(site, &mut random);
    let mut cases = Vec::new();
    while cases.len() < 70 {
        let members: Vec<_> =
            (1..=NODES).filter(|_| random.bool()).map(|number| format!("n{number}")).collect();
        let mut setting = format!("scontrol update partition=p nodes={}\n", members.join(","));
        for node in &members {
            let (cpus, mib, gpus) = (random.u8(1..=4), 500 * random.u32(1..=8), random.u8(..3));
            if random.bool() {
                setting += &format!(
                    "salloc -I --no-shell -w {node} -c{cpus} --mem={mib} --gres=gpu:{gpus} || true\n"
                );
            }
        }
        if cases.len() >= 50 {
            setting += "scontrol update nodename=n2 state=drain reason=test";
        }
        let request = random_request(&mut random);
        cluster.ok(&setting);
        let submitted = cluster.run(&format!("sbatch --parsable --hold {request} --wrap=true"));
        if submitted.status == 0 && !members.is_empty() {
            let report = why_json(&cluster, submitted.stdout.trim());
            let seen = cluster.ok(&format!("scontrol -d show job {} | grep -E 'Num|Tres|Min'; sinfo -NO nodehost:4,statecompact:6,cpusstate:12,memory:7,allocmem:7,threads:3,gres:40,gresused:70", submitted.stdout.trim()));
            let started = cluster.run(&format!("salloc -I --no-shell {request}")).status == 0;
            cases.push((format!("{request}\n{seen}"), report, started));
        }
        cluster.ok("scancel --partition=p");
        cluster.wait_for_empty_queue();
    }
    assert_agreement(&cases, 60);
}
