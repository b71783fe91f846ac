"""gpufence's hook in the PBS server. It adjusts the rare job that could not otherwise run as it was submitted.

It acts when a job is about to run, and not at submission, because any submission hook makes PBS drop the environment of
a job that has one byte which is not UTF-8. It must run under Python 2.7 and 3, and loads no native code.
"""

import time

import pbs

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

# `gpufence config pbs` sets these two names.
COUNT_RESOURCE = "ngpus"
TYPE_RESOURCE = "gpu_model"
# MoM applies a job's limits before it runs the launch hook, which needs this much. A smaller limit is moved to the
# resource of the same name with this prefix, and gpufence applies it to each task after the hook.
FLOORS = {"file": "64mb", "pvmem": "512mb"}
HELD_BACK_PREFIX = "gpufence_"
# The launch hook cannot start under a smaller vmem, which cannot be moved since the scheduler allocates it.
LEAST_VMEM = "128mb"


def hold_back_small_limits(resources):
    # type: (Any) -> None
    """Raises each limit that is below its floor, and keeps the true one in our own resource.

    What an earlier run has kept is dropped if the limit has been raised or removed since.
    """
    for name, floor in FLOORS.items():
        limit, held_back = resources[name], HELD_BACK_PREFIX + name
        if limit is not None and limit < pbs.size(floor):
            resources[held_back], resources[name] = pbs.size(str(limit)), pbs.size(floor)
        elif resources[held_back] is not None and (limit is None or limit > pbs.size(floor)):
            resources[held_back] = None


def select_with_gpus(select, count, type_name):
    # type: (str, int, str | None) -> str
    """Returns `select` with `count` GPUs spread over its chunks. If they do not divide evenly, the first get more."""
    parts = [part.split(":", 1) if part[0].isdigit() else ["1", part] for part in select.split("+")]
    each, left_over = divmod(count, sum(int(number) for number, _ in parts))
    typed = ":%s=%s" % (TYPE_RESOURCE, type_name) if type_name else ""
    chunks = []
    for number, chunk in parts:
        with_more = min(int(number), left_over)
        left_over -= with_more
        for repeats, gpus in ((with_more, each + 1), (int(number) - with_more, each)):
            if repeats:
                chunks.append("%d:%s%s" % (repeats, chunk, ":%s=%d%s" % (COUNT_RESOURCE, gpus, typed) if gpus else ""))
    return "+".join(chunks)


def rewrite_nodes_request(job):
    # type: (Any) -> str
    """Rewrites a request such as `-l nodes=1:ppn=2 -l ngpus=1`, whose GPUs PBS leaves out of its chunks.

    Returns why the job cannot run on the vnodes that it has been given. Without `nodes`, PBS makes one chunk of the
    job's totals, and it discards any select that a hook sets. So only a job of one plain chunk is rewritten. Nor is a
    subjob, since the scheduler goes by its array's request.
    """
    resources = job.Resource_List
    select, type_name = str(resources["select"]), resources[TYPE_RESOURCE]
    wanted = select_with_gpus(select, int(resources[COUNT_RESOURCE]), type_name and str(type_name))
    is_plain = all(field.split("=")[0] in ("1", "ncpus", "mpiprocs", "mem") for field in select.split(":"))
    if "[" in job.id or "+" in select or not is_plain:
        return "PBS gives no GPUs to this request by nodes=; submit it with -l select=" + wanted
    place = pbs.place(str(resources["place"]))
    resources["nodes"], resources["place"] = None, place
    # The end of this wait starts a scheduling cycle, which could otherwise be minutes away.
    job.Execution_Time = int(time.time()) + 1
    return "its request is now select=%s, and it will be placed again" % wanted


def is_short_of_vmem(exec_vnode):
    # type: (str) -> bool
    """Returns whether the job has less than LEAST_VMEM on a host where it has any."""
    by_host = {}  # type: dict[str, Any]
    for entry in exec_vnode.split("+"):
        fields = entry.strip("()").split(":")
        host = fields[0].split("[")[0]
        for size in [pbs.size(field[len("vmem=") :]) for field in fields if field.startswith("vmem=")]:
            by_host[host] = by_host[host] + size if host in by_host else size
    return any(pbs.size("0b") < size < pbs.size(LEAST_VMEM) for size in by_host.values())


def adjust(job):
    # type: (Any) -> str | None
    """Adjusts the job if need be. Returns why it must not start now, or None if it may."""
    resources = job.Resource_List
    if resources[COUNT_RESOURCE]:
        if resources["nodes"] is not None and ":%s=" % COUNT_RESOURCE not in str(job.exec_vnode):
            return rewrite_nodes_request(job)
        if is_short_of_vmem(str(job.exec_vnode)):
            return "a GPU job needs a vmem of at least %s on each host; raise it with qalter" % LEAST_VMEM
    hold_back_small_limits(resources)
    return None


def main():
    # type: () -> None
    """Handles one runjob event. A failure of this hook is logged, and stops no job."""
    event = pbs.event()
    try:
        reason = adjust(event.job)
    except Exception as error:
        reason = None
        pbs.logmsg(pbs.EVENT_ERROR, "gpufence: the server's hook failed, so the job runs unadjusted: %r" % error)
    if reason:
        event.reject("gpufence: " + reason)


main()
