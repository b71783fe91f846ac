"""gpufence's MoM hook. It passes each event to libgpufence.so, and carries out the orders that come back.

It must run under Python 2.7 and 3. Avoid imports, which delay every job, and assert statements, which PBS strips.
"""

import os
import select

import pbs

MYPY = False
if MYPY:
    from typing import Any, Callable  # noqa: F401

# `make install` sets this path.
LIBRARY = "/usr/local/lib/libgpufence.so"
# Timeouts in seconds: for the library at most events, for the library at the periodic event, and for the server.
# They are shorter than the hook's alarm, which would end a job instead of requeueing it.
JOB_TIMEOUT = 20
HOST_TIMEOUT = 120
SERVER_TIMEOUT = 10
# The library may put a vnode back in service if its comment starts and ends with these two texts.
# crates/engine/src/node/outage.rs has the same words.
PREFIX = "gpufence: "
RETURNS_BY_ITSELF = " (returns by itself)"

# The events at which a process is about to run in a job, and must be fenced.
ADMISSIONS = (pbs.EXECJOB_LAUNCH, pbs.EXECJOB_ATTACH)
HOST_EVENTS = (pbs.EXECHOST_STARTUP, pbs.EXECHOST_PERIODIC)
EVENTS = ADMISSIONS + HOST_EVENTS + (pbs.EXECJOB_RESIZE, pbs.EXECJOB_END)


def encoded(value):
    # type: (Any) -> bytes
    """Converts any value to UTF-8 bytes."""
    text = str(value)
    return text if isinstance(text, bytes) else text.encode("utf-8", "replace")


def decoded(data):
    # type: (Any) -> str
    """Converts UTF-8 bytes to a string."""
    return str(data if isinstance(data, str) else data.decode("utf-8", "replace"))


def local_vnodes(event):
    # type: (Any) -> list[str]
    """Returns the names of this host's vnodes in the event. A job's event also lists those of its other hosts."""
    host = pbs.get_local_nodename()
    return [name for name in event.vnode_list if event.type in HOST_EVENTS or name.split("[")[0] == host]


def is_offline(found):
    # type: (Any) -> bool
    """Returns whether the vnode `found`, as the server gave it, is offline."""
    return bool(int(found.state) & pbs.ND_OFFLINE)


def describe(name):
    # type: (str) -> bytes | None
    """Asks the server about a vnode, and returns a line of name, tab and value for each attribute.

    Returns None if there is no such vnode or no server.
    """
    server = pbs.server()
    found = server.vnode(name) if server is not None else None
    if found is None:
        return None
    attributes = [(key, getattr(found, key, None)) for key in ("comment", "queue", "partition")]
    attributes.append(("state", "offline" if is_offline(found) else "online"))
    resources = found.resources_available
    attributes += [("resources_available." + key, resources[key]) for key in resources.keys()]  # noqa: SIM118
    known = [(key, encoded(value)) for key, value in attributes if value is not None]
    return b"".join(encoded(key) + b"\t" + value.replace(b"\n", b" ") + b"\n" for key, value in known)


def call_library(event, parent):
    # type: (Any, int) -> bytes
    """Passes the event to libgpufence.so and returns its orders, one on each line.

    `parent` is the id of the process that started this hook.
    """
    import ctypes
    from ctypes import c_char_p, c_void_p

    answers = []

    def answer(_context, vnode):
        # type: (int, bytes) -> int | None
        """Describes a vnode for the library. The text is kept in `answers`, so that the pointer stays valid."""
        try:
            answers.append(c_char_p(describe(decoded(vnode))))
        except Exception as error:
            pbs.logmsg(pbs.EVENT_ERROR, "gpufence: cannot ask the server: %s" % error)
            return None
        return ctypes.cast(answers[-1], c_void_p).value

    callback = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)

    class Event(ctypes.Structure):
        _fields_ = (
            ("input_file", c_char_p),
            ("mom_home", c_char_p),
            ("vnodes", c_char_p),
            ("parent", ctypes.c_int),
            ("describe", callback),
            ("context", c_void_p),
        )

    with open("/proc/self/cmdline", "rb") as command_line:
        arguments = command_line.read().split(b"\0")
    input_file = arguments[arguments.index(b"-i") + 1]
    home = pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"]
    vnodes = "\n".join(local_vnodes(event))
    handle = ctypes.CDLL(LIBRARY).gpufence_pbs_handle
    # This process ends next, so the returned text need not be freed.
    handle.restype = c_char_p
    return bytes(handle(ctypes.byref(Event(input_file, encoded(home), encoded(vnodes), parent, callback(answer)))))


def run_in_child(work, seconds):
    # type: (Callable[[], bytes], int) -> tuple[bytes | None, int]
    """Runs `work` in a forked child, and returns its result and the child's id.

    If the child writes nothing for `seconds`, it is killed and the result is None.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            text = work()
            while text:
                text = text[os.write(writer, text) :]
        finally:
            os._exit(0)
    os.close(writer)
    parts = []  # type: list[bytes]
    while not parts or parts[-1]:
        if not select.select([reader], [], [], seconds)[0]:
            os.kill(child, 9)
            return None, child
        parts.append(os.read(reader, 1 << 16))
    return b"".join(parts), child


def get_orders(event):
    # type: (Any) -> list[list[str]]
    """Returns the library's orders, each as a list of fields. The last is the verdict: accept, refuse or fail.

    The library runs in a child process, because PBS lets a job start if its launch hook crashes.
    """
    parent = os.getppid()

    def call():
        # type: () -> bytes
        """Calls the library, and turns any exception into a fail verdict."""
        try:
            return call_library(event, parent)
        except BaseException as error:
            return encoded("fail\tcannot call the library: " + " ".join(str(error).split()) + "\n")

    seconds = HOST_TIMEOUT if event.type == pbs.EXECHOST_PERIODIC else JOB_TIMEOUT
    text, child = run_in_child(call, seconds)
    if text is None:
        # A periodic event may be waiting for a slow server, which is no reason to take this host offline.
        verdict = "refuse" if event.type == pbs.EXECHOST_PERIODIC else "fail"
        return [[verdict, "%s did not answer within %d s" % (LIBRARY, seconds)]]
    orders = [line.split("\t") for line in decoded(text).split("\n")[:-1]]
    if orders and orders[-1][0] in ("accept", "refuse", "fail"):
        return orders
    return [["fail", "%s crashed (wait status %d)" % (LIBRARY, os.waitpid(child, 0)[1])]]


def event_vnode(event, name):
    # type: (Any, str) -> Any
    """Returns the object through which the hook changes a vnode, and adds it to the event if it is missing."""
    if name not in event.vnode_list:
        event.vnode_list[name] = pbs.vnode(name)
    return event.vnode_list[name]


def carry_out(event, verb, fields):
    # type: (Any, str, list[str]) -> None
    """Carries out one of the library's orders. `verb` names the action, and `fields` are its arguments."""
    if verb == "log":
        pbs.logmsg(pbs.EVENT_ERROR if fields[0] == "error" else pbs.EVENT_SYSTEM, PREFIX + fields[1])
    elif verb == "setenv":
        event.env[fields[0]] = fields[1]
    elif verb == "unsetenv":
        if fields[0] in event.env:
            event.env[fields[0]] = None
    elif verb == "used":
        event.job.resources_used[fields[0]] = fields[1]
    elif verb == "resource":
        name, resource, kind, value = fields
        convert = {"long": int, "float": float, "size": pbs.size, "boolean": pbs.pbs_bool}.get(kind, str)
        event_vnode(event, name).resources_available[resource] = convert(value) if value else None
    elif verb == "online":
        event_vnode(event, fields[0]).state = pbs.ND_FREE
    elif verb == "comment":
        event_vnode(event, fields[0]).comment = fields[1] or None
    else:
        raise ValueError("this hook is older than the library, and has no order " + verb)


def list_vnodes_to_mark(names):
    # type: (list[str]) -> bytes
    """Lists the vnodes among `names` that are in service, or that this hook took offline.

    Each is on its own line, and a final empty line shows that the list is complete.
    """
    ours = []
    for name in names:
        found = pbs.server().vnode(name)
        if found is not None and (not is_offline(found) or str(found.comment).endswith(RETURNS_BY_ITSELF)):
            ours.append(name)
    return encoded("".join(name + "\n" for name in ours) + "\n")


def take_offline(event, reason):
    # type: (Any, str) -> None
    """Takes the host's vnodes offline, with a comment that lets the library put them back later.

    Vnodes that an administrator took offline are left alone. If the server cannot say which those are, all vnodes
    go offline, and none is marked to be put back.
    """
    import time

    host = pbs.get_local_nodename()
    names = sorted(set(local_vnodes(event) + [host]))
    answer = run_in_child(lambda: list_vnodes_to_mark(names), SERVER_TIMEOUT)[0]
    lines = decoded(answer or b"").split("\n")[:-1]
    if lines[-1:] == [""]:
        # The time makes the comment differ at each failure, so the library can see that the fault has come back.
        names, reason = lines[:-1], "%s; last seen %s%s" % (reason, time.strftime("%F %T"), RETURNS_BY_ITSELF)
    for name in names:
        event_vnode(event, name).state = pbs.ND_OFFLINE
        if name == host or reason.endswith(RETURNS_BY_ITSELF):
            event_vnode(event, name).comment = reason


def main():
    # type: () -> None
    """Handles one event. Unless the library accepts it, rejects the job's process or takes a failed host offline."""
    event = pbs.event()
    # Ignore other events: the server itself runs any enabled hook whose freq attribute is changed.
    if event.type not in EVENTS:
        return
    try:
        orders = get_orders(event)
        for order in orders[:-1]:
            carry_out(event, order[0], order[1:])
        verdict = orders[-1]
    except Exception as error:
        verdict = ["fail", "the hook failed: %r" % error]
    if verdict[0] == "accept":
        return

    reason = PREFIX + verdict[1]
    pbs.logmsg(pbs.EVENT_ERROR, reason)
    if event.type == pbs.EXECJOB_LAUNCH:
        event.job.rerun()
    if event.type in ADMISSIONS:
        # The host stays in service, since a job's own limits can cause this. It is checked when the job ends.
        event.reject(reason)
    elif verdict[0] == "fail":
        take_offline(event, reason)


main()
