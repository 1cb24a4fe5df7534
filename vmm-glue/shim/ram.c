#include "vmm-glue/shim/ram.h"

#include <stdatomic.h>
#include <string.h>

#include "vmm-glue/compose/ram_variable.h"

#define MAX_PARTS 128 /* as many as QEMU has NUMA nodes */

static const char *parts;
static struct page_range claimed[MAX_PARTS];
static atomic_size_t claimed_count;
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
	     at = rest + 1, start += size) {
		*offset = start;
		if (size != request->len || claimed_count == MAX_PARTS ||
		    !atomic_compare_exchange_strong(&claimed_bytes, &(uint64_t){ start },
						    start + size))
			continue;
		claimed[claimed_count] = pages_at(request->address, size);
		claimed_count++;
		return strchr(rest, '/');
	}
	return NULL;
}

bool shim_is_ram(const void *address, size_t len)
{
	const struct page_range range = pages_at(address, len);

	for (size_t i = 0; i < claimed_count; i++)
		if (claimed[i].page <= range.page && range_end(&range) <= range_end(&claimed[i]))
			return true;
	return false;
}
