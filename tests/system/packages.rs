//! The deb and the rpm. The deb is set up, tried and removed by the commands of docs/slurm.md, with a
//! stand-in for `systemctl`.

use std::path::Path;
use std::process::Command;

use testbed::cluster::{Cluster, Configuration};
use testbed::machine::{Cgroups, Machine, Platform};
use testbed::nodes;
use testbed::probe::Probe;
use testbed::supplies::{self, Root};

use crate::manual::blocks;
use crate::suite::{Site, Suite, assert_contains, gpufence, is_long, named};

pub fn register(suite: &mut Suite) {
    let has_tools =
        ["rpmbuild", "dpkg-deb"].iter().all(|tool| Command::new(tool).arg("--version").output().is_ok());
    suite.in_sandbox_unless(
        (!has_tools).then_some("it needs rpmbuild and dpkg-deb"),
        "packages",
        &Platform::for_slurm(Root::Debian13, Cgroups::for_slurm_here()),
        named![the_deb_takes_stock_slurm_to_fenced_jobs_and_back],
    );
    let lack =
        (!has_tools || !supplies::has_first_release()).then_some("it needs rpm and the repository's history");
    suite.in_sandbox_unless(
        lack.or((!is_long()).then_some("only `make soak` builds the packages of two releases")),
        "packages",
        &Platform { root: Root::Host, cgroups: Cgroups::for_slurm_here(), in_guest: false },
        named![the_rpm_upgrades_the_first_release_and_leaves_nothing_behind],
    );
    suite.plain("packages", named![the_commented_settings_are_valid_and_are_those_of_the_manual]);
}

fn shell(folder: &Path, script: &str) -> String {
    supplies::run(Command::new("bash").args(["-ec", script]).current_dir(folder))
}

fn compare_contents(folder: &Path) {
    shell(
        folder,
        "dpkg-deb --extract *.deb deb; mkdir rpm; rpm2archive - <*.rpm | tar -xzC rpm; diff -r --no-dereference deb rpm",
    );
    let listing = |tree| shell(folder, &format!("cd {tree}; find . ! -type d -printf '%M %p\\n' | sort"));
    assert_eq!(listing("deb"), listing("rpm"));
    for file in [
        "gres_gpu.so",
        "pbs_hook.py",
        "pbs_server_hook.py",
        "elim.gpufence",
        "lsf/task",
        "esub.sh",
        "serverdir.sh",
        "gpufence-lsf.service",
        "gpufence-monitor.service",
        "gpufence-alerts.yml",
        "gpufence.h",
        "gpufence.pc",
        "gpufence-check.1.gz",
        "completions/gpufence",
        "_gpufence",
        "gpufence.fish",
    ] {
        assert_contains(&listing("deb"), &format!("/{file}\n"));
    }
    assert_eq!(
        shell(
            folder,
            "grep -rlF /usr/local/ deb/usr/lib/{gpufence,systemd} deb/usr/share/{gpufence,pkgconfig} || true"
        ),
        ""
    );
    assert_contains(&shell(folder, "rpm --query --scripts --package *.rpm"), "try-restart gpufence-l");
    let needed = shell(
        folder,
        "readelf --version-info deb/usr/bin/gpufence deb/usr/lib/*.so | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1",
    );
    assert!(needed.split('.').nth(1).unwrap().trim().parse::<u32>().unwrap() <= 28, "{needed}");
}

fn the_deb_takes_stock_slurm_to_fenced_jobs_and_back(site: &Site) {
    let folder = tempfile::tempdir().unwrap();
    let script = supplies::project().join("scripts/make-packages.sh");
    supplies::run(Command::new(script).arg(folder.path()).arg(supplies::install_target()));
    compare_contents(folder.path());
    let machine = site.machine(&nodes::partitioned());
    // The sandbox's system has no `patch`, so it gets this machine's. Another test may be running its own copy.
    let tools = site.payload().join("opt/testbed");
    shell(
        folder.path(),
        &format!("cp *.deb {0}/gpufence.deb; cp /usr/bin/patch {0}/patch-for-deb", tools.display()),
    );

    let cluster = start_stock_slurm(machine);
    let system = || cluster.ok("find /usr | sort | md5sum");
    let slurms_files = || cluster.ok("cat /etc/slurm/*.conf");
    let (clean_system, stock_files) = (system(), slurms_files());
    let install = "dpkg --install /opt/testbed/gpufence.deb";
    install_by_the_manual(&cluster);
    assert_eq!(slurms_files(), stock_files);

    set_up_by_the_manual(&cluster);
    assert_contains(&cluster.ok("zcat /usr/share/man/man1/gpufence-config-slurm.1.gz"), ".SH EXAMPLES");
    assert_contains(&cluster.ok("zcat /usr/share/man/man1/gpufence.1.gz"), ".SH FILES");
    assert_contains(&cluster.ok("zcat /usr/share/man/man5/gpufence.toml.5.gz"), "slurm.hold_gpus = true");
    let complete = "source /usr/share/bash-completion/completions/gpufence; COMP_WORDS=(gpufence c); COMP_CWORD=1; _gpufence gpufence c gpufence; echo ${COMPREPLY[*]}";
    assert_eq!(cluster.ok(complete), "config check capture\n");

    // An upgrade replaces every file under a running job and the daemons.
    let script = "touch /tmp/up; until [ -e /tmp/on ]; do sleep 0.1; done; open-probe; srun open-probe";
    cluster.user(&format!("sbatch --gpus=1 --output=/tmp/job.out --wrap='{script}'"));
    cluster.wait_until("[[ -e /tmp/up ]]");
    cluster.ok(&format!("{install}; grep -q 'libgpufence.so.*deleted' /proc/$(</run/started-slurmd)/maps"));
    let beside = Probe::one(&cluster.user("srun --gpus=1 open-probe"));
    assert!(beside.open.len() == 1 && beside.denied.contains("renderD128"), "{beside:?}");
    cluster.ok("touch /tmp/on");
    cluster.wait_for_empty_queue();
    let [batch, step] = Probe::all(&cluster.ok("cat /tmp/job.out")).try_into().unwrap();
    [batch, step].iter().for_each(|probe| probe.assert("renderD128", "ROCR=0"));

    // Too early a removal leaves Slurm's commands working.
    cluster.ok(&format!("dpkg --remove gpufence; sinfo; {install}"));
    try_audit_mode_by_the_manual(&cluster);
    remove_by_the_manual(&cluster);
    cluster.ok("dpkg --purge gpufence");
    let ours = "grep -rl gpufence /etc/slurm/{slurm,plugstack}.conf /etc/{systemd,profile.d,bash.bashrc}";
    assert_eq!(cluster.run(ours).stdout, "");
    assert_eq!(system(), clean_system);
    assert_eq!(cluster.srun("--gpus=1").masks(), "ROCR=0");
}

/// Starts stock Slurm on a system that is writable and has nothing of ours.
fn start_stock_slurm(machine: Machine) -> Cluster {
    let mut files = Configuration::as_printed(&machine);
    files.use_stock_slurm();
    files.gres_conf = machine.ok("gpufence config slurm --stock");
    machine.ok("umount /opt/gpufence; rm -rf /run/gpufence
        for folder in /usr /run/var-lib /var/cache; do
            mkdir -p /run/{upper,work}$folder
            mount -t overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder overlay $folder
        done
        cp /opt/testbed/patch-for-deb /usr/bin/patch");
    machine.write("/usr/local/bin/systemctl", include_str!("slurm/systemctl-stand-in.sh"));
    machine.ok("chmod +x /usr/local/bin/systemctl");
    Cluster::start_from(machine, &files)
}

#[track_caller]
fn wait_until_idle(cluster: &Cluster) {
    cluster.wait_until("scontrol show node n1 | grep -q 'State=IDLE '");
}

/// Installs the deb as docs/install.md says. It has been built already, and the rpm has a test of its own.
fn install_by_the_manual(cluster: &Cluster) {
    let [_build, apt, _dnf, list] = &blocks("install.md", "Install the package", "sh")[..] else {
        panic!("four blocks")
    };
    cluster.ok(&format!(
        "mkdir -p target/packages; cp /opt/testbed/gpufence.deb target/packages/gpufence_1.deb\n{apt}"
    ));
    assert_contains(&cluster.ok(list), "Offered: 32 x mi355x_qpx");
}

/// Runs the commands under "Set-up" in docs/slurm.md, and expects what that page says they print.
fn set_up_by_the_manual(cluster: &Cluster) {
    let [on_other_hosts, on_the_node, on_the_controller, first_job] = &blocks("slurm.md", "Set-up", "sh")[..]
    else {
        panic!("four blocks")
    };
    assert_eq!(cluster.run("gpufence check slurm").status, 1);
    assert_eq!(cluster.ok(on_other_hosts), "");
    let printed =
        Vec::from_iter(on_the_node.lines().map(|command| cluster.ok(&format!("exec 2>&1; {command}"))));
    let [diff, patch, systemctl, check] = &printed[..] else { panic!("four commands") };
    assert_eq!(diff, "");
    assert_contains(patch, "patching file etc/slurm/slurm.conf\n");
    assert_contains(systemctl, "Created symlink");
    assert_eq!(check, "Checked node, slurm: no findings.\n");
    assert_contains(&cluster.slurmd_log(), "gpufence: this node offers Gres=gpu:mi355x_qpx:32\n");
    assert_eq!(cluster.ok(on_the_controller), "");
    wait_until_idle(cluster);
    assert_contains(&cluster.user(first_job), "The files and variables match the grant.");

    // The controller has taken our links only if the restarts came in the right order. Without them this gives gpu0.
    cluster.wait_for_empty_queue();
    let units = cluster.user("srun --gpus=4 printenv GPUFENCE_UNITS");
    assert!(
        ["gpu3p0,gpu3p1,gpu3p2,gpu3p3\n", "gpu7p0,gpu7p1,gpu7p2,gpu7p3\n"].contains(&units.as_str()),
        "{units}"
    );

    assert_eq!(cluster.ok("gpufence config slurm --diff"), "");
    assert_contains(
        &cluster.ok(&blocks("slurm.md", "Setting up by hand", "sh").concat()),
        "Gres=gpu:mi355x_qpx:32",
    );
    assert_contains(
        &cluster.ok(&blocks("slurm.md", "Upgrading", "sh")[0]),
        "Checked node, slurm: no findings.",
    );
}

/// Follows "A trial" in docs/slurm.md: audit mode on all nodes, and then on all but this one.
fn try_audit_mode_by_the_manual(cluster: &Cluster) {
    let [everywhere, except_here] = &blocks("slurm.md", "A trial", "toml")[..] else { panic!("two blocks") };
    let units_with = |settings: &str| {
        cluster.configure_gpufence(settings);
        cluster.ok(&blocks("slurm.md", "A trial", "sh")[0]);
        cluster.srun("--gpus=1").variable("GPUFENCE_UNITS").map(str::to_owned)
    };
    assert_eq!(units_with(everywhere), None);
    assert_contains(
        &cluster.slurmd_log(),
        "gpufence: audit: stock Slurm is in charge; gpufence would offer Gres=",
    );
    assert!(units_with(except_here).is_some());
}

/// Follows "Removal" in docs/slurm.md, up to the removal of the package.
fn remove_by_the_manual(cluster: &Cluster) {
    let [print_gres_conf, commands @ ..] = &blocks("slurm.md", "Removal", "sh")[..] else {
        panic!("no block")
    };
    cluster.write("/etc/slurm/gres.conf", cluster.ok(print_gres_conf));
    cluster.configure_gpufence(&blocks("slurm.md", "A trial", "toml")[0]);
    cluster.ok(&blocks("slurm.md", "A trial", "sh")[0]);
    cluster.ok(&commands.concat());
    wait_until_idle(cluster);
    cluster.ok("! grep gpufence /proc/$(</run/started-slurmd)/maps");
}

fn the_commented_settings_are_valid_and_are_those_of_the_manual() {
    let read = |path: &str| std::fs::read_to_string(supplies::project().join(path)).unwrap();
    let (template, manual) = (read("packaging/config.toml"), read("docs/configuration.md"));
    let settings = Vec::from_iter(
        template.lines().filter_map(|line| line.strip_prefix('#')).filter(|rest| !rest.starts_with(' ')),
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, settings.join("\n")).unwrap();
    assert_eq!(gpufence(&["config", "pbs", "--config", file.path().to_str().unwrap()]).status, 0);

    let first_cells =
        manual.lines().filter(|line| line.starts_with("| `")).filter_map(|line| line.split('|').nth(1));
    for key in first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).filter(|key| *key != "version")
    {
        assert!(settings.iter().any(|setting| setting.starts_with(key.trim_end_matches("RULE"))), "{key}");
    }
}

fn the_rpm_upgrades_the_first_release_and_leaves_nothing_behind(site: &Site) {
    let (folder, tools) = (tempfile::tempdir().unwrap(), site.payload().join("opt/testbed"));
    supplies::add_first_release(site.payload());
    let script = format!(
        "git -C {project} archive {release} | tar -x; built=target/$(uname -m)-unknown-linux-gnu/release; mkdir -p $built
        cp {tools}/0.2.0/{{bin/gpufence,lib/libgpufence.so}} $built; scripts/make-packages.sh old; cp old/*.rpm {tools}/old.rpm
        {project}/scripts/make-packages.sh $PWD/new {target}; cp new/*.rpm {tools}/new.rpm",
        project = supplies::project().display(),
        release = supplies::FIRST_RELEASE,
        tools = tools.display(),
        target = supplies::install_target(),
    );
    shell(folder.path(), &script);

    let machine = site.machine(&nodes::partitioned());
    machine.ok("umount /opt/gpufence; mkdir /run/upper /run/work; mount -t overlay -o lowerdir=/usr,upperdir=/run/upper,workdir=/run/work overlay /usr");
    // This system's own packages are not in rpm's database, and the two builds may have the same version.
    let rpm = "cd /opt/testbed; rpm --dbpath /run/rpm --nodeps";
    let upgrade = format!("{rpm} --upgrade --replacepkgs --replacefiles new.rpm");
    machine.ok(&format!("{rpm} --install old.rpm; if gpufence events; then false; fi"));
    machine.configure_gpufence("withhold = ['gpu7']");
    machine.ok("gpufence run --units gpu0p1 sh -c 'touch /tmp/up; until [ -e /tmp/on ]; do sleep 0.1; done; open-probe' &>/tmp/job &");
    machine.wait_until("[[ -e /tmp/up ]]");
    machine.ok(&format!(
        "{upgrade}; {rpm} --verify gpufence; gpufence events; gpufence list | grep -q 'run:'; touch /tmp/on"
    ));
    assert_contains(&machine.ok("gpufence list"), "Offered: 28");
    machine.wait_until("[[ -s /tmp/job ]]");
    Probe::one(&machine.ok("cat /tmp/job")).assert("renderD129", "ROCR=0");

    machine
        .ok(&format!("{rpm} --erase gpufence; grep -q gpu7 /etc/gpufence/config.toml; rm -r /etc/gpufence"));
    machine.ok(&format!(
        "{upgrade}; cmp /etc/gpufence/config.toml /usr/share/gpufence/config.toml; {rpm} --erase gpufence"
    ));
    assert_eq!(machine.ok("find /run/upper /etc -path '*gpufence*'"), "");
}
