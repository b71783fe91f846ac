/*
 * Really opens every GPU file, and those named as arguments, and prints one line of JSON: the files
 * that open, those that give EPERM, and the variables. It shares no code with gpufence.
 *
 * No driver stands behind a synthetic node's files, so ENXIO or ENODEV means "allowed".
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum outcome { OPEN, DENIED, FAILED };

static enum outcome try_open(const char *path)
{
	int file = open(path, O_RDWR | O_NONBLOCK);
	if (file >= 0)
		close(file);
	if (file >= 0 || errno == ENXIO || errno == ENODEV)
		return OPEN;
	return errno == EPERM ? DENIED : FAILED;
}

int main(int argc, char **argv)
{
	static const char *patterns[] = { "/dev/dri/card*", "/dev/dri/renderD*", "/dev/nvidia[0-9]*", "/dev/nvidia-caps/*" };
	static const char *keys[] = { "open", "denied", "failed" };
	static char line[1 << 16];
	glob_t files = { 0 };
	const char *comma = "";

	/* One write, so that the lines of several tasks do not mix. */
	setvbuf(stdout, line, _IOFBF, sizeof line);
	for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
		glob(patterns[i], i ? GLOB_APPEND : 0, NULL, &files);
	for (int i = 1; i < argc; i++)
		glob(argv[i], GLOB_APPEND | GLOB_NOCHECK, NULL, &files);

	enum outcome *outcomes = calloc(files.gl_pathc + 1, sizeof *outcomes);
	for (size_t i = 0; i < files.gl_pathc; i++)
		outcomes[i] = try_open(files.gl_pathv[i]);

	printf("{\"uid\":%u", getuid());
	for (enum outcome outcome = OPEN; outcome <= FAILED; outcome++) {
		printf(",\"%s\":\"", keys[outcome]);
		for (size_t i = 0; i < files.gl_pathc; i++)
			if (outcomes[i] == outcome)
				printf("%s ", strrchr(files.gl_pathv[i], '/') + 1);
		printf("\"");
	}
	printf(",\"variables\":{");
	for (char **variable = environ; *variable; variable++) {
		int name_length = strcspn(*variable, "=");
		char *name = strndup(*variable, name_length);
		if (strstr(name, "DEVICE") || strstr(name, "GPU") || strstr(name, "CUDA") || strstr(name, "PROCID")) {
			printf("%s\"%s\":\"%s\"", comma, name, *variable + name_length + 1);
			comma = ",";
		}
		free(name);
	}
	puts("}}");
	return 0;
}
