//! Verdicts on synthetic saved output, in the formats of Slurm 24.11 and OpenPBS 23.06.

use serde_json::Value;

use super::counts;
use super::saved::run_on;
use crate::suite::{Named, assert_contains, named};

pub const TESTS: &[Named<fn()>] = named![
    slurms_reason_alone_tells_waiting_from_never,
    what_is_not_modelled_under_slurm_makes_the_answer_unknown,
    the_first_qos_that_sets_a_limit_counts,
    a_damaged_heading_among_the_limits_is_refused,
    a_users_limits_are_found_in_each_form_of_the_output,
    a_job_stays_within_one_partition,
    a_held_or_reserved_gpu_is_barred,
    no_command_is_printed_that_changes_nothing,
    gpus_that_are_not_counted_are_named,
    pbs_compares_numbers_that_it_does_not_consume,
    pbs_jobs_are_hopeless_only_if_that_is_certain,
    avail_keeps_to_a_queue_and_bars_what_none_reaches,
    what_the_text_leaves_out_is_mentioned,
];

/// A Slurm node with four a100, of which `used` are in use. `more` comes before the usual fields, and so overrides them.
fn node(name: &str, used: u8, more: &str) -> String {
    format!(
        "NodeName={name}\n   {more}\n   CPUAlloc={used} CPUTot=32\n   Gres=gpu:a100:4\n   GresUsed=gpu:a100:{used}(IDX:N/A)
   RealMemory=64000 AllocMem=0\n   State=MIXED ThreadsPerCore=1\n   Partitions=p\n\n"
    )
    .replace("\n   \n", "\n")
}

/// The pending Slurm job 9, which asks for two GPUs for eight hours. `more` overrides as in [`node`].
fn job(more: &str) -> String {
    format!(
        "JobId=9 JobName=x\n   UserId=ann(1001) GroupId=lab(1001)\n   {more} JobState=PENDING\n   Account=lab QOS=normal
   TimeLimit=08:00:00\n   Partition=p\n   NumNodes=1-1 NumCPUs=1 NumTasks=1 CPUs/Task=1\n   TresPerNode=gres/gpu:2\n\n"
    )
}

/// Asserts the verdict on the job 9, and a part of the text. Returns the text.
#[track_caller]
fn assert_answer(files: &[&str], verdict: &str, part: &str) -> String {
    let (text, json) = (run_on(&["why", "9"], files), run_on(&["why", "9", "--json"], files));
    assert_eq!(text.stderr, "");
    assert_eq!(serde_json::from_str::<Value>(&json.stdout).unwrap()["verdict"], verdict, "{}", text.stdout);
    assert_contains(&text.stdout, part);
    text.stdout
}

fn slurms_reason_alone_tells_waiting_from_never() {
    for (fields, verdict, part) in [
        ("Reason=QOSMaxWallDurationPerJobLimit", "never", "its time limit is longer than its QOS allows"),
        ("Reason=AssocMaxGRESPerJob", "never", "more than its account allows one job"),
        ("Reason=QOSMaxGRESPerNode", "never", "more than its QOS allows one job"),
        ("Reason=QOSMinGRES", "never", "less than its QOS requires"),
        (
            "Reason=Job's_QOS_not_permitted_to_use_this_partition_(p_allows_a_not_b)",
            "never",
            "does not admit its QOS",
        ),
        (
            "Reason=PartitionTimeLimit",
            "never",
            "timelimit=\"$(sinfo --noheader --format=%l --partition=p)\"\n",
        ),
        (
            "Reason=Dependency Dependency=afterok:7(unfulfilled),afterok:8(failed)",
            "never",
            "jobid=9 dependency=afterok:7\n",
        ),
        (
            "Reason=Dependency Dependency=afterok:7(unfulfilled)?afterok:8(failed)",
            "must_wait",
            "it depends on afterok:7",
        ),
        ("Reason=QOSMaxJobsPerUserLimit", "must_wait", "its QOS allows no more jobs at once"),
        (
            "Reason=BeginTime EligibleTime=2030-01-02T03:04:05",
            "must_wait",
            "may not begin before 03:04 on 2030-01-02",
        ),
        ("Reason=JobHeldAdmin", "must_wait", "Waiting alone will not start it."),
        ("JobState=REQUEUE_HOLD Reason=job_requeued_in_held_state", "must_wait", "scontrol release 9\n"),
        ("JobState=SPECIAL_EXIT Reason=JobHeldUser", "must_wait", "Waiting alone will not start it."),
        ("Reason=JobHeldUser ArrayJobId=9 ArrayTaskId=1,4,17,2...", "must_wait", "'9_[1,4,17]'"),
        ("Reason=QOSMaxGRESPerUser", "unknown", "may exceed it by itself"),
        ("Reason=SomethingNew", "unknown", "Slurm says: SomethingNew."),
    ] {
        for used in [0, 4] {
            let text = assert_answer(&[&node("n1", used, ""), &job(fields)], verdict, part);
            assert!(verdict == "must_wait" || !text.contains("Waiting can help"), "{text}");
        }
    }
    // The reason may be about the other partition.
    assert_answer(
        &[&node("n1", 0, ""), &job("Reason=PartitionTimeLimit Partition=p,q")],
        "unknown",
        "longer than",
    );
    let ancestor = job("Reason=DependencyNeverSatisfied").replace("JobId=9", "JobId=8");
    let files = [&*node("n1", 0, ""), &job("Reason=Dependency Dependency=afterok:8(unfulfilled)"), &ancestor];
    assert_answer(&files, "never", "and job 8 can never start");
}

fn what_is_not_modelled_under_slurm_makes_the_answer_unknown() {
    for (fields, part) in [
        ("NewField=3", "its NewField=3"),
        ("Deadline=2030-01-01T00:00:00", "its Deadline="),
        ("Features=[a|b]", "the constraint [a|b]"),
        ("Reservation=r", "scontrol show reservation"),
        ("Partition=hidden", "the nodes of the partition hidden that are not in the input"),
        ("FedViableSiblings=a,b", "other clusters"),
    ] {
        for used in [0, 4] {
            assert_answer(&[&node("n1", used, ""), &job(fields)], "unknown", part);
        }
    }
    let short_of_gpus = node("n1", 0, "State=IDLE+DRAIN+INVALID_REG");
    assert_answer(&[&short_of_gpus, &job("TresPerNode=gres/gpu:8")], "unknown", "matches slurm.conf again");
    let held = job("Reason=JobHeldUser TresPerNode=gres/gpu:8");
    assert_answer(&[&short_of_gpus, &held], "unknown", "Also, it is held");
    let partition = "PartitionName=p\n   State=UP TotalNodes=2\n";
    assert_answer(
        &[&node("n1", 0, ""), partition, &job("TresPerNode=gres/gpu:8")],
        "unknown",
        "not in the input",
    );
}

/// The output of `scontrol show assoc_mgr`, with these limits on GPUs for the account above ann's, and for all jobs of
/// the partition's QOS. Three GPUs are in use.
fn limits(account: &str, partition_qos: &str) -> String {
    let qos = |name, limit| {
        format!(
            "QOS={name}(1)\n    GrpTRES=cpu=N(1),gres/gpu={limit}(3)\n    MaxWallPJ=\n    Account Limits\n      lab\n        MaxJobsPA=N(1)
    User Limits\n      ann(1001)\n        MaxJobsPU=N(1) MaxSubmitJobsPU=N(2)\n        MaxTRESPU=cpu=N(1),gres/gpu=N(3)\n"
        )
    };
    let association = |name, user, parent, limit| {
        format!(
            "ClusterName=c Account={name} UserName={user} Partition= Priority=0 ID=1\n    ParentAccount={parent} DefAssoc=No
    GrpTRES=cpu=N(1),gres/gpu={limit}(3)\n    Comment=MaxWallPJ=1\n"
        )
    };
    let associations = [
        association("science", "", "root(1)", account),
        association("lab", "", "science(2)", "N"),
        association("lab", "ann(1001)", "", "N"),
    ];
    let heading = "Current Association Manager state\n\nAssociation Records\n\n";
    format!(
        "{heading}{}\nQOS Records\n\n{}{}",
        associations.concat(),
        qos("normal", "N"),
        qos("shared", partition_qos)
    )
}

fn the_first_qos_that_sets_a_limit_counts() {
    let site = "PartitionName=p\n   QoS=shared\n   State=UP\n\nConfiguration data as of 2030-01-01T00:00:00
AccountingStorageEnforce = associations,limits,qos\n";
    for (account, partition_qos, verdict, part) in [
        ("4", "N", "must_wait", "the jobs of the account science use 3 of its 4 GPUs, and it needs 2 GPUs"),
        ("4", "N", "must_wait", "it would fit now:\n  scontrol update jobid=9 gres=gpu:1\n"),
        ("1", "N", "never", "it asks for 2 GPUs, and the account science allows 1 GPU in all"),
        ("1", "5", "fits_now", "on n1"),
        ("9", "4", "must_wait", "the jobs of the QOS shared use 3 of its 4 GPUs"),
    ] {
        assert_answer(&[&node("n1", 0, ""), site, &limits(account, partition_qos), &job("")], verdict, part);
    }
    // Without the settings, the limit still counts against a changed job, for which fewer CPUs would do nothing.
    let files = [&*node("n1", 0, "CPUAlloc=30"), &limits("3", "N"), &job("Reason=AssocGrpGRES CPUs/Task=4")];
    assert!(!assert_answer(&files, "must_wait", "use 3 of its 3 GPUs").contains("scontrol"));
    // With no GPU left under the limit, a job without GPUs is no answer.
    let files = [&*node("n1", 0, "CPUAlloc=30"), site, &limits("3", "N"), &job("CPUs/Task=4")];
    assert!(!assert_answer(&files, "must_wait", "use 3 of its 3 GPUs").contains("scontrol"));
}

fn a_damaged_heading_among_the_limits_is_refused() {
    let (nodes, whole) = (node("n1", 0, ""), limits("4", "N"));
    let (first, record) = ("`Current Association Manager state`", "a record to begin with");
    let second_user = "        MaxJobsPU=N(0)\nQOS=shared";
    for (old, new, expected) in [
        ("Current Association Manager state\n", "", first),
        ("Current Association", "urrent Association", first),
        ("Manager state", "Manager state:", first),
        ("ClusterName=c Account=lab", "Name=c Account=lab", record),
        ("UserName=ann(1001)", "UserName=ann(10", record),
        ("QOS=normal(1)\n", "", record),
        ("QOS=shared(1)\n", "", record),
        ("QOS=shared(1)", "QOS=shar", record),
        ("Account Limits", "Account Limit", "`Account Limits`"),
        ("      lab\n", "", "`Account Limits`"),
        ("User Limits", "User Limts", "`User Limits`"),
        ("      ann(1001)\n", "      ann(10\n", "`User Limits`"),
        ("QOS=shared", second_user, "`User Limits`"),
    ] {
        let damaged = whole.replacen(old, new, 1);
        let after_nodes = format!("{nodes}{damaged}");
        for files in [&[&nodes, &damaged, &job("")][..], &[&after_nodes, &job("")]] {
            let output = run_on(&["why", "9"], files);
            assert_eq!((output.status, output.stdout.as_str()), (2, ""), "{old:?} as {new:?}");
            assert_contains(&output.stderr, &format!("is missing or damaged here: expected {expected}"));
        }
    }
}

fn a_users_limits_are_found_in_each_form_of_the_output() {
    let whole = limits("N", "N").replace("MaxTRESPU=cpu=N(1),gres/gpu=N", "MaxTRESPU=cpu=N(1),gres/gpu=4");
    let (associations, qos) = whole.split_once("QOS Records").unwrap();
    let qos = format!("Current Association Manager state\n\nQOS Records{qos}");
    // Slurm 22.05 heads a user's limits with the number alone.
    let by_number = whole.replace("      ann(1001)", "      1001");
    let (nodes, job) = (node("n1", 0, ""), job("Reason=QOSMaxGRESPerUser"));
    for saved in
        [[&*whole, &*whole], [&*by_number, &*by_number], [&*qos, associations], [associations, &*qos]]
    {
        let files = [[&*nodes, &*job], saved].concat();
        assert_answer(&files, "must_wait", "you use 3 of your 4 GPUs in the QOS normal");
    }
}

fn a_job_stays_within_one_partition() {
    let nodes = node("n1", 0, "") + &node("n2", 0, "Partitions=q");
    let text = assert_answer(
        &[&nodes, &job("Partition=p,q NumNodes=2-2 NumTasks=2 NumCPUs=2")],
        "never",
        "it needs 2 separate nodes",
    );
    assert_contains(&text, "numnodes=1-1");
    let partitions =
        "PartitionName=p\n   MaxTime=01:00:00 State=UP\n\nPartitionName=q\n   MaxTime=UNLIMITED State=UP\n";
    assert_answer(&[&nodes, partitions, &job("Partition=p,q")], "fits_now", "on n2");
    let text = assert_answer(
        &[&nodes, partitions, &job("Reason=PartitionTimeLimit")],
        "never",
        "the partition p allows 1 hour",
    );
    assert_contains(&text, "scontrol update jobid=9 partition=q\n");
    assert_contains(&text, "scontrol update jobid=9 timelimit=01:00:00\n");
}

fn a_held_or_reserved_gpu_is_barred() {
    let cause = "gpu2: drained by ana at 2030-01-01T00:00:00Z: ticket 7";
    let held = node(
        "n1",
        1,
        "CPUAlloc=0\n   Comment=rack 4 | gpufence: gpu2 [1 x a100 held]: drained by ana at 2030-01-01T00:00:00Z: ticket 7",
    );
    let table = run_on(&["avail"], &[&held]).stdout;
    assert_eq!(counts(&table, "a100"), "4 4 3 0 0 1");
    assert_contains(&table, &format!("1 GPU barred on n1: {cause}\n"));
    let text = assert_answer(
        &[&held, &job("TresPerNode=gres/gpu:a100:4")],
        "must_wait",
        &format!("has 1 barred ({cause})"),
    );
    assert_contains(&text, "Waiting helps only if a GPU comes back into service.");
    let elsewhere = format!("so it goes elsewhere while one is barred, as on n1 ({cause}).");
    assert_answer(&[&held, &job("OverSubscribe=NO")], "must_wait", &elsewhere);
    assert_contains(
        &assert_answer(&[&held, &node("n2", 0, ""), &job("OverSubscribe=NO")], "fits_now", "on n2."),
        &elsewhere,
    );

    let reservation = |part| {
        format!(
            "ReservationName=r StartTime=2030-01-01T00:00:00 EndTime=2030-01-02T00:00:00\n   Nodes=n1 Flags=SPEC_NODES\n{part}   Users=bob State=ACTIVE\n"
        )
    };
    let (reserved, whole) = (node("n1", 0, "State=IDLE+RESERVED"), reservation(""));
    assert_answer(
        &[&reserved, &whole, &job("")],
        "must_wait",
        "n1 is reserved (by the reservation r until 00:00 on 2030-01-02)",
    );
    assert_answer(&[&reserved, &whole, &job("Reservation=r")], "fits_now", "on n1");
    let (idle, to_come) = (node("n1", 0, ""), whole.replace("=ACTIVE", "=INACTIVE"));
    assert_answer(&[&idle, &to_come, &job("")], "unknown", "the input does not show the time");
    assert_answer(
        &[&idle, &to_come, &job("SubmitTime=2029-12-31T21:00:00")],
        "must_wait",
        "timelimit=02:55:00\n",
    );
    let partial = reservation("     NodeName=n1 CoreIDs=0-3\n   TRES=cpu=4,gres/gpu:a100=3\n");
    assert_eq!(counts(&run_on(&["avail"], &[&reserved, &partial]).stdout, "a100"), "4 4 1 0 0 3");

    let named = node("n1", 0, "ReservationName=r\n   State=IDLE+RESERVED") + &partial;
    for indentation in ["", "    "] {
        let text: String = named.lines().map(|line| format!("{indentation}{}\n", line.trim())).collect();
        assert_eq!(counts(&run_on(&["avail"], &[text]).stdout, "a100"), "4 4 1 0 0 3");
    }

    let unit = vnode("h[gpu0]", "ngpus=0") + "    comment = gpufence: it has fallen off the bus\n";
    assert_eq!(counts(&run_on(&["avail"], &[&unit]).stdout, "gpu"), "1 1 0 0 0 1");
    assert_answer(
        &[&unit, &pbs_job("1:ngpus=1", "")],
        "must_wait",
        "has 1 barred (gpu0: it has fallen off the bus)",
    );
}

fn gpus_that_are_not_counted_are_named() {
    let two_types = "Gres=gpu:a100:2,gpu:t4:2,shard:8 GresUsed=gpu:a100:0,gpu:t4:0,shard:1(1/2,0/2,0/2,0/2)";
    for (nodes, note) in [
        (node("n1", 0, "Gres=vgpu:4"), "Not counted: vgpu on n1, "),
        (node("n1", 0, two_types), "On n1, some of the free GPUs serve shares to jobs."),
        (vnode("a", "gpus=4 gpu_model=t4"), "Not counted: gpus on a, "),
    ] {
        assert_contains(&run_on(&["avail"], &[nodes]).stdout, note);
    }
}

fn no_command_is_printed_that_changes_nothing() {
    for state in [
        "State=DOWN+NOT_RESPONDING",
        "State=IDLE+DRAIN+INVALID_REG",
        "State=IDLE+DRAIN\n   Reason=gpufence: no fabric",
    ] {
        let text = assert_answer(&[&node("n1", 0, state), &job("")], "must_wait", "n1 is d");
        assert!(!text.contains("scontrol"), "{text}");
    }
    // A smaller job would wait for its turn all the same, for all that this input shows.
    let text = assert_answer(&[&node("n1", 3, ""), &job("Reason=Priority")], "must_wait", "lacks 1 GPU");
    assert!(!text.contains("scontrol"), "{text}");
    // The array's own id would reach the tasks that run, too.
    let array = job("Reason=Resources ArrayJobId=9 ArrayTaskId=3-8%4");
    assert_answer(&[&node("n1", 3, ""), &array], "must_wait", "scontrol update 'jobid=9_[3-8]' gres=gpu:1\n");
}

/// A free PBS vnode with eight CPUs and these other resources.
fn vnode(name: &str, resources: &str) -> String {
    let lines = resources
        .split_whitespace()
        .map(|pair| format!("    resources_available.{}\n", pair.replace('=', " = ")));
    format!("{name}\n    state = free\n    resources_available.ncpus = 8\n{}", lines.collect::<String>())
}

/// The queued PBS job 9, with `more` lines.
fn pbs_job(select: &str, more: &str) -> String {
    format!(
        "Job Id: 9.s\n    Job_Owner = ann@h\n    job_state = Q\n    queue = q\n    schedselect = {select}\n{more}"
    )
}

fn pbs_compares_numbers_that_it_does_not_consume() {
    let definitions =
        "Resource gpu_mem\n    type = size\n    flag = h\n\nResource cc\n    type = float\n    flag = h\n";
    let nodes = vnode("a", "ngpus=4 gpu_mem=16376mb cc=7.5");
    for (select, verdict, part) in [
        ("4:ngpus=1:gpu_mem=10gb:cc=7.2", "fits_now", "on a"),
        ("1:ngpus=1:gpu_mem=16gb", "never", "no node has a gpu_mem of at least 16gb"),
        ("1:ngpus=1:cc=7.6", "never", "no node has a cc of at least 7.6"),
        ("1:ngpus=5:cc=7", "never", "select=1:ngpus=4:ncpus=1:cc=7 9.s"),
    ] {
        assert_answer(&[&nodes, definitions, &pbs_job(select, "")], verdict, part);
    }
    assert_answer(&[&nodes, &pbs_job("4:ngpus=1:gpu_mem=10gb", "")], "unknown", "how PBS counts gpu_mem");
}

fn pbs_jobs_are_hopeless_only_if_that_is_certain() {
    let nodes = vnode("large", "ngpus=4") + &vnode("small", "ngpus=1");
    let queue = "Queue: q\n    max_run_res.ngpus = [u:PBS_GENERIC=2],[u:bob=8]\n    started = True\n";
    for (select, more, verdict, part) in [
        ("1:ngpus=1+1:ngpus=4", "", "unknown", "the order in which PBS tries the nodes"),
        ("1:ngpus=2+1:ngpus=4", "", "never", "can never run"),
        (
            "1:ngpus=3",
            "    Resource_List.ngpus = 3\n",
            "never",
            "it asks for ngpus=3, and its queue allows 2 at once",
        ),
        (
            "1:ngpus=1:tag=x",
            "    comment = Not Running: Insufficient amount of resource: ngpus\n",
            "unknown",
            "looks at tag",
        ),
        (
            "1:ngpus=1",
            "    job_state = H\n    Hold_Types = s\n    depend = afterok:8.s\n",
            "must_wait",
            "it depends on afterok:8.s",
        ),
        ("1:ngpus=1", "    comment = Not Running: a new cause\n", "unknown", "Not Running: a new cause"),
        (
            "1:ngpus=1",
            "    comment = Not Running: Job would conflict with reservation or top job\n",
            "must_wait",
            "top job",
        ),
        ("1:ngpus=1", "    comment = Can Never Run: a new cause\n", "unknown", "Can Never Run: a new cause"),
    ] {
        assert_answer(&[&nodes, queue, &pbs_job(select, more)], verdict, part);
    }
    let full_queue = "Queue: q\n    resources_available.ngpus = 2\n    resources_assigned.ngpus = 2\n";
    let job = pbs_job("1:ngpus=1", "    Resource_List.ngpus = 1\n");
    assert_answer(&[&nodes, full_queue, &job], "must_wait", "jobs use 2 of the 2 that its queue allows");
}

fn avail_keeps_to_a_queue_and_bars_what_none_reaches() {
    let nodes = vnode("a", "ngpus=4 qlist=big")
        + &vnode("b", "ngpus=2 qlist=small")
        + &vnode("c", "ngpus=1")
        + "    queue = old\n";
    let queues = "Queue: big\n    default_chunk.qlist = big\n\nQueue: old\n    started = False\n";
    let avail = |options: &[&str], files: &[&str]| run_on(&[&["avail"], options].concat(), files);
    let table = avail(&[], &[&nodes, queues]).stdout;
    assert_eq!(counts(&table, "gpu"), "7 7 6 0 0 1");
    assert_contains(&table, "1 GPU barred on c: the queue old is not started\n");
    assert_eq!(counts(&avail(&["-q", "big"], &[&nodes, queues]).stdout, "gpu"), "4 4 4 0 0 0");
    assert_contains(
        &avail(&["--queue=bog"], &[&nodes, queues]).stderr,
        "there is no queue bog; the input has big and old",
    );

    let nodes = node("n1", 0, "") + &node("n2", 1, "Partitions=p,q");
    let partitions = "PartitionName=p\n   State=DOWN\n\nPartitionName=q\n   AllowGroups=ml\n   State=UP\n";
    let table = avail(&[], &[&nodes, partitions]).stdout;
    assert_eq!(counts(&table, "a100"), "8 7 3 1 0 4");
    assert_contains(&table, "Only some users may use q.");
    assert_eq!(counts(&avail(&["-p", "p"], &[&nodes, partitions]).stdout, "a100"), "8 7 0 1 0 7");
}

fn what_the_text_leaves_out_is_mentioned() {
    let select = ["1:ncpus=1"; 6].join("+");
    assert_answer(
        &[&vnode("a", ""), &pbs_job(&select, "")],
        "fits_now",
        "It has 1 more chunk, which --json lists.",
    );
    let nodes = node("n1", 0, "") + &node("n2", 0, "Gres=(null) Partitions=q");
    assert_eq!(run_on(&["avail", "-p", "q"], &[&nodes]).stdout, "The scheduler knows of no GPU in q.\n");
}
