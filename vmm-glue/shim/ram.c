#include "vmm-glue/shim/ram.h"

#include <stdatomic.h>
#include <string.h>

#include "vmm-glue/compose/ram_variable.h"

static const char *parts;
static _Atomic uint64_t claimed_bytes;

__attribute__((constructor)) static void read_variable(void)
{
	const char *value = getenv(RAM_VARIABLE);

	parts = value ? strdup(value) : NULL;
}

const char *shim_claim_ram(const struct map_request *request, uint64_t *offset)
{
	const int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
	uint64_t start = 0, size;
	char *rest;

	if (!parts || (request->flags & (MAP_TYPE | kind)) != kind || !(request->prot & PROT_WRITE))
		return NULL;
	for (const char *at = parts; (size = strtoull(at, &rest, 10)) && *rest == ',';
	     at = rest + 1) {
		*offset = start;
		if (size == request->len &&
		    atomic_compare_exchange_strong(&claimed_bytes, &(uint64_t){ start },
						   start + size))
			return strchr(rest, '/');
		start += size;
	}
	return NULL;
}
