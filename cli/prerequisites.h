/* What layerfs needs from its host, and how to get what is missing. */
#pragma once

#include <stddef.h>

enum verdict {
	VERDICT_OK,
	VERDICT_LIMITED, /* something optional is slower or unavailable */
	VERDICT_BROKEN,	 /* nothing can be mounted */
};

struct finding {
	enum verdict verdict;
	char detail[160];
	const char *fix; /* a line of shell; NULL if all is well */
};

struct prerequisite {
	const char *name;
	/* Changes nothing. The finding is about the calling user. */
	struct finding (*run)(void);
};

/* Ends with a zeroed entry. */
extern const struct prerequisite prerequisites[];
