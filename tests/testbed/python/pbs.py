"""A stand-in for pbs_python and its `pbs` module, for machines without PBS.

Usage: pbs.py -i EVENT_FILE HOOK. Prints what the hook did, as one line of JSON.
"""

import json
import sys

EXECJOB_LAUNCH = "execjob_launch"
EXECJOB_ATTACH = "execjob_attach"
EXECJOB_RESIZE = "execjob_resize"
EXECJOB_END = "execjob_end"
EXECHOST_STARTUP = "exechost_startup"
EXECHOST_PERIODIC = "exechost_periodic"
EVENT_ERROR, EVENT_SYSTEM, ND_OFFLINE, ND_FREE = "error", "info", "offline", "free"
size = pbs_bool = str
pbs_conf = {"PBS_HOME": "/run/pbs"}
done = {"rejected": None, "requeued": False, "log": [], "env": {"HIP_VISIBLE_DEVICES": "7"}}


class vnode:
    def __init__(self, name):
        self.resources_available = {}


class Job:
    resources_used = {}

    def rerun(self):
        done["requeued"] = True


class Event:
    job = Job()
    env = done["env"]
    vnode_list = {}

    def reject(self, reason):
        done["rejected"] = reason


def event():
    return Event()


def server():
    return None


def get_local_nodename():
    return "n1"


def logmsg(level, text):
    done["log"].append(text)


if __name__ == "__main__":
    sys.modules["pbs"] = sys.modules["__main__"]
    with open(sys.argv[2]) as lines:
        Event.type = lines.read().split("pbs.event().type=")[-1].strip()
    with open(sys.argv[3]) as hook:
        exec(compile(hook.read(), sys.argv[3], "exec"), {})
    done["vnodes"] = {name: vars(found) for name, found in Event.vnode_list.items()}
    print(json.dumps(done))
