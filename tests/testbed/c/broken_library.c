/* A stand-in for a libgpufence.so that fails. FAULT is the call that it makes, such as abort(). */
#include <stdlib.h>
#include <unistd.h>

char *gpufence_pbs_reply(const void *event)
{
	(void)event;
	for (;;)
		FAULT;
}
