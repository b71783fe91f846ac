/*
 * Usage: read-files LIST
 * The floor for `gpufence list`: it reads each file, folder and link in LIST, and does nothing else.
 * A line is f, d or l, and a path.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	static char line[4096], content[1 << 20];
	FILE *list = argc == 2 ? fopen(argv[1], "r") : NULL;

	while (list && fgets(line, sizeof line, list)) {
		const char *path = strtok(line + 1, "\n");
		int file = line[0] == 'l' ? -1 : open(path, O_RDONLY);

		if (line[0] == 'l' && readlink(path, content, sizeof content) < 0)
			continue;
		while (file >= 0 && (line[0] == 'd' ? getdents64(file, content, sizeof content) : read(file, content, sizeof content)) > 0)
			;
		if (file >= 0)
			close(file);
	}
	return !list;
}
