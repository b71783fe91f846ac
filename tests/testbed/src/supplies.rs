//! What the testbed builds once and keeps under `target/testbed`.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

const SLURM_PACKAGES: &str = "slurmd,slurmctld,slurm-client,munge,iproute2,mount";
const DETECTORS: [&str; 2] = ["slurm-wlm-nvml-plugin", "slurm-wlm-rsmi-plugin"];

/// The system that a sandbox has as `/`. All but `Host` have Slurm.
#[derive(Clone, Debug, PartialEq)]
pub enum Root {
    Debian12,
    Debian13,
    /// Debian 13 with the benchmark's tools.
    Benchmark,
    /// Debian 13 with sshd, cron, at, their PAM modules and podman.
    Logins,
    /// This machine's own, for the schedulers that no distribution packages.
    Host,
    /// One that somebody made by hand, with another release of Slurm.
    Own(PathBuf),
}

impl Root {
    pub fn name(&self) -> String {
        match self {
            Self::Debian12 => "debian12".to_owned(),
            Self::Debian13 => "debian13".to_owned(),
            Self::Benchmark => "benchmark".to_owned(),
            Self::Logins => "logins".to_owned(),
            Self::Host => "host".to_owned(),
            Self::Own(path) => path.file_name().unwrap().to_string_lossy().into_owned(),
        }
    }

    pub fn folder(&self) -> PathBuf {
        let (suite, more) = match self {
            Self::Debian12 => ("bookworm", ""),
            Self::Debian13 => {
                ("trixie", ",python3,systemd,dbus,slurmdbd,mariadb-server-core,mariadb-client-core")
            }
            Self::Benchmark => ("trixie", ",rocm-smi,hyperfine,jq,time,strace"),
            Self::Logins => (
                "trixie",
                ",python3,systemd,dbus,dbus-user-session,libpam-systemd,libpam-slurm-adopt,openssh-server,cron,at,podman,crun,uidmap",
            ),
            Self::Host => return "/".into(),
            Self::Own(path) => return path.clone(),
        };
        let installed = format!("{SLURM_PACKAGES}{more}");
        cached(&self.name(), "make-root.sh", &[&[suite, &installed][..], &DETECTORS].concat(), "")
    }

    /// A folder with `root.img` and `kernel`.
    pub fn guest_folder(&self) -> PathBuf {
        let root = self.folder();
        let made = format!("{:?}", fs::metadata(&root).unwrap().modified().unwrap());
        cached(&format!("{}-guest", self.name()), "make-guest.sh", &[root.to_str().unwrap()], &made)
    }

    /// Returns the folder with Debian's source of this system's Slurm, which the first call fetches.
    pub fn slurm_source(&self) -> PathBuf {
        let root = self.folder();
        let made = format!("{:?}", fs::metadata(&root).unwrap().modified().unwrap());
        let name = format!("{}-slurm-source", self.name());
        cached(&name, "make-slurm-source.sh", &[root.to_str().unwrap()], &made)
    }
}

/// Returns the kernel that `GPUFENCE_TEST_KERNEL` names for guests, in place of their system's own.
pub fn chosen_kernel() -> Option<PathBuf> {
    std::env::var_os("GPUFENCE_TEST_KERNEL").map(PathBuf::from)
}

/// Says why [`Root::slurm_source`] cannot work here, if it cannot.
pub fn obstacle_to_slurm_source() -> Option<String> {
    if !rustix::process::geteuid().is_root() {
        return Some("it needs root".to_owned());
    }
    let is_missing = |program: &&str| Command::new(program).arg("--version").output().is_err();
    let missing = ["mmdebstrap", "dpkg-source"].into_iter().find(is_missing)?;
    Some(format!("{missing} is not installed"))
}

/// It is made again when `arguments` or `age` change.
fn cached(name: &str, script: &str, arguments: &[&str], age: &str) -> PathBuf {
    let cache = project().join("target/testbed");
    // The systems in it have set-user-id programs.
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&cache).unwrap();
    let lock = File::create(cache.join(format!("{name}.lock"))).unwrap();
    flock(&lock, FlockOperation::LockExclusive).unwrap();
    let (folder, stamp) = (cache.join(name), cache.join(format!("{name}.made-from")));
    let recipe = format!("{arguments:?} {age}");
    if !folder.exists() || fs::read_to_string(&stamp).ok().as_ref() != Some(&recipe) {
        eprintln!("Making {} (once; about a minute)", folder.display());
        let _ = fs::remove_dir_all(&folder);
        run(Command::new(sources().join("scripts").join(script)).arg(&folder).args(arguments));
        fs::write(stamp, recipe).unwrap();
    }
    folder
}

/// Whether the tests run on the optimised build that the packages hold, as they do under `make test`.
pub fn tests_portable_build() -> bool {
    std::env::var_os("GPUFENCE_TEST_PORTABLE").is_some()
}

/// Builds the product for a sandbox at the first call, and returns the target of `make` that installs it.
pub fn install_target() -> &'static str {
    static BUILD: Once = Once::new();
    if tests_portable_build() {
        // `make` has built it already, and as the user who owns the repository.
        return "install-portable";
    }
    BUILD.call_once(|| make(&["quick"]));
    "install-quick"
}

/// Returns what a sandbox has in `/opt`: the product as `make install` lays it out, and the testbed's tools.
pub fn payload() -> TempDir {
    let stage = tempfile::tempdir().unwrap();
    let destination = format!("DESTDIR={}", stage.path().display());
    make(&[install_target(), "PREFIX=/opt/gpufence", &destination]);
    let tools = stage.path().join("opt/testbed");
    run(Command::new("cp").arg("-r").arg(sources().join("scripts")).arg(&tools));
    compile("open_probe.c", &tools.join("open-probe"), &["-static"]);
    for tool in ["filter-tool", "kill-at", "hold-units", "take-id", "hang-reads", "move-up"] {
        compile(&format!("{}.c", tool.replace('-', "_")), &tools.join(tool), &["-static"]);
    }
    compile("amd_firmware_stand_in.c", &tools.join("amd-firmware"), &["-static"]);
    compile_nvml_stand_in(&tools, &[]);
    crate::nvidia_mock::copy_libraries(&tools.join("nvidia-mock"));
    compile("rsmi_stand_in.c", &tools.join("librocm_smi64.so"), &["-shared", "-fPIC"]);
    // These are found only by a test that asks for them.
    let runtimes = tools.join("runtimes");
    fs::create_dir(&runtimes).unwrap();
    compile("cuda_stand_in.c", &runtimes.join("libcuda.so.1"), &["-shared", "-fPIC"]);
    compile("rocr_stand_in.c", &runtimes.join("libhsa-runtime64.so.1"), &["-shared", "-fPIC"]);
    fs::copy(sources().join("python/nvidia_smi.py"), runtimes.join("nvidia-smi")).unwrap();
    compile("broken_library.c", &tools.join("crashes.so"), &["-shared", "-fPIC", "-DFAULT=abort()"]);
    compile("broken_library.c", &tools.join("hangs.so"), &["-shared", "-fPIC", "-DFAULT=pause()"]);
    for script in ["pbs.py", "socket_noise.py"] {
        fs::copy(sources().join("python").join(script), tools.join(script)).unwrap();
    }
    run(Command::new("chmod").args(["-R", "a+rX"]).arg(stage.path().join("opt")));
    if let Some(programs) = kubernetes() {
        std::os::unix::fs::symlink(programs, stage.path().join("opt/kubernetes")).unwrap();
    }
    stage
}

/// The commit of release 0.2.0, from which the tests of an upgrade start.
pub const FIRST_RELEASE: &str = "7f45f9624dbb4b78d3fccd31a6d24fac4bfc57aa";

/// Whether the repository has the history from which [`add_first_release`] builds.
pub fn has_first_release() -> bool {
    let found = Command::new("git").args(["cat-file", "-e", FIRST_RELEASE]).current_dir(project()).output();
    found.is_ok_and(|output| output.status.success())
}

/// Builds release 0.2.0 once, and adds it to the payload as `/opt/testbed/0.2.0`, laid out for `/opt/gpufence`.
pub fn add_first_release(payload: &Path) {
    let project = project().to_str().unwrap();
    let built = cached("first-release", "make-release.sh", &[project, FIRST_RELEASE], "");
    // Tests share a payload, and a program that one of them is running cannot be overwritten.
    static COPY: Once = Once::new();
    COPY.call_once(|| {
        run(Command::new("cp")
            .arg("-aT")
            .arg(built.join("opt/gpufence"))
            .arg(payload.join("opt/testbed/0.2.0")));
    });
}

/// Fetches Debian 13's Prometheus, promtool and node exporter once, and adds them to the payload as `/opt/prometheus`.
/// Only sandboxes that start afterwards have them.
pub fn add_prometheus(payload: &Path) {
    let programs =
        cached("prometheus", "make-prometheus.sh", &[Root::Debian13.folder().to_str().unwrap()], "");
    let _ = std::os::unix::fs::symlink(programs, payload.join("opt/prometheus"));
}

pub fn make(arguments: &[&str]) {
    run(Command::new("make").arg("--silent").args(arguments).env_remove("MAKEFLAGS").current_dir(project()));
}

/// The folder with etcd, kube-apiserver, kube-scheduler and kubectl, if there is one.
pub fn kubernetes() -> Option<PathBuf> {
    let named = std::env::var_os("GPUFENCE_TEST_KUBERNETES").map(PathBuf::from);
    Some(named.unwrap_or(project().join("target/kubernetes/bin")))
        .filter(|folder| folder.join("kube-scheduler").exists())
}

/// Builds the C API's test as a user would build a program, and adds it to the payload.
pub fn add_api_test(payload: &Path) {
    let flags = run(Command::new("pkg-config")
        .args(["--cflags", "--libs", "gpufence"])
        .env("PKG_CONFIG_SYSROOT_DIR", payload)
        .env("PKG_CONFIG_LIBDIR", payload.join("opt/gpufence/lib/pkgconfig")));
    compile(
        "api_test.c",
        &payload.join("opt/testbed/api-test"),
        &flags.split_whitespace().collect::<Vec<_>>(),
    );
}

pub fn compile_nvml_stand_in(folder: &Path, flags: &[&str]) -> PathBuf {
    let library = folder.join("libnvidia-ml.so.1");
    compile(
        "nvml_stand_in.c",
        &library,
        &[&["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"], flags].concat(),
    );
    library
}

pub fn compile(source: &str, output: &Path, flags: &[&str]) {
    run(Command::new("cc")
        .args(["-Wall", "-Werror"])
        .arg(sources().join("c").join(source))
        .args(flags)
        .arg("-o")
        .arg(output));
}

pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn sources() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn project() -> &'static Path {
    sources().ancestors().nth(2).unwrap()
}
