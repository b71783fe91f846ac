"""A stand-in for pbs_python, its `pbs` module and the server's vnodes, for machines without PBS.

Usage: pbs.py --hook -i EVENT_FILE -o RESULT_FILE HOOK. Prints what the hook did, as one line of JSON. The results are
read as `get_hook_results` in OpenPBS's mom_hook_func.c reads them, for values of one line.
"""

import json
import os
import re
import sys

EVENT_ERROR, EVENT_SYSTEM, ND_OFFLINE = "error", "info", 1
pbs_conf = {"PBS_HOME": "/run/pbs"}
LOG, VNODES = "/run/pbs/log.%d" % os.getpid(), "/run/pbs/vnodes.json"


def stored_vnodes():
    if not os.path.exists(VNODES):
        return {"n1": {"resources_available": {}}}
    with open(VNODES) as stored:
        return json.load(stored)


class Vnode:
    state, sharing, comment = 0, 0, None

    def __init__(self, stored):
        self.resources_available = stored["resources_available"]


class Server:
    def vnode(self, name):
        stored = stored_vnodes().get(name)
        return stored and Vnode(stored)


server = Server


def get_local_nodename():
    return "n1"


def logmsg(level, text):
    with open(LOG, "a") as log:
        log.write(text + "\n")


def change_vnode(vnodes, name, attribute, value):
    vnode = vnodes.setdefault(name, {"resources_available": {}})
    resource = re.match(r"resources_available\[(.*),(.*)\]", attribute)
    if not resource:
        vnode[attribute] = value
    elif value:
        vnode["resources_available"][resource.group(1)] = int(value) if resource.group(2) == "long" else value


def read_results(path):
    done, stored = {"rejected": None, "requeued": False, "vnodes": {}}, stored_vnodes()
    with open(path) as lines:
        for key, value in [line.rstrip("\n")[len("pbs.event().") :].split("=", 1) for line in lines]:
            vnode = re.match(r'vnode_list\["(.*)"\]\.(.*)', key)
            if vnode:
                change_vnode(done["vnodes"], vnode.group(1), vnode.group(2), value)
                change_vnode(stored, vnode.group(1), vnode.group(2), value)
            elif key == "reject_msg":
                done["rejected"] = value
            elif key == "job._rerun":
                done["requeued"] = True
            elif key == "env":
                done["env"] = dict(variable.split("=", 1) for variable in re.split(r"(?<!\\),", value[3:-3]))
    with open(VNODES + str(os.getpid()), "w") as draft:
        json.dump(stored, draft)
    os.rename(draft.name, VNODES)
    return done


def print_and_exit(status, exit=os._exit, hook=os.getpid()):  # noqa: B008
    if os.getpid() == hook:
        done = read_results(sys.argv[5])
        with open(LOG) as log:
            done["log"] = log.read().splitlines()
        print(json.dumps(done))
        sys.stdout.flush()
    exit(status)


if __name__ == "__main__":
    sys.modules["pbs"] = sys.modules["__main__"]
    open(LOG, "w").close()
    os._exit = print_and_exit
    with open(sys.argv[6]) as hook:
        exec(compile(hook.read(), sys.argv[6], "exec"), {})
