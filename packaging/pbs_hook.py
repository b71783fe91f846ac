"""gpufence's MoM hook. It passes each event to libgpufence.so, which writes the results for MoM, and adds the verdict.

It does not use `pbs.event()`, and exits before pbs_python can write results of its own. That would change a job's
arguments, fail on text that is not UTF-8, and log a job's environment where all users can read it.

It must run under Python 2.7 and 3. Avoid imports, which delay every job, and assert statements, which PBS strips.
"""

import os
import resource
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

LAUNCH = "execjob_launch"
ROUND = "exechost_periodic"
# The events at which a process is about to run in a job, and must be fenced.
ADMISSIONS = (LAUNCH, "execjob_attach")
HOST_EVENTS = ("exechost_startup", ROUND)
SHARING = ("default_shared", "default_excl", "default_exclhost", "ignore_excl", "force_excl", "force_exclhost")


def encoded(value):
    # type: (Any) -> bytes
    """Converts any value to UTF-8 bytes."""
    text = str(value)
    return text if isinstance(text, bytes) else text.encode("utf-8", "replace")


def decoded(data):
    # type: (Any) -> str
    """Converts UTF-8 bytes to a string."""
    return str(data if isinstance(data, str) else data.decode("utf-8", "replace"))


def local_vnodes(event_type, lines):
    # type: (str, list[str]) -> list[str]
    """Returns the names of this host's vnodes in an event's `lines`. A job's event also lists its other hosts'."""
    host, start = pbs.get_local_nodename(), 'pbs.event().vnode_list["'
    names = set(line[len(start) :].split('"')[0] for line in lines if line.startswith(start))
    return sorted(name for name in names | {host} if event_type in HOST_EVENTS or name.split("[")[0] == host)


def is_offline(found):
    # type: (Any) -> bool
    """Returns whether the vnode `found`, as the server gave it, is offline."""
    return bool(int(found.state) & pbs.ND_OFFLINE)


def describe(server, name):
    # type: (Any, str) -> bytes | None
    """Asks `server` about a vnode, and returns a line of name, tab and value for each attribute.

    Returns None if there is no such vnode or no server.
    """
    found = server.vnode(name) if server is not None else None
    if found is None:
        return None
    attributes = [(key, getattr(found, key, None)) for key in ("comment", "queue", "partition")]
    attributes.append(("state", "offline" if is_offline(found) else "online"))
    attributes += [("sharing", name) for name in SHARING if found.sharing == getattr(pbs, "ND_" + name.upper(), None)]
    resources = found.resources_available
    attributes += [("resources_available." + key, resources[key]) for key in resources.keys()]  # noqa: SIM118
    known = [(key, encoded(value)) for key, value in attributes if value is not None]
    return b"".join(encoded(key) + b"\t" + value.replace(b"\n", b" ") + b"\n" for key, value in known)


def call_library(input_file, output_file, parent):
    # type: (bytes, bytes, int) -> bytes
    """Has libgpufence.so handle the event in `input_file` and write `output_file`. Returns its log and verdict.

    `parent` is the id of the process that started this hook.
    """
    # The ctypes package only wraps this module, and takes several times as long to import.
    import _ctypes

    c = _ctypes  # type: Any
    types = [type("Simple", (c._SimpleCData,), {"_type_": code}) for code in "ziP"]  # type: list[Any]
    text, number, pointer = types
    answers = []
    servers = []  # type: list[Any]

    def answer(_context, vnode):
        # type: (int, bytes) -> Any
        """Describes a vnode for the library. The text is kept in `answers`, so that the pointer stays valid."""
        try:
            # Each call of pbs.server() takes a connection, and one of the host's few privileged ports.
            servers[:] = [servers[0] if servers and servers[0] is not None else pbs.server()]
            answers.append(text(describe(servers[0], decoded(vnode))))
        except Exception as error:
            pbs.logmsg(pbs.EVENT_ERROR, "gpufence: cannot ask the PBS server about a vnode: %s" % error)
            return None
        return pointer.from_buffer(answers[-1]).value

    def function(result, *arguments):
        # type: (Any, Any) -> Any
        """Returns the type of a C function."""
        return type(
            "Function", (c.CFuncPtr,), {"_restype_": result, "_argtypes_": arguments, "_flags_": c.FUNCFLAG_CDECL}
        )

    callback = function(pointer, pointer, text)
    # This is gpufence_pbs_event of gpufence.h.
    fields = [
        ("input_file", text),
        ("mom_home", text),
        ("vnodes", text),
        ("parent", number),
        ("describe", callback),
        ("context", pointer),
    ]
    home = pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"]
    event = type("Event", (c.Structure,), {"_fields_": fields})(
        input_file, encoded(home), None, parent, callback(answer)
    )
    reply = function(text, pointer, text)(c.dlsym(c.dlopen(LIBRARY, c.RTLD_LOCAL), "gpufence_pbs_reply"))
    # This process ends next, so the returned text need not be freed.
    return bytes(reply(c.addressof(event), output_file))


def speed_up_next_move():
    # type: () -> None
    """Makes the library's move of the task into its cgroup faster. Failures are ignored.

    The kernel delays a move between cgroups by about 10 ms, unless another move came just before. So for some 30 ms a
    child keeps moving this process into the cgroup that it is in already. The delay then passes while the library is
    loaded and makes the fence.
    """
    hook = os.getpid()
    if os.fork():
        return
    try:
        with open("/proc/self/cgroup") as cgroups:
            paths = dict(line.rstrip("\n").split(":", 2)[1:] for line in cgroups)
        is_v1 = "devices" in paths and os.path.isdir("/sys/fs/cgroup/devices")
        folder = "/sys/fs/cgroup/devices" + paths["devices"] if is_v1 else "/sys/fs/cgroup" + paths[""]
        members = os.open(folder + "/cgroup.procs", os.O_WRONLY)
        for _ in range(5):
            if os.getppid() == hook:
                os.write(members, encoded(hook))
            select.select([], [], [], 0.004)
    finally:
        os._exit(0)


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


def get_verdict(event_type, input_file, output_file):
    # type: (str, bytes, bytes) -> list[str]
    """Has the library handle the event, and logs its messages. Returns accept, or refuse or fail with a reason.

    The library runs in a child process, because PBS lets a job start if its launch hook crashes. If it gives no
    verdict, whatever it has written to `output_file` is removed.
    """
    parent = os.getppid()

    def call():
        # type: () -> bytes
        """Calls the library, and turns any exception into a fail verdict."""
        try:
            return call_library(input_file, output_file, parent)
        except BaseException as error:
            cause = " ".join(str(error).split())
            return encoded("fail\tcannot call the library: %s; check that gpufence is installed on this host\n" % cause)

    seconds = HOST_TIMEOUT if event_type == ROUND else JOB_TIMEOUT
    text, child = run_in_child(call, seconds)
    lines = [line.split("\t") for line in decoded(text or b"").split("\n")[:-1]]
    if lines and lines[-1][0] in ("accept", "refuse", "fail"):
        for _, level, message in lines[:-1]:
            pbs.logmsg(pbs.EVENT_ERROR if level == "error" else pbs.EVENT_SYSTEM, PREFIX + message)
        return lines[-1]
    open(output_file, "wb").close()
    if text is None:
        # A periodic event may be waiting for a slow server, which is no reason to take this host offline.
        return ["refuse" if event_type == ROUND else "fail", "%s did not answer within %d s" % (LIBRARY, seconds)]
    return ["fail", "%s crashed (wait status %d)" % (LIBRARY, os.waitpid(child, 0)[1])]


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


def results_that_take_offline(names, reason):
    # type: (list[str], str) -> list[str]
    """Returns the results that take the vnodes `names` offline, with a comment that lets the library put them back.

    Vnodes that an administrator took offline are left alone. If the server cannot say which those are, all vnodes
    go offline, and none is marked to be put back.
    """
    import time

    answer = run_in_child(lambda: list_vnodes_to_mark(names), SERVER_TIMEOUT)[0]
    lines = decoded(answer or b"").split("\n")[:-1]
    if lines[-1:] == [""]:
        # The time makes the comment differ at each failure, so the library can see that the fault has come back.
        names, reason = lines[:-1], "%s; last seen %s%s" % (reason, time.strftime("%F %T"), RETURNS_BY_ITSELF)
    commented = [name for name in names if name == pbs.get_local_nodename() or reason.endswith(RETURNS_BY_ITSELF)]
    results = ['vnode_list["%s"].state=offline' % name for name in names]
    return results + ['vnode_list["%s"].comment=%s' % (name, reason) for name in commented]


def lift_limits(task=None):
    # type: (int | None) -> None
    """Lifts the job's limits on file size and memory from the refused process `task`, or else from this one.

    MoM applies them before it runs a launch hook. A task that logs its refusal beyond its limit would spin for ever.
    """
    unlimited = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS):
        try:  # noqa: SIM105
            resource.prlimit(task, limit, unlimited) if task else resource.setrlimit(limit, unlimited)
        except Exception:
            # Python 2.7 has no prlimit, and the limits are normally wide enough as they are.
            pass


def handle(input_file, output_file):
    # type: (bytes, bytes) -> list[str]
    """Handles one event, and returns the results that are to follow the library's own in `output_file`.

    Unless the library accepts the event, they reject the job's process or take a failed host offline.
    """
    with open(input_file, "rb") as event:
        lines = decoded(event.read()).split("\n")
    # MoM writes the type after all of the users' text.
    event_type = [line for line in lines if line.startswith("pbs.event().type=")][-1].split("=")[1]
    try:
        if event_type == LAUNCH:
            speed_up_next_move()
        verdict = get_verdict(event_type, input_file, output_file)
    except Exception as error:
        verdict = ["fail", "the hook failed: %r" % error]
    # The file has the job's environment. MoM's last line says so if the hook's debug attribute is set.
    if not lines[-2].startswith("pbs.event().debug="):
        os.remove(input_file)
    accepted = ["accept=True", "reject=False"]
    if verdict[0] == "accept":
        return accepted

    reason = PREFIX + verdict[1]
    pbs.logmsg(pbs.EVENT_ERROR, reason)
    # This event only reports a job's usage. The job's end follows, and judges the host.
    if event_type == "execjob_epilogue":
        return accepted
    if event_type not in ADMISSIONS:
        return accepted + (
            results_that_take_offline(local_vnodes(event_type, lines), reason) if verdict[0] == "fail" else []
        )
    # The host stays in service, since a job's own limits can cause this. It is checked when the job ends.
    rejected = ["accept=False", "reject=True", "reject_msg=" + reason]
    if event_type == LAUNCH:
        lift_limits(os.getppid())
        rejected.append("job._rerun=True")
    return rejected


def main():
    # type: () -> None
    """Handles the event that pbs_python was started for, writes its results and exits."""
    with open("/proc/self/cmdline", "rb") as command_line:
        arguments = command_line.read().split(b"\0")
    # The server itself runs any enabled hook whose freq attribute is changed, and must not be made to exit.
    if b"--hook" not in arguments:
        return
    lift_limits()
    input_file, output_file = [arguments[arguments.index(option) + 1] for option in (b"-i", b"-o")]
    # A process with the same id may have left this file behind.
    open(output_file, "wb").close()
    results = handle(input_file, output_file)
    with open(output_file, "ab") as output:
        output.write(encoded("".join("pbs.event().%s\n" % result for result in results)))
    os._exit(0)


main()
