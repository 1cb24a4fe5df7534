#include "fs/cache/pressure.h"

#include <fcntl.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/macros.h"

#define SHARE_AVAILABLE 32
#define SHARE_STALLED 4

/* 0 if @text has none. */
static uint64_t number_after(const char *text, const char *key)
{
	const char *found = text ? strstr(text, key) : NULL;

	return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

bool pressure_is_high(struct pressure *pressure)
{
	CLEANUP(freep) char *memory = NULL, *stalls = NULL;
	const struct pressure before = *pressure;

	read_whole_file(AT_FDCWD, "/proc/meminfo", 64 * KIB, &memory, NULL);
	read_whole_file(AT_FDCWD, "/proc/pressure/memory", KIB, &stalls, NULL);
	*pressure = (struct pressure){ now_ns(), number_after(stalls, "total=") };
	if (number_after(memory, "MemAvailable:") <
	    number_after(memory, "MemTotal:") / SHARE_AVAILABLE)
		return true;
	return before.checked_at_ns &&
	       (pressure->stalled_us - before.stalled_us) * 1000 >
		       (pressure->checked_at_ns - before.checked_at_ns) / SHARE_STALLED;
}
