//! A job's arguments, environment and limits are the same with the hooks as without them.

use std::collections::BTreeMap;

use testbed::machine::as_user;
use testbed::nodes;
use testbed::pbs::Complex;
use testbed::probe::Probe;

use super::complex;
use crate::suite::{Named, Site, assert_contains, named};

pub const TESTS: &[Named<fn(&Site)>] = named![
    random_arguments_and_environments_arrive_as_without_the_hooks,
    text_that_is_not_utf8_costs_a_job_neither_its_gpu_nor_its_host_a_round,
    an_interactive_job_gets_its_gpu_and_no_secret_is_logged,
    small_limits_are_applied_and_stop_no_job,
    a_request_by_nodes_gets_the_gpus_that_it_records,
];

/// Appends to the file `$1` all that a process was started with, in hexadecimal where it may hold any bytes. It is a
/// program of its own, since a shell would add to the environment and drop some of it.
const SHOW: &str = r#"#!/usr/bin/python3 -IS
import os, sys
def items(name): return open("/proc/self/" + name, "rb").read().split(b"\0")[:-1]
with open(sys.argv[1], "a") as out:
    print("arguments", *[item.hex() for item in items("cmdline")[4:]], file=out)
    print("variables", *sorted(item.hex() for item in items("environ") if item.startswith(b"RANDOM_")), file=out)
    print("names", *sorted(item.split(b"=")[0].decode() for item in items("environ")
        if not item.startswith(b"GPUFENCE_UNITS") and b"_VISIBLE_" not in item), file=out)
    print("blocked", [line for line in open("/proc/self/status") if line.startswith("SigBlk")], file=out)
os.system("open-probe >>" + sys.argv[1] + ".probe")
"#;

/// Returns a shell word for 12 random pieces of text, most of which mean something to PBS.
fn random_word(random: &mut fastrand::Rng) -> String {
    let pieces = [r"\n", r#"""#, r#"""""#, r"\'", ",", r"\\", " ", "=", "%0a", "<", "&", r"\r", r"\t"];
    let piece = |_| match random.u8(..4) {
        0 => format!(r"\x{:02x}", random.u8(1..)),
        _ => pieces[random.usize(..pieces.len())].to_owned(),
    };

    format!("$'{}'", (0..12).map(piece).collect::<String>())
}

/// Runs the same seeded cases each time, and returns what each job and its `pbsdsh` task were started with, by case.
fn run_random_cases(pbs: &Complex, folder: &str, select: &str) -> BTreeMap<usize, String> {
    let mut random = fastrand::Rng::with_seed(15);
    pbs.ok(&format!("install -d -o nobody {folder}"));
    let submit = |case: usize| {
        let [first, second, third, fourth] = [(); 4].map(|()| random_word(&mut random));
        let (variables, out) = (format!("RANDOM_A={first} RANDOM_B={second}"), format!("{folder}/{case}"));
        let show = format!("/tmp/show {out} {third} {fourth}");
        // The cases take turns to be a command, a script and a task of pbsdsh, which passes no variables on.
        pbs.write(
            "/tmp/case.sh",
            match case % 3 {
                0 => format!("{variables} qsub -f -V -koe {select} -- {show}"),
                1 => format!("{variables} qsub -f -V -koe {select} <<<'/tmp/show {out}'"),
                _ => {
                    pbs.write(&format!("{out}.sh"), format!("pbsdsh -n 0 -- {show}"));
                    format!("qsub -f -koe {select} {out}.sh")
                }
            },
        );
        let submitted = pbs.run(&as_user("cd /tmp/home; bash /tmp/case.sh"));
        (submitted.status == 0).then(|| (case, submitted.stdout.trim().to_owned()))
    };
    let jobs: Vec<_> = (0..45).filter_map(submit).collect();
    let shown = |(case, job): (usize, String)| {
        pbs.wait_for_job(&job, "job_state = F");
        (case, pbs.run(&format!("cat {folder}/{case}")).stdout)
    };
    jobs.into_iter().map(shown).collect()
}

fn random_arguments_and_environments_arrive_as_without_the_hooks(site: &Site) {
    let pbs = Complex::stock(site.machine(&nodes::partitioned()));
    pbs.write("/tmp/show", SHOW);
    pbs.ok("chmod +x /tmp/show; qmgr -c 'set node n1 resources_available.ncpus=8'");
    let without = run_random_cases(&pbs, "/tmp/without", "");
    assert!(without.values().filter(|shown| shown.contains("arguments")).count() == 45, "{without:?}");
    pbs.set_up_gpufence();
    let with = run_random_cases(&pbs, "/tmp/with", "-l select=1:ngpus=1");
    assert_eq!(with.len(), without.len());
    for (case, shown) in without.iter() {
        assert_eq!(&with[case], shown, "case {case}");
        let probe = Probe::one(&pbs.ok(&format!("cat /tmp/with/{case}.probe")));
        assert_eq!((probe.open.len(), probe.masks().as_str()), (1, "ROCR=0"), "case {case}");
    }
}

fn text_that_is_not_utf8_costs_a_job_neither_its_gpu_nor_its_host_a_round(site: &Site) {
    let pbs = complex(site, &nodes::partitioned());
    let script =
        r#"exec &>/tmp/home/$PBS_JOBID; printf '%q\n' "$WHO" "$PBS_O_WORKDIR"; open-probe; sleep 1000"#;
    pbs.write("/tmp/latin.sh", script);
    pbs.write(
        "/tmp/submit.sh",
        r"mkdir $'caf\xe9'; cd caf?; WHO=$'Jos\xe9' qsub -f -V -koe -l select=1:ngpus=1 /tmp/latin.sh",
    );
    let job = pbs.ok(&as_user("cd /tmp/home; LC_ALL=C bash /tmp/submit.sh")).trim().to_owned();
    pbs.wait_until(&format!("grep -qs renderD /tmp/home/{job}"));
    assert_contains(&pbs.output(&job), "$'Jos\\351'\n$'/tmp/home/caf\\351'\n");
    Probe::one(&pbs.output(&job)).assert("renderD128", "ROCR=0");

    pbs.configure_gpufence("withhold = ['gpu7']");
    pbs.wait_for_vnode("n1[gpu7p0]", "available.ngpus = 0");
    pbs.ok(&format!("qdel {job}"));
    pbs.wait_until("[[ -z $(ls /run/gpufence/jobs) ]]");

    let lines = pbs.ok(&as_user(
        r#"cd /tmp/home; qsub -f -koe -N lines -- /bin/bash -c "$(printf "echo one\necho two")""#,
    ));
    pbs.wait_for_job(lines.trim(), "job_state = F");
    assert_eq!(pbs.ok("cat /tmp/home/lines.o*"), "one\ntwo\n");
}

fn an_interactive_job_gets_its_gpu_and_no_secret_is_logged(site: &Site) {
    let pbs = complex(site, &nodes::partitioned());
    pbs.ok("mkdir -p /dev/pts; mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts; ln -sf pts/ptmx /dev/ptmx");
    // The limit makes the task start through the launcher.
    for limit in ["", "-l file=1mb"] {
        let session = r#"open-probe >/tmp/home/probe; echo "$0 $TOKEN $(tty)" >/tmp/home/seen; exit"#;
        pbs.write("/tmp/session", format!("{session}\n"));
        pbs.write("/tmp/submit.sh", format!(
            "rm -f seen; {{ until qstat -f | grep -q 'substate = 42'; do sleep 0.2; done; cat /tmp/session; until [[ -s seen ]]; do sleep 0.1; done; }} |
                TOKEN=hunter2 script -qec 'qsub -I -V -l select=1:ngpus=1 {limit}' /dev/null"
        ));
        pbs.ok(&as_user("cd /tmp/home; timeout 60 bash /tmp/submit.sh"));
        assert_contains(&pbs.ok("cat /tmp/home/seen"), "-bash hunter2 /dev/pts/");
        let probe = Probe::one(&pbs.ok("cat /tmp/home/probe"));
        assert_eq!((probe.open.len(), probe.masks().as_str()), (1, "ROCR=0"));
        pbs.wait_until("[[ -z $(qselect) ]]");
    }
    assert!(!pbs.ok("cat /var/spool/pbs/*_logs/*").contains("hunter2"));
    assert_eq!(pbs.run("grep -rl hunter2 /var/spool/pbs/mom_priv/hooks").stdout, "");
}

fn small_limits_are_applied_and_stop_no_job(site: &Site) {
    let pbs = complex(site, &nodes::four_k80());
    pbs.write(
        "/tmp/limits",
        "#!/bin/bash\necho $(ulimit -Hf) $(ulimit -Hv) $CUDA_VISIBLE_DEVICES >>/tmp/home/$PBS_JOBID\n",
    );
    pbs.ok(r#"chmod +x /tmp/limits; qmgr -c 'set node n1 resources_available.vmem=8gb'
        cd /var/spool/pbs/sched_priv; sed -i 's/^resources: "/&vmem, /' sched_config; kill -HUP $(<sched.lock)"#);
    for (options, limits) in [
        ("-l select=1:ngpus=1 -l file=1kb", "1 unlimited 0"),
        ("-l select=1:ngpus=1 -l pvmem=100mb", "unlimited 102400 0"),
        ("-l select=1:ngpus=2:vmem=128mb", "unlimited 131072 0,1"),
        ("-l file=100mb -l pvmem=30mb", "102400 30720"),
    ] {
        let job = pbs.submit(options, "/tmp/limits; pbsdsh -n 0 /tmp/limits");
        assert_eq!(pbs.finish(&job), format!("{limits}\n{limits}\n"), "{options}");
        assert_eq!(pbs.job(&job)["run_count"], 1);
    }
    pbs.qmgr("set queue workq resources_default.file=2kb");
    let array = pbs.submit("-J 1-2 -l select=1:ngpus=1", "/tmp/limits");
    assert_eq!(pbs.finish(&array.replace("[]", "[2]")), "2 unlimited 0\n");
    pbs.wait_until("(($(pgrep --count pbs_mom) == 1))");

    let too_small = pbs.submit("-l select=1:ngpus=1:vmem=20mb", "true");
    pbs.wait_for_job(&too_small, "gpufence: a GPU job needs a vmem of at least 128mb");
}

fn a_request_by_nodes_gets_the_gpus_that_it_records(site: &Site) {
    let pbs = complex(site, &nodes::mig_and_whole());
    pbs.ok("qmgr -c 'set server scheduler_iteration=600'");
    let job = pbs.submit("-l nodes=1:ppn=2 -l ngpus=2 -l gpu_model=h100", "open-probe; cat $PBS_NODEFILE");
    let output = pbs.finish(&job);
    assert_eq!(Probe::one(&output).masks(), "CUDA=0,1");
    assert!(output.ends_with("\nn1\nn1\n"), "{output}");
    assert_contains(&pbs.job(&job)["schedselect"].to_string(), "gpu_model=h100");

    pbs.add_second_host(&nodes::four_k80());
    let uneven = pbs.submit("-l nodes=2:ppn=2 -l ngpus=3", "true");
    let select = "1:ncpus=2:mpiprocs=2:ngpus=2+1:ncpus=2:mpiprocs=2:ngpus=1";
    pbs.wait_for_job(&uneven, &format!("submit it with -l select={select}"));
    pbs.delete(&uneven);
    pbs.run_job(&format!("-l select={select}"), "gpufence verify");

    let array = pbs.submit("-J 1-2 -l nodes=1:ppn=2 -l ngpus=1", "open-probe");
    pbs.wait_for_job(&array, "submit it with -l select=1:ncpus=2:mpiprocs=2:ngpus=1");
    assert_eq!(pbs.output(&array.replace("[]", "[1]")), "");
}
