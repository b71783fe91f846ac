/*
 * Usage: hang-reads FILE...
 * Makes each open of these files wait until this process ends, as a read waits in a driver that hangs.
 * It prints "ready", and then a line for each open. A FIFO would not do, since gpufence opens files without blocking.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/fanotify.h>
#include <unistd.h>

int main(int count, char **files)
{
	int group = fanotify_init(FAN_CLASS_CONTENT, O_RDONLY);

	for (int i = 1; i < count; i++)
		if (group < 0 || fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, files[i]))
			err(1, "cannot mark %s", files[i]);
	dprintf(1, "ready\n");
	for (struct fanotify_event_metadata event; read(group, &event, sizeof event) > 0;)
		dprintf(1, "opened\n");
	return 1;
}
