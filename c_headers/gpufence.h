/*
 * gpufence: typed GPUs and GPU partitions, fenced by the kernel's device cgroup.
 *
 * Build with `pkg-config --cflags --libs gpufence`.
 *
 * - Text is UTF-8 and ends in a NUL. The library keeps no pointer that it is given.
 * - The caller owns each returned `char *`, and frees it with gpufence_free().
 * - A null argument where none is allowed makes the call fail, and not crash.
 * - No function prints, exits, installs a signal handler or leaves a thread running.
 * - Every function reads /etc/gpufence/config.toml, or the last good one if that has a mistake. NVML
 *   is asked through the gpufence command, at ../bin/gpufence from this library.
 * - Files that a driver can block are read in a forked child, which the function waits for.
 */
#ifndef GPUFENCE_H
#define GPUFENCE_H

#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Frees a text that one of the functions below has returned. Null is allowed. */
void gpufence_free(char *text);

/* Returns what `gpufence list --json` prints, on one line, or {"schema": 1, "error": "..."}. */
char *gpufence_inventory_json(void);

/*
 * Returns one record of an elim, the program from which LSF reads a host's resources, with its line
 * end. The record covers gpufence's resources among `lsf_resources` (the value of LSF_RESOURCES), or
 * all of this host's if that is null. If the node cannot be read, every count is 0. Returns null if
 * none of the resources is gpufence's; the elim should then exit with ELIM_ABORT_VALUE.
 */
char *gpufence_elim_record(const char *lsf_resources);

/*
 * The caller's function that returns the PBS server's view of a vnode, as lines of NAME, a tab and
 * VALUE. The names are comment, queue, partition, sharing, each resources_available.NAME, and state,
 * which is "offline" or "online". Without state, no vnode is put back online. It returns null if there
 * is no such vnode, or if the server does not answer. The library does not free the text, which must
 * last until the next call of the function.
 */
typedef const char *gpufence_pbs_describe(void *context, const char *vnode);

typedef struct {
	const char *input_file;          /* what MoM gave to `pbs_python --hook -i` */
	const char *mom_home;            /* the folder that holds mom_priv */
	const char *vnodes;              /* MoM's vnodes, one on each line; null means those in input_file */
	pid_t parent;                    /* the caller or its ancestor: the task to be in a launch, and otherwise MoM */
	gpufence_pbs_describe *describe; /* called in exechost_periodic; may be null */
	void *context;                   /* passed on to describe */
} gpufence_pbs_event;

/*
 * Handles one event of a MoM hook. Call it as root, from a short-lived process with one thread: on
 * cgroup v1 it moves the caller out of MoM's cgroup.
 *
 *   execjob_launch     fences the task, and gives its variables
 *   execjob_attach     fences the job owner's processes in the attached session
 *   execjob_resize     stops offering the units that the job has lost but can still open
 *   execjob_end        kills what a job with units left running, and frees them
 *   exechost_startup   discovers the units, closes them to whatever MoM starts outside a fence,
 *   exechost_periodic  tries a fence, cleans up after forgotten jobs, and brings the vnodes in step
 *
 * It returns orders, one on each line, with tabs between the fields:
 *
 *   setenv    NAME   VALUE              in the task's environment; commas are escaped as PBS needs
 *   unsetenv  NAME
 *   used      NAME   VALUE              in the job's resources_used
 *   resource  VNODE  NAME  TYPE  VALUE  in resources_available; creates the vnode; empty unsets
 *   comment   VNODE  TEXT               empty unsets
 *   online    VNODE                     clears the offline state that the hook has set
 *   log       info|error   TEXT
 *
 * The last line is the verdict. Without "accept", the task must not run.
 *
 *   accept
 *   refuse    REASON                    this job or process cannot go ahead here now
 *   fail      REASON                    the host is at fault
 */
char *gpufence_pbs_handle(const gpufence_pbs_event *event);

/*
 * Handles an event as gpufence_pbs_handle() does, but writes the orders to `output_file`, which MoM
 * gave to `pbs_python --hook -o`, and returns only the log and the verdict. The caller appends
 * pbs.event().accept=True or pbs.event().reject=True to that file, and exits with status 0 before
 * pbs_python can write it anew.
 *
 * gpufence's own hook calls this one. Only this way does a task keep its exact arguments, environment
 * and limits, and do the units' vnodes get the host's sharing.
 */
char *gpufence_pbs_reply(const gpufence_pbs_event *event, const char *output_file);

#ifdef __cplusplus
}
#endif

#endif
