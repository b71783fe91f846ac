//! `make demo`

use std::process::ExitCode;

use testbed::cluster::Cluster;
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::nodes;
use testbed::supplies::{self, Root};

fn main() -> ExitCode {
    let platform = Platform::for_slurm(Root::Debian13, Cgroups::for_slurm_here());
    if let Some(obstacle) = platform.obstacle() {
        eprintln!("The demo cannot run: {obstacle}.");
        return ExitCode::from(2);
    }
    let payload = supplies::payload();
    let cluster = Cluster::start(Machine::start(&platform, payload.path(), &nodes::partitioned()));
    println!(
        "This node is SYNTHETIC: 8 AMD MI355X cut into 32 partitions, made of files, with no GPU behind them."
    );
    println!(
        "Slurm {}, the kernel and its cgroups ({}) are real, in private namespaces.",
        cluster.release(),
        platform.cgroups.name()
    );

    for (remark, command) in [
        ("What gpufence finds", "gpufence list"),
        ("What Slurm shows, with no gres.conf", "scontrol show node n1 | grep Gres="),
        ("A job with two partitions", "srun --gres=gpu:mi355x_qpx:2 gpufence verify"),
        ("Its variable", "srun --gres=gpu:mi355x_qpx:2 printenv ROCR_VISIBLE_DEVICES"),
        ("Two tasks with one each", "srun -n2 --gpus-per-task=1 --label gpufence verify | grep Opens | sort"),
        ("A job without GPUs", "srun gpufence verify"),
        ("The same job, trying anyway", "ROCR_VISIBLE_DEVICES=0 srun cat /dev/dri/renderD128 2>&1 || true"),
    ] {
        cluster.wait_for_empty_queue();
        print!("\n# {remark}\n$ {}\n{}", command.trim_end_matches(" 2>&1 || true"), cluster.user(command));
    }
    drop(cluster);
    println!("\nThe cluster is gone. `cargo run --release -- list` shows this machine's own GPUs.");
    ExitCode::SUCCESS
}
