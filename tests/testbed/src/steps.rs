//! A job that starts one more step or task whenever a test asks, and that must finish without a failure.

use crate::machine::Machine;
use crate::probe::Probe;

pub struct ManySteps {
    folder: String,
}

impl ManySteps {
    /// Writes the job's script. `launcher` is the scheduler's command for a new step or task, such as `srun`.
    pub fn new(machine: &Machine, name: &str, launcher: &str) -> Self {
        let folder = format!("/tmp/{name}");
        machine.write(
            &format!("{folder}/step"),
            format!("#!/bin/sh\nexec /opt/testbed/open-probe >{folder}/new\n"),
        );
        let script = format!(
            "#!/bin/bash
            cd {folder}; touch started
            until [[ -e end ]]; do
                if [[ -e look ]]; then rm look; open-probe >new; mv new seen; fi
                if [[ -e again ]]; then rm again; : >new; {launcher} {folder}/step &>said || touch failed; mv new seen; fi
                sleep 0.05
            done
            touch finished"
        );
        machine.write(&format!("{folder}/job"), script);
        machine.ok(&format!("chmod -R a+rwx {folder}"));
        Self { folder }
    }

    pub fn script(&self) -> String {
        format!("{}/job", self.folder)
    }

    #[track_caller]
    pub fn wait_until_started(&self, machine: &Machine) {
        machine.wait_until(&format!("[[ -e {}/started ]]", self.folder));
    }

    /// Returns what the job's own script can open now.
    #[track_caller]
    pub fn look(&self, machine: &Machine) -> Probe {
        self.ask(machine, "look", "a look")
    }

    /// Has the job start a step, which must succeed, and returns what that could open. `fault` is for messages.
    #[track_caller]
    pub fn step(&self, machine: &Machine, fault: &str) -> Probe {
        self.ask(machine, "again", fault)
    }

    #[track_caller]
    fn ask(&self, machine: &Machine, request: &str, fault: &str) -> Probe {
        let folder = &self.folder;
        machine.ok(&format!("cd {folder}; rm -f seen; touch {request}"));
        machine.wait_until(&format!(": {fault:?}; [[ -e {folder}/seen ]]"));
        let seen =
            machine.run(&format!("cd {folder}; cat said >&2; [[ -s seen && ! -e failed ]] && cat seen"));
        assert_eq!(seen.status, 0, "the step failed after {fault}: {}", seen.stderr);
        Probe::one(&seen.stdout)
    }

    /// Lets the script end, which it must reach by itself.
    #[track_caller]
    pub fn finish(&self, machine: &Machine) {
        machine.ok(&format!("touch {}/end", self.folder));
        machine.wait_until(&format!("[[ -e {}/finished ]]", self.folder));
    }
}
