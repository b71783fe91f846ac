//! Runs the commands of docs/runbook.md and docs/jobs.md, as those pages have them.

use testbed::cluster::Cluster;
use testbed::hardware::pci_folder;
use testbed::machine::as_user;
use testbed::{load, nodes};

use crate::manual::blocks;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    the_runbook_recovers_from_a_memory_error,
    the_runbook_turns_gpufence_off,
    the_runbook_finds_an_idle_job_and_the_users_page_works,
];

/// Returns the first block of commands under a heading, for the job `job`.
fn commands(page: &str, heading: &str, job: &str) -> String {
    blocks(page, heading, "sh")[0].replace(" 12\n", &format!(" {job}\n"))
}

/// Starts a job that holds all these GPUs and does nothing, and returns its id.
fn start_idle_job(cluster: &Cluster, gres: &str) -> String {
    let job = cluster.user(&format!("sbatch --parsable --output=/dev/null --gres={gres} --wrap='sleep 600'"));
    cluster.wait_until(&format!("gpufence list | grep -q slurm:{}", job.trim()));
    job.trim().to_owned()
}

fn the_runbook_recovers_from_a_memory_error(site: &Site) {
    let cluster =
        Cluster::start_with(site.machine(&nodes::partitioned()), |files| files.check_health_by_hand());
    let job = start_idle_job(&cluster, "gpu:32");
    let errors = format!("/{}/ras/umc_err_count", pci_folder("0000:65:00.0"));
    cluster.write(&errors, "ue: 2\nce: 0\n");

    // No regular health check has seen the fault yet.
    let find_jobs = commands("runbook.md", "Find the jobs", &job);
    let [record, all_events, events_of_job] = find_jobs.lines().collect::<Vec<_>>()[..] else {
        panic!("three commands")
    };
    assert_contains(&cluster.ok(all_events), record);
    assert_eq!(cluster.run(record).status, 1);
    for command in [all_events, events_of_job] {
        assert_contains(&cluster.ok(command), &format!("used by slurm:{job} of nobody"));
    }

    cluster.check_health();
    let comments = commands("runbook.md", "Notice that", &job);
    cluster.wait_until(&format!("({comments}) | grep -q 'gpu2.*uncorrectable'"));
    for command in commands("runbook.md", "A GPU has failed", &job).lines() {
        assert_contains(&cluster.run(&format!("{command} 2>&1")).stdout, "uncorrectable");
    }
    let [drain, drain_node, resume, resume_node] = &blocks("runbook.md", "Bring a GPU back", "sh")[..] else {
        panic!("four blocks")
    };
    cluster.ok(&format!("scancel {job}"));
    assert_contains(&cluster.ok(drain), "No job has gpu2 now.");
    assert_contains(&cluster.run(resume).stdout, "gpu2 is not offered");
    cluster.ok(drain_node);
    assert_contains(&cluster.run("gpufence check").stdout, "Repair the GPU");
    cluster.write(&errors, "ue: 0\nce: 0\n");
    assert_contains(&cluster.run("gpufence check").stdout, "This fault is on record");
    let resumed = cluster.ok(resume);
    assert_contains(&resumed, "gpu2 is offered");
    assert_contains(&resumed, resume_node.trim());
    cluster.ok(resume_node);
    assert_contains(&cluster.user("srun --gres=gpu:32 gpufence verify"), "gpu2p3");
}

fn the_runbook_turns_gpufence_off(site: &Site) {
    // Stock Slurm is hardest to please on a node with GPUs of two vendors.
    let cluster = Cluster::start(site.machine(&nodes::both_vendors()));
    let job = start_idle_job(&cluster, "gpu:1");
    let heading = "Turn gpufence off";
    cluster.write("/etc/slurm/gres.conf", cluster.ok(&blocks("runbook.md", heading, "sh")[0]));
    cluster.configure_gpufence(&blocks("runbook.md", heading, "toml")[0]);
    cluster.restart_slurmd();
    assert_eq!(
        cluster.user("srun --gres=gpu:3 sh -c 'echo $CUDA_VISIBLE_DEVICES $GPUFENCE_UNITS'"),
        "0,1,2\n"
    );
    assert_eq!(cluster.ok(&format!("squeue --noheader --format=%T --jobs={job}")), "RUNNING\n");
}

fn the_runbook_finds_an_idle_job_and_the_users_page_works(site: &Site) {
    let machine = site.machine(&load::node());
    load::start_firmware(&machine);
    let cluster = Cluster::start(machine);
    load::start_monitor(&cluster);
    let idle = start_idle_job(&cluster, "gpu:h100:1");
    let find_idle = commands("runbook.md", "Find a job that leaves", &idle);
    cluster.wait_until(&format!("({find_idle}) 2>&1 | grep -q 'gpu2 sat idle'"));
    let own_usage = as_user(&commands("jobs.md", "See what a job made", &idle));
    assert_contains(&cluster.ok(&own_usage), "gpu2 sat idle");

    let waiting = cluster.user("sbatch --parsable --gres=gpu:h100:1 --wrap=true");
    assert_contains(&cluster.user(&commands("jobs.md", "See what is free", "")), "USABLE");
    let answer = cluster.user_may_fail(&commands("jobs.md", "Find out why", waiting.trim())).stdout;
    assert_contains(&answer, "must wait");
}
