//! The main page, and the pages of the commands with which an administrator looks after a node.

use super::files::*;
use super::{COULD_NOT_RUN, DONE, Page};

pub const PAGES: &[Page] = &[GPUFENCE, LIST, CAPTURE, CHECK, DRAIN, RESUME, EVENTS_COMMAND, MONITOR, LOGINS];

const GPUFENCE: Page = Page {
    command: "gpufence",
    description: &[
        "gpufence tells Slurm, PBS and LSF which GPUs and GPU partitions a node has, by type. It has the kernel's \
         device cgroup keep each job to the ones that it was given, and takes a faulty GPU out of service while the \
         others go on working.",
        "A unit is what a job can be given: a whole GPU, an NVIDIA MIG instance, an AMD partition or an Intel SR-IOV \
         function. A job's grant is the units and device files that it was given, and its fence is the set of cgroup \
         rules that closes all other GPU files to it.",
        "To set up a node, run `gpufence config` for your scheduler, and then `gpufence check` as root. People who \
         submit jobs need only `avail`, `why`, `usage` and `verify`.",
    ],
    examples: &[
        ("Show this node's GPUs:", "gpufence list"),
        ("Find mistakes in this node's set-up:", "sudo gpufence check"),
        ("Learn why a job waits:", "gpufence why 1234"),
    ],
    files: &[
        SETTINGS,
        ("/run/gpufence/", "The state of the node and its running jobs. Do not change it."),
        (
            "/var/lib/gpufence/",
            "What outlasts a reboot: drained and damaged GPUs, events, and the records of finished jobs.",
        ),
    ],
    statuses: &[
        ("0", "The command has done its work, and has found nothing wrong."),
        ("1", "The command has found something wrong. Each command's own page says what that can be."),
        COULD_NOT_RUN,
    ],
    manual: "commands.md",
};

const LIST: Page = Page {
    command: "gpufence list",
    description: &[
        "Shows this node's GPUs and their units, with each unit's type, memory and device files, the GPU's health, and \
         the job that holds the unit. A unit is what a job can be given: a whole GPU or a partition of one. The like \
         units of a GPU share a row, unless you give --long.",
        "Any user can run this. Inside a job it shows only that job's units. Faults and warnings go to standard error, \
         or with --json into the report.",
    ],
    examples: &[
        ("Show each unit with its UUID and all its files:", "gpufence list --long"),
        (
            "Show another node, from a file that `gpufence capture` has saved there:",
            "gpufence list --root gpu01.json",
        ),
    ],
    files: &[SETTINGS, DRIVERS, SNAPSHOT, LEDGER, DRAINS, DAMAGE],
    statuses: &[
        ("0", "No fault was found."),
        ("1", "The node, or a GPU that is meant for jobs, has a fault."),
        COULD_NOT_RUN,
    ],
    manual: "commands.md",
};

const CAPTURE: Page = Page {
    command: "gpufence capture",
    description: &[
        "Saves all that gpufence reads in order to find this node's GPUs, as one JSON file. Attach that file to a bug \
         report, or give it to the option --root of `list` or `config` on another machine. Run this outside any job.",
        "The file has PCI addresses and GPU UUIDs, and no serial number or host name. Of the kernel's log it has only \
         NVIDIA's error reports (Xids), which can name a process.",
    ],
    examples: &[
        ("Capture this node:", "gpufence capture gpu01.json"),
        ("Capture another node:", "ssh gpu01 gpufence capture /dev/stdout >gpu01.json"),
    ],
    files: &[SETTINGS, DRIVERS],
    statuses: &[DONE, COULD_NOT_RUN],
    manual: "commands.md",
};

const CHECK: Page = Page {
    command: "gpufence check",
    description: &[
        "Compares the scheduler's configuration with this node's hardware, and tests that the kernel can keep a job to \
         its own GPUs. It changes no configuration. Run it as root, outside any job.",
        "Each finding says where the mistake is, what it does to jobs, and how to fix it. A finding is an error, \
         something that could not be checked, or advice. A fix that edits a file shifts the line numbers below it, so \
         apply one fix and then check again.",
        "With --health it checks only the node, and prints one line, for a tool such as NHC. As root it then also \
         renews the snapshot, and cleans up after jobs that have ended.",
    ],
    examples: &[
        ("Check the node, and each scheduler that is configured on it:", "sudo gpufence check"),
        ("Check ahead of an upgrade of Slurm:", "sudo gpufence check slurm --release 25.11"),
        ("Check only the node's health:", "sudo gpufence check --health"),
    ],
    files: &[
        SETTINGS,
        SLURM_CONF,
        ("/etc/pbs.conf, lsf.conf", "The files through which the configurations of PBS and LSF are found."),
        DRIVERS,
        CGROUPS,
        SNAPSHOT,
        LEDGER,
    ],
    statuses: &[
        ("0", "There is no finding, or only advice."),
        ("1", "There is an error, or something could not be checked. With --health, only an error counts."),
        COULD_NOT_RUN,
    ],
    manual: "check.md",
};

const DRAIN: Page = Page {
    command: "gpufence drain",
    description: &[
        "Takes GPUs out of service, for a repair or for repartitioning. No new job gets a drained GPU. The jobs that \
         have it go on, and the node's other GPUs keep taking work. The drain outlasts a reboot, and ends with \
         `gpufence resume`. Run this as root on the GPU's node, outside any job.",
        "Slurm is told at once, and PBS and LSF hear within a minute. Where Slurm cannot be kept off one GPU, the whole \
         node is drained, and the command says why.",
        "With --wait it returns only when no job or process has the GPUs, and meanwhile names those that it waits for. \
         Interrupting the wait leaves the drain in place.",
    ],
    examples: &[(
        "Take a GPU out, and wait until it is safe to work on:",
        "sudo gpufence drain gpu3 --reason 'ticket 4711' --wait",
    )],
    files: &[SETTINGS, DRAINS, EVENTS, SNAPSHOT, LEDGER],
    statuses: &[
        ("0", "The GPUs are out of service, alone or with the whole node."),
        ("1", "Slurm is in audit mode, which obeys no drain, or somebody has resumed a GPU during the wait."),
        (
            "2",
            "The command could not run, and nothing has changed. Or the drain is recorded but Slurm could not be told, \
             which the next health check makes up for.",
        ),
    ],
    manual: "drain.md",
};

const RESUME: Page = Page {
    command: "gpufence resume",
    description: &[
        "Puts drained or repaired GPUs back into service. It ends their drains, takes them off the record of damage, \
         examines them again, and prints the units that each has now. A GPU that still has a fault stays out. Run this \
         as root on the GPU's node, outside any job.",
        "Slurm is told at once, and PBS and LSF hear within a minute. If repartitioning has changed the node's types or \
         counts under Slurm, the node drains, and the command prints the Gres= that Slurm now needs.",
        "To take a card that has been removed off the records, name it by its UUID or its PCI address.",
    ],
    examples: &[("Offer a GPU to jobs again:", "sudo gpufence resume gpu3")],
    files: &[SETTINGS, DRAINS, DAMAGE, EVENTS, DRIVERS, SNAPSHOT],
    statuses: &[
        ("0", "The GPUs are offered to jobs again."),
        ("1", "A GPU is still not offered, or gpufence keeps the Slurm node out of service."),
        ("2", "The command could not run, or Slurm could not be told. Standard error says which."),
    ],
    manual: "drain.md",
};

const EVENTS_COMMAND: Page = Page {
    command: "gpufence events",
    description: &[
        "Shows what has happened to this node's GPUs: each fault, warning, drain and return to service, the oldest \
         first. Each line has the time in UTC, the GPU, the cause, and the jobs that held the GPU then. Any user can \
         run this.",
    ],
    examples: &[
        ("Show all events of this node:", "gpufence events"),
        ("Find out whether a GPU's fault has hit a job:", "gpufence events --job 1234"),
    ],
    files: &[EVENTS, ("/var/lib/gpufence/warnings.jsonl", "The record of warnings.")],
    statuses: &[("0", "The events have been printed, or there are none."), COULD_NOT_RUN],
    manual: "health.md",
};

const MONITOR: Page = Page {
    command: "gpufence monitor",
    description: &[
        "Runs the node's service, as root and until it is stopped. It samples each unit's load, memory and energy, \
         keeps the record of each job that `gpufence usage JOB` shows, and writes metrics for Prometheus. It also \
         checks the GPUs' health if nothing else has done so for 75 seconds.",
        "No Slurm or PBS job depends on this service. Under LSF it also gives starting jobs their units, so the systemd \
         unit gpufence-lsf runs it with --lsf.",
    ],
    examples: &[
        (
            "Start it now and at each boot, under Slurm or PBS:",
            "sudo systemctl enable --now gpufence-monitor",
        ),
        ("Try it in a terminal:", "sudo gpufence monitor"),
    ],
    files: &[
        SETTINGS,
        JOB_RECORDS,
        ("/run/gpufence/monitor/gpufence.prom", "The metrics, for node_exporter's textfile collector."),
        ("/run/gpufence/dcgm-jobs/", "The jobs on each NVIDIA GPU, for dcgm-exporter."),
        SNAPSHOT,
        LEDGER,
        EVENTS,
    ],
    statuses: &[("2", "It could not start, for example because another monitor is running.")],
    manual: "usage.md",
};

const LOGINS: Page = Page {
    command: "gpufence logins",
    description: &[
        "Closes this node's GPUs to what users run outside a job: ssh and console logins, their own systemd services, \
         cron and at. System services keep their access. Run this as root.",
        "You seldom need to run it yourself. The script of `gpufence config logins` has systemd run it at each boot and \
         every 30 seconds. If the setting logins.open is true, or Slurm is in audit mode, it opens the GPUs instead.",
    ],
    examples: &[
        ("Close the GPUs now and from each boot on:", "gpufence config logins | sudo sh"),
        ("Close the GPUs once, as after a change of the settings:", "sudo gpufence logins"),
    ],
    files: &[SETTINGS, CGROUPS, SNAPSHOT],
    statuses: &[
        DONE,
        ("1", "The GPUs could not be closed or opened for one of systemd's units."),
        COULD_NOT_RUN,
    ],
    manual: "logins.md",
};
