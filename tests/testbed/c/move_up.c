/*
 * Usage: move-up PATH...
 * Moves each file or folder into the parent of its own folder. If that has an entry of the same name, the two change
 * places in one step, so that no reader ever finds the name missing. `mv` can do that only from coreutils 9.5 on.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **paths)
{
	for (int i = 1; i < count; i++) {
		const char *path = paths[i], *name = basename(path);
		char *target;

		if (asprintf(&target, "%.*s../%s", (int)(name - path), path, name) < 0)
			err(1, "out of memory");
		if (renameat2(AT_FDCWD, path, AT_FDCWD, target, RENAME_EXCHANGE) && (errno != ENOENT || rename(path, target)))
			err(1, "cannot move %s up", path);
	}
	return 0;
}
