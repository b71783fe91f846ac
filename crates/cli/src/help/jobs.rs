//! The pages of the commands that are about jobs.

use super::files::*;
use super::{COULD_NOT_RUN, DONE, Page};

pub const PAGES: &[Page] = &[AVAIL, WHY, USAGE, VERIFY, RUN, ADOPT];

const AVAIL: Page = Page {
    command: "gpufence avail",
    description: &[
        "Counts the cluster's GPUs by type. It asks Slurm, PBS, LSF or Kubernetes, works for any user, and changes \
         nothing.",
        "Each GPU that is present is either busy or free. A free GPU is usable if a job of yours could get it now. It is \
         stranded if its node lacks something else that a job needs, such as a free CPU. It is barred if it or its node \
         is out of service, or is not for you. The lines below the table give the causes.",
    ],
    examples: &[
        ("Count the GPUs of each type:", "gpufence avail"),
        ("Show each node of one Slurm partition:", "gpufence avail --nodes --partition gpu"),
    ],
    files: &[SETTINGS],
    statuses: &[("0", "The counts have been printed, even if no GPU is usable."), COULD_NOT_RUN],
    manual: "why.md",
};

const WHY: Page = Page {
    command: "gpufence why",
    description: &[
        "Says why a job or a pod waits, whether waiting can help, and which change would let it start. It asks Slurm, \
         PBS, LSF or Kubernetes, works for any user, and changes nothing.",
        "The first line gives the verdict and its main cause. Where gpufence knows a fix, that comes last, ready to \
         paste. If the answer depends on something that gpufence does not model, it says so.",
        "You can also ask about a request that has not been submitted: with --gres under Slurm, and with -n, -R and -q \
         under LSF.",
    ],
    examples: &[
        ("Explain one job:", "gpufence why 1234"),
        ("Explain a request that Slurm refuses to accept:", "gpufence why --gres gpu:h100:9"),
        ("Try a request for LSF:", "gpufence why -n 8 -R 'rusage[gres_gpu=4] span[ptile=4]'"),
        ("Explain a pod, from the saved output of kubectl:", "gpufence why team/trainer --from cluster.json"),
    ],
    files: &[SETTINGS],
    statuses: &[
        ("0", "The job fits now, or is not waiting."),
        ("1", "The job must wait or can never run, or gpufence cannot tell."),
        COULD_NOT_RUN,
    ],
    manual: "why.md",
};

const USAGE: Page = Page {
    command: "gpufence usage",
    description: &[
        "Shows how busy this node's GPUs are now: each unit's job, user, load and memory, and each GPU's power and \
         temperature. Inside a job it shows only that job's units. A figure that the hardware cannot give is shown as \
         unknown, and never as zero.",
        "With a job's id, it shows what that running or finished job has used: the time held, the mean load, the idle \
         time, the peak of memory and the energy. This needs `gpufence monitor` to have been running on the job's \
         nodes. On one of those nodes it shows that node's part, to the job's owner and to root. On any other host it \
         asks the scheduler for the sum over the job's nodes.",
    ],
    examples: &[
        ("Watch this node's units:", "gpufence usage --watch"),
        ("Show what a job has used:", "gpufence usage 1234"),
        ("End a Slurm job's script with its own figures:", "gpufence usage $SLURM_JOB_ID"),
    ],
    files: &[SETTINGS, JOB_RECORDS, DRIVERS, SNAPSHOT, LEDGER],
    statuses: &[
        ("0", "The figures have been printed."),
        ("2", "There are no figures of that job, you may not read them, or the command could not run."),
    ],
    manual: "usage.md",
};

const VERIFY: Page = Page {
    command: "gpufence verify",
    description: &[
        "Checks from inside a job that it has its own GPUs and no others. It tries every GPU device file of the node, \
         and compares the files that would open, and variables such as CUDA_VISIBLE_DEVICES, with the units that the \
         job was granted. Any user can run this.",
        "With --runtime it also asks the machine's CUDA driver and ROCm library which devices they find, once with the \
         job's variables and once without. That takes no GPU memory.",
    ],
    examples: &[
        ("Test a Slurm job's fence:", "srun --gpus=1 gpufence verify"),
        ("Also ask CUDA or ROCm:", "srun --gpus=2 gpufence verify --runtime"),
    ],
    files: &[SETTINGS, ("/dev/nvidia*, /dev/dri/, /dev/kfd", "The GPUs' device files."), SNAPSHOT, LEDGER],
    statuses: &[
        ("0", "Nothing is wrong."),
        ("1", "Something differs from the grant, or gpufence did not start this process."),
        COULD_NOT_RUN,
    ],
    manual: "commands.md",
};

const RUN: Page = Page {
    command: "gpufence run",
    description: &[
        "Runs a command that can open only the given units, with variables such as CUDA_VISIBLE_DEVICES set as for a \
         job. Use it to try gpufence without a scheduler, or to test one GPU. It refuses a unit that another job holds. \
         Run this as root.",
        "Root can leave any cgroup, so have the command change to another user if the fence must hold. Processes that \
         the command leaves behind stay fenced, and keep the units until they end.",
    ],
    examples: &[
        (
            "Run a program as nobody on two units:",
            "sudo gpufence run --units gpu0p1,gpu2 -- runuser -u nobody -- ./train",
        ),
        (
            "In a PBS prologue, test the job's own GPUs:",
            "gpufence run --pbs-job \"$1\" -- /usr/local/sbin/test-gpus",
        ),
        (
            "Run a vendor's tool from a login whose GPUs are closed:",
            "sudo gpufence run --unfenced nvidia-smi",
        ),
    ],
    files: &[SETTINGS, CGROUPS, SNAPSHOT, LEDGER],
    statuses: &[
        ("any", "That of the command, or 128 plus the number of the signal that has killed it."),
        ("2", "The command could not be fenced or started. Standard error says why."),
    ],
    manual: "commands.md",
};

const ADOPT: Page = Page {
    command: "gpufence adopt",
    description: &[
        "Puts an ssh login into the newest PBS or LSF job in which its user has GPUs on this host. The login can then \
         open that job's units, and is killed when the job ends. Under Slurm, pam_slurm_adopt does this instead.",
        "PAM runs this command, once the script of `gpufence config logins` has added it to sshd's rules. It does \
         nothing for root, or for a user without such a job. If it fails, the login goes on without GPUs.",
    ],
    examples: &[
        (
            "The line in /etc/pam.d/sshd:",
            "session optional pam_exec.so quiet type=open_session /usr/bin/timeout -s KILL 10 /usr/bin/gpufence adopt",
        ),
        ("Give a login's shell the variables of its job:", "eval \"$(gpufence adopt --variables)\""),
    ],
    files: &[SETTINGS, SNAPSHOT, LEDGER, CGROUPS, LSF_SOCKET],
    statuses: &[DONE, COULD_NOT_RUN],
    manual: "logins.md",
};
