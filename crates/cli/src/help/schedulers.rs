//! The pages of the commands that set a scheduler up, and of those that a scheduler runs.

use super::files::*;
use super::{COULD_NOT_RUN, DONE, Page};

pub const PAGES: &[Page] = &[
    CONFIG,
    CONFIG_SLURM,
    CONFIG_PBS,
    CONFIG_LSF,
    CONFIG_LOGINS,
    SLURM_HEALTH,
    SLURM_WAIT,
    LSF,
    LSF_SERVICE,
    LSF_DENY,
    LSF_ALLOW,
    LSF_EEXEC,
    LSF_ESUB,
    LSF_PRE_EXEC,
    LSF_VARIABLES,
    LSF_TEST,
];

const PRINTED: (&str, &str) = ("0", "The set-up has been printed.");
const PRINTED_DESPITE_FAULT: (&str, &str) = (
    "1",
    "The set-up has been printed, but the node or one of its GPUs has a fault. Standard error names it.",
);

const CONFIG: Page = Page {
    command: "gpufence config",
    description: &[
        "Prints what a scheduler needs in order to use gpufence: a patch or lines for Slurm's files, a script for a PBS \
         server, or stanzas for LSF's files. `config logins` prints the script that closes the GPUs to logins.",
        "It changes nothing itself. Read what it prints, apply that, and then run `gpufence check` as root.",
    ],
    examples: &[
        ("Print the set-up of a Slurm node as a patch:", "gpufence config slurm --diff"),
        ("Print the set-up of a PBS server:", "gpufence config pbs"),
    ],
    files: &[SETTINGS],
    statuses: &[PRINTED, PRINTED_DESPITE_FAULT, COULD_NOT_RUN],
    manual: "commands.md",
};

const CONFIG_SLURM: Page = Page {
    command: "gpufence config slurm",
    description: &[
        "Prints the lines that Slurm's configuration needs for this node, and changes nothing. It keeps the names that \
         your slurm.conf already gives to GPU types. Run it on the node, outside any job.",
        "With --diff it prints the whole set-up as a patch to this node's own files, new files included. Read the \
         comments at its top before you apply it. They say what the cluster's other hosts need first, and which daemons \
         to restart afterwards.",
    ],
    examples: &[
        ("Write the set-up as a patch:", "gpufence config slurm --diff >set-up.patch"),
        ("Apply the patch, once you have read it:", "sudo patch -p1 -d / <set-up.patch"),
        (
            "Print the lines for sixteen like nodes, from a capture of the first:",
            "gpufence config slurm --root gpu01.json --node 'gpu[01-16]'",
        ),
    ],
    files: &[SETTINGS, SLURM_CONF, DRIVERS],
    statuses: &[PRINTED, PRINTED_DESPITE_FAULT, COULD_NOT_RUN],
    manual: "slurm.md",
};

const CONFIG_PBS: Page = Page {
    command: "gpufence config pbs",
    description: &[
        "Prints a shell script that sets up a PBS server for gpufence: it defines the resources and installs the hooks, \
         through qmgr. The command changes nothing itself. Read the script, and run it as root on the server's host.",
    ],
    examples: &[
        ("Set the server up:", "gpufence config pbs | sudo sh"),
        ("Take gpufence out again:", "gpufence config pbs --remove | sudo sh"),
    ],
    files: &[SETTINGS],
    statuses: &[("0", "The script has been printed."), COULD_NOT_RUN],
    manual: "pbs.md",
};

const CONFIG_LSF: Page = Page {
    command: "gpufence config lsf",
    description: &[
        "Prints the stanzas that LSF's files need for this host's GPU types, and the commands that install gpufence's \
         hooks and start its service. It changes nothing itself. Run it on a host of each kind, outside any job.",
    ],
    examples: &[
        ("Print the set-up:", "gpufence config lsf"),
        ("Print the steps that take gpufence out again:", "gpufence config lsf --remove"),
    ],
    files: &[SETTINGS, DRIVERS],
    statuses: &[PRINTED, PRINTED_DESPITE_FAULT, COULD_NOT_RUN],
    manual: "lsf.md",
};

const CONFIG_LOGINS: Page = Page {
    command: "gpufence config logins",
    description: &[
        "Prints a shell script that closes this node's GPUs to logins, cron and at, now and from each boot on. Under PBS \
         and LSF, the script also has PAM put an ssh login into its user's job. It needs systemd, and restarts nothing.",
        "The command changes nothing itself. Run the script as root on each node that has GPUs.",
    ],
    examples: &[
        ("Close the GPUs to logins:", "gpufence config logins | sudo sh"),
        ("Undo that:", "gpufence config logins --remove | sudo sh"),
    ],
    files: &[
        SETTINGS,
        ("/etc/systemd/system/", "The script adds a drop-in for each service that starts users' programs."),
        ("/etc/pam.d/sshd", "The script adds the line that runs `gpufence adopt`, except under Slurm."),
        (
            "/etc/profile.d/gpufence.sh, /etc/bash.bashrc",
            "Through these, the script gives a login's shell the variables of its job.",
        ),
    ],
    statuses: &[("0", "The script has been printed."), COULD_NOT_RUN],
    manual: "logins.md",
};

const SLURM_HEALTH: Page = Page {
    command: "gpufence slurm-health",
    description: &[
        "Checks this node as `gpufence check --health` does, and tells Slurm the result. It keeps new jobs off an \
         unhealthy GPU, drains the node for a fault of the whole node, and puts either back once a passing fault is over.",
        "slurmd runs this as root, through the script lib/gpufence/slurm-health, which slurm.conf names as its \
         HealthCheckProgram. If you have such a program already, call this from it.",
    ],
    examples: &[
        ("The line in slurm.conf:", "HealthCheckProgram=/usr/lib/gpufence/slurm-health"),
        ("The line in a health check program of your own:", "/usr/bin/gpufence slurm-health"),
    ],
    files: &[SETTINGS, DRIVERS, SNAPSHOT, LEDGER, DRAINS, DAMAGE, EVENTS],
    statuses: &[
        ("0", "The node has been checked and Slurm has been told, even if there is a fault."),
        ("2", "The check could not run, or Slurm could not be told."),
    ],
    manual: "slurm.md",
};

const SLURM_WAIT: Page = Page {
    command: "gpufence slurm-wait",
    description: &[
        "Waits until this node has the units that Slurm's configuration gives it. At boot, GPUs and their partitions can \
         appear later than slurmd starts, and Slurm would then drain the node.",
        "It runs `slurmd -G` once a second, with the options that follow --, and prints each new cause of delay. systemd \
         runs it before slurmd, through the drop-in that `gpufence config slurm` prints.",
    ],
    examples: &[(
        "The line in the drop-in for slurmd.service:",
        "ExecStartPre=-/usr/bin/gpufence slurm-wait --timeout 120 -- $SLURMD_OPTIONS",
    )],
    files: &[
        SETTINGS,
        ("slurm.conf, gres.conf", "Slurm's configuration, which slurmd finds as it always does."),
    ],
    statuses: &[
        ("0", "The node has its units."),
        ("1", "The node did not have them in time, or slurmd could not be run."),
        ("2", "The command line has a mistake."),
    ],
    manual: "slurm.md",
};

const LSF: Page = Page {
    command: "gpufence lsf",
    description: &[
        "These commands connect gpufence to LSF. LSF's hooks and systemd run most of them, once you have applied what \
         `gpufence config lsf` prints. You run only `test`, after the set-up, and `allow`, as the last step of a removal.",
    ],
    examples: &[("Test the set-up with real jobs:", "gpufence lsf test --queue gpu")],
    files: &[SETTINGS, LSF_SOCKET, LEDGER],
    statuses: &[DONE, ("1", "A test has failed."), COULD_NOT_RUN],
    manual: "lsf.md",
};

const LSF_SERVICE: Page = Page {
    command: "gpufence lsf service",
    description: &[
        "Runs the service that gives LSF's jobs their units, as root and until it is stopped. For each starting job it \
         asks LSF what the job has reserved on this host, chooses the units, and fences the job.",
        "The systemd unit gpufence-lsf runs `gpufence monitor --lsf`, which does the same and also records what jobs \
         use. Run this command in its place if you do not want those records.",
    ],
    examples: &[("The line in a systemd unit:", "ExecStart=/usr/bin/gpufence lsf service")],
    files: &[SETTINGS, LSF_SOCKET, SNAPSHOT, LEDGER, CGROUPS],
    statuses: &[("2", "It could not start, for example because the service is running already.")],
    manual: "lsf.md",
};

const LSF_DENY: Page = Page {
    command: "gpufence lsf deny",
    description: &[
        "Closes the GPUs to LSF's running daemons and to all that they start, so that a job which gpufence has not fenced \
         opens no GPU. systemd runs this as root when LSF starts, and the service also does it by itself.",
    ],
    examples: &[("Close the GPUs right after starting LSF's daemons by hand:", "sudo gpufence lsf deny")],
    files: &[SETTINGS, CGROUPS, SNAPSHOT, LEDGER],
    statuses: &[DONE, COULD_NOT_RUN],
    manual: "lsf.md",
};

const LSF_ALLOW: Page = Page {
    command: "gpufence lsf allow",
    description: &[
        "Opens the GPUs to LSF's running daemons again. Run this as root, as the last step of taking gpufence out of LSF. \
         It refuses while the service runs, while a job holds units, or while the ledger is damaged. Running jobs keep \
         the fence that they have.",
    ],
    examples: &[
        ("Stop the service first:", "sudo systemctl disable --now gpufence-lsf"),
        ("Then open the GPUs:", "sudo gpufence lsf allow"),
    ],
    files: &[SETTINGS, CGROUPS, LEDGER],
    statuses: &[DONE, ("2", "It has refused, or could not run. Standard error says why.")],
    manual: "lsf.md",
};

const LSF_EEXEC: Page = Page {
    command: "gpufence lsf eexec",
    description: &[
        "Asks the service to give a starting job its units. LSF runs this for every job and task, as the job's owner, \
         through the eexec script in LSF_SERVERDIR.",
        "LSF ignores how an eexec ends. So if the job has not got its units, and no later hook is certain to stop it, \
         this command has LSF requeue or end the job, and does not return until then.",
    ],
    examples: &[("The line in an eexec script:", "/usr/bin/gpufence lsf eexec </dev/null")],
    files: &[SETTINGS, LSF_SOCKET],
    statuses: &[("0", "Whatever has become of the job."), ("2", "The command line has a mistake.")],
    manual: "lsf.md",
};

const LSF_ESUB: Page = Page {
    command: "gpufence lsf esub",
    description: &[
        "Adds gres_gpu, the count of units of any type, to a submission that asks for units of one type. LSF then knows at \
         once that those units are no longer free for a job that takes any type. LSF runs this for each bsub and bmod, \
         through an esub script in LSF_SERVERDIR.",
    ],
    examples: &[("The line in an esub script:", "exec /usr/bin/gpufence lsf esub")],
    files: &[
        ("$LSB_SUB_PARM_FILE", "The submission, as LSF passes it."),
        ("$LSB_SUB_MODIFY_FILE", "The file to which the changed resource requirement is added."),
    ],
    statuses: &[
        ("0", "The submission has been changed, or needs no change."),
        ("2", "The change could not be written."),
    ],
    manual: "lsf.md",
};

const LSF_PRE_EXEC: Page = Page {
    command: "gpufence lsf pre-exec",
    description: &[
        "Asks the service to give a starting job its units, and fails if the job does not get them. LSF runs this as a \
         queue's PRE_EXEC, and sends the job back to pending if it fails. While the service is down, a job passes only \
         if it needs no GPU, or if the host has none.",
    ],
    examples: &[("The line in a queue of lsb.queues:", "PRE_EXEC = /usr/bin/gpufence lsf pre-exec")],
    files: &[SETTINGS, LSF_SOCKET],
    statuses: &[
        ("0", "The job may start."),
        ("2", "The job cannot have its units now, so LSF is to try again later."),
        ("99", "The job can never have its units, so LSF is to end it."),
    ],
    manual: "lsf.md",
};

const LSF_VARIABLES: Page = Page {
    command: "gpufence lsf variables",
    description: &[
        "Prints the shell commands that set a job's variables, such as CUDA_VISIBLE_DEVICES. It first checks that the job \
         can open its own units and no others. LSF's JOB_STARTER runs this inside the job, and ends the job if it fails.",
    ],
    examples: &[("The line in a job starter:", "eval \"$(gpufence lsf variables || echo exit 1)\"")],
    files: &[SETTINGS, SNAPSHOT, LEDGER],
    statuses: &[
        ("0", "The commands have been printed."),
        (
            "2",
            "The job was refused, or can open other files than those of its grant. Standard error says why.",
        ),
    ],
    manual: "lsf.md",
};

const LSF_TEST: Page = Page {
    command: "gpufence lsf test",
    description: &[
        "Submits test jobs to LSF, one after another, to find out whether gpufence works with your cluster. Run it as an \
         ordinary user, in a folder that the execution hosts share.",
        "For each claim that it tests, it prints `held`, `failed` or `not tried`, with what it has seen. A failure comes \
         with a fix. If you interrupt the command, it kills its job.",
    ],
    examples: &[
        ("Test with the jobs in one queue:", "gpufence lsf test --queue gpu"),
        ("Also test a job that runs on two hosts:", "gpufence lsf test --host gpu01 --host gpu02"),
    ],
    files: &[
        SETTINGS,
        (
            "The current folder",
            "The jobs' files go into a new folder in it. If they are kept, the last line says where.",
        ),
    ],
    statuses: &[("0", "No claim has failed."), ("1", "A claim has failed."), COULD_NOT_RUN],
    manual: "lsf.md",
};
