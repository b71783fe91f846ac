//! The commands and hooks that have no peer, on a small site and on a large one. A row that grows much faster than its
//! input shows a fault.

use std::path::Path;

use testbed::cluster::{Cluster, Configuration};
use testbed::load;
use testbed::machine::{Machine, Platform};

use crate::command::node;
use crate::timing::{middle_mean, parse_times};

/// What a column of the table is measured on.
struct Site {
    units: usize,
    /// How many other nodes slurm.conf and gres.conf list, each on a line of its own.
    other_nodes: usize,
    /// How many events the node has recorded.
    events: usize,
}

const SITES: [Site; 2] =
    [Site { units: 8, other_nodes: 0, events: 10 }, Site { units: 64, other_nodes: 5000, events: 4000 }];

/// Each row's arguments for `gpufence`, the command that is run before each sample, and a script that must succeed after
/// the last sample. That script shows that the work was done; the output is in `/tmp/output`.
const ROWS: &[(&str, &str, &str)] = &[
    ("check", "true", "grep -qi slurm /tmp/output"),
    ("config slurm", "true", "grep -q Gres=gpu /tmp/output"),
    ("config slurm --diff", "true", "grep -q '^+++ ' /tmp/output"),
    ("config pbs", "true", "grep -q qmgr /tmp/output"),
    ("config lsf", "true", "grep -q gres_gpu /tmp/output"),
    ("config logins", "true", "grep -q gpufence-logins /tmp/output"),
    ("slurm-health", "true", "sinfo --noheader --nodes=n1 --states=mix,alloc | grep -q n1"),
    ("slurm-wait", "true", "gpufence slurm-wait"),
    ("list", "true", "grep -q slurm:1 /tmp/output"),
    ("usage --prometheus", "true", "grep -q '^gpufence_' /tmp/output"),
    // The monitor takes at most ten samples a second, and that limit is not what is measured.
    ("usage 1", "sleep 0.15", "grep -q slurm:1 /tmp/output"),
    ("events", "true", "grep -q benchmark /tmp/output"),
    ("avail", "true", "grep -q PRESENT /tmp/output"),
    ("why 1", "true", "grep -q running /tmp/output"),
    ("logins", "gpufence logins --open", "! gpufence check | grep logins-open"),
    ("adopt", "true", "gpufence adopt"),
    ("lsf esub", "truncate -s0 /tmp/changes", "grep -q gres_gpu=2 /tmp/changes"),
    ("drain gpu7 --reason benchmark", "gpufence resume gpu7", "gpufence list | grep -q 'gpu7 is drained'"),
    ("resume gpu7", "gpufence drain gpu7 --reason benchmark", "grep -q 'gpu7 is offered' /tmp/output"),
];

/// What slurmd, PAM and LSF put into the environment of their hooks.
const HOOKS_ENVIRONMENT: &str = "export SLURMD_NODENAME=n1 PAM_USER=nobody PAM_TYPE=open_session
    export LSB_SUB_PARM_FILE=/tmp/submission LSB_SUB_MODIFY_FILE=/tmp/changes HWLOC_COMPONENTS=-x86";

pub fn run(platform: &Platform, payload: &Path) {
    let clusters = SITES.map(|site| start(&site, platform, payload));
    println!("{:<40}{:>14}{:>14}", "gpufence, beside a running Slurm", "small site", "large site");
    for (arguments, before, check) in ROWS {
        let [small, large] = clusters.each_ref().map(|cluster| {
            middle_mean(parse_times(&cluster.ok(&format!(
                "{HOOKS_ENVIRONMENT}
                hyperfine --shell=none --style=none --ignore-failure --runs=12 --prepare '{before}' \\
                    --output=/tmp/output --export-json=/tmp/times 'gpufence {arguments}' 2>/dev/null
                {check} || {{ cat /tmp/output; false; }}
                cat /tmp/times"
            ))))
        });
        println!("{arguments:<40}{small:>14.1}{large:>14.1}");
    }
    for cluster in &clusters {
        cluster.ok("scancel 1");
        cluster.wait_for_empty_queue();
    }
}

/// Starts Slurm and the monitor on `site`, with the job 1 running on one unit.
fn start(site: &Site, platform: &Platform, payload: &Path) -> Cluster {
    let machine = Machine::start(platform, payload, &node(site.units));
    let mut files = Configuration::as_printed(&machine);
    files.check_health_by_hand();
    for number in 0..site.other_nodes {
        files.slurm_conf += &format!(
            "NodeName=other{number} NodeAddr=127.0.0.3 Port={} Gres=gpu:h100:8 State=FUTURE\n",
            10_000 + number
        );
        files.gres_conf += &format!("NodeName=other{number} Name=gpu Type=h100 File=/dev/nvidia[0-7]\n");
    }
    let cluster = Cluster::start_from(machine, &files);
    cluster.write("/tmp/submission", "LSB_SUB_RES_REQ=\"select[mem>1000] rusage[gres_h100=2]\"\n");
    // These stand for the units in which systemd keeps logins and cron.
    cluster.ok(
        "cd /sys/fs/cgroup; [[ ! -d devices ]] || cd devices; mkdir -p user.slice system.slice/cron.service",
    );
    load::start_monitor(&cluster);
    cluster.user("sbatch --gpus=1 --output=/dev/null --wrap='sleep 3000'");
    cluster.wait_until("gpufence usage 1");
    cluster.ok(&format!(
        "gpufence drain gpu7 --reason benchmark; gpufence resume gpu7; cd /var/lib/gpufence
        yes \"$(head -n 1 events.jsonl)\" | head -n {} >more; cat more >>events.jsonl; rm more",
        site.events
    ));
    cluster
}
